"""Shows a cut model's layers to the C++ that measures them and chooses."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pipeloom import _core
from pipeloom.costs import Path
from pipeloom.executor._native import extension
from pipeloom.executor.batch import Batch, Tensors, flatten
from pipeloom.executor.generators import Generators
from pipeloom.executor.losses import LossFunction
from pipeloom.executor.profiling import describe_layer, stepping
from pipeloom.executor.stage import Call, Runner, Stage
from pipeloom.pipeline.company import Company
from pipeloom.pipeline.cut import Cut
from pipeloom.pipeline.own_loss import take_own_loss
from pipeloom.pipeline.piece import Piece
from pipeloom.registry import ScheduleLike, generate, load

Split = Sequence[tuple[int, int] | tuple[int, int, bool]] | Path
MakeOptimizer = Callable[[list[torch.Tensor]], torch.optim.Optimizer]

# The rest of a device is for its context, its communicators and fragmentation.
_USABLE = 0.9


def _free_memory(device: torch.device) -> int | None:
    ask = getattr(torch.get_device_module(device), "mem_get_info", None)
    return None if device.type == "cpu" or ask is None else int(_USABLE * ask(device)[1])


def given_fields(
    company: Company,
    microbatches: int | None,
    memory: str | None,
    seconds: float,
    schedule: ScheduleLike | None,
    split: Split | None,
    choice: Path | None,
) -> dict[str, Any]:
    """A schedule may be a bare name."""
    if isinstance(schedule, str) and ":" not in schedule and not os.path.exists(schedule):
        if microbatches is None:
            raise ValueError(f"give microbatches beside the schedule {schedule!r}")
        schedule = generate(schedule, company.size, microbatches)
    if isinstance(split, str | os.PathLike):
        split = _core.read_split(os.fsencode(split))
    if memory is not None and not isinstance(memory, str):
        raise TypeError(f'memory is a size with its unit, such as "70GB", and not {memory!r}')
    return {
        "microbatches": microbatches or 0,
        "memory": memory or "",
        "seconds": seconds,
        "schedule": None if schedule is None else load(schedule)._value,
        "split": None if split is None else [(*each, False)[:3] for each in split],
        "choice": None if choice is None else extension.Choice.read(os.fsencode(choice)),
    }


def choose(
    cut: Cut,
    company: Company,
    fields: dict[str, Any],
    microbatch: Batch,
    loss_fn: LossFunction | None,
    optimizer: MakeOptimizer,
) -> extension.Choice:
    store, count = cut.store, len(cut.layers)
    sizes = company.together(lambda: _free_memory(store.device))
    if not fields["memory"] and fields["choice"] is None and all(sizes):
        fields = fields | {"memory": f"{min(filter(None, sizes))}B"}
    inputs, rebuild = flatten(microbatch.args)
    runners: list[Runner] = []
    derived = [held for held in store.all if held.is_derived]
    with store.lending(derived), contextlib.ExitStack() as loan:

        def make(index: int) -> dict[str, Any]:
            runners.clear()
            loan.close()
            loan.enter_context(store.lending(cut.layers[index].held))
            piece = Piece(cut, range(index, index + 1), loss_fn is None)
            stage = Stage(piece, tied=piece.tied())
            runner = Runner(
                index, stage, index == count - 1, loss_fn or take_own_loss, Generators(0)
            )
            runner.call = Call(batches=[microbatch], rebuild_args=[rebuild])
            runners.append(runner)
            return describe_layer(runner)

        def loss(outputs: Tensors) -> torch.Tensor:
            return runners[0].loss(True, outputs, 0, False)

        return company.choose(
            fields
            | {
                "names": [layer.name for layer in cut.layers],
                "make": make,
                "inputs": inputs,
                "targets": flatten(microbatch.target)[0],
                "loss": loss,
                "device": store.device,
                "make_optimizer": stepping(optimizer),
                "other_bytes": fields["other_bytes"] + sum(each.tensor.nbytes for each in derived),
            }
        )
