"""Finds the loss and the other numbers in what a model returns."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch


def _is_number(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() == 0


def loss_in(output: Any) -> torch.Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, torch.Tensor):
        return loss.reshape(()) if loss.dim() > 0 and loss.numel() == 1 else loss
    listed = output if isinstance(output, tuple | list) else [output]
    return next((each for each in listed if _is_number(each) and each.is_floating_point()), None)


def _numbers_in(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _numbers_in(f"{name}.{key}" if name else str(key), each)
    elif _is_number(value) or isinstance(value, int | float):
        yield name, value


def numbers_beside_loss(output: Any) -> Iterator[tuple[str, Any]]:
    """Each has its key or field as its name, or else its position."""
    loss = loss_in(output)
    if hasattr(output, "_asdict"):
        output = output._asdict()
    if isinstance(output, tuple | list):
        for position, each in enumerate(output):
            if each is not loss:
                yield from _numbers_in("" if isinstance(each, Mapping) else str(position), each)
        return
    fields = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    yield from _numbers_in("", {k: v for k, v in fields.items() if k != "loss"})


def take_own_loss(output: tuple[Any, Any], target: object) -> torch.Tensor:
    """The loss function for a model that computes its loss."""
    if output[0] is None:
        raise ValueError(
            "the model's forward returns no loss; put its labels in the batch, or give loss_fn. A "
            "loss is the result's `loss`, or a tensor of no dimensions"
        )
    loss: torch.Tensor = output[0]
    return loss
