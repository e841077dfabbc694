"""What the text, DOT, SVG and Perfetto pictures show."""

import csv
import io
import itertools
import json
import math
import os
import random
import re
import shutil
import subprocess
from collections import Counter, defaultdict
from pathlib import Path
from xml.etree import ElementTree

import pytest

DATA = Path(__file__).parent / "data"
CROSSED, CYCLE, SKIP = DATA / "crossed_sends.csv", DATA / "compute_cycle.csv", DATA / "skip.json"
SCHEDULES = ["1f1b:p=4,m=8", "zb-v:p=4,m=8", "dualpipe-v:p=4,m=8"]
SVG = "{http://www.w3.org/2000/svg}"
LABEL = re.compile(r"\(\d+F\d+;\d+[BI]\d+\)|\d+[A-Z_]+\d*")


def rows_of(cli, *arguments):
    text = cli("print", *arguments, "--format", "csv").stdout
    rows = csv.reader(io.StringIO(text))
    return [[cell.removesuffix("OVERLAP_F_B") for cell in row if cell] for row in rows]


def read_timeline(text):
    """Reads each rank's actions back: a column's notes from the top, then its compute."""
    found = defaultdict(list)
    for band, block in enumerate(text.split("\n\n")):
        if not block.startswith("time"):
            continue
        for line in block.splitlines()[1:]:
            if heading := re.match(r"rank (\d+)", line):
                rank, depth = int(heading[1]), 0
            for match in LABEL.finditer(line):
                found[rank].append((band, match.start(), depth or math.inf, match[0]))
            depth += 1
    return [[label for *_, label in sorted(found[rank])] for rank in sorted(found)]


def render(dot, form):
    if shutil.which("dot") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Graphviz is not on the PATH")
    result = subprocess.run(["dot", f"-T{form}"], input=dot, capture_output=True, encoding="utf-8")
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def texts_of(svg):
    return ["".join(text.itertext()) for text in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def test_text_is_to_scale(cli):
    assert cli("print", "1f1b:p=2,m=2").stdout == (
        "1f1b:p=2,m=2  2 ranks, 2 stages, 2 microbatches\n"
        "\n"
        "time    0       2       4       6           9\n"
        "rank 0  0F0 0F1 ....... 0B0==== ... 0B1====\n"
        "rank 1  ... 1F0 1B0==== 1F1 1B1==== .......\n"
        "\n"
        "cells: stage, kind, microbatch   F forward   B backward   . idle\n"
        "step 9, span 9, bubble 33.3%, peak memory 2 (by rank: 2 1)\n"
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("PIPELOOM_SEEDS", 60))))
def test_text_fits_and_loses_no_action(cli, tmp_path, seed):
    rng = random.Random(seed)
    source = rng.choice(["1f1b", "zb-v", "dualpipe-v", "interleaved", "inference"])
    source += f":p={rng.choice([1, 2, 3, 6])},m=12"
    keys = "forward", "backward_input", "backward_weight", "comm"
    costs = {key: rng.choice([0, 1e-4, 0.6, 1, 1, 18.1, 1e6]) for key in keys}
    (tmp_path / "costs.json").write_text(json.dumps(costs))
    arguments = [source, "--costs", "costs.json", *rng.choice([[], ["--comms"]])]
    width = rng.randrange(40, 200)
    text = cli("print", *arguments, env={"COLUMNS": str(width)}).stdout
    assert max(map(len, text.splitlines())) <= width
    assert read_timeline(text) == rows_of(cli, *arguments)


def test_text_names_peers_and_skips(cli):
    text = cli("print", SKIP, "--comms").stdout
    assert "skip connections 0->2" in text
    assert {"0SEND_F0->1", "0SEND_F0@2->2", "2RECV_F0@0<-0", "0RECV_B0@2<-2"} <= set(text.split())


def test_a_window_shows_only_its_ranks_and_microbatches(cli):
    source = ["zb-v:p=4,m=12", "--comms"]
    window = ["--ranks", "1,3-", "--microbatches", "5-6"]
    rows = rows_of(cli, *source)
    expected = [[cell for cell in rows[r] if re.search(r"\D[56]$", cell)] for r in (1, 3)]
    assert read_timeline(cli("print", *source, *window).stdout) == expected
    dot = cli("print", *source, *window, "--format", "dot").stdout
    labels = re.findall(r'n\d+_\d+ \[label="(\w+)', dot)
    assert labels == expected[0] + expected[1]
    svg = texts_of(cli("print", *source, *window, "--format", "svg").stdout)
    assert [t for t in svg if re.fullmatch(r"\d[FIW]\d+", t)] == [c for c in labels if "_" not in c]


def laid_out(dot):
    """Returns Graphviz's nodes, checked not to overlap, and the edges of each class."""
    graph = json.loads(render(dot, "json"))
    nodes = {node["_gvid"]: node for node in graph["objects"] if "pos" in node}
    lanes = defaultdict(list)
    for node in nodes.values():
        x, y = map(float, node["pos"].split(","))
        lanes[y].append((x, 36 * float(node["width"]), node["label"]))
    for lane in lanes.values():
        for (x, half, _), (next_x, next_half, _) in itertools.pairwise(lane):
            assert x + half < next_x - next_half
    edges = defaultdict(list)
    for edge in graph.get("edges", []):
        ends = nodes[edge["tail"]]["label"], nodes[edge["head"]]["label"]
        edges[edge.get("class")].append(ends)
    return [[label for *_, label in lanes[y]] for y in sorted(lanes, reverse=True)], edges


@pytest.mark.parametrize("source", [*SCHEDULES, CROSSED, CYCLE])
@pytest.mark.parametrize("comms", [False, True])
def test_dot_has_a_lane_for_each_rank(cli, source, comms):
    arguments = [source, "--comms"] if comms and source != CYCLE else [source]
    lanes, edges = laid_out(cli("print", *arguments, "--format", "dot").stdout)
    rows = rows_of(cli, *arguments)
    assert [lane[0] for lane in lanes] == [f"rank {rank}" for rank in range(len(rows))]
    assert [[LABEL.match(label)[0] for label in lane[1:]] for lane in lanes] == rows
    assert len(edges["message"]) == sum("SEND" in cell for row in rows for cell in row)
    for send, receive in edges["message"]:
        assert re.search(r"SEND(_\w+)", send)[1] == re.search(r"RECV(_\w+)", receive)[1]


def test_dot_of_a_plan_has_streams_and_events(cli):
    lanes, edges = laid_out(cli("lower", "zb-v:p=2,m=3", "--format", "dot").stdout)
    assert [lane[0] for lane in lanes] == [
        f"rank {rank} {stream}" for rank in (0, 1) for stream in ("compute", "comm")
    ]
    assert len(edges["message"]) == 2 * 2 * 3
    waits = sum(label.startswith("wait") for lane in lanes for label in lane)
    assert len(edges["event"]) == waits > 0
    assert all(record.replace("record", "wait") == wait for record, wait in edges["event"])


def test_svg_is_to_scale(cli, tmp_path):
    (tmp_path / "costs.json").write_text('{"forward": 2, "backward_input": 3, "comm": 1}')
    svg = cli("print", "1f1b:p=2,m=1", "--comms", "--costs", "costs.json", "--format", "svg").stdout
    root = ElementTree.fromstring(svg)
    lane = root.find(f"{SVG}rect[@class='idle']")
    left, unit = float(lane.get("x")), float(lane.get("width")) / 14

    def time(x):
        return round((float(x) - left) / unit, 1)

    cells = root.findall(f"{SVG}g/{SVG}rect")
    spans = [(time(c.get("x")), time(float(c.get("x")) + float(c.get("width")))) for c in cells]
    assert spans == [(0, 2), (10, 14), (3, 5), (5, 9)]
    arrows = [re.findall(r"[ML]([\d.]+)", p.get("d")) for p in root.find(f"{SVG}g[@class='arrow']")]
    assert sorted((time(a), time(b)) for a, b in arrows) == [(2, 3), (9, 10)]
    memory = [p.get("d") for p in root.findall(f"{SVG}path[@class='memory']")]
    steps = [[time(x) for x in re.findall(r"H([\d.]+)", path)] for path in memory]
    assert steps == [[0, 13, 14, 14], [3, 8, 9, 14]]


# Machado, Oliveira and Fernandes (2009), at full severity, on linear RGB.
COLOUR_BLINDNESS = {
    "protan": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deutan": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritan": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


@pytest.mark.parametrize("kind", COLOUR_BLINDNESS)
def test_colours_stay_apart(cli, kind):
    root = ElementTree.fromstring(cli("print", "dualpipe-v:p=2,m=4", "--format", "svg").stdout)
    legend = [rect.get("fill") for rect in root.findall(f"{SVG}rect[@width='14'][@fill]")][:4]

    def seen(colour):
        linear = [(value / 255) ** 2.2 for value in bytes.fromhex(colour[1:])]
        mixed = [sum(map(math.prod, zip(r, linear, strict=True))) for r in COLOUR_BLINDNESS[kind]]
        return [255 * max(value, 0) ** (1 / 2.2) for value in mixed]

    assert len(set(legend)) == 4
    assert min(math.dist(seen(a), seen(b)) for a, b in itertools.combinations(legend, 2)) > 30


def test_perfetto_has_spans_arrows_and_memory(cli):
    arguments = ["dualpipe-v:p=2,m=4", "--comms"]
    events = json.loads(cli("print", *arguments, "--format", "perfetto").stdout)["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    for rank, row in enumerate(rows_of(cli, *arguments)):
        names = [span["name"] for span in spans if span["args"]["rank"] == rank]
        assert Counter(name.removesuffix("OVERLAP_F_B") for name in names) == Counter(row)
    threads = defaultdict(list)
    for span in spans:
        threads[span["tid"]].append(span)
    for thread in threads.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(thread))
    starts, ends = ({e["id"]: e for e in events if e["ph"] == phase} for phase in "sf")
    assert starts.keys() == ends.keys()
    assert len(starts) == sum("SEND" in span["name"] for span in spans)
    # Perfetto takes events by time and then as they come, and needs an arrow's tail first.
    arrows = sorted((e for e in events if e["ph"] in "sf"), key=lambda e: e["ts"])
    assert all(arrows.index(starts[i]) < arrows.index(ends[i]) for i in starts)
    [figures] = json.loads(cli("simulate", arguments[0], "--format", "json").stdout)["results"]
    assert max(span["ts"] + span["dur"] for span in spans) == 1000 * figures["step"]
    for rank, peak in enumerate(figures["peak_memory"]):
        assert max(e["args"]["held"] for e in events if e.get("rank") == rank) == peak


def test_perfetto_lists_the_ranks_in_order(cli):
    """It sorts a process's threads by id, but for the one with its id, and counters by name."""
    trace = cli("print", "1f1b:p=11,m=1", "--comms", "--format", "perfetto").stdout
    events = json.loads(trace)["traceEvents"]
    (process,) = {event["pid"] for event in events}
    threads = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    assert process not in threads
    assert list(dict.fromkeys(threads[tid] for tid in sorted(threads))) == [
        f"rank {rank} {track}" for rank in range(11) for track in ("compute", "comm")
    ]
    counters = sorted({(event["name"], event["rank"]) for event in events if event["ph"] == "C"})
    assert [rank for _, rank in counters] == list(range(11))


@pytest.mark.parametrize(
    ("source", "cycle"),
    [
        (CROSSED, ["0SEND_F1->1", "1RECV_F1<-0", "1SEND_B0->0", "0RECV_B0<-1"]),
        (CYCLE, ["0B0", "1B0", "1F1", "0F1"]),
    ],
)
def test_every_picture_marks_the_wait_cycle(cli, source, cycle):
    marked = re.findall(r"!(\d[\w<>-]+)", cli("print", source).stdout)
    assert sorted(marked) == sorted(cycle)
    _, edges = laid_out(cli("print", source, "--format", "dot").stdout)
    assert sorted(edges["wait"]) == sorted(itertools.pairwise([*cycle, cycle[0]]))
    svg = cli("print", source, "--format", "svg").stdout
    assert {f"{i}. {label}" for i, label in enumerate(cycle, 1)} <= set(texts_of(svg))
    arrows = ElementTree.fromstring(svg).findall(f"{SVG}path[@class='wait'][@fill='none']")
    assert len(arrows) == len(cycle)
    events = json.loads(cli("print", source, "--format", "perfetto").stdout)["traceEvents"]
    assert sum(bool(re.match(r"\d\. ", event["name"])) for event in events) == len(cycle)


@pytest.mark.parametrize(
    "text",
    [
        "0F0,0B0\n1F0",
        "0F0,0F0,0B0\n1F0,1B0",
        "0B0,0F0\n1F0,1B0",
        "0F0,0B0\n2F0,2B0",
        "0F0,1B0\n1F0,0B0",
        "0F0,0SEND_F0,0B0\n1F0,1SEND_F0,1B0",
        "0RECV_F0,0F0,0SEND_B0",
        "0UNSHARD",
    ],
)
@pytest.mark.parametrize("form", ["text", "dot", "svg", "html", "perfetto"])
def test_an_invalid_schedule_still_draws(cli, text, form):
    result = cli("print", "-", "--comms", "--format", form, input=text)
    assert re.search(r"(-action|order|placement|unmatched-message): ", result.stdout)
    if form == "dot":
        laid_out(result.stdout)


NAME = "</script><!-- <b>\"x\" 'y' &amp; {{data}} \\N\nnext\x1b[31m é"


def test_a_name_stays_text(cli, tmp_path):
    named = json.loads(SKIP.read_text()) | {"name": NAME}
    (tmp_path / "s.json").write_text(json.dumps(named))
    shown = NAME.replace("\n", "\ufffd").replace("\x1b", "\ufffd")
    for command in "print", "lower":
        assert cli(command, "s.json", env={"COLUMNS": "200"}).stdout.startswith(shown)
        assert json.loads(cli(command, "s.json", "--format", "json").stdout)["name"] == shown
        drawn = texts_of(render(cli(command, "s.json", "--format", "dot").stdout, "svg"))
        assert drawn[0] == shown
    drawn = texts_of(cli("print", "s.json", "--format", "svg").stdout)
    assert drawn[0] == shown
    trace = json.loads(cli("print", "s.json", "--format", "perfetto").stdout)
    assert trace["otherData"]["name"] == shown


def test_a_file_name_stays_text(cli, tmp_path):
    name = os.fsdecode(b'<b>"a"\n\xff.csv')
    (tmp_path / name).write_text("0F0,0B0")
    shown = '<b>"a"'
    assert texts_of(cli("print", name, "--format", "svg").stdout)[0].startswith(shown)
    dot = cli("print", name, "--format", "dot").stdout
    assert texts_of(render(dot, "svg"))[0].startswith(shown)
    assert len(cli("simulate", name).stdout.splitlines()) == 2
    [result] = json.loads(cli("simulate", name, "--format", "json").stdout)["results"]
    assert result["source"] == '<b>"a"\n\ufffd.csv'
    assert cli("diff", name, SKIP, status=1).stdout.splitlines()[1].startswith("+++")
    diff = json.loads(cli("diff", name, SKIP, "--format", "json", status=1).stdout)
    assert diff["before"]["source"].startswith(shown)
