"""Pipeline on distilgpt2 beside the peers, on their even split and on the best for each.

Two processes run every runtime in turn, on the same weights. megatron-core and DeepSpeed need
peers.txt, and the model is downloaded.
"""

import argparse
import copy
import dataclasses
import functools
import itertools
import math
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import harness
import peers
import pipeloom
import torch
import torch.distributed as dist
import torch_worker
from torch import Tensor, nn
from torch_models import Model, token_loss
from torch_worker import timed

NAME = "distilbert/distilgpt2"
RANKS, MICROBATCHES, CONTEXT, WIDTH, LAYERS, PIECES = 2, 8, 128, 768, 8, 4
CPU = torch.device("cpu")
# The first layer of each stage, such that each rank has three blocks.
EVEN = {"1f1b": (0, 4, 8), "interleaved": (0, 3, 5, 6, 8), "zb-v": (0, 3, 4, 6, 8)}
SCHEDULES = {harness.PYTORCH: ("1f1b", "interleaved", "zb-v"), **harness.PEERS}


class Part(nn.Module):
    """The embedding is layer 0, and the output layer the last."""

    def __init__(self, model: Any, begin: int, end: int) -> None:
        super().__init__()
        body = model.transformer
        self.embeddings = nn.ModuleList([body.wte, body.wpe] if begin == 0 else [])
        self.blocks = body.h[max(begin - 1, 0) : end - 1]
        self.head = nn.Sequential(*([body.ln_f, model.lm_head] if end == LAYERS else []))

    def forward(self, x: Tensor) -> Any:
        if self.embeddings:
            x = self.embeddings[0](x) + self.embeddings[1](torch.arange(x.size(1)))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


@dataclasses.dataclass(frozen=True)
class Stages(Model):
    """Each of its layers is a stage."""

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return token_loss(output, target)

    def layer(self, index: int) -> nn.Module:
        return self.layers[index]()

    def stage(self, index: int, count: int) -> nn.Module:
        return self.layer(index)

    def batch(self, microbatches: int, device: torch.device) -> tuple[Tensor, Tensor]:
        tokens = make_tokens()
        return tokens, nn.functional.pad(tokens[:, 1:], (0, 1), value=-100)


def make_tokens() -> Tensor:
    return torch.randint(50257, (MICROBATCHES, CONTEXT), generator=torch.Generator().manual_seed(0))


def best_edges(schedule: pipeloom.Schedule, layers: Any) -> Sequence[int]:
    def step(edges: Sequence[int]) -> float:
        split = [(*pair, False) for pair in itertools.pairwise(edges)]
        return pipeloom.simulate(schedule, layers=layers, split=split).step

    inner = itertools.combinations(range(1, LAYERS), schedule.num_stages - 1)
    return min(((0, *each, LAYERS) for each in inner), key=step)


def peer_step(runtime: str, schedule: str, model: Any, edges: Sequence[int]) -> Callable[[], None]:
    parts = [functools.partial(Part, model, *pair) for pair in itertools.pairwise(edges)]
    stages = Stages([*parts], (1, CONTEXT, WIDTH))
    if runtime == harness.PYTORCH:
        api = import_module("torch.distributed.pipelining")
        run = torch_worker.pipeline(api, stages, schedule, MICROBATCHES, "even", CPU).step
    else:
        run = peers.RUNTIMES[runtime](stages, schedule, MICROBATCHES)[1]

    def step() -> None:
        run()
        # In a V, one rank has both uses of the tied embedding.
        if schedule != "zb-v":
            dist.all_reduce(model.lm_head.weight.grad)

    return step


def checksum(model: Any) -> float:
    """Of the blocks' gradients, which only their own rank has."""
    gradients = (each.grad for each in model.transformer.h.parameters())
    total = sum((g.square().sum() for g in gradients if g is not None), torch.zeros(()))
    dist.all_reduce(total)
    return float(total)


def report(times: dict[tuple[str, str], list[float]], start_up: float, seconds: float) -> None:
    ours = times["pipeloom", "searched"]
    rows = [[*key, harness.spread(t), f"{harness.ratio(t, ours):.2f}"] for key, t in times.items()]
    harness.print_table([["runtime", "split", "seconds", "over ours"], *rows])
    print()
    for split, least in ("even", 1.3), ("best", 1):
        gain = min(harness.ratio(t, ours) for key, t in times.items() if key[1].startswith(split))
        harness.report_target(f"the fastest peer on its {split} split", gain, least=least)
    steps = (start_up - seconds) / statistics.median(ours)
    print(f"  start-up took {start_up:.1f} s, with a search of at most {seconds:g}")
    harness.report_target("start-up beyond that, in steps", steps, most=10)


def work(args: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    batch = {"input_ids": make_tokens(), "labels": make_tokens()}
    made: list[pipeloom.Pipeline] = []
    start_up = timed(lambda: made.append(pipeloom.Pipeline(NAME, batch, microbatches=MICROBATCHES)))
    (pipeline,) = made
    # Ours is in evaluation mode, and DeepSpeed would turn dropout on.
    rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    model = import_module("transformers").AutoModelForCausalLM.from_pretrained(NAME, **rates)
    pieced = pipeloom.Pipeline(NAME, batch, microbatches=MICROBATCHES, output_pieces=PIECES)
    steps: dict[tuple[str, str], tuple[Any, Callable[[], object]]] = {
        (name, "searched"): (each.model, functools.partial(each.step, batch))
        for name, each in (("pipeloom", pipeline), (f"with output_pieces={PIECES}", pieced))
    }
    for runtime in args.peers:
        for name in SCHEDULES[runtime]:
            schedule = pipeloom.generate(name, RANKS, MICROBATCHES)
            even = EVEN[name]
            for split, edges in ("even", even), ("best", best_edges(schedule, pipeline.layers)):
                own = copy.deepcopy(model, {id(w): nn.Parameter(w) for w in model.parameters()})
                step = peer_step(runtime, name, own, edges)
                steps[f"{runtime} {name}", f"{split} {edges[1:-1]}"] = own, step

    times: dict[tuple[str, str], list[float]] = {key: [] for key in steps}
    sums = []
    for turn in range(args.rounds + 1):
        for key, (own, run) in list(steps.items())[:: -1 if turn % 2 else 1]:
            times[key].append(timed(run))
            sums.append(checksum(own))
            if not math.isclose(sums[-1], sums[0], rel_tol=1e-3):
                sys.exit(f"{key} computes other gradients: {sums[-1]} for {sums[0]}")
            own.zero_grad()
    if dist.get_rank() == 0:
        report({key: each[1:] for key, each in times.items()}, start_up, seconds=10)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=harness.positive, default=5)
    parser.add_argument("--peers", nargs="+", choices=SCHEDULES, default=[harness.PYTORCH])
    args = parser.parse_args()
    if "RANK" not in os.environ:
        return harness.launch_again(RANKS)
    work(args)
    return 0


if __name__ == "__main__":
    sys.exit(main())
