"""The part of the package that needs no torch."""

import _thread
import json
import pickle
import subprocess
import sys
from xml.etree import ElementTree

import pipeloom
import pytest
from pipeloom import Action, Costs, Schedule, ScheduleError

CROSSED = [
    "0F0 0SEND_F0 0F1 0SEND_F1 0RECV_B0 0B0 0RECV_B1 0B1",
    "1RECV_F0 1F0 1B0 1SEND_B0 1RECV_F1 1F1 1B1 1SEND_B1",
]


def python(code, *arguments):
    return subprocess.run([sys.executable, *code, *arguments], capture_output=True, text=True)


def test_works_without_importing_torch():
    script = """
import sys, pipeloom
from pipeloom import *
schedule = tune(2, 4, iterations=50).schedule
assert validate(schedule) and simulate(schedule).step and schedule.draw("svg")
assert not diff(schedule, "gpipe:p=2,m=4").equal
assert "torch" not in sys.modules
"""
    result = python(["-c", script])
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(pipeloom._core.TORCH_VERSION is None, reason="built without the executor")
@pytest.mark.parametrize(
    ("stand_in", "message"),
    [
        ("types.SimpleNamespace(__version__='1.2.3')", "and PyTorch 1.2.3 is installed"),
        ("None", "which is not installed"),
    ],
)
@pytest.mark.parametrize("use", ["pipeloom.Executor", "import pipeloom.pipelining"])
def test_another_pytorch_is_named(stand_in, message, use):
    result = python(
        ["-c", f"import sys, types, pipeloom; sys.modules['torch'] = {stand_in}; {use}"]
    )
    last = result.stderr.splitlines()[-1]
    assert last.startswith("ImportError") and message in last
    assert pipeloom._core.TORCH_VERSION in last


def test_the_module_runs_the_command():
    result = python(["-m", "pipeloom"], "print", "1f1b:p=2,m=2", "--format", "csv")
    assert result.stdout.encode() == pipeloom.load("1f1b:p=2,m=2").serialize("csv")
    assert python(["-m", "pipeloom"], "validate", "nonsense:p=1,m=1").returncode == 2


def test_rows_make_a_schedule():
    schedule = Schedule(["0F0 0F1 0B0 0B1", [None, "1F0", Action("1B0"), "", "1F1", "1B1"]])
    assert schedule == pipeloom.generate("1F1B", 2, 2) != pipeloom.generate("gpipe", 2, 2)
    assert (schedule.placement, schedule.num_microbatches) == ((0, 1), 2)
    assert pipeloom.load("zb-v:p=2,m=4").stages_of(0) == [0, 3]
    pair = Action("(0F7;7B3)OVERLAP_F_B")
    assert [(a.stage, a.kind, a.microbatch) for a in pair.parts] == [(0, "F", 7), (7, "B", 3)]
    assert Action("1UNSHARD").microbatch is None


@pytest.mark.parametrize("ending", ["csv", "json", "pb"])
def test_files_and_pickles_read_back(tmp_path, ending):
    schedule = pipeloom.load("dualpipe-v:p=2,m=4")
    path = tmp_path / f"é.{ending}"
    schedule.save(path, comms=True)
    assert pipeloom.load(path) == Schedule.parse(path.read_bytes()) == schedule.with_messages()
    assert pipeloom.load(str(path)).without_messages() == schedule
    skipping = pipeloom.load("gpipe:p=3,m=2").replace(skips=[(0, 2)]).with_messages()
    assert pickle.loads(pickle.dumps(skipping)) == skipping


@pytest.mark.parametrize("as_text", [False, True])
def test_a_skipped_row_gives_a_warning(tmp_path, as_text):
    path = tmp_path / "s.csv"
    path.write_text("0F0,0B0\nthe end\n")
    with pytest.warns(UserWarning, match=r"s\.csv:2:1: this row holds no action"):
        pipeloom.load(str(path) if as_text else path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Schedule(["0F0", "1F0 1X0"]), "rank 1, action 1"),
        (lambda: Schedule.parse(b"0F0,\xff\xfe1"), "1"),
        (lambda: pipeloom.generate("zb-z", 2, 4), "zb-v"),
        (lambda: pipeloom.generate("1f1b", -2, 4), "-2"),
        (lambda: pipeloom.simulate("1f1b:p=2,m=2", {"forwards": 1}), "forwards"),
        (lambda: pipeloom.simulate("1f1b:p=2,m=2", Costs(forward=[1, 2, 3])), "forward"),
        (lambda: pipeloom.simulate("1f1b:p=2,m=2", Costs(memory_input=-4)), "memory_input"),
        (lambda: Schedule(["0B0 0F0"]).lower(), "0B0"),
        (lambda: pipeloom.load("1f1b:p=2,m=2").draw("png"), "svg"),
        (lambda: pipeloom.load("1f1b:p=2,m=2").save("schedule.png"), "ending"),
        (lambda: pipeloom.validate("1f1b:p=2,m=2", queues="one"), "direction"),
        (lambda: pipeloom.tune(4, 8, 0), "stages_per_rank must be at least 1"),
        (lambda: pipeloom.tune(4, 8, threads=0), "threads must be at least 1"),
        (lambda: pipeloom.tune(4, 8, max_memory=0.1, iterations=10), "memory"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ScheduleError, match=message):
        call()


def test_validate_places_its_findings(tmp_path):
    path = tmp_path / "crossed.csv"
    path.write_text("\n".join(row.replace(" ", ",") for row in CROSSED))
    report = pipeloom.validate(path)
    found = report.diagnostics[0]
    assert not report and found.code == "deadlock"
    assert (
        path.read_text().splitlines()[found.line - 1][found.column - 1 :].startswith(found.action)
    )
    with pytest.raises(ScheduleError, match="deadlock"):
        report.check()
    assert json.loads(report.format("sarif"))["version"] == "2.1.0"
    assert ElementTree.fromstring(report.format("junit")).find(".//failure") is not None
    assert pipeloom.validate(path, queues="direction")
    assert pipeloom.validate(Schedule(CROSSED).with_messages())
    assert not pipeloom.validate(tmp_path / "absent.csv")


def test_validate_keeps_budgets():
    def codes(**options):
        return [d.code for d in pipeloom.validate("gpipe:p=2,m=4", **options).diagnostics]

    assert codes(max_memory=4, max_bubble=0.21, ranks=2, microbatches=4) == []
    assert codes(max_memory=3) == ["memory"] * len(codes(max_memory=3)) != []
    assert codes(max_bubble=0.19) == ["bubble"]
    assert codes(ranks=3)
    with pytest.raises(TypeError, match="max_memroy"):
        codes(max_memroy=3)


def test_simulate_takes_costs_in_every_form(tmp_path):
    costs = Costs(forward=2, comm=0.5)
    costs.save(tmp_path / "costs.json")
    assert Costs.load(tmp_path / "costs.json") == costs
    for form in (costs, {"forward": [2, 2], "comm": 0.5}, tmp_path / "costs.json"):
        timeline = pipeloom.simulate("gpipe:p=2,m=4", form)
        assert (timeline.step, timeline.peak_memory) == ((4 + 1) * 4 + 1, [4, 4])
        assert timeline.rows[1][0] == (2.5, 4.5)


def test_diff_and_plan():
    assert pipeloom.diff("1f1b:p=2,m=4", pipeloom.generate("1f1b", 2, 4)).equal
    changed = pipeloom.diff("1f1b:p=2,m=4", "gpipe:p=2,m=4")
    assert not changed.equal and changed.to_dict()["changes"]
    assert changed._repr_html_().count("<") == 2
    plan = pipeloom.load("1f1b:p=2,m=4").lower()
    assert pipeloom.Plan.parse(plan.format("json")).digest == plan.digest
    assert plan.digest != pipeloom.load("gpipe:p=2,m=4").lower().digest


def test_a_schedule_draws_itself():
    name = "<script>x</script>"
    schedule = pipeloom.load("zb-h1:p=2,m=4").replace(name=name)
    assert name in "".join(ElementTree.fromstring(schedule._repr_svg_()).itertext())
    assert schedule.draw(ranks=[1]) != schedule.draw() == str(schedule)
    assert "0B0" in str(Schedule(["0B0 7F0"]))


def test_a_function_becomes_a_generator():
    @pipeloom.register("last-first", aliases=["LIFO"])
    def last_first(ranks, microbatches, stages_per_rank):
        """Backwards in the reverse order."""
        if microbatches > 4:
            raise ValueError("at most 4 microbatches")
        order = range(min(microbatches, 3))
        return [
            [f"{r}F{m}" for m in order] + [f"{r}B{m}" for m in reversed(order)]
            for r in range(ranks)
        ]

    schedule = pipeloom.load("lifo:p=2,m=3")
    assert schedule.name == "last-first:p=2,m=3" and pipeloom.validate(schedule)
    assert str(schedule.rows[0][3]) == "0B2"
    assert pipeloom.generators()[-1].summary == "Backwards in the reverse order."
    assert any("last-first" in each.name for each in pipeloom.tune(2, 3, iterations=20).named)
    with pytest.raises(ScheduleError, match="at most 4") as raised:
        pipeloom.generate("last-first", 2, 5)
    assert isinstance(raised.value.__cause__, ValueError)
    with pytest.raises(ScheduleError, match="made p=2,m=3"):
        pipeloom.generate("last-first", 2, 4)
    with pytest.raises(ScheduleError, match="gpipe"):
        pipeloom.register("gpipe")(last_first)


def test_tune_beats_the_named_schedules():
    costs = Costs(forward=[1, 1, 1, 3], backward_input=2, comm=0.2)
    result = pipeloom.tune(4, 8, costs=costs, max_memory=4, iterations=300, seed=1)
    assert result.value == pytest.approx(result.schedule.simulate(costs).step)
    assert result.lower_bound <= result.value < pipeloom.simulate("1f1b:p=4,m=8", costs).step
    assert pipeloom.validate(result.schedule, max_memory=4)
    work = [1, 1, 1, 1, 1, 5]
    layers = pipeloom.LayerCosts(forward=work, backward_input=work, backward_weight=work)
    split = pipeloom.tune(2, 8, 1, layers=layers, iterations=300).split
    assert [(each.begin, each.end) for each in split] == [(0, 5), (5, 6)]


def test_ctrl_c_ends_a_search():
    costs = Costs(forward=[1 + index % 3 / 7 for index in range(32)], comm=0.3)
    with pytest.raises(KeyboardInterrupt):
        pipeloom.tune(
            16,
            64,
            2,
            costs=costs,
            max_memory=20,
            seconds=3600,
            threads=1,
            on_progress=lambda *_: _thread.interrupt_main(),
        )
