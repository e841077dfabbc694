"""Reads the samples and commands out of the README and docs/. docs/testing.md has the rules."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)(```+|~~~+)([^`\n]*)\n(.*?)^ *\2 *$", re.MULTILINE | re.DOTALL)

slow = pytest.mark.skipif(
    os.environ.get("PIPELOOM_SLOW_TESTS") != "1", reason="needs PIPELOOM_SLOW_TESTS=1"
)


@dataclass(frozen=True)
class Block:
    place: str
    language: str
    # The words after the language, such as {"file": "costs.json"} or {"slow": ""}.
    tags: dict[str, str]
    text: str

    @property
    def needs_gpu(self) -> bool:
        return re.match(r"(#|//) Needs a GPU\b", self.text) is not None

    @property
    def runs_with_its_page(self) -> bool:
        return self.language in ("sh", "console") and not self.tags and not self.needs_gpu


def parse_blocks(name: str, text: str) -> list[Block]:
    found = []
    for match in FENCE.finditer(text):
        language, *words = match[3].split() or [""]
        line = text.count("\n", 0, match.start()) + 1
        tags = dict(word.partition("=")[::2] for word in words)
        found.append(Block(f"{name}:{line}", language, tags, match[4]))
    return found


def blocks(*pages: Path) -> list[Block]:
    """Those of `pages`, or of the whole manual."""
    return [b for page in pages or PAGES for b in parse_blocks(page.name, page.read_text("utf-8"))]


def sample(name: str) -> str:
    """The text of the block that is tagged name=NAME."""
    (block,) = [block for block in blocks() if block.tags.get("name") == name]
    return block.text


def prose(page: Path) -> str:
    return FENCE.sub("", page.read_text("utf-8"))


def code_spans(page: Path) -> list[str]:
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def shell_lines(script: str) -> list[str]:
    """A script's commands, each on one line and without its comment."""
    lines = re.sub(r"(^|\s)#.*", "", script).replace("\\\n", " ").splitlines()
    return [" ".join(line.split()) for line in lines if line.strip()]


def split_command(command: str) -> tuple[list[str], list[str]]:
    """The names of the variables that a command sets, and its words."""
    words = shlex.split(command)
    variables = []
    while words and re.match(r"\w+=", words[0]):
        variables.append(words.pop(0).partition("=")[0])
    return variables, words


def shows(shown: str, output: str) -> bool:
    """Whether `output` is `shown`, where an ellipsis with its padding is any part of a line."""
    parts = re.split(" *… *", shown)
    return re.fullmatch(".+".join(map(re.escape, parts)), output) is not None


def source_files() -> list[Path]:
    """All that is in the folders which the build reads."""
    folders = [each.parent for each in ROOT.glob("*/CMakeLists.txt")]
    return [path for folder in folders for path in folder.rglob("*") if path.is_file()]
