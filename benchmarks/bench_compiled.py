"""A compiled transformer block's backward: Inductor's whole, and our backend's I and W."""

import argparse
import copy
import sys
import time
from collections import defaultdict
from typing import Any

import harness
import pipeloom
import torch
from torch_models import MODELS

CPU = torch.device("cpu")


class Runner:
    """The block is the middle stage of three on one rank, and hooks time its actions."""

    def __init__(self, block: torch.nn.Module, backend: str, backward: str) -> None:
        self.block = block
        stages: list[Any] = [torch.clone, torch.compile(block, backend=backend), torch.clone]
        schedule = pipeloom.Schedule([f"0F0 1F0 2F0 2B0 {backward} 0B0"])
        self.executor = pipeloom.Executor(schedule, stages, lambda y, t: (y * t).sum())
        self.times: dict[str, list[float]] = defaultdict(list)
        self.executor.register_pre_hook(self._begin, kinds=["compute"])
        self.executor.register_post_hook(self._end, kinds=["compute"])

    def _begin(self, _: pipeloom.HookEvent) -> None:
        self._start = time.perf_counter()

    def _end(self, event: pipeloom.HookEvent) -> None:
        if event.action is not None and event.action.stage == 1:
            self.times[event.action.kind].append(1e3 * (time.perf_counter() - self._start))

    def step(self) -> None:
        data, gradient = MODELS["transformer"].batch(1, CPU)
        self.executor.step(pipeloom.Batch(data.requires_grad_(), target=gradient))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=harness.positive, default=200)
    args = parser.parse_args()
    torch.set_num_threads(1)
    block = MODELS["transformer"].layer(0)
    whole = Runner(block, "inductor", "1B0")
    ours = Runner(copy.deepcopy(block), "pipeloom", "1I0 1W0")
    for turn in range(-5, args.rounds):
        for runner in (whole, ours)[:: -1 if turn % 2 else 1]:
            if turn == 0:
                runner.times.clear()
            runner.step()
    for a, b in zip(whole.block.parameters(), ours.block.parameters(), strict=True):
        torch.testing.assert_close(a.grad, b.grad, rtol=1e-3, atol=0.1)
    both = [i + w for i, w in zip(ours.times["I"], ours.times["W"], strict=True)]
    rows = {"inductor B": whole.times["B"], "I": ours.times["I"], "W": ours.times["W"], "I+W": both}
    harness.print_table([["", "ms"], *([key, harness.spread(each)] for key, each in rows.items())])
    harness.report_target("I+W over B", harness.ratio(both, whole.times["B"]), most=1.05)
    return 0


if __name__ == "__main__":
    sys.exit(main())
