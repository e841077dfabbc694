"""A training step beside PyTorch's, on tiny stages and on transformer blocks."""

import harness
from harness import PIPELOOM, PYTORCH, SCHEDULES, Case


def main() -> None:
    args = harness.parser(__doc__, rounds=7).parse_args()
    with harness.start(args) as runners:
        tiny = [(runner, Case("linear", name, 32)) for name in SCHEDULES for runner in runners]
        results = harness.take_turns(tiny, args.rounds, steps=5)
        harness.compare("tiny stages, ms", harness.by_schedule(results))

        cases = [Case("transformer", name, 8) for name in SCHEDULES]
        alone = Case("transformer", "alone", 8)
        entries = [(runner, case) for case in cases for runner in runners]
        entries += [(runner, alone) for runner in runners if runner.name == PIPELOOM]
        results = harness.take_turns(entries, args.rounds, steps=1)
        harness.compare("transformer blocks, ms", harness.by_schedule(results))

    times = {r.name: [harness.median(results[r.name, case]) for case in cases] for r in runners}
    peer = times.pop(PYTORCH, None)
    print()
    for name, ours in times.items():
        if peer:
            worst = min(theirs / own for theirs, own in zip(peer, ours, strict=True))
            harness.report_target(f"{name}, least gain on a schedule", worst, least=1)
            harness.report_target(f"{name}, best against best", min(peer) / min(ours), least=1.1)
        if name == PIPELOOM:
            limit = harness.median(results[name, alone])
            harness.report_target(f"{name}, best over compute alone", min(ours) / limit, most=1.05)


if __name__ == "__main__":
    main()
