"""Runs clang-format, clang-tidy, ruff and mypy on the checkout, or on the given files."""

import argparse
import subprocess
import sys
from pathlib import Path

from tidy import ROOT, tidy_all


def run(*command: str | Path) -> bool:
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


def checkout_files() -> list[Path]:
    listing = subprocess.check_output(
        ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT, text=True
    )
    return [ROOT / name for name in listing.split("\0") if (ROOT / name).is_file()]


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
