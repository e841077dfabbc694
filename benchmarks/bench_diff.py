"""Times `pipeloom diff` on two schedules of a million actions each.

Each figure is the best of a few runs of the whole command, reading its two CSV files included.
It fails if any case takes 2 s of CPU time or more.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BUILD = Path(os.environ.get("PIPELOOM_BUILD_DIR", Path(__file__).resolve().parent.parent / "build"))
COMMAND = BUILD / "bin" / "pipeloom"
TARGET_SECONDS = 2

Rows = list[list[str]]


def generate(*arguments: str) -> Rows:
    text = subprocess.check_output([COMMAND, "print", *arguments, "--format", "csv"], text=True)
    return [line.split(",") for line in text.splitlines()]


def cases() -> dict[str, tuple[Rows, Rows]]:
    rng = random.Random(0)
    base = generate("1f1b:p=64,m=7813")
    moved = [list(row) for row in base]
    moved[0].insert(5000, moved[0].pop(4000))
    one_rank = generate("gpipe:p=1,m=500000")
    return {
        "equal": (base, base),
        "one move": (base, moved),
        "1f1b and gpipe": (base, generate("gpipe:p=64,m=7813")),
        "1f1b and zb-v": (base, generate("zb-v:p=32,m=5209")),
        "rows shuffled": (base, [rng.sample(row, len(row)) for row in base]),
        "one long row, shuffled": (one_rank, [rng.sample(row, len(row)) for row in one_rank]),
        "with messages": (
            generate("1f1b:p=64,m=2632", "--comms"),
            generate("zb-v:p=32,m=2264", "--comms"),
        ),
    }


def measure(arguments: list[str | Path], status: int) -> tuple[float, float]:
    """Returns the CPU and wall seconds of one run."""
    start = time.perf_counter()
    process = subprocess.Popen([COMMAND, "diff", *arguments], stdout=subprocess.DEVNULL)
    _, code, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(code)
    if process.returncode != status:
        sys.exit(f"diff exited with {process.returncode}, not {status}")
    return usage.ru_utime + usage.ru_stime, time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = max(1, parser.parse_args().runs)
    slowest = 0.0
    print(f"{'case':<24}{'actions':>20}{'text: CPU':>12}{'wall':>8}{'json: CPU':>12}{'wall':>8}")
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "a.csv"), Path(folder, "b.csv")
        for name, sides in cases().items():
            for path, rows in zip(paths, sides, strict=True):
                path.write_text("\n".join(map(",".join, rows)))
            line = f"{name:<24}" + "".join(f"{sum(map(len, rows)):>10}" for rows in sides)
            status = int(sides[0] != sides[1])
            for form in "text", "json":
                cpu, wall = min(measure([*paths, "--format", form], status) for _ in range(runs))
                line += f"{cpu:>10.2f} s{wall:>6.2f} s"
                slowest = max(slowest, cpu)
            print(line, flush=True)
    return int(slowest >= TARGET_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
