"""No command misreads a costs file or a schedule file in silence."""

import json

import pytest

TUNE = ["tune", "--ranks", 2, "--microbatches", 4, "--iterations", 10]
SKIPPED_ROW = "0F0,0B0\nthe end\n"
OLDER = "0F0,0B0,0W0,0F1,0B1"


def write_memory(folder, values, **others):
    keys = ["memory_forward", "memory_input", "memory_weight"]
    given = {key: value for key, value in zip(keys, values, strict=True) if value is not None}
    (folder / "c.json").write_text(json.dumps(given | others))


def peaks(cli, *arguments):
    return json.loads(cli("simulate", *arguments, "--format", "json").stdout)["results"][0][
        "peak_memory"
    ]


@pytest.mark.parametrize(
    ("values", "fault", "remedy"),
    [
        ((0, -0.5, -0.5), "every stage frees more", "0 or more"),
        ((2, -1, [-1, -1.001]), "stage 1 frees more", "sum to -2"),
        ((1, -2, 1), "every stage frees more", '"memory_input" -1 or more'),
        ((-1, 0.5, 0.5), "every stage frees more", '"memory_forward" 0 or more'),
    ],
)
def test_refuses_memory_that_does_not_add_up(cli, tmp_path, values, fault, remedy):
    write_memory(tmp_path, values)
    for command in [["simulate", "1f1b:p=2,m=4"], ["validate", "1f1b:p=2,m=4"], TUNE]:
        error = cli(*command, "--costs", "c.json", status=2).stderr
        assert f"c.json: {fault}" in error
        assert error.endswith(f"{remedy}\n")
    write_memory(tmp_path, values, layers=2)
    error = cli(*TUNE, "--layers", "c.json", status=2).stderr
    assert f"c.json: {fault.replace('stage', 'layer')}" in error
    assert error.endswith(f"{remedy}\n")


@pytest.mark.parametrize(
    ("values", "peak"),
    [
        ((4, -2, -2), 16),
        ((4, -3.5, None), 16),
        ((4, -0.5, -0.5), 28),
        ((1, 0, None), 4),
        ((0.25, None, None), 1),
        ((4, -2, None), 16),
        ((4, None, -2), 16),
        ((None, -1, None), 4),
        ((0.3, -0.1, -0.2), 1.2),
        ((0.333333, -0.166667, -0.166667), 1.333332),
        ((0, None, None), 0),
    ],
)
def test_takes_memory_that_adds_up(cli, tmp_path, values, peak):
    write_memory(tmp_path, values)
    assert peaks(cli, "1f1b:p=4,m=8", "--costs", "c.json")[0] == pytest.approx(peak)


def test_layers_that_keep_nothing_free_nothing(cli, tmp_path):
    write_memory(tmp_path, (0, None, None), layers=2)
    cli(*TUNE, "--layers", "c.json", "-o", "t.csv")
    assert json.loads((tmp_path / "t.stage-costs.json").read_text())["memory_weight"] == [0, 0]
    assert peaks(cli, "t.csv", "--costs", "t.stage-costs.json") == [0, 0]


def test_what_is_said_of_forward_only_memory_is_true(cli, tmp_path):
    source = "inference:p=2,m=8"
    assert "m; 0 if memory_forward is 0" in cli("list").stdout
    assert peaks(cli, source) == [8, 8]
    advice = cli("validate", source, "--max-memory", 2, status=1).stdout
    assert 'set "memory_forward" to 0' in advice
    assert "move" not in advice
    write_memory(tmp_path, (0, None, None))
    assert peaks(cli, source, "--costs", "c.json") == [0, 0]
    cli("validate", source, "--max-memory", 0, "--costs", "c.json")
    assert "fix: move" in cli("validate", "gpipe:p=2,m=8", "--max-memory", 2, status=1).stdout


@pytest.mark.parametrize(("source", "name"), [("s.csv", "s.csv"), ("-", "<stdin>")])
@pytest.mark.parametrize(
    "command",
    ["print {} -o out.csv", "simulate {}", "lower {}", "diff {} one.csv", "diff one.csv {}"],
)
def test_every_command_warns_of_a_skipped_row(cli, tmp_path, command, source, name):
    (tmp_path / "s.csv").write_text(SKIPPED_ROW)
    (tmp_path / "one.csv").write_text("0F0,0B0\n")
    assert cli(*command.format(source).split(), input=SKIPPED_ROW).stderr == (
        f"pipeloom: warning: {name}:2:1: this row holds no action, so it is not read as a rank "
        "(start it with # if it is a comment)\n"
    )


def test_validate_warns_once_and_gits_driver_warns_too(cli, tmp_path):
    (tmp_path / "s.csv").write_text(SKIPPED_ROW)
    result = cli("validate", "s.csv")
    assert (result.stdout.count("holds no action"), result.stderr) == (1, "")
    git = ["s.csv", "/dev/null", ".", ".", "s.csv", "0", "100644"]
    assert "s.csv:2:1: this row holds no action" in cli("diff", "--git", "--", *git).stderr


@pytest.mark.parametrize(
    ("text", "cells"), [(OLDER, 'both "0B0" and "0W0", and no I'), ("0F0,0BW0,0F1,0B1", '"0BW0"')]
)
def test_an_invalid_file_in_the_older_dialect_says_so(cli, text, cells):
    reason = f"older dialect because it has {cells};"
    report = cli("validate", "-", "--format", "json", input=text, status=1).stdout
    error, note = json.loads(report)["results"][0]["diagnostics"]
    assert error["code"] == "missing-action"
    assert (note["severity"], note["line"], note["column"]) == ("note", 1, 5)
    assert reason in note["message"]
    assert reason in cli("lower", "-", input=text, status=1).stderr


def test_a_valid_file_in_the_older_dialect_gets_no_note(cli):
    text = OLDER + ",0W1"
    report = cli("validate", "-", "--format", "json", input=text).stdout
    assert json.loads(report)["results"][0]["diagnostics"] == []
    assert cli("lower", "-", input=text).stderr == ""
