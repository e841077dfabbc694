"""The README and docs/ point at things that exist, and quote them truly."""

import re

import pytest


@pytest.fixture
def pages(root):
    return [root / "README.md", *sorted((root / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere(pages):
    for page in pages:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {link}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {link}"


def test_the_readme_lists_every_page(pages):
    readme = pages[0].read_text()
    assert [page.name for page in pages[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_readme_shows_the_example_whole(root):
    example = (root / "examples" / "embed.cc").read_text()
    assert f"```cpp\n{example}```" in (root / "README.md").read_text()
