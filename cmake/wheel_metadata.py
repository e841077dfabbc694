"""Names in a wheel's metadata the PyTorch that its executor is built against."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    """It is an extra, since all but the executor works without PyTorch."""
    wanted = []
    # As in PipeloomTorch.cmake, -E shows the packages that pip hides from a build.
    for flags in ([], ["-E"]) if os.environ.get("PIPELOOM_EXECUTOR") != "OFF" else ():
        command = [sys.executable, *flags, str(Path(__file__).with_name("locate_torch.py"))]
        if facts := subprocess.run(command, capture_output=True, text=True).stdout:
            wanted = [f"torch=={facts.split(';')[1]}"]
            break
    return {"optional-dependencies": {"torch": wanted}}
