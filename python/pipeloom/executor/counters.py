"""Finds a forward or a loss that goes by a count of its calls, now or after any warm-up.

The unsplit model is called once in a step, and a stage once for each microbatch.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from pipeloom.executor.counts import Counts

# In calls. The second is past any warm-up, and no multiple of a log's interval.
_LEAPS = (1, 2**24 + 1)


class Outcome(NamedTuple):
    outputs: Sequence[torch.Tensor | None]
    # Whatever else decides the gradients.
    graph: object


def _single_buffers(modules: Sequence[nn.Module]) -> dict[tuple[nn.Module, str], float]:
    # A batch norm's count only weighs its statistics.
    own = (each for each in modules if not isinstance(each, nn.modules.batchnorm._NormBase))
    return {
        (module, name): float(each.item())
        for module in own
        for name, each in module._buffers.items()
        if type(each) is torch.Tensor and each.numel() == 1
        if not (each.is_meta or each.is_complex() or each.dtype == torch.bool)
    }


def _difference(ours: Outcome, theirs: Outcome) -> float:
    """The largest, in roundings. An overflow shows nothing."""
    pairs = list(zip(ours.outputs, theirs.outputs, strict=False))
    if ours.graph != theirs.graph or len(ours.outputs) != len(theirs.outputs):
        return math.inf
    largest = 0.0
    for a, b in pairs:
        if a is None or b is None or a.shape != b.shape:
            largest = largest if a is b else math.inf
        elif a.is_floating_point():
            a, b, eps = a.detach(), b.detach(), torch.finfo(a.dtype).eps
            apart, size = (each.nan_to_num(0, 0, 0).float().norm().item() for each in (a - b, a))
            largest = max(largest, apart / (eps * size + 1e-30))
    return largest


class Counters:
    """Made before a call. They are the numbers in attributes and buffers that it moves on."""

    def __init__(self, modules: Sequence[nn.Module], holders: Sequence[object]) -> None:
        self._modules = modules
        self._counts, self._buffers = Counts([*modules, *holders]), _single_buffers(modules)
        self._rises: list[tuple[Any, str, float]] = []

    def see_call(self) -> None:
        now = _single_buffers(self._modules)
        rises = ((*key, now.get(key, each) - each) for key, each in self._buffers.items())
        # Other buffers hold estimates, which may be refined with each microbatch.
        self._rises = self._counts.rises() + [r for r in rises if r[2] > 0 and r[2].is_integer()]

    def leap(self, calls: int) -> None:
        for holder, name, rise in self._rises:
            if name in vars(holder):
                put = type.__setattr__ if isinstance(holder, type) else object.__setattr__
                put(holder, name, vars(holder)[name] + rise * calls)
            else:
                holder._buffers[name] = holder._buffers[name] + int(rise) * calls

    def that_matter(self, repeat: Callable[[int], Outcome]) -> str:
        """Their names, if they do. `repeat(calls)` leaps ahead, calls again and undoes both."""
        for calls in _LEAPS if self._rises else ():
            is_felt = False
            # What fails so far ahead shows nothing.
            with contextlib.suppress(Exception):
                now = repeat(0)
                apart = _difference(now, repeat(calls))
                is_felt = apart > 4 and apart > 10 * _difference(now, repeat(0))
            if is_felt:
                kinds = ((h if isinstance(h, type) else type(h), k) for h, k, _ in self._rises)
                return ", ".join(sorted({f"{kind.__name__}.{name}" for kind, name in kinds}))
        return ""
