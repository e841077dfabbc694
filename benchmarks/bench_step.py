"""A training step on transformer blocks, beside PyTorch's."""

import harness
from harness import PIPELOOM, PYTHON, PYTORCH, SCHEDULES, Case


def main() -> None:
    args = harness.parser(__doc__, rounds=15).parse_args()
    cases = [Case("transformer", name, 8) for name in SCHEDULES]
    alone = Case("transformer", "alone", 8)
    with harness.start(args, only=harness.COMMANDS) as runners:
        entries = [(runner, case) for case in cases for runner in runners]
        entries += [(runner, alone) for runner in runners if runner.name == PIPELOOM]
        results = harness.take_turns(entries, args.rounds, steps=1)
    rows = harness.by_schedule(results)
    harness.compare("transformer blocks, ms", rows)

    best = {runner.name: harness.fastest(results, runner.name, cases) for runner in runners}
    print()
    harness.report_least_gain(rows, PYTHON)
    for peer in (PYTORCH, *harness.PEERS):
        if {peer, PYTHON} <= {*best}:
            gain = harness.ratio(best[peer], best[PYTHON])
            harness.report_target(f"{PYTHON}, best against {peer}'s best", gain, least=1)
    if PIPELOOM in best:
        excess = harness.ratio(best[PIPELOOM], harness.seconds(results[PIPELOOM, alone]))
        harness.report_target(f"{PIPELOOM}, best over compute alone", excess, most=1.05)


if __name__ == "__main__":
    main()
