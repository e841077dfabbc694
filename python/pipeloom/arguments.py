"""Names a wrong argument, where the extension would list its signatures."""

import functools
import inspect
import numbers
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_KINDS: dict[object, tuple[Any, str]] = {
    int: (numbers.Integral, "a whole number"),
    float: (typing.SupportsFloat, "a number"),
    bool: (typing.SupportsInt, "True or False"),
    str: (str, "a string"),
    typing.Literal: (str, "a string"),
    Callable: (Callable, "a function"),
    types.NoneType: (types.NoneType, "None"),
}
# Every other whole number has 32 bits.
_RANGES = {"seed": range(2**64), "iterations": range(-(2**63), 2**63)}


def check_types(given: Mapping[str, object], hints: Mapping[str, Any], owner: str) -> None:
    """Passes over an argument whose hint has a kind that it does not know."""
    for name, value in given.items():
        hint = hints.get(name)
        is_union = typing.get_origin(hint) in (types.UnionType, typing.Union)
        choices = [
            typing.get_origin(h) or h for h in (typing.get_args(hint) if is_union else [hint])
        ]
        if not all(each in _KINDS for each in choices):
            continue
        if not any(isinstance(value, _KINDS[each][0]) for each in choices):
            takes = " or ".join(_KINDS[each][1] for each in choices)
            raise TypeError(f"{name} of {owner}() takes {takes}, not {value!r}")
        allowed = _RANGES.get(name, range(-(2**31), 2**31))
        if int in choices and isinstance(value, numbers.Integral) and int(value) not in allowed:
            raise ValueError(f"{name} of {owner}() is out of range: {value}")


def typed(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        given = dict(zip(names, args, strict=False)) | kwargs
        check_types(given, function.__annotations__, function.__name__)
        return function(*args, **kwargs)

    return call
