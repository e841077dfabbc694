"""Compiles against other releases of PyTorch, or the distribution's Abseil, without linking.

Only their headers are kept, in .envs/. The commands are those of the present build.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("PIPELOOM_BUILD_DIR", ROOT / "build"))
RELEASES = ["2.10.0", "2.11.0", "2.12.0", "2.13.0"]
TARGETS = re.compile(r"/pipeloom_(executor|pipeline|sim|python_(?!core)\w+)\.dir/(?!cmake_pch)")
# The source, the object, the build's own precompiled header, and how each target is optimised.
LEFT_OUT = re.compile(r" (-c|-o|-include) \S+| -O\w| -munroll\S+| -fexpensive\S+")
PRECOMPILED = ["ATen/ATen.h", "torch/csrc/autograd/engine.h", "absl/status/statusor.h"]
# The build's protobuf needs the build's Abseil. The tests would double the time.
NOT_FOR_ABSEIL = re.compile(r"/pipeloom_ir\.dir/.*(_hot_|\.pb\.)| -o tests/|cmake_pch\.hxx\.cxx")
JOBS = int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", 1))
TORCH_HEADER = re.compile(r"\S*/include/(?:ATen|c10|torch)/\S+")


def headers_of(version: str) -> Path:
    folder = ROOT.joinpath(".envs").resolve() / f"headers{version}"
    if not folder.is_dir():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            subprocess.run([*pip, "--dest", scratch, f"torch=={version}"], check=True)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                names = [name for name in wheel.namelist() if name.startswith("torch/include/")]
                wheel.extractall(scratch, names)
            Path(scratch, "torch").rename(folder)
    return folder / "include"


def problems_of(command: list[str], headers: Path) -> str:
    """Runs the compiler with `headers` first in its search, and returns its complaints."""
    first = [f"-isystem{headers}", f"-isystem{headers}/torch/csrc/api/include"]
    command = [command[0], *first, *command[1:], "-MD", "-MF-"]
    result = subprocess.run(command, cwd=BUILD, capture_output=True, text=True)
    if result.returncode != 0:
        return result.stderr
    # The build's own libtorch may share a folder with other libraries, and so be found too.
    strays = [path for path in TORCH_HEADER.findall(result.stdout) if str(headers) not in path]
    return f"{strays[0]} is included, and this release lacks it\n" if strays else ""


def check(units: dict[str, list[str]], headers: Path) -> str:
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(JOBS) as pool:
        listing = [f"-DINCLUDE={headers}", f"-DOUTPUT={headers}/saved_variables.inc"]
        subprocess.run(["cmake", *listing, "-P", ROOT / "cmake/ListSavedVariables.cmake"])
        common = f"{scratch}/common.h"
        Path(common).write_text("".join(f"#include <{name}>\n" for name in PRECOMPILED))
        # It fits every unit only if it has no target's own macros.
        plain = [word for word in next(iter(units.values())) if "-dpipeloom" not in word.lower()]
        if problems := problems_of([*plain, "-xc++-header", common, f"-o{common}.gch"], headers):
            return problems
        commands = [[*units[file], "-include", common, "-fsyntax-only", file] for file in units]
        return "".join(pool.map(problems_of, commands, [headers] * len(commands)))


def abseil_headers() -> Path:
    folder = ROOT.joinpath(".envs").resolve() / "headers-abseil"
    if not folder.is_dir():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            subprocess.run(["apt-get", "download", "-qq", "libabsl-dev"], cwd=scratch, check=True)
            subprocess.run(["dpkg", "-x", *Path(scratch).glob("*.deb"), scratch], check=True)
            Path(scratch, "usr/include").rename(folder)
    return folder


def check_abseil(units: dict[str, list[str]], headers: Path) -> str:
    def problems(file: str) -> str:
        compiler, *options = units[file]
        # An old Abseil counts on <cstdint>, and a new compiler warns of much in it.
        first = [f"-isystem{headers}", "-w", "-include", "cstdint", "-fsyntax-only"]
        command = [compiler, *first, *options, file]
        result = subprocess.run(command, cwd=BUILD, capture_output=True, text=True)
        return result.stderr if result.returncode != 0 else ""

    with ThreadPoolExecutor(JOBS) as pool:
        return "".join(pool.map(problems, units))


def units_where(is_wanted: Callable[[str], object]) -> dict[str, list[str]]:
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    return {
        entry["file"]: shlex.split(LEFT_OUT.sub("", entry["command"]))
        for entry in entries
        if is_wanted(entry["command"])
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", default=RELEASES, metavar="VERSION|abseil")
    failed = False
    for version in parser.parse_args().versions:
        is_abseil = version == "abseil"
        name = "the distribution's Abseil" if is_abseil else f"PyTorch {version}"
        units = units_where(
            (lambda c: not NOT_FOR_ABSEIL.search(c)) if is_abseil else TARGETS.search
        )
        if not units:
            sys.exit(f"{BUILD} is configured without the executor")
        try:
            headers = abseil_headers() if is_abseil else headers_of(version)
        except (subprocess.CalledProcessError, FileNotFoundError):
            sys.exit(f"{'apt-get' if is_abseil else 'pip'} could not download {name}")
        problems = (check_abseil if is_abseil else check)(units, headers)
        verdict = "FAILED" if problems else f"ok, {len(units)} units"
        print(f"{problems}{name}: {verdict}", flush=True)
        failed |= bool(problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
