"""Drives the HTML page in headless Chromium, with the mouse and the keyboard."""

import json
import os
import shutil
from pathlib import Path

import pytest
from browser import Browser

DATA = Path(__file__).parent / "data"
BLUE, ORANGE = [0x77, 0xAA, 0xDD], [0xEE, 0x88, 0x66]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    names = "chromium", "chromium-browser", "google-chrome"
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no Chromium is on the PATH")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


class Page:
    def __init__(self, browser):
        self.browser = browser

    def text(self, name):
        return self.browser.evaluate(f"document.getElementById('{name}').textContent")

    def point(self, rank, time, layer=0):
        """Returns the window's coordinates of a moment in a lane, clear of any label."""
        return self.browser.evaluate(f"""(() => {{
            const box = canvas.getBoundingClientRect();
            const lane = timeline.lanesOf.get(timeline.layers[{layer}])[{rank}];
            return [box.x + timeline.x({time}), box.y + timeline.top(lane) + 3];
        }})()""")

    def colour(self, *place):
        x, y = self.point(*place)
        return self.browser.evaluate(f"""(() => {{
            const box = canvas.getBoundingClientRect();
            // Chromium warns about reading one canvas again and again.
            const copy = new OffscreenCanvas(1, 1).getContext("2d");
            copy.drawImage(canvas, Math.round(box.x - {x}), Math.round(box.y - {y}));
            return [...copy.getImageData(0, 0, 1, 1).data];
        }})()""")[:3]

    def hover(self, *place):
        self.browser.mouse("mouseMoved", *self.point(*place))
        return self.text("tip")

    def click(self, *place):
        self.browser.click(*self.point(*place))
        return self.text("answer")

    def press(self, selector):
        box = self.browser.evaluate(
            f"document.querySelector('{selector}').getBoundingClientRect().toJSON()"
        )
        self.browser.click(box["x"] + 5, box["y"] + 5)

    def view(self):
        return self.browser.evaluate("[timeline.from, timeline.to]")


@pytest.fixture
def show(browser, cli, tmp_path):
    """Opens what a command writes. The page may log nothing and fetch nothing."""
    path = tmp_path / "page.html"

    def open_page(*arguments, status=0):
        cli(*arguments, "-o", path, status=status)
        browser.open(path)
        return Page(browser)

    yield open_page
    assert browser.errors() == []
    fetched = {event["request"]["url"] for event in browser.events("Network.requestWillBeSent")}
    assert fetched <= {path.as_uri(), "data:,"}


def test_details_gaps_and_microbatches(show):
    page = show("print", "1f1b:p=4,m=8", "--comms")
    assert (page.colour(0, 0.5), page.colour(0, 11)) == (BLUE, ORANGE)
    assert page.hover(1, 8.5).splitlines() == [
        "1B0: backward of stage 1, microbatch 0",
        "rank 1, 8 to 10, takes 2",
        "needs 2B0 on rank 2",
        "then issues 1SEND_B0->0",
        "memory 3",
    ]
    assert page.click(0, 7) == (
        "Rank 0 is idle for 6, from 4 to 10: "
        "0B0 waits for the gradient from 1B0 on rank 1, which ends at 10."
    )
    assert "it has finished" in page.click(3, 30)
    assert page.click(0, 1.5) == "Microbatch 1 is in flight from 1 to 15."
    assert page.colour(0, 14) == ORANGE != page.colour(0, 11)


@pytest.mark.parametrize("source", ["1f1b:p=4,m=8", "zb-v:p=4,m=8", "dualpipe-v:p=4,m=8"])
def test_the_critical_path_spans_the_step(show, browser, cli, tmp_path, source):
    (tmp_path / "costs.json").write_text('{"forward": 1.3, "backward_weight": 0.7, "comm": 0.25}')
    arguments = source, "--costs", "costs.json"
    page = show("print", *arguments)
    page.press("#critical")
    assert "The critical path has" in page.text("answer")
    path = browser.evaluate("""[...timeline.emphasis].flatMap(([layer, {cells}]) =>
        cells.map((cell) => [layer.rank[cell], layer.start[cell], layer.end[cell]]))""")
    time, last_rank = 0, 0
    for rank, start, end in path:
        assert start == pytest.approx(time + (0.25 if rank != last_rank else 0))
        time, last_rank = end, rank
    [figures] = json.loads(cli("simulate", *arguments, "--format", "json").stdout)["results"]
    assert time == pytest.approx(figures["step"])


def test_zoom_and_pan_at_64_ranks(show, browser):
    page = show("print", "1f1b:p=64,m=1024")
    assert page.view() == [0, 3261]
    assert page.colour(0, 30) == BLUE
    x, y = page.point(0, 1000.5)
    browser.mouse("mouseWheel", x, y, deltaX=0, deltaY=-2200)
    start, end = page.view()
    assert end - start < 50
    assert page.point(0, 1000.5)[0] == pytest.approx(x, abs=100)
    browser.mouse("mousePressed", 600, y, button="left")
    browser.mouse("mouseMoved", 300, y, button="left")
    browser.mouse("mouseReleased", 300, y, button="left")
    assert page.view()[0] > start + 5
    browser.call("Input.dispatchKeyEvent", type="keyDown", key="0")
    assert page.view() == [0, 3261]

    page.press("#tall")
    assert page.point(63, 100)[1] > 800
    for _ in range(20):
        browser.call("Input.dispatchKeyEvent", type="keyDown", key="ArrowDown")
    browser.settle()
    assert "rank 63" in page.hover(63, 1000)


def test_a_measured_trace_lies_against_the_prediction(show, cli, tmp_path):
    # A run in which everything took twice as long, and each message 3 ms.
    (tmp_path / "slow.json").write_text(
        '{"forward": 2, "backward_input": 2, "backward_weight": 2, "comm": 3}'
    )
    for rank in 0, 1:
        name = f"{rank}.trace.json"
        cli("print", "1f1b:p=2,m=1", "--costs", "slow.json", "--ranks", rank, "-o", name)
    page = show("print", "1f1b:p=2,m=1", "--trace", "0.trace.json", "1.trace.json")
    assert "measured: step 18 ms, against 12 ms predicted" in page.text("figures")
    assert page.hover(1, 3, 1).splitlines()[1:3] == [
        "predicted: 1F0 on rank 1, 2 ms to 4 ms, takes 2 ms",
        "measured: 1F0 on rank 1, 5 ms to 7 ms, takes 2 ms",
    ]
    assert "ends at 11 ms, and the gradient takes 3 ms to arrive" in page.click(0, 3, 1)


def test_a_diff_shows_both_sides(show, tmp_path):
    (tmp_path / "a.csv").write_text("0F0,0F1,0F2,0B0,0B1,0B2")
    (tmp_path / "b.csv").write_text("0F0,0F1,0B0,0B1,0F2,0B2")
    page = show("diff", "a.csv", "b.csv", status=1)
    assert page.colour(0, 2.5, 0) == page.colour(0, 6.5, 1) == BLUE != page.colour(0, 0.5, 0)
    assert "after: 0F2 on rank 0, 6 to 7" in page.hover(0, 2.5, 0)
    assert page.text("changes") == "rank 0: moved 0F2 from after 0F1 to after 0B1: memory -1"
    page.press("#changes button")
    assert page.browser.evaluate("timeline.outlined.map(([l, c]) => l.start[c])") == [2, 6]


def test_a_diff_of_other_sizes(show):
    page = show("diff", "1f1b:p=2,m=2", "dualpipe-v:p=3,m=6", "--comms", status=1)
    for control in "#memory", "#messages", "#critical":
        page.press(control)
    assert "ranks: 2 -> 3" in page.text("summary")
    assert "after: 2F0 on rank 2" in page.hover(2, 0.8, 1)


@pytest.mark.parametrize("name", ["crossed_sends.csv", "compute_cycle.csv"])
def test_a_deadlock_is_marked(show, browser, name):
    page = show("print", DATA / name)
    assert page.text("faults").startswith("deadlock: ")
    red = browser.evaluate("""new Uint32Array(
        timeline.context.getImageData(0, 0, canvas.width, canvas.height).data.buffer,
    ).filter((pixel) => pixel === 0xff1c15c4).length""")
    assert red > 2000
    page.press("#critical")


def test_a_low_window_holds_every_lane_and_the_cycle(show, browser, tmp_path):
    show("print", DATA / "crossed_sends.csv")
    browser.open(tmp_path / "page.html", height=420)
    assert browser.evaluate("timeline.height") <= browser.evaluate("canvas.clientHeight")


def test_a_name_stays_text(show, browser, tmp_path):
    name = "</script><script>console.log(1)</script></title><!-- <b>\"x\" 'y' {{data}}\nnext"
    named = json.loads((DATA / "skip.json").read_text()) | {"name": name}
    (tmp_path / "s.json").write_text(json.dumps(named))
    page = show("print", "s.json")
    assert page.text("title") == browser.evaluate("document.title") == name.replace("\n", "\ufffd")
    assert "needs 1F0 on rank 1, 0F0 on rank 0" in page.hover(2, 2.5)


def test_a_file_name_stays_text_in_a_diff(show, tmp_path):
    name = "\"'\n</script>.csv"
    (tmp_path / name).parent.mkdir()
    (tmp_path / name).write_text("0F0")
    assert "</script>.csv" in show("diff", name, name).text("title")
