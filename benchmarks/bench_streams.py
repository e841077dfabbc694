"""Each schedule on the simulated accelerator's clock, beside simulate and a model of PyTorch.

This is a model, and depends on no hardware. docs/performance.md has the method.
"""

import argparse
import dataclasses
import itertools
import json
import random
import statistics
import subprocess
import sys
from collections.abc import Iterator

import pipeloom
from harness import BIN, report_target
from streams_model import Times, ideal_step, pytorch_rows, pytorch_step

# F, I and W of a stage in milliseconds, on A100s, from Qi et al., "Zero Bubble Pipeline
# Parallelism": GPTs of 1.5 and 14.6 billion weights.
SMALL = 18.513, 18.086, 9.331
LARGE = 11.307, 11.254, 8.101
# How much longer the last stage's forward and backward take than the others', on A100s, from Yeung
# et al., "Balancing Pipeline Parallelism with Vocabulary Parallelism": 32,000 and 64,000 words.
HEAVIER = 31.613 / 23.9, 56.466 / 46.4
HEAVIEST = 17.748 / 10.6, 29.803 / 21.2
MODELS = {
    "even": (SMALL, (1.0, 1.0)),
    "heavier": (LARGE, HEAVIER),
    "heaviest": (SMALL, HEAVIEST),
}
# The executor switches Plans after this many steps.
MEASURED = 4


@dataclasses.dataclass
class Result:
    """Mean lengths of the steps after the switch, but for `before`."""

    schedule: str
    comm: float
    mode: str
    step: float
    before: float
    simulated: float
    ideal: float
    pytorch: float


def costs_of(model: str, stages: int, comm: float) -> pipeloom.Costs:
    times, (forward, backward) = MODELS[model]
    f, i, w = (
        [time] * (stages - 1) + [time * last]
        for time, last in zip(times, (forward, backward, backward), strict=True)
    )
    return pipeloom.Costs(forward=f, backward_input=i, backward_weight=w, comm=comm * times[0])


def draw(schedule: pipeloom.Schedule, model: str, jitter: float, rng: random.Random) -> Times:
    (f, i, w), (forward, backward) = MODELS[model]
    usual = {"F": f, "I": i, "W": w, "B": i + w}
    times = {}
    for part in (part for row in schedule.rows for action in row for part in action.parts):
        last = forward if part.kind == "F" else backward
        scale = last if part.stage == schedule.num_stages - 1 else 1
        times[str(part)] = usual[part.kind] * scale * max(0.1, rng.gauss(1, jitter))
    return times


def run_cases(args: argparse.Namespace) -> Iterator[Result]:
    pipe = subprocess.PIPE
    with subprocess.Popen([BIN / "bench_streams"], stdin=pipe, stdout=pipe, text=True) as sim:
        assert sim.stdin is not None and sim.stdout is not None
        for name, ranks in itertools.product(args.schedules, args.ranks):
            schedule = pipeloom.load(f"{name}:p={ranks},m={args.depth * ranks}")
            theirs = pytorch_rows(schedule)
            parts = [[str(p) for action in row for p in action.parts] for row in schedule.rows]
            for model, comm in itertools.product(args.models, args.messages):
                costs = costs_of(model, schedule.num_stages, comm)
                rng = random.Random(f"{args.seed} {schedule.name} {model} {comm}")
                steps = [
                    draw(schedule, model, args.jitter, rng) for _ in range(MEASURED + args.steps)
                ]
                timed = steps[MEASURED:]
                peers = (
                    pipeloom.simulate(schedule, costs).step,
                    statistics.mean(ideal_step(theirs, each, costs.comm) for each in timed),
                    statistics.mean(pytorch_step(theirs, each, costs.comm) for each in timed),
                )
                for mode in "one", "link":
                    case = {
                        "schedule": schedule.name,
                        "comm": costs.comm,
                        "implicit_order": mode == "link",
                        "dynamic": args.dynamic,
                        "times": [[[step[p] for p in row] for step in steps] for row in parts],
                    }
                    print(json.dumps(case), file=sim.stdin, flush=True)
                    answer = sim.stdout.readline() or sys.exit(f"{schedule.name} failed")
                    ours = json.loads(answer)["steps"]
                    after, before = ours[MEASURED:], ours[1:MEASURED]
                    result = Result(
                        name, comm, mode, statistics.mean(after), statistics.mean(before), *peers
                    )
                    if args.verbose:
                        print(schedule.name, model, result, flush=True)
                    yield result


def print_table(title: str, groups: dict[str, list[Result]]) -> None:
    print(
        f"\n{title:<26}  over simulate    ...on the drawn times  over PyTorch    slower  unmeasured"
    )
    print(
        f"{'':<26}  mean   worst     mean   worst           mean   worst    than it  over simulate"
    )
    for label, results in groups.items():
        cells = []
        for peer, width in ("simulated", 17), ("ideal", 23), ("pytorch", 16):
            ratios = [each.step / getattr(each, peer) for each in results]
            cells.append(f"{statistics.mean(ratios):.3f}  {max(ratios):.3f}".ljust(width))
        slower = f"{sum(map(is_slower, results))}/{len(results)}"
        before = statistics.mean(each.before / each.simulated for each in results)
        print(f"{label:<26}  {''.join(cells)}{slower:<9}{before:.3f}")


def is_slower(result: Result) -> bool:
    # Events tell the time as floats.
    return result.step > result.pytorch * (1 + 1e-5)


def main() -> int:
    training = [each.name for each in pipeloom.generators() if not each.forward_only]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", nargs="+", default=training)
    parser.add_argument("--ranks", nargs="+", type=int, default=[4, 8, 16])
    parser.add_argument("--depth", type=int, default=2, help="microbatches for each rank")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--messages", nargs="+", type=float, default=[0.05, 0.25, 0.5, 0.75], help="in forwards"
    )
    parser.add_argument("--jitter", type=float, default=0.05, help="a standard deviation")
    parser.add_argument("--steps", type=int, default=2, help="timed after the switch of Plans")
    parser.add_argument("--dynamic", action="store_true", help="let shapes change")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print every case")
    args = parser.parse_args()
    results = list(run_cases(args))

    def select(mode: str, least: float, most: float) -> list[Result]:
        return [each for each in results if each.mode == mode and least <= each.comm <= most]

    modes = {"one": "one queue", "link": "a queue a link"}
    print_table(
        "by message, in forwards",
        {f"{modes[m]}, {comm}": select(m, comm, comm) for m in modes for comm in args.messages},
    )
    for mode, label in modes.items():
        if short := select(mode, 0, 0.25):
            groups = {name: [r for r in short if r.schedule == name] for name in args.schedules}
            print_table(f"{label}, up to 0.25", groups | {"all": short})

    def mean(chosen: list[Result], peer: str) -> float:
        return statistics.fmean(each.step / getattr(each, peer) for each in chosen)

    print()
    for mode, label in modes.items():
        if short := select(mode, 0, 0.25):
            report_target(
                f"{label}, up to 0.25, over simulate", mean(short, "simulated"), most=1.01
            )
            report_target(f"{label}, up to 0.25, over PyTorch", mean(short, "pytorch"), most=1)
    if half := select("link", 0.5, 0.5):
        report_target("a queue a link, 0.5, over simulate", mean(half, "simulated"), most=1.03)
    report_target("a queue a link, slower cases", sum(map(is_slower, select("link", 0, 1))), most=0)
    return 0


if __name__ == "__main__":
    sys.exit(main())
