"""The runtime's own cost, on stages that compute next to nothing."""

import harness
from harness import PIPELOOM, PYTHON, SCHEDULES, Case, Sample

MICROBATCHES = 32
# A rank's compute actions per microbatch: F and B, or F, I and W, on each of its stages.
ACTIONS = {"1f1b": 2, "interleaved": 4, "zb-v": 6, "alone": 2}


def host_microseconds(sample: Sample, case: Case) -> float:
    return sample.host_seconds * 1e6 / (ACTIONS[case.schedule] * case.microbatches)


def main() -> None:
    args = harness.parser(__doc__, rounds=21).parse_args()
    cases = [Case("linear", name, MICROBATCHES) for name in SCHEDULES]
    alone = Case("linear", "alone", MICROBATCHES)
    with harness.start(args, only=harness.COMMANDS) as runners:
        entries = [(runner, case) for case in cases for runner in runners]
        entries += [(runner, alone) for runner in runners if runner.name == PIPELOOM]
        results = harness.take_turns(entries, args.rounds, steps=5)
    rows = harness.by_schedule(results)
    harness.compare("step, ms", rows)
    harness.compare("host per action, µs", harness.by_schedule(results, host_microseconds))
    print()
    harness.report_least_gain(rows, PYTHON)


if __name__ == "__main__":
    main()
