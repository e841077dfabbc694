"""From the arguments of `step` to what C++ takes."""

from collections.abc import Sequence
from typing import Any

import torch

from pipeloom.executor._native import extension
from pipeloom.executor.batch import Batch, Tensors, flatten, named_tensors
from pipeloom.executor.options import Count, StepOptions
from pipeloom.executor.stage import FOR_LOSS, Call

Data = Batch | Sequence[Batch] | None
# A microbatch's inputs, targets and side inputs.
Flat = tuple[Tensors, Tensors, dict[str, torch.Tensor]]


def to_microbatches(data: Data, count: int, training: bool) -> tuple[Sequence[Batch], int | None]:
    """An evaluation may have fewer than `count`. Also returns the rows that were split."""
    if data is None:
        return [Batch()] * count, None
    if isinstance(data, Batch):
        return data._split(count, at_most=not training)
    if not isinstance(data, Sequence) or not all(isinstance(each, Batch) for each in data):
        raise TypeError("a step takes a Batch or a list of them, as in Batch(x, target=y)")
    if len(data) != count and (training or not 0 < len(data) < count):
        raise ValueError(f"{len(data)} microbatches were given, and the schedule has {count}")
    return data, None


def flatten_call(
    batches: Sequence[Batch], size: int, training: bool, count: Count | None
) -> tuple[Call, list[Flat]]:
    """`size` is the schedule's number of microbatches."""
    flat: list[Flat] = []
    rebuilds = []
    has_stand_ins = False
    for batch in batches:
        inputs, rebuild = flatten(batch.args)
        targets = [] if batch.target is None else flatten(batch.target)[0] or [None]
        side = named_tensors(batch.kwargs) if batch.kwargs else {}
        if batch.loss_kwargs:
            side |= named_tensors(batch.loss_kwargs, FOR_LOSS)
        for tensor in (*targets, *side.values()):
            has_stand_ins |= training and tensor is not None and tensor.requires_grad
        if count is not None:
            has_data = training or batch.target is not None or bool(batch.kwargs)
            side[extension.COUNT] = torch.as_tensor(count(batch) if has_data else 1).double()
        flat.append((inputs, targets, side))
        rebuilds.append(rebuild)
    # C++ fills an evaluation up with its last microbatch.
    missing = size - len(batches)
    call = Call(training, [*batches, *[batches[-1]] * missing], rebuilds + rebuilds[-1:] * missing)
    call.has_stand_ins = has_stand_ins
    return call, flat


def scaling(options: StepOptions, loss_scales: bool, device: torch.device) -> dict[str, Any]:
    """`loss_scales` says that the loss function has a GradScaler of its own."""
    scaler = options.get("scaler")
    if scaler is not None and "loss_scale" in options:
        raise ValueError("a step takes scaler or loss_scale, and not both")
    if scaler is not None and scaler.is_enabled():
        # A scaler that has scaled nothing refuses to step.
        scaler.scale(torch.zeros((), device=device))
        return {"loss_scale": scaler.get_scale(), "share_overflow": True}
    if loss_scales and "loss_scale" not in options and options.get("max_grad_norm") is not None:
        raise ValueError(
            "the loss function uses a GradScaler, so max_grad_norm would clip scaled gradients; "
            "leave the loss as it is, and pass scaler= to step on every rank"
        )
    return {"loss_scale": options.get("loss_scale", 1.0), "share_overflow": loss_scales}
