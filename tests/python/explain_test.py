"""explain, repair, baselines, starts and Plans from Python."""

import json

import pipeloom
import pytest
from pipeloom import Schedule, ScheduleError

SECOND = "1F0 1B0 1F1 1B1 1F2 1B2"
GOOD = Schedule(["0F0 0F1 0B0 0F2 0B1 0B2", SECOND])
SLOW = Schedule(["0F0 0F1 0B0 0B1 0F2 0B2", SECOND])


def test_explain_says_what_the_command_does(cli):
    explanation = pipeloom.explain("zb-v:p=4,m=8")
    assert str(explanation) + "\n" == cli("explain", "zb-v:p=4,m=8").stdout
    report = json.loads(cli("explain", "zb-v:p=4,m=8", "--format=json").stdout)
    assert [explanation.to_dict()] == report["results"]
    assert len(explanation.critical_path) == explanation.step == 51
    assert len(pipeloom.explain(SLOW, {"comm": 1}, ranks=[1]).to_dict()["ranks"]) == 1


def test_repair():
    mended, moves = pipeloom.repair(Schedule(["0F0 0F1 0B0 0B1 0B2 0F2", SECOND]))
    assert (mended, moves) == (GOOD, ["move 0F2 before 0B1 on rank 0"])
    with pytest.raises(ScheduleError, match="no move can mend it"):
        pipeloom.repair(Schedule(["0F0 0I0"]))


def test_a_baseline():
    report = pipeloom.validate(SLOW, baseline=GOOD)
    assert [each.code for each in report.diagnostics] == ["slowdown"]
    assert "| +3 | 0 |" in report.format("markdown")
    assert pipeloom.validate(SLOW, baseline=GOOD, max_slowdown=0.25)


def test_a_start():
    result = pipeloom.tune(start=SLOW, iterations=100)
    assert (result.value, result.peak_memory, result.named[0].value) == (10, 2, 15)
    with pytest.raises(ScheduleError, match="does not fit the start"):
        pipeloom.tune(4, 3, start=SLOW)


def test_plans_messages_and_time():
    assert pipeloom.validate(GOOD.lower(), max_memory=2)
    assert not pipeloom.diff(GOOD.lower(), SLOW.lower()).equal
    both = GOOD.with_messages(), SLOW.with_messages()
    assert [each["cost"] for each in pipeloom.diff(*both, no_comms=True).to_dict()["changes"]] == [
        3
    ]
    assert "0F0" not in GOOD.draw(time=(4, 8)) and "0B0" in GOOD.draw(time=(4, 8))
