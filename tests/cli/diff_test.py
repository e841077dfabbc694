"""diff: its reports, its exit statuses, and its life as git's driver."""

import json
import os
import subprocess
from pathlib import Path

import pytest

DATA = Path(__file__).parent.parent / "viz" / "data"
CROSSED, SKIP = DATA / "crossed_sends.csv", DATA / "skip.json"


def report(cli, *arguments, status=1):
    return json.loads(cli("diff", *arguments, "--format", "json", status=status).stdout)


def test_format_and_idle_cells_make_no_difference(cli, tmp_path):
    source = "dualpipe-v:p=2,m=4"
    cli("print", source, "-o", "s.pb")
    text = cli("print", source, "--format", "csv").stdout
    (tmp_path / "s.csv").write_text(text.replace(",", ",,,"))
    assert cli("diff", "s.pb", "s.csv").stdout == "the schedules are equal\n"
    assert report(cli, source, "s.csv", "--comms", status=0)["equal"]


def test_one_move_and_what_it_costs(cli, tmp_path):
    (tmp_path / "a.csv").write_text("0F0,0F1,0F2,0B0,0B1,0B2\n1F0,1B0,1F1,1B1,1F2,1B2")
    (tmp_path / "b.csv").write_text("0F0,0F1,0B0,0B1,0F2,0B2\n1F0,1B0,1F1,1B1,1F2,1B2")
    assert cli("diff", "a.csv", "b.csv", status=1).stdout == (
        "--- a.csv\n"
        "+++ b.csv\n"
        "rank 0\n"
        "  moved    0F2 from after 0F1 to after 0B1: step +3, memory -1\n"
        "\n"
        "1 moved\n"
        "step         12 -> 15 (+25.0%)\n"
        "span         12 -> 15 (+25.0%)\n"
        "bubble       25.0% -> 40.0%\n"
        "peak memory  3 -> 2 (-33.3%)\n"
    )
    result = report(cli, "a.csv", "b.csv")
    assert result["changes"] == [
        {
            "kind": "moved",
            "action": "0F2",
            "before": [0, 2],
            "after": [0, 4],
            "cost": 3,
            "memory_cost": -1,
        }
    ]
    assert (result["before"]["step"], result["after"]["peak_memory"]) == (12, [2, 1])


def test_the_costliest_edit_comes_first(cli, tmp_path):
    text = cli("print", "1f1b:p=4,m=8", "--format=csv").stdout
    text = (
        text.replace("0B0,0F4", "0F4,0B0").replace("2F5,2B4", "2B4,2F5").replace("0B7", "0I7,0W7")
    )
    (tmp_path / "b.csv").write_text(text)
    changes = report(cli, "1f1b:p=4,m=8", "b.csv")["changes"]
    assert [(each["after"][0], each["cost"]) for each in changes] == [(2, 3), (0, 0), (0, 0)]
    assert changes[1]["memory_cost"] == 1
    assert len(report(cli, "1f1b:p=4,m=8", "b.csv", "--ranks=0")["changes"]) == 2
    for name, source in ("a", "1f1b:p=4,m=8"), ("b", "b.csv"):
        cli("print", source, "--comms", "-o", f"{name}.json")
    assert len(report(cli, "a.json", "b.json")["changes"]) > 3
    assert report(cli, "a.json", "b.json", "--no-comms")["changes"] == changes


def test_splits_sizes_and_placement(cli):
    counts = report(cli, "1f1b:p=4,m=8", "zb-h1:p=4,m=8")["counts"]
    assert {kind: count for kind, count in counts.items() if count} == {"split": 32}
    assert report(cli, "zb-h1:p=4,m=8", "1f1b:p=4,m=8")["counts"]["fused"] == 32
    longer = cli("diff", "gpipe:p=2,m=2", "gpipe:p=2,m=3", status=1).stdout
    assert "microbatches: 2 -> 3" in longer and "\n4 added\n" in longer
    assert report(cli, "interleaved-zb:p=2,m=4,v=2", "zb-v:p=2,m=4")["placement"] == [
        {"stage": 2, "before": 0, "after": 1},
        {"stage": 3, "before": 1, "after": 0},
    ]
    skip = cli("diff", "1f1b:p=3,m=1", SKIP, status=1).stdout
    assert "skip connections: none -> (0 feeds 2)" in skip


def test_messages_count_when_both_hold_them(cli):
    cli("print", CROSSED, "--reorder", "-o", "mended.csv")
    text = cli("diff", "mended.csv", CROSSED, status=1).stdout
    assert "moved" in text and "the second is invalid" in text
    assert "only the second holds messages" in cli("diff", "1f1b:p=2,m=2", CROSSED).stdout
    cli("diff", "1f1b:p=2,m=2", CROSSED, "--comms", status=1)
    cli("diff", "1f1b:p=2,m=2", "mended.csv", "--comms")


def test_a_long_list_is_cut_and_says_so(cli):
    pair = "1f1b:p=4,m=64", "zb-h1:p=4,m=64"
    text = cli("diff", *pair, status=1).stdout
    assert text.count("  split") == 200 and "and 56 more" in text
    assert cli("diff", *pair, "--max-changes", "0", status=1).stdout.count("  split") == 256
    assert len(report(cli, *pair)["changes"]) == 256


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([SKIP], "two schedules"),
        ([SKIP] * 7, "two schedules"),
        ([SKIP, "missing.csv"], "missing.csv"),
        (["-", "-"], "standard input"),
    ],
)
def test_bad_usage(cli, arguments, message):
    assert message in cli("diff", *arguments, status=2).stderr


def test_as_a_git_driver(build, tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    env["PATH"] = f"{build / 'bin'}{os.pathsep}{env['PATH']}"

    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=tmp_path, env=env, text=True)

    def stage(files):
        for path in tmp_path.glob("*.csv"):
            path.unlink()
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        git("add", "--all")
        return git("write-tree").strip()

    git("init", "--quiet")
    git("config", "diff.pipeloom.command", "pipeloom diff --git --")
    (tmp_path / ".gitattributes").write_text("*.csv diff=pipeloom\n")
    long = ",".join(f"0F{i}" for i in range(50)) + "\n" + ",".join(f"1F{i}" for i in range(50))
    old = {"-a.csv": "0F0,0B0", "bad.csv": "0F0,0F1", "gone.csv": "0F0", "old.csv": long}
    new = {"-a.csv": "0F0,0I0,0W0", "bad.csv": "0F0,0Q1", "new.csv": "0F0,0F1,0F2"}
    old |= {"data.csv": "name,age\nx,1\n", "note.csv": "# fast\n0F0,0B0 # one, two\n"}
    new |= {"data.csv": "name,age\nx,2\n", "note.csv": "# slow\n0F0,,0B0 # one, two\n"}
    text = git("diff", stage(old), stage(new | {"renamed.csv": long + ",,"}))
    assert "--- a/-a.csv\n+++ b/-a.csv\nrank 0\n  split    0B0" in text
    assert "cannot compare bad.csv" in text
    assert "--- a/data.csv\n+++ b/data.csv\n@@ -1,2 +1,2 @@\n name,age\n-x,1\n+x,2\n" in text
    assert "the schedules are equal\ncomments\n  - # fast\n  + # slow\ndiff" in text
    assert "deleted a/gone.csv" in text
    assert "added b/new.csv" in text and "0F0 0F1 0F2" in text
    assert "a/old.csv b/renamed.csv\nthe schedules are equal" in text
