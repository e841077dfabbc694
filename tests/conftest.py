import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def build():
    return Path(os.environ.get("PIPELOOM_BUILD_DIR", ROOT / "build"))


@pytest.fixture(scope="session")
def cache(build):
    """The build's CMake variables."""
    return dict(re.findall(r"^(\w+):\w+=(.*)$", (build / "CMakeCache.txt").read_text(), re.M))


@pytest.fixture(scope="session")
def reference_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the reference data is not beside the checkout")
    return folder


@pytest.fixture(scope="session")
def pytorch_files(build):
    """The schedules that tests/pytorch_schedules.py had the installed PyTorch write."""
    if not (build / "tests/pytorch").is_dir():
        pytest.skip("the build has no PyTorch")
    return build / "tests/pytorch"


@pytest.fixture
def cli(build, tmp_path):
    """Runs the command in tmp_path, and checks its exit status."""

    def run(*arguments, status=0, env=(), **options):
        inherited = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "NO_COLOR")}
        result = subprocess.run(
            [build / "bin" / "pipeloom", *map(str, arguments)],
            **{
                "stdout": subprocess.PIPE,
                "encoding": "utf-8",
                "timeout": 120,
                "cwd": tmp_path,
                **options,
            },
            stderr=subprocess.PIPE,
            env=inherited | dict(env),
        )
        assert result.returncode == status, result.stderr
        return result

    return run
