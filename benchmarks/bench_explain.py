"""Time of `pipeloom explain` on one and ten million actions, and of `print --repair`."""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PIPELOOM = Path(__file__).resolve().parent.parent / "build" / "bin" / "pipeloom"
MAX_EXPLAIN_SECONDS, MAX_GROWTH, MAX_REPAIR_SECONDS = 2.0, 12.0, 1.0
# Each with the actions of one microbatch.
EXPLAINED = [("1f1b:p=16", [], 32), ("zb-v:p=64", [], 384), ("zb-v:p=16", ["--comms"], 216)]
REPAIRED = [("1f1b", []), ("zb-v", []), ("zb-v", ["--comms"])]


def seconds(*arguments: str | Path) -> float:
    start = time.perf_counter()
    subprocess.run([PIPELOOM, *arguments], capture_output=True, check=True)
    return time.perf_counter() - start


def explain(folder: Path, runs: int) -> bool:
    print(f"{'explain':<22}{'1M actions':>12}{'10M actions':>13}{'growth':>8}")
    met = True
    for source, flags, each in EXPLAINED:
        files = {actions: folder / f"{actions}.csv" for actions in (1_000_000, 10_000_000)}
        for actions, file in files.items():
            seconds("print", f"{source},m={actions // each}", *flags, "-o", file)
        turns = [[seconds("explain", file) for file in files.values()] for _ in range(runs)]
        small, large = map(statistics.median, zip(*turns, strict=True))
        met &= small < MAX_EXPLAIN_SECONDS and large / small <= MAX_GROWTH
        name = " ".join([source, *flags])
        print(f"{name:<22}{small:>10.2f} s{large:>11.2f} s{large / small:>7.1f}x", flush=True)
    return met


def break_order(text: str, moves: int, draw: random.Random, file: Path) -> None:
    """Writes the schedule after that many moves, of which the first alone is a deadlock."""
    while True:
        rows = [line.split(",") for line in text.split()]
        for move in range(moves):
            row = draw.choice(rows)
            place = draw.randrange(len(row))
            row.insert(max(place + draw.randint(-200, 200), 0), row.pop(place))
            file.write_text("\n".join(map(",".join, rows)))
            if move == 0:
                verdict = subprocess.run([PIPELOOM, "validate", file], capture_output=True)
                if b"[deadlock]" not in verdict.stdout:
                    break
        else:
            return


def repair(folder: Path, cases: int) -> bool:
    print(
        f"\n{'--repair, p=32, m=256':<22}{'1 wrong move':>14}{'3 wrong moves':>15}  (the longest)"
    )
    met, draw, file = True, random.Random(0), folder / "broken.csv"
    for name, flags in REPAIRED:
        seconds("print", f"{name}:p=32,m=256", *flags, "-o", file)
        text, longest = file.read_text(), []
        for moves in 1, 3:
            times = []
            for _ in range(cases):
                break_order(text, moves, draw, file)
                times.append(seconds("print", file, "--repair", "-o", file))
                seconds("validate", file)
            longest.append(max(times))
        met &= max(longest) < MAX_REPAIR_SECONDS
        print(
            f"{' '.join([name, *flags]):<22}{longest[0]:>12.2f} s{longest[1]:>13.2f} s", flush=True
        )
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of explain; the median counts")
    parser.add_argument("--cases", type=int, default=8, help="broken schedules of each kind")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        met = explain(Path(folder), options.runs) & repair(Path(folder), options.cases)
    print(
        f"targets {'met' if met else 'MISSED'}: a million explained in under "
        f"{MAX_EXPLAIN_SECONDS:g} s, ten million in at most {MAX_GROWTH:g} times as long, "
        f"a repair in under {MAX_REPAIR_SECONDS:g} s"
    )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
