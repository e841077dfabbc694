"""Tries a miniature of an optimiser, to see whether one weight's gradient moves the others.

That shows what no watch on operators can: sums that Python adds up, and fused kernels.
"""

import collections
import copy
import enum
import functools
import numbers
import sys
import threading
import types
from typing import Any

import torch
from torch.optim import Optimizer

from pipeloom.executor import generators
from pipeloom.executor.outward import staying_inside
from pipeloom.executor.silence import silence
from pipeloom.executor.trial import one_at_a_time, uncompiled

# An estimate of the step size takes some steps to leave its start.
_STEPS = 64
_GROUPS = 4
_WEIGHTS_IN_A_GROUP = 4
_LONGEST_SIDE = 8
_CONSTANTS = (types.NoneType, numbers.Number, str, enum.Enum, type, torch.dtype, torch.device)
_thread = threading.local()


def is_running() -> bool:
    return getattr(_thread, "runs", False)


def needs_trial(optimizer: Optimizer) -> bool:
    is_pytorchs = type(optimizer).__module__.startswith("torch.optim.")
    return not is_pytorchs or isinstance(optimizer, torch.optim.LBFGS)


def _size(group: dict[str, Any]) -> int:
    return sum(each.grad is not None for each in group["params"])


class _Miniature:
    """Shares nothing that a step could change with the original."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._random = torch.Generator().manual_seed(0)
        self._copies: dict[int, Any] = {}
        self.optimizer: Optimizer = self._copy(optimizer)

    def noise(self, like: torch.Tensor) -> torch.Tensor:
        shape = [min(side, _LONGEST_SIDE) for side in like.shape]
        noise = torch.randn(shape, generator=self._random, device="cpu")
        return noise.to(like.device, torch.promote_types(like.dtype, torch.float32))

    def _weight_like(self, weight: torch.Tensor) -> torch.Tensor:
        return (self.noise(weight) / 50).requires_grad_()

    def _copy(self, value: Any) -> Any:
        if isinstance(value, _CONSTANTS):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = self._make(value)
        return self._copies[id(value)]

    def _make(self, value: Any) -> Any:
        if isinstance(value, Optimizer):
            return self._make_optimizer(value)
        if isinstance(value, torch.Tensor):
            return value.detach().clone() if value.numel() <= 1 else self.noise(value)
        if isinstance(value, dict):
            twin = copy.copy(value)
            twin.clear()
            twin.update({self._copy(key): self._copy(each) for key, each in value.items()})
            return twin
        if type(value) in (list, tuple, set):
            return type(value)(map(self._copy, value))
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self._copy(value.__self__))
        if isinstance(value, functools.partial):
            keywords = self._copy(value.keywords)
            return functools.partial(self._copy(value.func), *self._copy(value.args), **keywords)
        if isinstance(value, types.BuiltinFunctionType) or (
            isinstance(value, types.FunctionType) and not value.__closure__
        ):
            return value
        try:
            blank: object = object.__new__(type(value))
        except TypeError:
            blank = None
        # A step that uses a model, a closure or a process group fails on what stands for it.
        is_plain = hasattr(blank, "__dict__") and not isinstance(value, torch.nn.Module)
        return self._fill(blank, value, {}) if is_plain else object()

    def _fill(self, twin: Any, value: object, fresh: dict[str, Any]) -> Any:
        self._copies[id(value)] = twin
        for name, each in vars(value).items():
            # A scheduler has wrapped the original's own step.
            if name != "step" or not callable(each):
                vars(twin)[name] = fresh[name] if name in fresh else self._copy(each)
        return twin

    def _make_optimizer(self, optimizer: Optimizer) -> Optimizer:
        # A wrapper shares these with the optimiser inside it.
        self._copies.setdefault(id(optimizer.state), collections.defaultdict(dict))
        largest = sorted(optimizer.param_groups, key=_size, reverse=True)[:_GROUPS]
        for group in optimizer.param_groups:
            weights = [each for each in group["params"] if each.grad is not None]
            for weight in weights:
                self._copies.setdefault(id(weight), self._weight_like(weight))
            few = [self._copy(each) for each in weights[:_WEIGHTS_IN_A_GROUP]]
            # Its other weights may all be on other ranks.
            while group is largest[0] and 0 < len(few) < _WEIGHTS_IN_A_GROUP:
                few.append(self._weight_like(few[len(few) - len(weights)]))
            is_kept = any(group is each for each in largest)
            self._copies.setdefault(id(group["params"]), few if is_kept else [])
        hooks = {name: collections.OrderedDict[int, Any]() for name in vars(optimizer)}
        fresh = {name: each for name, each in hooks.items() if name.endswith("_hooks")}
        twin: Optimizer = self._fill(object.__new__(type(optimizer)), optimizer, fresh)
        for group in twin.param_groups:
            # A warm-up starts from 0.
            if "initial_lr" in group or group.get("lr") == 0:
                group["lr"] = group.get("initial_lr") or 1e-3
        return twin


def _train(
    optimizer: Optimizer, takes_closure: bool, disturbed: int | None
) -> list[list[torch.Tensor]]:
    """Each group's weights after some steps. The first of group `disturbed` gets wild gradients."""
    miniature = _Miniature(optimizer)
    groups = [list(group["params"]) for group in miniature.optimizer.param_groups]
    goals = {weight: miniature.noise(weight) for group in groups for weight in group}
    wild = None if disturbed is None else groups[disturbed][0]

    def find_gradients(step: int) -> torch.Tensor:
        for weight, goal in goals.items():
            weight.grad = (weight.detach() - goal) * ((-1) ** step * 1e3 if weight is wild else 1)
        return torch.ones(())

    with generators.replaying(goals):
        for step in range(_STEPS):
            find_gradients(step)
            closure: Any = [functools.partial(find_gradients, step)] if takes_closure else []
            miniature.optimizer.step(*closure)
    return groups


def _couples_weights(optimizer: Optimizer, takes_closure: bool) -> bool:
    sizes = list(map(_size, optimizer.param_groups))
    train = functools.partial(_train, optimizer, takes_closure)
    largest = sizes.index(max(sizes))
    calm, disturbed = train(None), train(largest)
    # The last of each group, since neighbours may belong together, as LoRA's do.
    lasts = [(n, a[-1], b[-1]) for n, a, b in zip(sizes, calm, disturbed, strict=True) if a]
    if 2 * sum(n for n, a, b in lasts if not torch.equal(a, b)) < sum(n for n, _, _ in lasts):
        return False
    pairs = zip(calm, train(None), strict=True)
    return all(all(map(torch.equal, ours, again)) for ours, again in pairs)


def couples_weights(optimizer: Optimizer, takes_closure: bool) -> bool:
    """False too if it cannot be tried, or if it calls a collective, which may well be the cure."""
    # Under a profiler, nothing would stop it before a collective.
    if not needs_trial(optimizer) or sys.getprofile():
        return False
    _thread.runs = True
    try:
        with one_at_a_time, uncompiled(), silence(), staying_inside():
            return _couples_weights(optimizer, takes_closure)
    except Exception:
        return False
    finally:
        _thread.runs = False
