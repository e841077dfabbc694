"""What a stage or a loss can ask of the executor that runs it, and tell it."""

import contextlib
import numbers
import threading
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from pipeloom.executor._native import extension
from pipeloom.executor.boundary import is_dtensor
from pipeloom.executor.options import check_choice

_local = threading.local()


@contextlib.contextmanager
def muted(recomputing: bool = False) -> Iterator[None]:
    """For a model's code that is only being tried, or that another stage has run for real."""
    before = _is_muted(), getattr(_local, "recomputing", False)
    _local.muted, _local.recomputing = True, recomputing
    try:
        yield
    finally:
        _local.muted, _local.recomputing = before


def _is_muted() -> bool:
    return getattr(_local, "muted", False)


@contextlib.contextmanager
def refusing_added_losses(reason: str) -> Iterator[None]:
    """For a forward whose graph the executor's own backward must not enter."""
    before, _local.refusal = getattr(_local, "refusal", None), reason
    try:
        yield
    finally:
        _local.refusal = before


class _Fields(NamedTuple):
    stage: int
    microbatch: int
    step: int
    training: bool
    # Also in a trial, and in a backward, as while a checkpoint repeats its forward.
    recomputing: bool
    loss_weight: float


class StageContext(_Fields):
    __slots__ = ()

    @property
    def loss_weight(self) -> float:
        """The factor by which the backward multiplies this microbatch's loss."""
        # The executor must know who relies on it, and may have to ask the device.
        if extension.in_stage() and extension.context()[:4] == self[:4]:
            return extension.loss_weight()
        return self[5]


def stage_context() -> StageContext:
    """Tells the stage or the loss that calls it what it is being run for."""
    if _is_muted() and not extension.in_stage():
        return StageContext(0, 0, 0, True, True, 1.0)
    context = StageContext(*extension.context())
    return context._replace(recomputing=True) if getattr(_local, "recomputing", False) else context


def add_loss(loss: torch.Tensor, reduction: Literal["loss", "mean", "sum"] | None = None) -> None:
    """Adds one number, such as a balance loss, to this microbatch's loss, from any stage.

    `reduction` says whether it is a mean over the rows or a sum, or is weighed like the loss.
    """
    # In the order of the C++ enumeration.
    choices = ("loss", "mean", "sum")
    place = 3 if reduction is None else choices.index(check_choice("reduction", reduction, choices))
    if (reason := getattr(_local, "refusal", None)) is not None:
        raise NotImplementedError(f"add_loss cannot be used here: {reason}")
    if not _is_muted():
        extension.add_loss(loss.full_tensor() if is_dtensor(loss) else loss, place)


def report(
    name: str, value: torch.Tensor | float, reduction: Literal["mean", "sum"] = "mean"
) -> None:
    """Adds one number to this microbatch's value of `StepResult.metrics[name]`.

    A mean weighs the microbatches as the loss does.
    """
    choices = ("mean", "sum")
    _report(name, value, choices.index(check_choice("reduction", reduction, choices)))


def report_returned(name: str, value: torch.Tensor | float) -> None:
    """For a number beside the loss, whose reduction the executor finds out."""
    _report(name, value, 2)


def _report(name: str, value: torch.Tensor | float, reduction: int) -> None:
    """`reduction` is a place in the C++ enumeration."""
    if _is_muted():
        return
    if not isinstance(value, torch.Tensor):
        if not hasattr(value, "__float__"):
            raise TypeError(f"the metric {name!r} must be one number, not a {type(value).__name__}")
        is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        value = torch.tensor(value, dtype=torch.int64 if is_whole else torch.float64, device="cpu")
    extension.report(name, value.full_tensor() if is_dtensor(value) else value, reduction)
