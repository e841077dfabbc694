"""Runs two microbatches together and apart, to see whether their rows act on each other.

Unlike trial.py it does so in evaluation mode, and compares block by block.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from pipeloom.errors import ExecutorError
from pipeloom.executor.batch import Batch
from pipeloom.executor.trial import on_other_rows
from pipeloom.pipeline.cut import Call, Cut
from pipeloom.pipeline.draws import keeping_generators
from pipeloom.pipeline.journal import map_tensors, tensors_in
from pipeloom.pipeline.own_loss import loss_in
from pipeloom.pipeline.proof import coarsest_rounding, run_layers

_SAMPLE = 1024
# Rounding errors grow from block to block, and never by so much at once.
_LEAP = 16
_MASK = "attention_mask"
_END = ("the result", 0)
# By a call: for each dimension that may be the rows, and the other sizes, a sample of each row.
_Samples = dict[Call, dict[tuple[int, torch.Size], torch.Tensor]]


def _refuse_rows(what: str) -> ExecutorError:
    return ExecutorError(
        f"the batch's rows act on each other, and a microbatch has only some: {what}. Make the "
        "model work on each row alone, or turn `check_rows` off to let it see one microbatch at "
        "a time",
        "FAILED_PRECONDITION",
    )


def rows_of(case: Batch) -> int:
    sizes = [len(each) for each in tensors_in((case.args, case.kwargs)) if each.dim() > 0]
    return next((size for size in sizes if size != 1), 1)


def _mask_of(batch: Batch) -> torch.Tensor | None:
    mask = batch.kwargs.get(_MASK)
    return mask if isinstance(mask, torch.Tensor) and mask.dim() == 2 else None


def _joined(first: Batch, second: Batch, picks: Sequence[int] = (0, 1)) -> Batch:
    """What was not split is the same tensor in both. `picks` are 0 for the first, or 1."""
    others = iter(tensors_in((second.args, second.kwargs)))

    def join(tensor: torch.Tensor) -> torch.Tensor:
        both = tensor, next(others)
        return tensor if both[1] is tensor else torch.cat([both[each] for each in picks])

    args, kwargs = map_tensors(join, (first.args, first.kwargs))
    return Batch._of(args, kwargs, None, None)


def _run(cut: Cut, case: Batch) -> _Samples:
    samples: _Samples = {}
    rows, mask = rows_of(case), _mask_of(case)

    def sample(call: Call, value: Any) -> None:
        hidden = (each for each in tensors_in(value) if each.is_floating_point() and each.dim() > 0)
        tensor = next(hidden, torch.empty(0, device="cpu"))
        for dim in (dim for dim, size in enumerate(tensor.shape[:2]) if size == rows):
            flat = (turned := tensor.movedim(dim, 0)).reshape(rows, -1)
            places = torch.arange(
                0, flat.size(1), (flat.size(1) // _SAMPLE) | 1, device=flat.device
            )
            taken = flat[:, places].cpu()
            # What becomes of padding matters only if it reaches a word.
            if mask is not None and turned.shape[:2] == mask.shape:
                taken *= mask.cpu()[:, places.cpu() // turned[0, 0].numel()] != 0
            samples.setdefault(call, {})[dim, turned.shape[1:]] = taken.double().nan_to_num(0, 0, 0)

    sample(_END, run_layers(cut, range(len(cut.layers)), (), case, sample))
    return samples


def _first_leap(together: _Samples, apart: Sequence[_Samples], tolerance: float) -> str | None:
    """Where they begin to differ, if they still do at the end."""
    leap, earlier, before = None, 0.0, "the batch"
    for call, by_shape in together.items():
        for shape, whole in by_shape.items():
            if all(shape in each.get(call, ()) for each in apart):
                parts = torch.cat([each[call][shape] for each in apart])
                error = float((parts - whole).norm() / whole.norm().clamp(min=1e-30))
                if leap is None and error > max(tolerance, _LEAP * earlier):
                    leap = f"between {before} and {call[0]}"
                earlier, before = error, call[0]
    return leap if earlier > tolerance else None


def _where_rows_differ(cut: Cut, cases: Sequence[Batch], tolerance: float) -> str | None:
    apart = [_run(cut, each) for each in cases]
    leap = _first_leap(_run(cut, _joined(cases[0], cases[1])), apart, tolerance)
    # A model that draws random numbers differs from itself too.
    return leap if leap and not _first_leap(_run(cut, cases[0]), apart[:1], tolerance) else None


def _loss_couples_rows(cut: Cut, cases: Sequence[Batch], tolerance: float) -> bool:
    """Whether its own loss of several rows is neither the sum of theirs nor a weighted mean."""

    def loss(*picks: int) -> float:
        found = loss_in(
            run_layers(cut, range(len(cut.layers)), (), _joined(cases[0], cases[1], picks))
        )
        return math.nan if found is None else float(found)

    def differs(value: float, *right: float) -> bool:
        return min(abs(value - each) for each in right) > tolerance * max(abs(first), abs(second))

    first, second, twice = loss(0), loss(1), loss(0, 0)
    if math.isnan(first):
        return math.isfinite(twice)
    # It may draw random numbers.
    if loss(0) != first:
        return False
    if differs(twice, first, 2 * first):
        return True
    if math.isnan(second) or not differs(both := loss(0, 1), first + second):
        return False
    # The first row's share in the pair tells its share where it comes twice.
    share = min(max((both - second) / (first - second), 0), 1) if first != second else 0.5
    return differs(both, second + share * (first - second)) or differs(
        loss(0, 0, 1), second + 2 * share / (1 + share) * (first - second)
    )


def _padded_on_the_left(case: Batch, mask: torch.Tensor) -> Batch:
    """Its first row."""
    rows = rows_of(case)
    args, kwargs = map_tensors(
        lambda t: t[:1] if t.shape[:1] == (rows,) != (1,) else t, (case.args, case.kwargs)
    )
    padded = torch.ones_like(mask[:1])
    padded[:, : mask.size(1) // 2] = 0
    return Batch._of(args, kwargs | {_MASK: padded}, None, None)


def check_left_padding(batch: Batch, microbatches: int) -> None:
    """For a model that `needs_two_rows`. It waits for the device."""
    mask = _mask_of(batch)
    if mask is not None and 1 < len(mask) < 2 * microbatches and not mask[:, 0].all():
        raise ValueError(
            "the model treats padding on the left otherwise in a microbatch of one row than in a "
            "batch; pad on the right, or give each microbatch two rows"
        )


def check_rows(cut: Cut, cases: Sequence[Batch], checks_loss: bool) -> None:
    """The model is in evaluation mode. `checks_loss` is for a loss of its own."""
    norms = (m for m in cut.model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))
    if any(each.training or each.running_mean is None for each in norms):
        return
    # An accelerator may multiply float32 with ten bits.
    least = 1e-3 if cut.store.device.type == "cpu" else 2e-2
    tolerance = max(least, _LEAP * coarsest_rounding(cut))
    where = None
    with keeping_generators(cut.store.device), on_other_rows():
        where = _where_rows_differ(cut, cases, tolerance)
        if where is None and checks_loss and rows_of(cases[0]) == 1:
            where = "in the loss" if _loss_couples_rows(cut, cases, tolerance) else None
        masks = [(each, mask) for each in cases if (mask := _mask_of(each)) is not None]
        if where is None and masks:
            lone = [_padded_on_the_left(*each) for each in masks]
            cut.needs_two_rows = _where_rows_differ(cut, lone, tolerance) is not None
    if where is not None:
        raise _refuse_rows(f"two microbatches get other values together than apart, {where}")
