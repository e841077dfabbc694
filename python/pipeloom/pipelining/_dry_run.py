"""Runs one rank's share of a pipeline with no peers, as PyTorch's fake process group asks.

The other ranks' stages become stand-ins on this rank, which give zeros in both directions. So the
real executor runs, and this rank's actions keep their order and their shapes.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from pipeloom.executor import Stage
from pipeloom.executor.batch import Tensors
from pipeloom.executor.boundary import Boundary, Labels, is_dtensor
from pipeloom.pipelining.stage import PipelineStage
from pipeloom.schedule import Schedule


def _maker(example: torch.Tensor, device: torch.device) -> Any:
    """A function that gives zeros like `example`, and does not hold it."""
    if is_dtensor(example):
        from torch.distributed.tensor import DTensor

        shard = _maker(example.to_local(), device)
        mesh, placements = example.device_mesh, example.placements
        whole: dict[str, Any] = {"shape": example.shape, "stride": example.stride()}
        return lambda: DTensor.from_local(shard(), mesh, placements, run_check=False, **whole)
    shape, dtype = example.shape, example.dtype
    return lambda: torch.zeros(shape, dtype=dtype, device=device)


class _Zeros(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: Sequence[Any], *inputs: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.gradients = [_maker(each, each.device) for each in inputs[1:]]
        return tuple(make() for make in outputs)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        return None, None, *(make() for make in ctx.gradients)


class _StandIn:
    def __init__(
        self, examples: Sequence[torch.Tensor | None], anchor: torch.Tensor, device: torch.device
    ) -> None:
        self._anchor = anchor
        # Whether it needs a gradient, and how to make it.
        self._outputs = [
            (False, lambda: None) if each is None else (each.requires_grad, _maker(each, device))
            for each in examples
        ]

    def __call__(self, /, *inputs: Any, **_: Any) -> tuple[Any, ...]:
        live = [each for each in inputs if torch.is_tensor(each) and each.requires_grad]
        makers = [make for needs, make in self._outputs if needs]
        made = iter(_Zeros.apply(makers, self._anchor, *live) if makers else ())
        return tuple(next(made) if needs else make() for needs, make in self._outputs)


class StandInBoundary(Boundary):
    """A stand-in knows no mesh, and takes a DTensor's shard as it comes."""

    def unpack(self, tensors: Tensors, labels: Labels) -> list[Any]:
        return tensors


def stand_in_loss(outputs: tuple[torch.Tensor], /, *_: Any, **__: Any) -> torch.Tensor:
    return outputs[0]


def on_one_rank(schedule: Schedule) -> Schedule:
    """All the ranks' actions, by their simulated start."""
    if schedule.skips:
        raise NotImplementedError("the fake process group does not support skip connections")
    schedule = schedule.without_messages()
    timed = [
        pair
        for row, times in zip(schedule.rows, schedule.simulate().rows, strict=True)
        for pair in zip(itertools.accumulate((start for start, _ in times), max), row, strict=True)
    ]
    row = [action for _, action in sorted(timed, key=lambda pair: pair[0])]
    return schedule.replace(rows=[row], placement=[0] * schedule.num_stages)


def all_stages(
    mine: Sequence[PipelineStage], anchor: torch.Tensor, device: torch.device
) -> dict[int, Stage]:
    """`anchor` needs a gradient, and is no weight."""
    own = {stage.stage_index: stage for stage in mine}
    # A tied weight's other copies are not here.
    stages = {i: dataclasses.replace(stage._as_stage(), tied={}) for i, stage in own.items()}
    for index in set(range(mine[0].num_stages)) - own.keys():
        examples = [torch.empty((), device="meta", requires_grad=True)]
        given = own[index + 1]._input_examples() if index + 1 in own else examples
        if given is None:
            raise RuntimeError(
                f"stage {index + 1} needs input_args under the fake process group, which carries "
                "no shapes from the stage before"
            )
        stages[index] = Stage(_StandIn(given, anchor, device))
    return stages
