"""Runs clang-format, clang-tidy, ruff and mypy on the checkout, or on the given files."""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
# Like ccache, this is shared between checkouts: one empty file for each verdict of "clean".
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "pipeloom-lint"
INCLUDE = re.compile(rb'^#include "(.+)"', re.MULTILINE)
# GCC's precompiled headers and module scanning mean nothing to clang.
GCC_ONLY = re.compile(r" (-Winvalid-pch|-fpch-preprocess|-include \S*cmake_pch\S*|-Werror)(?= )")


def run(*command: str | Path) -> bool:
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


def checkout_files() -> list[Path]:
    listing = subprocess.check_output(
        ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT, text=True
    )
    return [ROOT / name for name in listing.split("\0") if (ROOT / name).is_file()]


def compile_flags() -> dict[Path, list[str]]:
    """Returns the flags with which the build compiles each source file."""
    flags = {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        words = shlex.split(GCC_ONLY.sub("", entry["command"]))
        flags[Path(entry["file"])] = words[1 : words.index("-o")]
    return flags


def flags_for(source: Path, flags: dict[Path, list[str]]) -> list[str]:
    """A file that this build leaves out borrows every include path and definition there is."""
    if source in flags:
        return flags[source]
    borrowed: dict[str, None] = {}
    for words in flags.values():
        joined = re.sub("-isystem\0", "-isystem", "\0".join(words)).split("\0")
        borrowed.update((word, None) for word in joined if word.startswith(("-I", "-is", "-D")))
    return ["-std=c++20", *borrowed]


@functools.cache
def tidy_version() -> bytes:
    return subprocess.check_output(["clang-tidy", "--version"])


def fingerprint(source: Path, flags: list[str]) -> str:
    """Hashes all that a clang-tidy verdict depends on, the project's own headers included."""
    digest = hashlib.sha256(" ".join(flags).replace(str(ROOT), "").encode())
    digest.update(tidy_version())
    found = [ROOT / ".clang-tidy", source]
    for path in found:
        text = path.read_bytes()
        digest.update(text)
        for name in INCLUDE.findall(text):
            for folder in (ROOT / "src", ROOT, path.parent, BUILD / "generated"):
                header = folder / name.decode()
                if header.is_file() and header not in found:
                    found.append(header)
    return digest.hexdigest()


def tidy(source: Path, flags: list[str]) -> bool:
    stamp = PASSED / fingerprint(source, flags)
    if stamp.exists():
        return True
    command = ["clang-tidy", "--quiet", str(source), "--", *flags]
    result = subprocess.run(command, cwd=BUILD, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    stamp.touch()
    return True


def tidy_all(sources: list[Path]) -> bool:
    PASSED.mkdir(parents=True, exist_ok=True)
    flags = compile_flags()
    jobs = int(os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", "1"))
    with ThreadPoolExecutor(jobs) as pool:
        return all(list(pool.map(lambda source: tidy(source, flags_for(source, flags)), sources)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fix", action="store_true", help="format the files, and check nothing")
    parser.add_argument("files", nargs="*", type=Path)
    args = parser.parse_args()
    files = [path.resolve() for path in args.files] or checkout_files()
    cpp = [path for path in files if path.suffix in (".cc", ".h")]
    python = [path for path in files if path.suffix in (".py", ".pyi")]
    typed = [path for path in python if ROOT / "tests" not in path.parents]

    results = {}
    if cpp:
        mode = ["-i"] if args.fix else ["--dry-run", "--Werror"]
        results["clang-format"] = run("clang-format", *mode, *cpp)
    if python:
        results["ruff check"] = run("ruff", "check", "-q", *(["--fix"] * args.fix), *python)
        results["ruff format"] = run(
            "ruff", "format", "-q", *(["--diff"] * (not args.fix)), *python
        )
    if typed and not args.fix:
        results["mypy"] = run("mypy", "--no-error-summary", *typed)
    if cpp and not args.fix:
        results["clang-tidy"] = tidy_all([path for path in cpp if path.suffix == ".cc"])
    for tool, passed in results.items():
        print(f"{tool}: {'ok' if passed else 'FAILED'}")
    return 0 if all(results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
