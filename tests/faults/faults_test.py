"""A few cases of the fault campaign, and `diagnose` on real jobs."""

import json
import subprocess
import time
from contextlib import ExitStack

import campaign
import network
import pytest
from campaign import Case

# A loaded machine may add this much. The campaign itself allows 2 s.
OVERRUN = 15


@pytest.mark.parametrize(
    "case",
    [
        Case("kill", ranks=2, pipelines=2, victim=2, at=31, timeout=20),
        Case("stop", "zb-v", ranks=2, victim=0, at=40, timeout=5),
        Case("throw", "interleaved", victim=2, share_loss=True, timeout=20),
        Case("cut", victim=1, peer=2, at=17, timeout=5),
    ],
    ids=lambda case: case.fault,
)
def test_survivors_end_and_the_culprit_is_named(case, tmp_path):
    if case.fault == "cut" and (reason := network.why_unavailable()):
        pytest.skip(reason)
    assert campaign.run_case(case, tmp_path, OVERRUN).problems == []


def test_a_hang_is_diagnosed_while_it_lasts(tmp_path, build):
    with ExitStack() as stack:
        job = campaign.Job(Case("hang", ranks=4, victim=2, at=0, timeout=600), tmp_path, stack)
        expected = (
            "stuck: rank 2 entered 2F0 (stage 2, microbatch 0, step 1) and never left it",
            "; ranks 1 and 3 wait for it, rank 0 waits for rank 1\n",
        )
        deadline = time.time() + campaign.PATIENCE
        text = ""
        while time.time() < deadline and not all(part in text for part in expected):
            time.sleep(0.5)
            command = [build / "bin" / "pipeloom", "diagnose", job.records]
            result = subprocess.run(command, capture_output=True, text=True)
            text = result.stdout
        assert all(part in text for part in expected), text
        assert result.returncode == 1
        dump = json.loads(subprocess.check_output([*command, "--dump"]))["records"]
        assert [record["open"] for record in dump] == [True] * 4
        assert (dump[2]["entries"][-1]["action"], dump[2]["entries"][-1]["end"]) == ("2F0", None)


def test_a_restart_under_torchrun_keeps_the_first_attempt(tmp_path):
    with ExitStack() as stack:
        job = campaign.Job(Case("kill", ranks=2, torchrun=True, timeout=60), tmp_path, stack, 1)
        assert job.processes[0].wait(2 * campaign.PATIENCE) == 0
    latest = campaign.diagnose(job.records)
    assert (latest["attempt"], latest["findings"][0]["kind"]) == (1, "healthy")
    assert not latest["healthy"] and latest["other_faults"][0].startswith("attempt 0: rank 1")
    assert campaign.diagnose(job.records, "--attempt", "0")["culprits"] == [1]
