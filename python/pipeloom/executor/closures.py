"""Finds what a stage or a loss that is no module refers to."""

import argparse
import functools
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from pipeloom.executor.replay import own_attributes
from pipeloom.executor.surroundings import is_library, is_table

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


def _walk(function: object, step: Callable[[object], Iterable[object]]) -> Iterable[object]:
    seen = {id(function): function}
    level = [function]
    for _ in range(_DEPTH):
        found = {id(each): each for value in level for each in step(value)}
        level = [each for key, each in found.items() if key not in seen]
        seen.update(found)
    return seen.values()


def reachable(function: object, kind: type[_Found], through_names: bool = False) -> list[_Found]:
    """The objects of that kind which `function` is or may use, in an order that runs repeat.

    `through_names` also follows names such as `tracker.losses` into modules and classes.
    """
    found = _walk(function, lambda value: _referents(value, through_names))
    return [each for each in found if isinstance(each, kind)]


def _is_trainers(value: object) -> bool:
    if isinstance(value, list | tuple | dict | functools.partial | types.MethodType):
        return True
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return True
    is_function = isinstance(value, types.FunctionType)
    return not is_library((value if is_function else type(value)).__module__)


def _slots_of(value: object) -> list[str]:
    members = (each for kind in type(value).__mro__ for each in vars(kind).items())
    slots = (name for name, each in members if isinstance(each, types.MemberDescriptorType))
    return [name for name in slots if hasattr(type(value), "__slots__") and hasattr(value, name)]


def _owned(value: object) -> Iterable[object]:
    if isinstance(value, torch.nn.Module):
        return [*own_attributes(value).values(), *value.children()]
    if not _is_trainers(value):
        return ()
    return [*_referents(value, False), *(getattr(value, name) for name in _slots_of(value))]


def owned_by(function: object) -> Iterator[Any]:
    """The lists, short containers, arrays and attributes that it reaches outside any library.

    An attribute in a slot comes as its owner and its name.
    """
    for each in _walk(function, _owned):
        is_short = isinstance(each, deque | dict | set) and len(each) <= _LONGEST
        if isinstance(each, list) or is_short or is_table(each):
            yield each
        elif _is_trainers(each) and not isinstance(each, torch.nn.Module | type):
            yield getattr(each, "__dict__", {})
            yield from ((each, name) for name in _slots_of(each))
