"""Finds what a stage or a loss that is no module refers to."""

import functools
import types
from collections.abc import Iterator, Mapping
from typing import TypeVar

import torch

_Found = TypeVar("_Found")
_DEPTH = 4
# A longer container is data.
_LONGEST = 256


def _referents(value: object, through_names: bool) -> Iterator[object]:
    if isinstance(value, types.FunctionType):
        for cell in value.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:
                continue
        yield from value.__defaults__ or ()
        names = value.__code__.co_names
        for each in map(value.__globals__.get, names):
            yield each
            if through_names and isinstance(each, types.ModuleType | type):
                yield from map(vars(each).get, names)
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, types.MethodType):
        yield from (value.__self__, value.__func__)
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, list | tuple | dict):
        if len(value) <= _LONGEST:
            yield from value.values() if isinstance(value, Mapping) else value
    elif not isinstance(value, torch.nn.Module | torch.Tensor | types.ModuleType | type):
        yield from getattr(value, "__dict__", {}).values()


def reachable(function: object, kind: type[_Found], through_names: bool = False) -> list[_Found]:
    """The objects of that kind which `function` is or may use, in an order that runs repeat.

    `through_names` also follows names such as `tracker.losses` into modules and classes.
    """
    seen = {id(function): function}
    level = [function]
    for _ in range(_DEPTH):
        found = {id(each): each for value in level for each in _referents(value, through_names)}
        level = [each for key, each in found.items() if key not in seen]
        seen.update(found)
    return [each for each in seen.values() if isinstance(each, kind)]
