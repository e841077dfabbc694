"""Eight ranks whose stages sleep for the pass times of A100s, with real messages.

First it simulates our tuned step beside those that were measured. megatron-core needs peers.txt.
"""

import argparse
import dataclasses
import functools
import json
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import a100_layers
import harness
import peers
import pipeloom
import torch
import torch.distributed as dist
import torch_worker
from a100_layers import PIECES, RANKS, Plan
from bench_estimate import PASSES, RUNS
from pipeloom import LayerCosts
from torch import Tensor, nn
from torch_models import Model

OURS = "pipeloom"
SCHEDULES = {harness.PYTORCH: tuple(torch_worker.CLASSES), "megatron": harness.PEERS["megatron"]}
# Each with its run, and the least gain over the best peer.
SETTINGS = {
    "256000": ("vocab256000-seq2048-even", 1.3),
    "128000": ("vocab128000-seq4096-even", 1.08),
    "even": ("vocab256000-seq2048-even", 1),
}
# 16 KiB, since two cores could not copy real activations in the time that NVLink takes.
MESSAGE = (1, 16, 256)


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, milliseconds: float) -> Tensor:
        ctx.seconds = milliseconds / 1e3
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        time.sleep(ctx.seconds)
        return gradient, None


class StandIn(nn.Module):
    """Only its input's gradient waits for the time of I, and only its weight's for that of W."""

    def __init__(self, plan: Plan, stage: int) -> None:
        super().__init__()
        self.times = [getattr(plan.costs, each)[stage] for each in PASSES]
        if stage == 0:
            self.times[1:] = 0, sum(self.times[1:])
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        time.sleep(self.times[0] / 1e3)
        return torch.add(Sleep.apply(x, self.times[1]), Sleep.apply(self.weight, self.times[2]))


@dataclasses.dataclass(frozen=True)
class StandIns(Model):
    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return output.mean()

    def stage(self, index: int, count: int) -> nn.Module:
        return self.layers[index]()


def start(runtime: str, name: str, plan: Plan) -> peers.Training:
    schedule, count = plan.schedule, plan.schedule.num_microbatches
    stages = [functools.partial(StandIn, plan, each) for each in range(schedule.num_stages)]
    model = StandIns([*stages], MESSAGE)
    if runtime == harness.PYTORCH:
        api = import_module("torch.distributed.pipelining")
        work = torch_worker.pipeline(api, model, name, count, "even", peers.CPU)
        return work.weights, work.step
    if runtime != OURS:
        return peers.RUNTIMES[runtime](model, name, count)
    own = [stages[each]() for each in schedule.stages_of(dist.get_rank())]
    executor = pipeloom.Executor(schedule, own, model.loss, costs=plan.costs)
    inputs, targets = model.batch(count, peers.CPU)
    batch = pipeloom.Batch(inputs, target=targets)
    return [each.weight for each in own], functools.partial(executor.step, batch)


def checked(weights: list[nn.Parameter], step: Callable[[], object]) -> float:
    seconds = torch_worker.timed(step)
    for weight in weights:
        torch.testing.assert_close(weight.grad, torch.ones(()), rtol=1e-3, atol=0)
        weight.grad = None
    return 1e3 * seconds


def race(setting: str, plans: dict[tuple[str, str], Plan], rounds: int) -> None:
    runners = {key: start(*key, plan) for key, plan in plans.items()}
    for runner in runners.values():
        checked(*runner)
    times: dict[tuple[str, str], list[float]] = {key: [] for key in runners}
    for turn in range(rounds):
        for key in list(runners)[:: -1 if turn % 2 else 1]:
            times[key].append(checked(*runners[key]))
    if dist.get_rank() > 0:
        return
    gains = {key: harness.ratio(each, times[OURS, "tuned"]) for key, each in times.items()}
    rows = [
        [" ".join(key), f"{plans[key].step:.0f}", harness.spread(each), f"{gains[key]:.3f}"]
        for key, each in times.items()
    ]
    harness.print_table([[setting, "simulated", "ms", "over ours"], *rows])
    least = min(gain for key, gain in gains.items() if key[0] != OURS)
    harness.report_target("the fastest peer", least, least=SETTINGS[setting][1])


def compare_with_published(
    run: dict[str, Any], whole: LayerCosts, pieces: LayerCosts, charged: float
) -> None:
    """From the run's pass times alone. `charged` is our step with `estimate`'s message overhead."""
    bare = functools.partial(dataclasses.replace, message_overhead=0)
    layout = "E" + "|".join(["tttt"] * RANKS) + "L"
    theirs = pipeloom.simulate("1f1b:p=8,m=128", layers=bare(whole), layout=layout).step
    ours, spread = a100_layers.tuned(bare(pieces), 128).step, run["step_ms_with_vocabulary_spread"]
    print(f"{run['vocab']} words: 1f1b simulates to {theirs:.0f} ms, and took {run['step_ms']:.0f}")
    print(f"  ours simulates to {ours:.0f}, and the vocabulary spread took {spread:.0f}")
    harness.report_target("ours over that", ours / spread, most=0.9)
    overhead = pieces.message_overhead
    print(f"  if each message takes {overhead} ms from both ends: {charged / spread:.3f}")


def plans_for(setting: str, run: dict[str, Any], args: Any) -> dict[tuple[str, str], Plan]:
    even = setting == "even"
    whole = a100_layers.layers_of(run, even=even)
    layers = whole if even else a100_layers.layers_of(run, PIECES)
    plans = {(OURS, "tuned"): a100_layers.tuned(layers, args.microbatches)}
    best = functools.cache(lambda name: a100_layers.best_split(name, whole, args.microbatches))
    for runtime in args.peers:
        for name in sorted(SCHEDULES[runtime], key=lambda each: best(each).step)[: args.schedules]:
            plans[runtime, name] = best(name)
    if not even and args.microbatches == 128:
        compare_with_published(run, whole, layers, plans[OURS, "tuned"].step)
    return plans


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=RUNS, help="the file of measured runs")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--peers", nargs="+", choices=SCHEDULES, default=[harness.PYTORCH])
    parser.add_argument("--microbatches", type=harness.positive, default=128)
    parser.add_argument("--rounds", type=int, default=3, help="0 only simulates")
    parser.add_argument(
        "--schedules", type=harness.positive, default=2, help="each peer runs its best so many"
    )
    args = parser.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        for setting, plans in pickle.loads(Path(os.environ["PLANS"]).read_bytes()).items():
            race(setting, plans, args.rounds)
        return 0
    if not args.runs.exists():
        print("skipped, since there is no file of measured runs")
        return 0
    runs = {run["name"]: run for run in json.loads(args.runs.read_text())["vocabulary"]["runs"]}
    found = {each: plans_for(each, runs[SETTINGS[each][0]], args) for each in args.settings}
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps(found))
        os.environ["PLANS"] = file.name
        return harness.launch_again(RANKS) if args.rounds > 0 else 0


if __name__ == "__main__":
    sys.exit(main())
