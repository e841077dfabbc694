import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def shell(root, build, cache, tmp_path):
    """Runs a script as `./dev exec bash` would, in a home folder with build/ and examples/."""
    (tmp_path / "build").symlink_to(build.resolve())
    (tmp_path / "examples").symlink_to(root / "examples")
    tools = [sys.executable, cache["CMAKE_COMMAND"], cache["CMAKE_MAKE_PROGRAM"]]
    folders = [build.resolve() / "bin", *(Path(tool).parent for tool in tools), os.environ["PATH"]]
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | {
        "PATH": os.pathsep.join(map(str, folders)),
        "PYTHONPATH": str(build.resolve() / "python"),
        "CXX": cache["CMAKE_CXX_COMPILER"],
        "CMAKE_GENERATOR": cache["CMAKE_GENERATOR"],
        "HOME": str(tmp_path),
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_CONFIG_NOSYSTEM": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "COLUMNS": "100",
    }

    def run(script, status=0, program=("bash", "-e", "-o", "pipefail"), **variables):
        result = subprocess.run(
            [*program, "-c", script],
            cwd=tmp_path,
            env=env | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            timeout=600,
        )
        assert result.returncode == status, f"{script}\n{result.stdout}{result.stderr}"
        return result

    return run
