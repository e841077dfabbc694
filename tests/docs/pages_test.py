"""Follows each page from top to bottom in a folder of its own, as a reader would."""

import re

import pytest

from docs import manual

FOLLOWED = [p for p in manual.PAGES if any(b.runs_with_its_page for b in manual.blocks(p))]


def run_console(shell, block):
    before, *steps = re.split(r"^\$ ", block.text, flags=re.MULTILINE)
    assert steps and not before, f"{block.place} does not start with a command"
    for step in steps:
        command, shown = re.split(r"(?<!\\)\n", step, maxsplit=1)
        status = re.search(r"# exits with (\d+)$", command)
        result = shell(command, status=int(status[1]) if status else 0)
        # Progress goes to standard error too, and is not shown.
        complaints = re.findall(r"^pipeloom: .*\n", result.stderr, re.MULTILINE)
        output = result.stdout + (result.stderr if status else "".join(complaints))
        if not manual.shows(shown, output):
            assert output == shown, f"{block.place}: {command}"


@pytest.mark.parametrize("page", FOLLOWED, ids=lambda page: page.name)
def test_the_samples_run_and_print_what_is_shown(page, shell, build, cache, tmp_path):
    for block in manual.blocks(page):
        if "file" in block.tags:
            if block.language == "python" and cache["PIPELOOM_PYTHON"] != "ON":
                pytest.skip("the rest needs the Python package")
            (tmp_path / block.tags["file"]).write_text(block.text, "utf-8")
        if not block.runs_with_its_page:
            continue
        if re.search("train_gpt|torchrun", block.text) and not (build / "bin/train_gpt").exists():
            pytest.skip("the rest needs the executor and the examples")
        if block.language == "console":
            run_console(shell, block)
        else:
            shell(block.text)
