"""`scale_grads`: divides what a step adds to each gradient by the number of microbatches."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from pipeloom.executor.batch import Batch, flatten
from pipeloom.executor.sharded_norm import local_gradients


def _tensors(batches: Iterable[Batch]) -> Iterator[torch.Tensor | None]:
    for batch in batches:
        for value in (batch.args, batch.target, batch.kwargs or None, batch.loss_kwargs or None):
            if value is not None:
                yield from flatten(value)[0]


def leaves_behind(batches: Iterable[Batch]) -> list[torch.Tensor]:
    """The tensors whose `grad` a backward through these batches would add to, with repeats."""
    leaves = []
    pending: list[Any] = []
    for tensor in _tensors(batches):
        if tensor is not None and tensor.requires_grad:
            if tensor.is_leaf or tensor.retains_grad:
                leaves.append(tensor)
            pending.append(tensor.grad_fn)
    seen = {None}
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if node.name() == "torch::autograd::AccumulateGrad":
            leaves.append(node.variable)
        pending += [earlier for earlier, _ in node.next_functions]
    return leaves


@contextlib.contextmanager
def dividing(weights: Sequence[torch.Tensor], count: int) -> Iterator[None]:
    """What earlier steps have left is multiplied first, so that it is not divided twice."""
    if gradients := local_gradients(weights):
        torch._foreach_mul_(gradients, count)
    try:
        yield
    finally:
        if gradients := local_gradients(weights):
            torch._foreach_div_(gradients, count)
