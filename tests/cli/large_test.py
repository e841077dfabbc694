"""Many schedules in simulate, and a large one on a terminal."""

import csv
import fcntl
import io
import json
import os
import pty
import re
import struct
import subprocess
import termios
from xml.etree import ElementTree

import pytest

LARGE = "zb-v:p=32,m=256"


@pytest.fixture
def screen(build, tmp_path):
    """Prints on a terminal, checks that it fits, and returns the text without its colours."""

    def run(*arguments, size=(50, 120)):
        ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))
        env = {k: v for k, v in os.environ.items() if k not in ("LINES", "COLUMNS", "NO_COLOR")}
        command = [build / "bin/pipeloom", "print", *arguments]
        with subprocess.Popen(command, stdout=theirs, env=env, cwd=tmp_path) as process:
            os.close(theirs)
            data = b""
            try:
                while chunk := os.read(ours, 1 << 16):
                    data += chunk
            except OSError:
                os.close(ours)
        assert process.returncode == 0
        lines = re.sub(r"\x1b\[[\d;]*m", "", data.decode()).splitlines()
        assert len(lines) < size[0] and max(map(len, lines)) <= size[1]
        return "\n".join(lines)

    return run


@pytest.mark.parametrize("size", [(50, 120), (24, 80)])
@pytest.mark.parametrize(
    "source", [[LARGE], ["dualpipe-v:p=200,m=400"], ["1f1b:p=8,m=64", "--comms"]]
)
def test_an_overview_fits_and_so_does_what_it_suggests(screen, source, size):
    text = " ".join(screen(*source, size=size).split())
    flags = re.search(r"This is an overview. For the actions, add (.*?);", text)[1].split()
    closer = screen(*source, *flags, size=size)
    assert "overview" not in closer and "0F0" in closer
    assert "microbatch 3 is in flight" in screen(*source, "--follow=3", size=size)


def test_what_fits_and_what_is_piped_stay_whole(cli, screen):
    assert "1B3" in screen("1f1b:p=2,m=4")
    assert "overview" in screen(LARGE, size=(12, 40))
    assert "63W255" in cli("print", LARGE, env={"LINES": "50"}).stdout
    assert screen(LARGE, "--microbatches=7") == screen(LARGE, "--follow=7")
    assert re.search(r"^ +1 +1 +4 +5$", cli("print", "1f1b:p=2,m=2", "--follow=1").stdout, re.M)


def test_an_overview_shows_the_fault(cli, screen, tmp_path):
    text = (
        cli("print", LARGE, "--format=csv")
        .stdout.replace("9F100,", "")
        .replace("9W200", "9W200,9F100")
    )
    (tmp_path / "s.csv").write_text(text)
    shown = screen("s.csv")
    assert re.search("^rank 9 .*!", shown, re.M) and "9F100" in shown


@pytest.mark.parametrize("format", ["text", "dot", "perfetto"])
def test_a_window_of_time(cli, format):
    text = cli("print", "1f1b:p=2,m=8", "--comms", "--time=7-10", "--format", format).stdout
    assert set(re.findall(r"\b\d[FB]\d", text)) == {"0B1", "0F3", "1F2", "1B2"}
    assert "SEND_F7" not in text


@pytest.mark.parametrize(
    "flag", ["--time=5", "--time=9-3", "--time=a-", "--time=99-", "--time=nan-"]
)
def test_a_bad_window(cli, flag):
    assert "time" in cli("print", "1f1b:p=2,m=2", flag, status=2).stderr


def test_all_at_a_range_of_sizes_is_sorted_by_step(cli):
    rows = list(
        csv.DictReader(io.StringIO(cli("simulate", "all:p=4,m=7..9", "--format=csv").stdout))
    )
    names = [each["name"] for each in json.loads(cli("list", "--format=json").stdout)["schedules"]]
    assert {f"{name}:p=4,m=8" for name in names} <= {row["source"] for row in rows}
    assert "1f1b" not in cli("simulate", "all:p=4,m=8,v=2").stdout
    steps = [float(row["step"]) for row in rows]
    assert steps == sorted(steps)
    (row,) = [row for row in rows if row["source"] == "zb-v:p=4,m=8"]
    assert (row["step"], row["peak_memory"], row["stages"], row["stage_share"]) == (
        "25.5",
        "4",
        "8",
        "0.5",
    )
    result = cli("simulate", "zb-v:p=2..3,m=6,v=1..2")
    assert result.stdout.count("\nzb-v:p") == 2 and "2 sizes are left out" in result.stderr


def test_the_picture_has_a_mark_for_each(cli, tmp_path):
    (tmp_path / "<a&b>.csv").write_text("0F0,0B0\n1F0,1B0\n")
    cli("simulate", "gpipe:p=2,m=1..3", "<a&b>.csv", "-o", "s.svg")
    marks = {
        path[0].text: [float(each) for each in re.match(r"M(\S+) ([\d.]+)", path.get("d")).groups()]
        for path in ElementTree.parse(tmp_path / "s.svg").iterfind(".//{*}path[{*}title]")
        if "step" in path[0].text
    }
    assert len(marks) == 4 and any(title.startswith("<a&b>.csv: step 6") for title in marks)
    xs, ys = zip(
        *(place for title, place in sorted(marks.items()) if "gpipe" in title), strict=True
    )
    assert xs[0] < xs[1] < xs[2] and ys[0] > ys[1] > ys[2]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("all:p=4", "needs both p and m"),
        ("1f1b:p=4,m=9..8", "falls"),
        ("1f1b:p=4,m=8..", "not a whole number"),
        ("all:p=1..99,m=1..9999", "over 20000"),
        ("zb-z:p=4,m=8..9", "zb-v"),
        ("zb-v:p=4,m=8,v=3..4", "zb-v"),
    ],
)
def test_a_bad_range(cli, source, message):
    assert message in cli("simulate", source, status=2).stderr
