"""Peak memory with messages of 4 MiB, at 8 and at 128 microbatches."""

import re
import statistics
from pathlib import Path

import harness
from harness import PYTORCH, SCHEDULES, Case, Runner

# Makes glibc return every tensor's memory at once, so that resident memory follows what is alive.
# Huge pages make that cheaper.
VARIABLES = {"MALLOC_MMAP_THRESHOLD_": "65536", "THP_MEM_ALLOC_ENABLE": "1"}


def resident(pid: int, field: str) -> int:
    match = re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert match
    return int(match[1]) * 1024


def peak_mebibytes(runner: Runner, case: Case, device: str) -> float:
    """Returns the most that any rank adds to what it holds before its first step."""
    runner.clear()
    before = runner.run(case, 0).device_bytes
    if device != "cpu":
        return (runner.run(case, 2).device_bytes - before) / 2**20
    starts = {process.pid: resident(process.pid, "VmRSS") for process in runner.processes}
    for pid in starts:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets VmHWM.
    runner.run(case, 2)
    return max(resident(pid, "VmHWM") - start for pid, start in starts.items()) / 2**20


def main() -> None:
    parser = harness.parser(__doc__, rounds=3)
    parser.add_argument(
        "--microbatches", type=harness.positive, nargs=2, default=(8, 128), metavar=("FEW", "MANY")
    )
    args = parser.parse_args()
    peaks: dict[tuple[str, int], dict[str, list[float]]] = {}
    with harness.start(args, variables=VARIABLES) as runners:
        # A first step loads code and starts threads, which is no case's memory.
        harness.take_turns([(r, Case("norm", "zb-v", 2)) for r in runners], 0, 0, warm_up=1)
        for schedule in SCHEDULES * args.rounds:
            for count in args.microbatches:
                for runner in runners:
                    peak = peak_mebibytes(runner, Case("norm", schedule, count), args.device)
                    peaks.setdefault((schedule, count), {}).setdefault(runner.name, []).append(peak)
    rows = {f"{name}, m={m}": row for (name, m), row in peaks.items()}
    harness.compare("peak, MiB", rows)
    print()
    for name in (runner.name for runner in runners if runner.name != PYTORCH):
        harness.report_least_gain(rows, name)
        for schedule in SCHEDULES:
            few, many = (statistics.median(peaks[schedule, m][name]) for m in args.microbatches)
            harness.report_target(f"{name}, growth on {schedule}", many / few, most=1.1)


if __name__ == "__main__":
    main()
