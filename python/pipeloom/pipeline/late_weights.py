"""Refuses a penalty on the last stage's weights that the example did not have.

It is as likely to go over all that this rank has, as EWC's does, and so to leave out the others'.
"""

from typing import Any

import torch

from pipeloom.errors import ExecutorError
from pipeloom.pipeline.cut import Cut
from pipeloom.pipeline.store import Held


def check_use(cut: Cut, held: Held | None) -> None:
    """For a use with a graph, after a pipeline's last stage has begun and outside any unit."""
    if held is None or held.is_buffer or held in cut.loose:
        return
    if any(held in cut.store.within(each) for each in cut.units):
        raise ExecutorError(
            f"the loss uses {held.name} itself, which it did not for the example, and a penalty "
            "on this rank's weights would leave out the other ranks'. Have it run when the "
            "pipeline is built, if only with a factor of 0, or add its gradient to those of "
            "`pipeline.parameters()` after the step",
            "FAILED_PRECONDITION",
        )


def check_loss(cut: Cut, loss: torch.Tensor, first_node: int) -> None:
    """The loss function's nodes begin at `first_node`."""
    pending: list[Any] = [loss.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            check_use(cut, cut.store.find(node.variable))
        elif node._sequence_nr() >= first_node:
            pending += (each for each, _ in node.next_functions)
