"""What a loss function returns, and what can be told of it before it runs."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from pipeloom.executor.context import report_returned

# Returns the loss, a tuple that starts with it, or a dict that has it as "loss".
LossFunction = Callable[..., Any]


def take_loss(result: object) -> torch.Tensor:
    """Reports whatever came beside the loss as metrics, by its key or else its position."""
    if isinstance(result, torch.Tensor):
        return result
    named: dict[str, Any] = {}
    if isinstance(result, tuple | list) and result:
        for position, each in enumerate(result[1:], 1):
            named |= each if isinstance(each, Mapping) else {str(position): each}
        named["loss"] = result[0]
    elif isinstance(result, Mapping):
        named = dict(result)
    loss = named.pop("loss", None)
    if not isinstance(loss, torch.Tensor):
        raise TypeError(
            "the loss function must return a tensor, a tuple that starts with one or a dict with "
            f'one as "loss", not this {type(result).__name__}'
        )
    for name, value in named.items():
        if value is not None:
            report_returned(name, value)
    return loss


def refuse_pairs(loss_fn: object, output: object, target: object) -> None:
    """A module whose reduction is known is never tried, and may broadcast rows against rows."""
    if not isinstance(loss_fn, nn.MSELoss | nn.L1Loss | nn.SmoothL1Loss | nn.HuberLoss):
        return
    if not (isinstance(output, torch.Tensor) and isinstance(target, torch.Tensor)):
        return
    short, long = sorted((output.shape, target.shape), key=len)
    if 0 < len(short) < len(long) and short[0] == long[0] and long[-len(short)] == 1:
        raise ValueError(
            f"the output has the shape {list(output.shape)} and the target {list(target.shape)}, "
            "so the loss sets each row against every other's target; give them the same shape"
        )
