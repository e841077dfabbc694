"""The gallery and the table of schedules are current."""

import json
import re
import subprocess
import sys


def test_the_gallery_is_current(root, build):
    script, command = root / "tools" / "gallery.py", build / "bin" / "pipeloom"
    result = subprocess.run(
        [sys.executable, script, "--check", "--command", command], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_gallery_and_the_table_have_every_schedule(root, cli):
    listed = json.loads(cli("list", "--format", "json").stdout)["schedules"]
    names = [entry["name"] for entry in listed]
    assert re.findall(r"^## (.*)", (root / "docs/gallery.md").read_text(), re.MULTILINE) == names
    page = (root / "docs/schedules.md").read_text("utf-8")
    rows = re.findall(r"^\| `([\w-]+)` \|.*\|.*\|.*\|.*\|$", page, re.MULTILINE)
    assert [name for name in rows if name.islower()] == names
