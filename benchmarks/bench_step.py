"""A training step beside PyTorch's, on tiny stages and on transformer blocks."""

import harness
from harness import PIPELOOM, PYTORCH, SCHEDULES, Case


def main() -> None:
    args = harness.parser(__doc__, rounds=21).parse_args()
    with harness.start(args) as runners:
        tiny = [(runner, Case("linear", name, 32)) for name in SCHEDULES for runner in runners]
        results = harness.take_turns(tiny, min(args.rounds, 7), steps=5)
        harness.compare("tiny stages, ms", harness.by_schedule(results))

        cases = [Case("transformer", name, 8) for name in SCHEDULES]
        alone, bound = (Case("transformer", name, 8) for name in ("alone", "alone, in place"))
        entries = [(runner, case) for case in cases for runner in runners]
        entries += [(r, case) for r in runners if r.name == PIPELOOM for case in (alone, bound)]
        results = harness.take_turns(entries, args.rounds, steps=1)
    rows = harness.by_schedule(results)
    harness.compare("transformer blocks, ms", rows)

    best = {runner.name: harness.fastest(results, runner.name, cases) for runner in runners}
    peer = best.pop(PYTORCH, None)
    print()
    for name, ours in best.items():
        harness.report_least_gain(rows, name)
        if name != PIPELOOM:
            continue
        if peer:
            gain = harness.ratio(peer, ours)
            harness.report_target(f"{name}, best against best", gain, least=1.1)
        excess = harness.ratio(ours, harness.seconds(results[name, alone]))
        harness.report_target(f"{name}, best over compute alone", excess, most=1.05)
        excess = harness.ratio(ours, harness.seconds(results[name, bound]))
        print(f"  {name}, best over compute alone, in place: {excess:.3f}")


if __name__ == "__main__":
    main()
