"""print, lower and simulate: formats, streams and exit statuses."""

import contextlib
import csv
import io
import json
import os
import pty
import re
import signal
import subprocess
from pathlib import Path

import pytest

DATA = Path(__file__).parent.parent / "viz" / "data"
CROSSED, CYCLE, SKIP = DATA / "crossed_sends.csv", DATA / "compute_cycle.csv", DATA / "skip.json"
SOURCE = "zb-v:p=2,m=4"


def cells(text):
    return [[cell for cell in row if cell] for row in csv.reader(io.StringIO(text))]


def compute_of(rows):
    return [[cell for cell in row if not re.search("SEND|RECV", cell)] for row in rows]


@pytest.mark.parametrize("ending", ["csv", "json", "pb"])
@pytest.mark.parametrize("flags", [[], ["--comms"]])
def test_stored_forms_read_back(cli, ending, flags):
    result = cli("print", SOURCE, *flags, "-o", f"s.{ending}")
    assert (result.stdout, result.stderr) == ("", "")
    again = cli("print", f"s.{ending}", "--format", "csv").stdout
    assert again == cli("print", SOURCE, *flags, "--format", "csv").stdout
    assert ("SEND_F" in again) == bool(flags)


def test_pytorchs_files_print_back(cli, pytorch_files):
    files = sorted(pytorch_files.glob("*.csv"))
    assert files
    for file in files:
        assert cells(cli("print", file, "--format", "csv").stdout) == cells(file.read_text())
        dot = cli("print", file, "--format", "dot").stdout
        drawn = subprocess.run(["dot", "-Tsvg"], input=dot, capture_output=True, text=True)
        assert (drawn.returncode, drawn.stderr) == (0, ""), file


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("a.txt", "text"),
        ("a.DOT", "dot"),
        ("a.svg", "svg"),
        ("a.html", "html"),
        ("a.trace.json", "perfetto"),
        ("a.json", "json"),
    ],
)
def test_the_ending_picks_the_format(cli, tmp_path, name, form):
    cli("print", SOURCE, "-o", name)
    assert (tmp_path / name).read_text() == cli("print", SOURCE, "--format", form).stdout
    cli("print", SOURCE, "-o", name, "--format", "csv")
    assert (tmp_path / name).read_text().startswith("0F0,")


def test_comms_keeps_a_files_messages_and_reorder_mends_them(cli, tmp_path):
    before = cells(CROSSED.read_text())
    kept = cli("print", CROSSED, "--comms", "--format", "csv")
    assert cells(kept.stdout) == before
    assert "warning" in kept.stderr and "deadlock" in kept.stderr
    assert "--reorder" in cli("lower", CROSSED, status=1).stderr

    (tmp_path / "s.csv").write_text(CROSSED.read_text())
    assert cli("print", "s.csv", "--comms", "--reorder", "-o", "s.csv").stderr == ""
    after = cells((tmp_path / "s.csv").read_text())
    assert compute_of(after) == compute_of(before)
    assert list(map(sorted, after)) == list(map(sorted, before))
    cli("lower", "s.csv")


def test_queues_picks_the_model_of_faults(cli):
    assert "deadlock" in cli("print", CROSSED).stdout
    assert "deadlock" not in cli("print", CROSSED, "--queues", "direction").stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "subcommand"),
        (["print"], 2, "SCHEDULE"),
        (["print", "nope:p=2,m=2"], 2, "nope"),
        (["print", "missing.csv"], 2, "missing.csv"),
        (["print", SOURCE, "--format", "png"], 2, "png"),
        (["print", SOURCE, "-o", "a.png"], 2, "ending of a.png"),
        (["print", SOURCE, "-o", "no/folder.csv"], 2, "no/folder.csv"),
        (["print", SOURCE, "--costs", ""], 2, "empty"),
        (["print", SOURCE, "--costs", "three.json"], 2, "forward"),
        (["print", SOURCE, "--costs", "huge.json"], 2, "costs"),
        (["print", SOURCE, "--ranks", "2"], 2, "no rank 2"),
        (["print", SOURCE, "--ranks", "1-0"], 2, "--ranks"),
        (["print", SOURCE, "--ranks", ""], 2, "--ranks"),
        (["print", SOURCE, "--microbatches", "0,4-"], 2, "no microbatch 4"),
        (["print", SOURCE, "--ranks", "0", "-o", "kept.csv"], 2, "whole schedule"),
        (["print", SOURCE, "--trace", "run.trace.json"], 2, "only html"),
        (["print", SOURCE, "--trace", "three.json", "-o", "a.html"], 2, "not a pipeloom trace"),
        (["print", SOURCE, "--trace", "run.trace.json", "-o", "a.html"], 2, "another schedule"),
        (["print", "gpipe:p=2,m=2", "--trace", "run.trace.json", "-o", "a.html"], 2, "1B0 before"),
        (["print", SKIP, "-o", "kept.csv"], 2, "skip"),
        (["print", CYCLE, "--comms", "-o", "kept.csv"], 1, "deadlock"),
        (["lower", CYCLE], 1, "deadlock"),
        (["lower", SOURCE, "--rank", "2"], 2, "no rank 2"),
        (["lower", SOURCE, "--rank", "-1"], 2, "is not a number or a rising range"),
        (["lower", SOURCE, "--rank", ""], 2, "empty"),
        (["lower", "1f1b:p=12,m=1", "--rank", "010"], 2, "leading zero"),
        (["diff", SOURCE, SOURCE, "--max-changes", "010"], 2, "leading zero"),
        (["validate", SOURCE, "--max-diagnostics", "010"], 2, "leading zero"),
        (["diagnose", ".", "--attempt", "010"], 2, "leading zero"),
        (["lower", SOURCE, "--costs", "three.json"], 2, "forward"),
        (["lower", SOURCE, "-o", "kept.csv"], 2, "ending"),
    ],
)
def test_a_refusal_names_the_cause_and_writes_nothing(cli, tmp_path, arguments, status, message):
    (tmp_path / "three.json").write_text('{"forward": [1, 2, 3]}')
    (tmp_path / "huge.json").write_text('{"forward": 1e308}')
    (tmp_path / "kept.csv").write_text("kept")
    cli("print", "1f1b:p=2,m=2", "-o", "run.trace.json")
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = cli(*arguments, status=status)
    assert message in result.stderr
    assert result.stdout == ""
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize("command", ["print", "lower", "simulate"])
def test_a_failed_write_is_no_success(cli, command):
    with open("/dev/full", "w") as full:
        assert "No space left" in cli(command, SOURCE, stdout=full, status=2).stderr
    reader, writer = os.pipe()
    os.close(reader)
    assert cli(command, SOURCE, stdout=writer, status=-signal.SIGPIPE).stderr == ""
    # Python ignores SIGPIPE, and here passes that on.
    result = cli(command, SOURCE, stdout=writer, restore_signals=False, status=2)
    assert "Broken pipe" in result.stderr
    os.close(writer)


def on_terminal(cli, *arguments, status=0, **env):
    ours, theirs = pty.openpty()
    cli(*arguments, stdout=theirs, status=status, env={"TERM": "xterm", **env})
    os.close(theirs)
    output = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(ours, 4096):
            output += chunk
    os.close(ours)
    return output.decode().replace("\r\n", "\n")


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["print", "1f1b:p=2,m=1", "--comms"], 0),
        (["lower", "1f1b:p=2,m=1", "--rank", "0"], 0),
        (["diff", "1f1b:p=2,m=1", "zb-h1:p=2,m=1"], 1),
    ],
)
def test_colour_is_for_terminals_only(cli, arguments, status):
    plain = cli(*arguments, status=status).stdout
    coloured = on_terminal(cli, *arguments, status=status)
    assert coloured != plain == re.sub("\x1b\\[[0-9;]*m", "", coloured)
    assert on_terminal(cli, *arguments, status=status, NO_COLOR="1") == plain


def test_lower_shows_calls_streams_and_events(cli):
    text = cli("lower", "1f1b:p=3,m=4", "--rank", "1").stdout
    assert re.findall(r"^rank \d", text, re.MULTILINE) == ["rank 1"]
    header = next(line for line in text.splitlines() if line.startswith("step"))
    for line in text.splitlines():
        if "nccl" in line:
            assert line.index("nccl") >= header.index("comm stream")
    calls = re.findall(r"nccl(Send|Recv)\(slot \d+, peer (\d)\)  (\w+)", text)
    row = cells(cli("print", "1f1b:p=3,m=4", "--comms", "--format", "csv").stdout)[1]
    assert [name for *_, name in calls] == [cell for cell in row if "_" in cell]
    peers = {"SEND_F": "2", "RECV_B": "2", "SEND_B": "0", "RECV_F": "0"}
    assert all(peers[name[1:7]] == peer and call.upper() in name for call, peer, name in calls)
    assert text.count("ncclGroupStart()") == text.count("ncclGroupEnd()") > 0
    assert "record event" in text and "wait for event" in text


def test_lower_writes_the_stored_plan(cli, tmp_path):
    whole = json.loads(cli("lower", SOURCE, "--format", "json").stdout)
    one = json.loads(cli("lower", SOURCE, "--format", "json", "--rank", "1").stdout)
    assert one["ranks"][1] == whole["ranks"][1]
    assert whole["ranks"][0]["steps"] and not one["ranks"][0].get("steps")
    cli("lower", SOURCE, "-o", "plan.pb")
    assert b"pipeloom.plan" in (tmp_path / "plan.pb").read_bytes()


def test_simulate_prints_the_figures(cli):
    assert json.loads(cli("simulate", "1f1b:p=4,m=8", "--format", "json").stdout) == {
        "results": [
            {
                "source": "1f1b:p=4,m=8",
                "step": 33,
                "span": 33,
                "bubble": pytest.approx(9 / 33),
                "peak_memory": [4, 3, 2, 1],
            }
        ]
    }
    assert cli("simulate", "1f1b:p=4,m=8", "-", input="0F0,0B0").stdout == (
        "schedule      step  a microbatch  span  bubble  peak memory  by rank\n"
        "1f1b:p=4,m=8  8.25       1.03125  8.25   27.3%            1  1 0.75 0.5 0.25\n"
        "-                3             3     3    0.0%            1  1\n"
        "the model is the same, so each stage of 1f1b:p=4,m=8 has 0.25 of a stage's costs\n"
    )


@pytest.mark.parametrize(("bad", "status"), [(CYCLE, 1), ("missing.csv", 2)])
def test_simulate_goes_on_past_a_bad_schedule(cli, bad, status):
    result = cli("simulate", bad, CROSSED, "--format", "json", status=status)
    first, second = json.loads(result.stdout)["results"]
    assert first.keys() == {"source", "error"}
    assert second["step"] == 9
    assert re.search(f"error: .*{Path(bad).name}", result.stderr)
    assert re.search(f"warning: .*{CROSSED.name} is invalid", result.stderr)
