"""The gallery is current, and pages show what their commands print."""

import json
import os
import re
import subprocess
import sys

import pytest


def test_the_gallery_is_current(root, build):
    script, command = root / "tools" / "gallery.py", build / "bin" / "pipeloom"
    result = subprocess.run(
        [sys.executable, script, "--check", "--command", command], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_gallery_has_every_schedule(root, cli):
    listed = json.loads(cli("list", "--format", "json").stdout)["schedules"]
    page = (root / "docs" / "gallery.md").read_text()
    assert re.findall(r"^## (.*)", page, re.MULTILINE) == [entry["name"] for entry in listed]


@pytest.mark.parametrize("name", ["README.md", "docs/command.md"])
def test_the_commands_print_what_the_page_shows(root, build, tmp_path, name):
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1", "COLUMNS": "100"}
    env["PATH"] = f"{build / 'bin'}{os.pathsep}{env['PATH']}"
    page = (root / name).read_text()
    blocks = re.findall(r"^```console\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert blocks
    for block in blocks:
        for step in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, shown = step.split("\n", 1)
            result = subprocess.run(
                ["bash", "-o", "pipefail", "-c", command],
                cwd=tmp_path,
                env=env,
                capture_output=True,
                text=True,
            )
            differs = command.startswith("pipeloom diff")
            assert (result.returncode, result.stderr) == (differs, ""), command
            assert result.stdout == shown, command
