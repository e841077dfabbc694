"""The runtime's own cost, on stages that compute next to nothing."""

import harness
from harness import PIPELOOM, PYTORCH, SCHEDULES, Case, Sample

MICROBATCHES = 32
# A rank's compute actions per microbatch: F and B, or F, I and W, on each of its stages.
ACTIONS = {"1f1b": 2, "interleaved": 4, "zb-v": 6, "alone": 2}


def host_microseconds(sample: Sample, case: Case) -> float:
    return sample.host_seconds * 1e6 / (ACTIONS[case.schedule] * case.microbatches)


def main() -> None:
    args = harness.parser(__doc__, rounds=15).parse_args()
    cases = [Case("linear", name, MICROBATCHES) for name in SCHEDULES]
    alone = Case("linear", "alone", MICROBATCHES)
    with harness.start(args) as runners:
        entries = [(runner, case) for case in cases for runner in runners]
        entries += [(runner, alone) for runner in runners if runner.name == PIPELOOM]
        results = harness.take_turns(entries, args.rounds, steps=10)
    harness.compare("step, ms", harness.by_schedule(results))
    harness.compare("host per action, µs", harness.by_schedule(results, host_microseconds))
    if {PYTORCH, PIPELOOM} <= {runner.name for runner in runners}:
        print()
        for case in cases:
            gain = harness.median(results[PYTORCH, case]) / harness.median(results[PIPELOOM, case])
            least = 3 if case.schedule == "1f1b" else 6
            harness.report_target(f"gain on {case.schedule}", gain, least=least)


if __name__ == "__main__":
    main()
