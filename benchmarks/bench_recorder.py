"""What the flight recorder adds to a step on stages that compute next to nothing."""

import argparse
import statistics
import tempfile
from contextlib import closing

import harness
from harness import PIPELOOM, SCHEDULES, Case, Runner

VARIABLE = "PIPELOOM_FLIGHT_RECORD"
# The second job without a recorder shows how far two equal jobs differ on this machine.
SIDES = ("off", "on", "off again")


def measure(cases: list[Case], device: str, rounds: int) -> harness.Results:
    """Starts a job for each side, and has them take turns."""
    with tempfile.TemporaryDirectory() as folder:
        runners = [
            Runner(PIPELOOM, 2, device, {VARIABLE: folder if side == "on" else ""})
            for side in SIDES
        ]
        for runner, side in zip(runners, SIDES, strict=True):
            runner.name = side
        with closing(runners[0]), closing(runners[1]), closing(runners[2]):
            entries = [(runner, case) for case in cases for runner in runners]
            return harness.take_turns(entries, rounds, steps=5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=harness.positive, default=20, help="turns in each start")
    parser.add_argument("--starts", type=harness.positive, default=7, help="fresh sets of jobs")
    args = parser.parse_args()
    cases = [Case("linear", name, 32) for name in SCHEDULES]
    starts = [measure(cases, args.device, args.rounds) for _ in range(args.starts)]

    def ratio(case: Case, side: str, figure: str) -> float:
        """Returns the median ratio between neighbouring turns."""
        return statistics.median(
            float(getattr(sample, figure) / getattr(base, figure))
            for results in starts
            for sample, base in zip(results[side, case], results["off", case], strict=True)
        )

    table = [["", "step, ms", "on/off", "off/off", "host CPU on/off", "off/off"]]
    for case in cases:
        step = [sample.seconds * 1e3 for results in starts for sample in results["off", case]]
        ratios = (
            ratio(case, s, figure) for figure in ("seconds", "host_seconds") for s in SIDES[1:]
        )
        table.append([case.schedule, harness.spread(step), *(f"{r:.3f}" for r in ratios)])
    harness.print_table(table)
    print()
    for case in cases:
        harness.report_target(f"on/off on {case.schedule}", ratio(case, "on", "seconds"), most=1.03)


if __name__ == "__main__":
    main()
