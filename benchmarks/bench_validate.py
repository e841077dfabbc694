"""Time and memory of `pipeloom validate` on one and ten million actions."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

PIPELOOM = Path(__file__).resolve().parent.parent / "build" / "bin" / "pipeloom"
MAX_SECONDS, MAX_MEGABYTES, MAX_GROWTH = 1.0, 300.0, 12.0
CASES = [(16, "compute only"), (16, "messages"), (4096, "messages"), (16, "deadlock")]


def one_f_one_b(rank: int, ranks: int, microbatches: int, messages: bool) -> Iterator[str]:
    """One rank's row. Activations go before gradients wherever two messages cross."""
    feeds, fed = messages and rank < ranks - 1, messages and rank > 0
    lead = min(ranks - 1 - rank, microbatches)
    for step in range(microbatches + lead + 1):
        forward, backward = step, step - lead
        if fed and forward < microbatches:
            yield f"{rank}RECV_F{forward}"
        if fed and backward > 0:
            yield f"{rank}SEND_B{backward - 1}"
        if forward < microbatches:
            yield f"{rank}F{forward}"
            if feeds:
                yield f"{rank}SEND_F{forward}"
        if 0 <= backward < microbatches:
            if feeds:
                yield f"{rank}RECV_B{backward}"
            yield f"{rank}B{backward}"


def write(path: Path, ranks: int, actions: int, kind: str) -> None:
    messages = kind != "compute only"
    microbatches = -(-actions // (6 * ranks - 4 if messages else 2 * ranks))
    recv, send = f"{ranks - 1}RECV_F{microbatches - 1}", f"{ranks - 1}SEND_B{microbatches - 2}"
    swaps = {recv: send, send: recv} if kind == "deadlock" else {}
    # Cell by cell, because a child's peak memory counts from this process's own.
    with path.open("w") as file:
        for rank in range(ranks):
            cells = one_f_one_b(rank, ranks, microbatches, messages)
            file.writelines(swaps.get(cell, cell) + "," for cell in cells)
            file.write("\n")


def measure(path: Path, expected_status: int) -> tuple[float, float]:
    """The CPU seconds and the peak megabytes of one run, start-up and parsing included."""
    process = subprocess.Popen([PIPELOOM, "validate", path], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != expected_status:
        sys.exit(f"validate exited with {process.returncode}, not {expected_status}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="the median counts")
    runs = parser.parse_args().runs
    print(f"{'1F1B':<26}{'1M actions':>19}{'10M actions':>20}{'growth':>9}")
    met = True
    with tempfile.TemporaryDirectory() as folder:
        files = {actions: Path(folder) / f"{actions}.csv" for actions in (1_000_000, 10_000_000)}
        for ranks, kind in [
            (16, "compute only"),
            (16, "messages"),
            (4096, "messages"),
            (16, "deadlock"),
        ]:
            for actions, path in files.items():
                write(path, ranks, actions, kind)
            status = int(kind == "deadlock")
            turns = [[measure(path, status) for path in files.values()] for _ in range(runs)]
            small, large = (sorted(sizes)[runs // 2] for sizes in zip(*turns, strict=True))
            growth = large[0] / small[0]
            met &= small[0] < MAX_SECONDS and small[1] < MAX_MEGABYTES and growth <= MAX_GROWTH
            figures = "".join(f"{s:>9.2f} s {mb:>5.0f} MB" for s, mb in (small, large))
            print(f"{f'{ranks} ranks, {kind}':<25}{figures}{growth:>8.1f}x", flush=True)
    print(
        f"targets {'met' if met else 'MISSED'}: a million in under {MAX_SECONDS:g} s and"
        f" {MAX_MEGABYTES:g} MB, ten million in at most {MAX_GROWTH:g} times as long"
    )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
