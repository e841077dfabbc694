"""explain, and the advice that it and a failed budget give."""

import json
import re

import pytest

GOOD = "0F0,0F1,0F2,0B0,0B1,0B2\n1F0,1B0,1F1,1B1,1F2,1B2\n"
LATE = "0F0,0F1,0B0,0B1,0F2,0B2\n1F0,1B0,1F1,1B1,1F2,1B2\n"
HELD = (
    "0F0,0F1,0SEND_F0,0SEND_F1,0RECV_B0,0B0,0RECV_B1,0B1\n"
    "1RECV_F0,1F0,1RECV_F1,1F1,1B0,1B1,1SEND_B0,1SEND_B1\n"
)


def explained(cli, *arguments, **options):
    return json.loads(cli("explain", *arguments, "--format", "json", **options).stdout)["results"]


def moved(cli, source, action, before):
    rows = [row.split(",") for row in cli("print", source, "--format", "csv").stdout.split()]
    (row,) = [row for row in rows if action in row]
    row.remove(action)
    row.insert(row.index(before), action)
    return "".join(",".join(row) + "\n" for row in rows)


def test_the_path_the_gaps_and_the_peak(cli):
    (result,) = explained(cli, "-", input=LATE)
    assert result["critical_path"] == [
        "0F0",
        "1F0",
        "1B0",
        "1F1",
        "1B1",
        "0B1",
        "0F2",
        "1F2",
        "1B2",
        "0B2",
    ]
    assert (result["step"], result["lower_bound"]) == (15, 10)
    first, second = result["ranks"]
    assert {k: v for k, v in first["idle"].items() if v} == {"gradients": 6}
    assert {k: v for k, v in second["idle"].items() if v} == {
        "warm_up": 1,
        "activations": 3,
        "drain": 2,
    }
    assert (first["peak_at"], [each["microbatch"] for each in first["alive"]]) == ("0F1", [0, 1])
    assert result["gaps"][0]["why"] == (
        "1F2 waits for the activation from 0F2 on rank 0, which stands behind 0B1"
    )
    assert result["advice"]["move"] == "move 0F2 before 0B1 on rank 0"
    assert (result["advice"]["step"], result["advice"]["peak_memory"]) == (12, [2, 1])


def test_a_files_own_order_of_messages_is_named(cli):
    (result,) = explained(cli, "-", input=HELD)
    assert result["step"] == 12 and result["ranks"][0]["idle"]["message_order"] == 2
    assert "the order of messages holds until 1B1 on rank 1 ends" in result["gaps"][0]["why"]
    assert (result["advice"]["move"], result["advice"]["reorder"]) == (None, True)
    assert "--reorder`: step 12 -> 9" in cli("explain", "-", input=HELD).stdout


@pytest.mark.parametrize("name", ["zb-v", "dualpipe-v", "interleaved", "v-min", "inference"])
def test_it_fits_one_screen(cli, tmp_path, name):
    (tmp_path / "c.json").write_text('{"forward": 18.5, "backward_input": 20.1, "comm": 3.3}')
    text = cli("explain", f"{name}:p=32,m=64", "--costs", "c.json").stdout
    assert len(text.splitlines()) < 40 and max(map(len, text.splitlines())) <= 100
    assert "8 of 32 ranks" in text


def test_a_bubble_points_at_the_edit_that_made_it(cli):
    slow = moved(cli, "1f1b:p=8,m=16", "5F9", "5B8")
    report = cli("validate", "-", "--max-bubble=31%", "--format=json", input=slow, status=1)
    (fault,) = json.loads(report.stdout)["results"][0]["diagnostics"]
    assert fault["rank"] == 5 and fault["action"] in ("5F9", "5B7")
    assert re.match(
        r"move (5F9 before 5B7|5B7 after 5F9) on rank 5: step \d+ -> 69 ", fault["remedy"]
    )


def test_too_much_memory_points_at_what_stays_alive(cli):
    late = moved(cli, "zb-h1:p=4,m=8", "0W0", "0W7")
    report = cli("validate", "-", "--max-memory=4", "--format=json", input=late, status=1)
    (fault,) = json.loads(report.stdout)["results"][0]["diagnostics"]
    assert "stage 0's microbatch 0, until its W" in fault["notes"][0]["message"]
    assert fault["notes"][1]["action"] == "0W0"
    assert fault["remedy"].startswith("move 0W0 before 0F4 on rank 0")
    assert fault["remedy"].endswith("the rank then holds 4")


def test_no_advice_is_given_where_none_helps(cli):
    report = cli("validate", "zb-v:p=4,m=8", "--max-bubble=0", "--format=json", status=1)
    assert json.loads(report.stdout)["results"][0]["diagnostics"][0]["remedy"] == ""
    assert explained(cli, "zb-v:p=4,m=8")[0]["advice"] is None


def test_advice_keeps_the_losses_in_order_for_pytorch(cli):
    (result,) = explained(cli, "-", input="0F1,0F0,0B1,0B0\n1F0,1F1,1B1,1B0\n")
    assert result["advice"]["move"].endswith("on rank 0")


def test_what_cannot_be_explained(cli):
    assert "0W0 is missing" in cli("explain", "-", input="0F0,0I0", status=1).stderr
    assert "no rank 2" in cli("explain", "-", "--ranks=2", input=GOOD, status=2).stderr


def test_repair_keeps_the_comments_and_lists_its_moves(cli, tmp_path):
    (tmp_path / "s.csv").write_text("# mine\n0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1  # last\n")
    result = cli("print", "s.csv", "--repair", "-o", "s.csv")
    assert result.stderr == "move 0F1 before 0B0 on rank 0\ns.csv is valid after 1 move\n"
    text = (tmp_path / "s.csv").read_text()
    assert text.startswith("# mine\n") and text.endswith("  # last\n")
    cli("validate", "s.csv")
    refused = cli("print", "-", "--repair", "-o", "s.csv", input="0F0,0I0", status=1)
    assert "no move can mend it" in refused.stderr and "0W0 is missing" in refused.stderr
    assert (tmp_path / "s.csv").read_text() == text


def test_tune_improves_a_start_within_its_memory(cli, tmp_path):
    (tmp_path / "s.csv").write_text("# mine\n" + moved(cli, "1f1b:p=4,m=8", "1F5", "1B4"))
    text = cli("tune", "--start", "s.csv", "--iterations", 200, "-o", "s.csv").stdout
    assert "as s.csv, the start" in text and (tmp_path / "s.csv").read_text().startswith("# mine")
    (result,) = explained(cli, "s.csv")
    assert (result["step"], max(result["peak_memory"])) == (27, 4)
    cli("tune", "--start", "s.csv", "--max-memory", 2, "--iterations", 200, "-o", "small.csv")
    cli("validate", "small.csv", "--max-memory", 2)


def test_tune_keeps_a_start_that_it_cannot_beat_and_any_placement(cli):
    cli("tune", "--start", "zb-v:p=4,m=8", "--iterations", 50, "-o", "same.csv")
    cli("diff", "zb-v:p=4,m=8", "same.csv")
    uneven = "0F0,2F0,2B0,0B0,0F1,2F1,2B1,0B1\n1F0,1B0,1F1,1B1\n"
    tuned = cli(
        "tune", "--start=-", "--max-memory=4", "--format=json", "--iterations=99", input=uneven
    )
    assert json.loads(tuned.stdout)["placement"] == [0, 1, 0]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--start", "1f1b:p=2,m=4", "--ranks", 3], 2, "--ranks does not fit"),
        (["--start", "inference:p=2,m=4"], 2, "forward-only"),
        (["--start", "-"], 1, "--repair"),
        (["--ranks", 2], 2, "--microbatches is required"),
    ],
)
def test_a_start_that_cannot_be_tuned(cli, arguments, status, message):
    assert message in cli("tune", *arguments, input="0B0,0F0", status=status).stderr
