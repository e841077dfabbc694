"""Lists and dicts in which a block may leave a tensor for the code after it.

The example shows where that happens, and those are tapped or refused. One that fills only later,
as after a warm-up, would stay empty on the stages that skip the block.
"""

import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from pipeloom.executor.closures import reachable

_CONTAINERS = (list, dict, tuple)
_PLAIN = torch.Tensor | int | float | str | None
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def _has_tensor(value: object, with_graph: bool, depth: int = 3) -> bool:
    if isinstance(value, torch.Tensor):
        return not with_graph or value.grad_fn is not None
    if isinstance(value, contextvars.ContextVar):
        value = value.get(None)
    if depth == 0 or not isinstance(value, _CONTAINERS):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return any(_has_tensor(each, with_graph, depth - 1) for each in parts)


class Collectors:
    def __init__(self) -> None:
        # Those that the example has filled.
        self._known: set[object] = set()
        # By place: what was there last, and the collections that it refers to.
        self._seen: dict[object, tuple[object, list[Any]]] = {}

    def learn(self, unit: nn.Module, args: Any) -> None:
        """After a call of `unit` for the example."""
        found = self._around(unit, args)
        self._known.update(key for key, _, each in found if _has_tensor(each, with_graph=False))

    def find_new(self, unit: nn.Module, args: Any) -> str | None:
        """After a later call, the place where it has newly left a tensor with a graph."""
        for key, place, each in self._around(unit, args):
            if key not in self._known and _has_tensor(each, with_graph=True):
                return place
        return None

    def _around(self, unit: nn.Module, args: Any) -> Iterator[tuple[object, str, Any]]:
        for position, each in args:
            if isinstance(each, _CONTAINERS):
                yield (unit, position), "an argument", each
        for module in unit.modules():
            attributes = vars(module)
            others: dict[object, object] = {"its class": type(module)}
            for name in attributes.keys() - _OF_EVERY_MODULE:
                if isinstance(value := attributes[name], _CONTAINERS):
                    yield (module, name), f"the attribute {name!r}", value
                elif not isinstance(value, _PLAIN):
                    others[name] = value
            hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
            for place, value in (*others.items(), *enumerate(hooks)):
                seen = self._seen.get((module, place))
                if seen is None or seen[0] is not value:
                    find = _of_class if isinstance(value, type) else _referred_to
                    seen = self._seen[module, place] = value, find(value)
                for each in seen[1]:
                    yield id(each), "a collection that it or a hook refers to", each


def _referred_to(value: object) -> list[Any]:
    found = reachable(value, object, through_names=True)
    return [each for each in found if each is not value and _may_collect(each)]


@functools.cache
def _of_class(kind: type) -> list[Any]:
    own = (each for each in kind.__mro__ if not each.__module__.startswith(("torch.", "builtins")))
    members = [value for each in own for value in vars(each).values()]
    return [found for value in members for found in _referred_to([value])]


def _may_collect(value: Any) -> bool:
    """Tables of names or classes are no collectors."""
    if not isinstance(value, list | dict):
        return isinstance(value, contextvars.ContextVar)
    parts = value.values() if isinstance(value, dict) else value
    return all(each is None or isinstance(each, (torch.Tensor, *_CONTAINERS)) for each in parts)
