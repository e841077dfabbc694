"""python -m pipeloom.selftest: that it passes, and that each kind of fault makes it fail."""

import os
import re
import subprocess
import sys

import pytest
import torch
from pipeloom.selftest import _job

# Every Python that a test starts runs this first.
NO_NUMPY = "import sys\nsys.modules['numpy'] = None\n"
FAULTS = """
import os, signal, sys, time

if "pipeloom.selftest._rank" in sys.orig_argv:
    from pipeloom.executor import Executor

    step = Executor.step

    def faulty_step(self, *args, **options):
        name = self.schedule.name.partition(":")[0] if self.rank == 1 else None
        if name == "interleaved":
            os.kill(os.getpid(), signal.SIGSEGV)
        if name == "looped-bfs":
            time.sleep(1000)
        if name == "v-half":
            raise OSError("the disk is on fire")
        result = step(self, *args, **options)
        if name in ("1f1b", "gpipe"):
            weight = next(iter(self._runners.values())).parameters()[0]
            weight.grad *= 1.01 if name == "1f1b" else float("nan")
        return result

    Executor.step = faulty_step
"""
RACE = """
import sys

if "pipeloom.selftest._rank" in sys.orig_argv:
    import torch
    from pipeloom.executor import Executor

    step = Executor.step

    def racing_step(self, *args, **options):
        result = step(self, *args, **options)
        with torch.sim.stream(torch.sim.Stream()):
            next(iter(self._runners.values())).parameters()[0].grad.sum()
        return result

    Executor.step = racing_step
"""
# The tests judge no time, and the machine may be busy.
PATIENT = ["--deadline", "300", "--time-limit", "800"]


@pytest.fixture
def selftest(tmp_path):
    """Returns each check's verdict, and the output."""

    def run(*arguments, status, first=NO_NUMPY, launcher=()):
        (tmp_path / "sitecustomize.py").write_text(first)
        result = subprocess.run(
            [sys.executable, *launcher, "-m", "pipeloom.selftest", *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
            capture_output=True,
            text=True,
        )
        assert result.returncode == status, result.stdout + result.stderr
        lines = re.findall(r"^(\w+|NOT RUN) +(\w+/\S+) +[\d.]+ s", result.stdout, re.MULTILINE)
        return {name: word for word, name in lines}, result.stdout

    return run


def test_every_check_holds_on_the_simulated_accelerator(selftest):
    verdicts, output = selftest("--device", "sim", *PATIENT, status=0)
    assert set(verdicts.values()) == {"ok"}
    for name in "zb-v", "bf16", "fsdp2", "measured-costs", "links", "timing", "abort":
        assert {f"c10d/{name}", f"nccl/{name}"} <= verdicts.keys()
    assert re.search(r"passed; .* on sim .* through c10d and nccl\n$", output)
    assert len(re.findall("^ok +start", output, re.MULTILINE)) == 2


def test_every_check_holds_on_the_ranks_of_torchrun(selftest):
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    launcher = f"{torchrun} --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0".split()
    verdicts, output = selftest("--device", "cpu", *PATIENT, status=0, launcher=launcher)
    assert set(verdicts.values()) == {"ok"}
    assert re.search(r"passed; .* on cpu .* through c10d\n$", output)


def test_each_fault_gets_its_verdict_and_the_later_checks_run(selftest):
    wanted = {
        "c10d/1f1b": "WRONG",
        "c10d/gpipe": "WRONG",
        "c10d/interleaved": "CRASHED",
        "c10d/looped-bfs": "HUNG",
        "c10d/v-half": "ERROR",
        "c10d/recomputation": "ok",
    }
    only = f"^({'|'.join(wanted)})$"
    arguments = "--device", "cpu", "--ranks", "2", "--only", only, *PATIENT, "--deadline", "15"
    verdicts, output = selftest(*arguments, status=1, first=FAULTS)
    assert verdicts == wanted, output
    for clue in (
        "rank 1: in step 0, the gradient of 'up' in stage 1 is off by 0.01",
        "rank 1 was ended by signal 11",
        "OSError: the disk is on fire",
    ):
        assert clue in output
    assert re.search(r"HUNG.*\n( {8}.*\n)* {8}rank 1:\n( {8}.*\n)* {8}.* in faulty_step", output)
    assert "FAILED" in output.splitlines()[-1] and "1 of 6" in output.splitlines()[-1]


def test_a_race_fails_a_check_whose_numbers_are_right(selftest):
    arguments = "--device", "sim", "--ranks", "3", "--only", "nccl/1f1b", *PATIENT
    verdicts, output = selftest(*arguments, status=1, first=RACE)
    assert verdicts == {"nccl/1f1b": "WRONG"}
    assert "race: the read by aten::sum" in output and "is off by" not in output


def test_what_the_time_limit_leaves_out_has_not_held(selftest):
    verdicts, output = selftest("--device", "cpu", "--time-limit", "0.1", status=1)
    assert set(verdicts.values()) == {"NOT RUN"}
    assert "no transport" in output.splitlines()[-1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_rank_with_no_gpu_is_told_why(selftest):
    _, output = selftest("--device", "cuda", status=1)
    assert re.search(r"rank 0 on \S+ has no GPU: .*(without CUDA|driver|GPU)", output)


def test_only_ranks_that_share_a_gpu_pose_as_hosts(monkeypatch):
    monkeypatch.setenv("NCCL_NET", "IB")
    sharing = [_job.Job("cuda", 4, gpus=3).environment(rank, True) for rank in range(4)]
    assert len({each["NCCL_HOSTID"] for each in sharing}) == 4
    assert {each["NCCL_NET"] for each in sharing} == {"Socket"}
    alone = _job.Job("cuda", 4, gpus=4).environment(0, False)
    assert "NCCL_HOSTID" not in alone and alone["NCCL_NET"] == "IB"
    assert [each["NCCL_LAUNCH_ORDER_IMPLICIT"] for each in (alone, sharing[0])] == ["0", "1"]
