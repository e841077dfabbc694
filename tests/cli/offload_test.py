import json
from xml.etree import ElementTree

import pytest

GOOD = "0F0,0OFFLOAD0,0F1,0RELOAD0,0B1,0B0\n"
SIZE = ["--ranks", 4, "--microbatches", 16, "--stages-per-rank", 2, "--iterations", 200]


def figures(cli, *args):
    return json.loads(cli("simulate", *args, "--format", "json").stdout)["results"][0]


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "good.csv").write_text(GOOD)
    (tmp_path / "c.json").write_text('{"offload": 1}')


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0F0,0RELOAD0,0B0", "0RELOAD0 has nothing to bring back: 0OFFLOAD0 is missing"),
        ("0F0,0OFFLOAD0,0B0", "0B0 would run on offloaded activations"),
        ("0F0,0OFFLOAD0,0I0,0RELOAD0,0W0", "0I0 needs its offloaded activations back"),
        ("0OFFLOAD0,0F0,0RELOAD0,0B0", "0OFFLOAD0 needs 0F0"),
        ("0F0,0RELOAD0,0OFFLOAD0,0B0", "0RELOAD0 needs 0OFFLOAD0"),
        ("0F0,0OFFLOAD0,0OFFLOAD0,0RELOAD0,0B0", "0OFFLOAD0 appears twice"),
        ("0F0,0B0,1OFFLOAD0,1RELOAD0\n1F0,1B0", "1OFFLOAD0 is on rank 0, but stage 1 lives"),
        ("0F0,0OFFLOAD0,0RELOAD0", "there is no backward"),
    ],
)
def test_a_misplaced_copy_is_named(cli, row, message):
    result = cli("validate", "-", input=row, status=1)
    assert message in result.stdout + result.stderr


def test_pytorchs_runtime_is_not_given_copies(cli):
    result = cli("validate", "good.csv", "--runtime", "pytorch", status=1)
    assert "PyTorch's runtime cannot offload" in result.stdout + result.stderr


def test_copies_are_printed_diffed_and_drawn(cli, tmp_path):
    (tmp_path / "plain.csv").write_text("0F0,0F1,0B1,0B0\n")
    assert "0RELOAD0" in cli("diff", "plain.csv", "good.csv", status=1).stdout
    assert cli("print", "good.csv", "--format", "csv").stdout == GOOD
    cli("print", "good.csv", "--costs", "c.json", "-o", "good.svg")
    assert {"OFFLOAD", "RELOAD"} <= {*ElementTree.parse(tmp_path / "good.svg").getroot().itertext()}
    assert "0OFFLOAD0" in cli("print", "good.csv", "--costs", "c.json").stdout
    plan = cli("lower", "good.csv").stdout
    assert all(word in plan for word in ("copy", "evict", "reserve"))


def test_explain_accounts_for_the_copies(cli):
    rows = "0F0,0OFFLOAD0,0F1,0OFFLOAD1,0RELOAD0,0B0,0RELOAD1,0B1"
    text = cli("explain", "-", "--costs", "c.json", input=rows).stdout
    assert "F 1, B 4, copies 4" in text
    assert "0B0 waits for 0RELOAD0" in text
    assert "peak memory 2" in text


def test_only_a_schedule_with_copies_needs_a_newer_reader(cli):
    for name, version in ("good.csv", 2), ("1f1b:p=2,m=2", 1):
        assert json.loads(cli("print", name, "--format", "json").stdout)["version"] == version


def test_tune_offloads_to_fit_and_keeps_to_the_hosts_limit(cli):
    steps = []
    for flags in [], ["--offload", "--max-host-memory", 4], ["--offload"]:
        cli("tune", *SIZE, "--costs", "c.json", "--max-memory", 4, *flags, "-o", "t.json")
        cli("validate", "t.json", "--costs", "c.json", "--max-memory", 4)
        result = figures(cli, "t.json", "--costs", "c.json")
        assert len(flags) != 3 or 0 < max(result["host_memory"]) <= 4
        steps.append(result["step"])
    assert steps[0] > steps[1] > steps[2]


@pytest.mark.parametrize(("copy", "memory"), [(50, 4), (1, 100)])
def test_tune_keeps_if_the_link_is_slow_or_all_fits(cli, tmp_path, copy, memory):
    (tmp_path / "c.json").write_text(json.dumps({"offload": copy}))
    flags = ["--costs", "c.json", "--max-memory", memory, "--offload", "--format", "csv"]
    assert "OFFLOAD" not in cli("tune", *SIZE, *flags).stdout


def test_tune_chooses_between_offloading_and_recomputing(cli, tmp_path):
    chosen = {}
    for copy in 0.5, 100:
        layers = {"layers": 16, "memory_checkpoint": 0.1, "offload": copy}
        (tmp_path / "l.json").write_text(json.dumps(layers))
        flags = ["--layers", "l.json", "--max-memory", 6, "--offload", "-o", "t.json"]
        cli("tune", *SIZE, *flags)
        stages = json.loads((tmp_path / "t.ranges.json").read_text())["stages"]
        recomputes = any(stage.get("recompute") for stage in stages)
        chosen[copy] = "OFFLOAD" in (tmp_path / "t.json").read_text(), recomputes
    assert chosen == {0.5: (True, False), 100: (False, True)}
