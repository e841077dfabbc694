"""Compiles all that includes libtorch against other releases of PyTorch, without linking.

Only each wheel's headers are kept, in .envs/. The commands are those of the present build.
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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = Path(os.environ.get("PIPELOOM_BUILD_DIR", ROOT / "build"))
RELEASES = ["2.10.0", "2.11.0", "2.12.0", "2.13.0"]
TARGETS = re.compile(r"/pipeloom_(executor|sim|python_(?!core)\w+)\.dir/(?!cmake_pch)")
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


def problems_of(entry: dict[str, str], headers: Path) -> str:
    """What the compiler says against one entry of compile_commands.json."""
    # The precompiled header holds the build's own libtorch.
    compiler, *options = shlex.split(re.sub(r" (-o|-include) \S+", "", entry["command"]))
    first = [f"-isystem{headers}", f"-isystem{headers}/torch/csrc/api/include"]
    result = subprocess.run(
        [compiler, *first, *options, "-fsyntax-only", "-MD", "-MF", "-"],
        cwd=entry["directory"],
        capture_output=True,
        text=True,
    )
    if result.returncode != 0:
        return result.stderr
    # The build's own libtorch may share a folder with other libraries, and so be found too.
    strays = [path for path in TORCH_HEADER.findall(result.stdout) if str(headers) not in path]
    return f"{entry['file']} includes {strays[0]}, which this release lacks\n" if strays else ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", default=RELEASES, metavar="VERSION")
    versions = parser.parse_args().versions
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    entries = [entry for entry in entries if TARGETS.search(entry["command"])]
    if not entries:
        sys.exit(f"{BUILD} is configured without the executor")
    failed = False
    with ThreadPoolExecutor(int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", 1))) as pool:
        for version in versions:
            try:
                headers = headers_of(version)
            except subprocess.CalledProcessError:
                sys.exit(f"pip could not download PyTorch {version}")
            problems = "".join(pool.map(problems_of, entries, [headers] * len(entries)))
            verdict = "FAILED" if problems else f"ok, {len(entries)} units"
            print(f"{problems}PyTorch {version}: {verdict}", flush=True)
            failed |= bool(problems)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
