"""Ten times the microbatches, in planning and in a step; and a Plan for 512 ranks."""

import os

import harness
from bench_planning import plan
from harness import PIPELOOM, SCHEDULES, Case

PLANNED = (256, 2560)
STEPPED = (32, 320)


def main() -> None:
    args = harness.parser(__doc__, rounds=11).parse_args()
    times: dict[str, tuple[list[float], list[float]]] = {}
    # On one core, since a larger Plan would otherwise get more threads.
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    for name in ("interleaved", "zb-v"):
        pair = times[f"planning {name}, p=64, m={PLANNED[0]}"] = ([], [])
        for _ in range(args.rounds):
            for values, count in zip(pair, PLANNED, strict=True):
                values.append(plan(name, 64, count, "plan")["seconds"] * 1e3)
    os.sched_setaffinity(0, cores)
    with harness.start(args, only=[PIPELOOM]) as runners:
        for runner, name in ((runner, name) for runner in runners for name in SCHEDULES):
            entries = [(runner, Case("linear", name, count)) for count in STEPPED]
            few, many = harness.take_turns(entries, 3 * args.rounds, steps=3).values()
            times[f"a step of {name}, p=2, m={STEPPED[0]}"] = (
                [sample.seconds * 1e3 for sample in few],
                [sample.seconds * 1e3 for sample in many],
            )
    ratios = {k: harness.ratio(b, a) for k, (a, b) in times.items()}
    harness.print_table(
        [
            ["ms", "m", "10 m", "ratio"],
            *([k, *map(harness.spread, pair), f"{ratios[k]:.2f}"] for k, pair in times.items()),
        ]
    )
    print()
    harness.report_target("largest ratio", max(ratios.values()), most=11)
    large = plan("zb-v", 512, 2048, "plan")
    what = f"GB to plan zb-v:p=512,m=2048, in {large['seconds']:.1f} s"
    harness.report_target(what, large["peak_bytes"] / 1e9, most=4)


if __name__ == "__main__":
    main()
