"""Runs benchmarks by name. Each bench_NAME.py beside this file is one."""

import argparse
import ast
import subprocess
import sys
from pathlib import Path

SCRIPTS = {
    path.stem.removeprefix("bench_"): path
    for path in sorted(Path(__file__).parent.glob("bench_*.py"))
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--list", action="store_true", help="name the benchmarks")
    parser.add_argument("name", nargs="?", choices=SCRIPTS, help="the default is all of them")
    parser.add_argument("options", nargs=argparse.REMAINDER, help="passed on to the benchmark")
    args = parser.parse_args()
    status = 0
    for name in [args.name] if args.name else SCRIPTS:
        summary = (ast.get_docstring(ast.parse(SCRIPTS[name].read_text())) or "").splitlines()[0]
        print(f"{name:<10} {summary}", flush=True)
        if not args.list:
            status = subprocess.call([sys.executable, SCRIPTS[name], *args.options]) or status
    return status


if __name__ == "__main__":
    sys.exit(main())
