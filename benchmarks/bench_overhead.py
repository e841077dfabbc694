"""The runtime's own cost, on stages that compute next to nothing."""

import harness
from harness import PIPELOOM, PYTHON, PYTORCH, SCHEDULES, Case, Sample

MICROBATCHES = 32
# A rank's compute actions per microbatch: F and B, or F, I and W, on each of its stages.
ACTIONS = {"1f1b": 2, "interleaved": 4, "zb-v": 6, "alone": 2}
# How many times as fast as PyTorch a step should be.
TARGETS = {"1f1b": 2, "interleaved": 1, "zb-v": 3}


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
    for name, least in TARGETS.items():
        if {PYTORCH, PYTHON} <= rows[name].keys():
            gain = harness.ratio(rows[name][PYTORCH], rows[name][PYTHON])
            harness.report_target(f"{name}, from Python", gain, least=least)


if __name__ == "__main__":
    main()
