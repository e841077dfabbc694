"""The README and docs/ point at things that exist, and hold no sample that no test runs."""

import re
import textwrap
from functools import cache

import pytest
from docs.manual import PAGES, ROOT, Block

from docs import manual


def anchors(page):
    headings = re.findall(r"^#+ (.*)", manual.prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", manual.prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {link}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {link}"


def test_every_source_file_that_is_named_exists():
    files = [path.as_posix() for path in manual.source_files()]
    spans = {span for page in PAGES for span in manual.code_spans(page)}
    named = {span for span in spans if re.fullmatch(r"(?!torch/)[a-z_\d/]+\.(h|cc)", span)}
    assert named
    assert [name for name in named if not any(f.endswith(f"/{name}") for f in files)] == []


def test_the_readme_lists_every_page():
    readme = manual.prose(PAGES[0])
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def unindented(text):
    return "\n" + re.sub(r"^ +", "", text.strip(), flags=re.MULTILINE) + "\n"


@cache
def compiled_sources():
    """The examples, the C++ tests, and the headers that those tests include."""
    paths = [*ROOT.glob("examples/**/*.cc"), *ROOT.glob("tests/*/*_test.cc")]
    texts = [path.read_text("utf-8") for path in paths]
    headers = set(re.findall(r'#include "(tests/.*)"', "".join(texts)))
    return [unindented(text) for text in texts + [(ROOT / h).read_text("utf-8") for h in headers]]


@cache
def fetched_names():
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/*/*_test.py"))
    return set(re.findall(r"manual\.sample\(.([\w-]+).\)", tests))


def is_tested(block: Block, later: list[Block]) -> bool:
    match block.language, list(block.tags):
        case "cpp" | "text", []:
            parts = [unindented(part) for part in block.text.split("\n\n")]
            return any(all(part in source for part in parts) for source in compiled_sources())
        case ("sh" | "console", []) | ("sh", ["slow"]) | ("text", ["diagram"]):
            return True
        case _, ["name"]:
            return block.tags["name"] in fetched_names()
        case _, ["file"]:
            use = rf"\s{re.escape(block.tags['file'])}\b"
            return any(each.runs_with_its_page and re.search(use, each.text) for each in later)
    return block.needs_gpu


def untested(blocks):
    return [block.place for i, block in enumerate(blocks) if not is_tested(block, blocks[i + 1 :])]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_is_run_or_needs_a_gpu(page):
    assert untested(manual.blocks(page)) == [], "docs/testing.md says how a sample is tested"
    assert not re.search(r"```|~~~|<pre|\n\n(    |\t)", manual.prose(page)), "a stray block"


@pytest.mark.parametrize(
    "page",
    [
        "```\npipeloom list\n```",
        "~~~bash\npipeloom list\n~~~",
        textwrap.indent("```python\nimport pipeloom\n```", "  "),
        "```python name=fetched-by-no-test\nimport pipeloom\n```",
        "```sh skip\npipeloom list\n```",
        "```cpp\nint in_no_source_file;\n```",
        "```text\nnothing prints this\n```",
        "```json file=a.json\n{}\n```\n```sh\npipeloom print b.json\n```",
        "```json file=a.json\n{}\n```\n```sh\n# Needs a GPU.\ntrain_gpt --costs a.json\n```",
    ],
)
def test_a_sample_that_nothing_runs_is_found(page):
    assert untested(manual.parse_blocks("page", page)) == ["page:1"]


def test_each_name_that_a_test_fetches_marks_one_block():
    names = [block.tags["name"] for block in manual.blocks() if "name" in block.tags]
    assert sorted(names) == sorted(fetched_names())


def test_an_ellipsis_stays_within_its_line():
    assert manual.shows("took … s.\n", "took 1.5 s.\n")
    assert not manual.shows("took … s.\n", "took 1.5\n s.\n")
    assert not manual.shows("took … s.\n", "took 1.5 s!\n")
