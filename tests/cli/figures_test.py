"""Figures and verdicts that are true with default options."""

import json
import re

import pytest

LATE = (
    "0F0 0F1 0SEND_F0 0SEND_F1 0RECV_B0 0B0 0RECV_B1 0B1\n"
    "1RECV_F0 1F0 1RECV_F1 1F1 1B0 1B1 1SEND_B0 1SEND_B1\n"
)
CLEAN = "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n"


def figures(cli, *arguments):
    return json.loads(cli("simulate", *arguments, "--format", "json").stdout)["results"]


def test_schedules_side_by_side_run_one_model(cli, tmp_path):
    pair = "1f1b:p=8,m=32", "zb-v:p=8,m=32"
    text = cli("diff", *pair, status=1).stdout
    assert "step         117 -> 99.5 (-15.0%)" in text
    assert "peak memory  8 (same)" in text
    assert "each stage of the second has 0.5 of a stage's costs" in text
    assert [(each["step"], each.get("stage_share")) for each in figures(cli, *pair)] == [
        (117, None),
        (99.5, 0.5),
    ]
    (tmp_path / "c.json").write_text('{"forward": [3, 6, 12]}')
    (tmp_path / "d.json").write_text(
        '{"forward": [6, 15], "backward_input": 1.5, "backward_weight": 1.5}'
    )
    spread = figures(cli, "1f1b:p=2,m=4", "1f1b:p=3,m=4", "--costs", "c.json")[0]
    assert spread["step"] == figures(cli, "1f1b:p=2,m=4", "--costs", "d.json")[0]["step"]


def test_a_files_own_order_of_messages_is_timed_everywhere(cli):
    assert "step 12," in cli("print", "-", input=LATE).stdout
    assert "step 12," in cli("print", "-", "--format", "svg", input=LATE).stdout
    assert "step 9," in cli("print", "-", "--reorder", input=LATE).stdout
    assert re.search(r"- +12 ", cli("simulate", "-", input=LATE).stdout)
    assert (
        "a step of 12" in cli("validate", "-", "--max-bubble", "40%", input=LATE, status=1).stdout
    )
    assert "9 -> 12" in cli("diff", "gpipe:p=2,m=2", "-", "--comms", input=LATE, status=1).stdout


@pytest.mark.parametrize("name", ["1f1b", "interleaved", "zb-v", "v-min", "dualpipe-v"])
def test_our_own_order_of_messages_costs_nothing(cli, tmp_path, name):
    (tmp_path / "c.json").write_text('{"forward": 2, "backward_input": 3, "comm": 0.5}')
    source, costs = f"{name}:p=4,m=8", ["--costs", "c.json"]
    cli("print", source, "--runtime", "pytorch", *costs, "-o", "a.csv")
    bare, placed = figures(cli, source, "a.csv", *costs)
    assert bare["step"] == placed["step"]


@pytest.mark.parametrize(
    ("costs", "peaks"),
    [
        ("{}", [4, 4, 4, 4]),
        ('{"memory_forward": 3}', [12, 12, 12, 12]),
        ('{"memory_input": -0.5}', [4, 3.5, 3, 2.5]),
        ('{"memory_weight": -0.5}', [4, 3.5, 3, 2.5]),
    ],
)
def test_by_default_w_frees_all(cli, tmp_path, costs, peaks):
    (tmp_path / "c.json").write_text(costs)
    assert figures(cli, "zb-h1:p=4,m=8", "--costs", "c.json")[0]["peak_memory"] == peaks


def test_recomputation_is_no_guess_and_its_peak_counts(cli, tmp_path):
    layers = {"layers": 8, "memory_input": -0.5}
    tune = "tune --ranks 2 --microbatches 8 --stages-per-rank 1 --layers l.json --iterations 500"
    tune = [*tune.split(), "--max-memory", 4.5, "-o", "t.csv"]
    (tmp_path / "l.json").write_text(json.dumps(layers))
    assert "recomputes" not in cli(*tune).stdout
    (tmp_path / "l.json").write_text(json.dumps(layers | {"memory_checkpoint": 0.1}))
    assert "recomputes" in cli(*tune).stdout
    ranges = json.loads((tmp_path / "t.ranges.json").read_text())["stages"]
    peaks = figures(cli, "t.csv", "--costs", "t.stage-costs.json")[0]["peak_memory"]
    for stage, peak in zip(ranges, peaks, strict=True):
        assert stage["end"] - stage["begin"] <= peak <= 4.5


@pytest.mark.parametrize(
    "row",
    ["F0,B0,F1,B1", "Rank 2,F0,B0,F1,B1", "F0 B0", "2-F-0,2-B-0", "Rank 2,to do", "Rank 2: ?"],
)
def test_a_row_that_looks_like_a_rank_is_not_dropped(cli, row):
    assert "<stdin>:3:" in cli("validate", "-", input=CLEAN + row, status=2).stderr


@pytest.mark.parametrize(
    "text",
    [
        "0F0 0F1  0B0 0B1\n1F0 1B0 1F1 1B1\n",
        "Rank 0 0F0 0F1 0B0 0B1\nRank 1: 1F0 1B0, 1F1 1B1\n",
        "B200,t1,t2\n" + CLEAN + "Total,4,4\n",
        "ERROR:torch:Full Schedule:\n"
        "ERROR:torch:        Rank 0 Rank 1\n"
        "Step 0: 0F0           \n"
        "Step 1: 0F1    1F0     <-- ERROR HERE\n"
        "Step 2:        1B0\n"
        "Step 3: 0B0    1F1\n"
        "Step 4:        1B1\n"
        "Step 5: 0B1\n",
    ],
)
def test_it_is_read_as_the_csv_is(cli, text):
    assert cli("print", "-", "--format", "csv", input=text).stdout == CLEAN


@pytest.mark.parametrize("last", ["Step 1:    1F0", "Step 2: 0B0"])
def test_a_table_that_is_out_of_line_is_refused(cli, last):
    text = f"Rank 0 Rank 1\nStep 0: 0F0\n{last}\n"
    assert "is out of place" in cli("validate", "-", input=text, status=2).stderr


def test_protobufs_fields_come_in_any_order_and_once(cli, tmp_path):
    cli("print", "-", "-o", "a.binpb", input=CLEAN)
    data = (tmp_path / "a.binpb").read_bytes()
    (tmp_path / "b.binpb").write_bytes(data[2 + data[1] :] + data[: 2 + data[1]])
    assert cli("print", "b.binpb", "--format", "csv").stdout == CLEAN
    text = cli("print", "a.binpb", "--format", "json").stdout
    twice = text.replace('"num_microbatches"', '"numMicrobatches": 1, "num_microbatches"')
    assert "appears twice" in cli("validate", "-", input=twice, status=2).stderr


SHARDED = "0UNSHARD,0F0,0B0,0REDUCE_GRAD,0RESHARD"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0UNSHARD,0F0,0B0,0RESHARD", "no REDUCE_GRAD"),
        ("0UNSHARD,0F0,0B0,0REDUCE_GRAD", "no closing RESHARD"),
        ("0UNSHARD,0RESHARD," + SHARDED, "has not computed since"),
        ("0F0,0B0,0REDUCE_GRAD", "no UNSHARD"),
    ],
)
def test_sharding_that_pytorch_gets_wrong_is_refused_and_mended(cli, row, message):
    assert message in cli("validate", "-", "--runtime", "pytorch", input=row, status=1).stdout
    mended = cli("print", "-", "--runtime", "pytorch", "--format", "csv", input=row).stdout
    assert mended.strip() == SHARDED


def test_messages_alone_are_not_enough_for_pytorch(cli):
    cli("print", "zb-v:p=2,m=4", "--comms", "-o", "a.csv")
    assert "no REDUCE_GRAD" in cli("validate", "a.csv", "--runtime", "pytorch", status=1).stdout
    cli("print", "a.csv", "--runtime", "pytorch", "-o", "a.csv")
    cli("validate", "a.csv", "--runtime", "pytorch")
    backwards = "0F0,0F1,0B0,0B1\n1F1,1F0,1B0,1B1"
    assert (
        "wrong losses"
        in cli("print", "-", "--runtime", "pytorch", input=backwards, status=1).stderr
    )


def test_given_costs_are_not_rescaled_to_a_trace(cli, tmp_path):
    (tmp_path / "true.json").write_text('{"forward": 2, "backward_input": 2, "backward_weight": 2}')
    (tmp_path / "guess.json").write_text("{}")
    cli("print", "1f1b:p=2,m=2", "--costs", "true.json", "-o", "run.trace.json")
    flags = ["print", "1f1b:p=2,m=2", "--format", "html", "--trace", "run.trace.json"]
    assert "step 18 ms, against 9 ms predicted;" in cli(*flags, "--costs", "guess.json").stdout
    assert "against 18 ms predicted at 2 ms a unit" in cli(*flags).stdout


@pytest.mark.parametrize("cost", [3e12, 3e-12])
def test_any_costs_fit_perfettos_clock(cli, tmp_path, cost):
    keys = "forward", "backward_input", "backward_weight"
    (tmp_path / "c.json").write_text(json.dumps(dict.fromkeys(keys, cost)))
    trace = json.loads(
        cli("print", "1f1b:p=2,m=2", "--costs", "c.json", "--format", "perfetto").stdout
    )
    slices = [each for each in trace["traceEvents"] if each["ph"] == "X"]
    assert len(slices) == 8 and "1 ms stands for" in trace["otherData"]["name"]
    assert all(each["dur"] >= 1 and 1000 * (each["ts"] + each["dur"]) < 2**53 for each in slices)


def test_the_text_grows_with_the_actions_and_shows_them_all(cli):
    small, large = (cli("print", f"zb-v:p={ranks},m=4").stdout for ranks in (100, 400))
    assert len(large) < 6 * len(small)
    assert len(set(re.findall(r"\d+[FIW]\d+", large))) == 800 * 4 * 3


def test_a_misspelt_subcommand_gets_a_suggestion(cli):
    assert 'did you mean "print"?' in cli("pirnt", status=2).stderr
