"""How an executor weighs its microbatches, as far as that can be told before the loss runs."""

import functools
from typing import Any

import torch
from torch import nn

from pipeloom.executor.batch import Batch
from pipeloom.executor.options import Count, ExecutorOptions, Reduction

_CROSS_ENTROPIES = nn.CrossEntropyLoss | nn.NLLLoss


def known_reduction(loss_fn: Any) -> Reduction | None:
    """That of one of PyTorch's own loss modules, where the graph would show it too late."""
    if type(loss_fn).__module__ != nn.MSELoss.__module__:
        return None
    if isinstance(loss_fn, _CROSS_ENTROPIES) and loss_fn.reduction in ("mean", "sum"):
        return "token_mean"
    return "total" if loss_fn.reduction == "sum" else None


def _count_labels(module: Any, batch: Batch) -> torch.Tensor | float:
    labels = batch.target
    if labels is None or labels.is_floating_point():
        return 1 if labels is None else labels.numel()
    counted: torch.Tensor = labels != module.ignore_index
    if module.weight is not None:
        counted = module.weight.double()[labels * counted] * counted
    return counted.sum()


class Weighing:
    def __init__(self, loss_fn: object, options: ExecutorOptions) -> None:
        self.reduction, self._count = options.get("reduction"), options.get("count")
        self._module: Any = None
        if self.reduction is None and self._count is None:
            self.reduction = known_reduction(loss_fn)
            self._module = loss_fn if self.reduction is not None else None

    @property
    def may_count(self) -> bool:
        return self._count is not None or isinstance(self._module, _CROSS_ENTROPIES)

    def now(self) -> tuple[Count | None, bool]:
        """What to count in this call, and whether the loss is a sum after all.

        Trainers change a module's settings, as to sum in an evaluation or to weigh classes late.
        """
        module = self._module
        if module is None:
            return self._count, False
        if known_reduction(module) != self.reduction:
            raise ValueError(
                f"the reduction of the {type(module).__name__} has become {module.reduction!r} "
                "since the executor was made; make it anew, or give it a function that calls the "
                "module"
            )
        if self.reduction == "total" or module.reduction == "sum":
            return None, self.reduction != "total"
        is_plain = module.weight is None and module.ignore_index == -100
        return None if is_plain else functools.partial(_count_labels, module), False
