"""The shell samples of the pages on schedules and tuning run as they stand."""

import re
import subprocess

import pytest


@pytest.mark.parametrize(("page", "outputs"), [("schedules.md", 0), ("tuning.md", 1)])
def test_the_samples_run_and_print_what_is_shown(root, build, tmp_path, page, outputs):
    (tmp_path / "build").symlink_to(build.resolve())
    (tmp_path / "examples").symlink_to(root / "examples")
    text = (root / "docs" / page).read_text()
    # A plain block right after a sample is its output.
    samples = re.findall(
        r"^```sh\n(.*?)^```\n(?:\n```\n(.*?)^```)?", text, re.MULTILINE | re.DOTALL
    )
    assert samples
    assert sum(bool(shown) for _, shown in samples) == outputs
    for script, shown in samples:
        result = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", script],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == 0, script + result.stderr
        if shown:
            assert result.stdout == shown, script
