"""Finds a trainer's overrides of PyTorch's methods, and refuses those that we would not call."""

import abc
import functools
import types
from typing import Any, ClassVar

# Each of our classes' attributes, as they were defined.
_DEFINED: dict[type, dict[str, Any]] = {}
# The classes in which the latest search found no override.
_UNCHANGED: set[type] = set()
_ABSENT = object()


@functools.cache
def _methods_of(kind: type) -> frozenset[str]:
    return frozenset(
        name
        for name in dir(kind)
        if not name.startswith("__")
        and (callable(member := getattr(kind, name)) or isinstance(member, property))
    )


class _Watched(abc.ABCMeta):
    """Notices a patch of a class, so that a step need not search the classes for one."""

    def __setattr__(cls, name: str, value: object) -> None:
        super().__setattr__(name, value)
        _UNCHANGED.clear()


def _changed(kind: type, names: frozenset[str]) -> set[str]:
    if kind in _UNCHANGED:
        return set()
    bases = kind.__mro__[:-1]
    found = {
        name
        for base in bases
        for name in names.intersection(vars(base))
        if vars(base)[name] is not _DEFINED.get(base, {}).get(name, _ABSENT)
    }
    if not found and all(isinstance(base, _Watched) for base in bases):
        _UNCHANGED.add(kind)
    return found


def refuse(owner: str, names: set[str], remedy: str) -> None:
    if names:
        raise NotImplementedError(
            f"{owner} overrides {', '.join(sorted(names))}, which pipeloom's executor never calls; "
            f"{remedy}"
        )


def replaced_in(owner: object) -> set[str]:
    """The methods of one of PyTorch's own objects that are no longer PyTorch's."""
    kind = type(owner)
    original = next(each for each in kind.__mro__ if each.__module__.startswith("torch."))
    return {
        name
        for name in _methods_of(original)
        if name in vars(owner)
        or not str(getattr(getattr(kind, name), "__module__", "torch.")).startswith("torch.")
    }


class Overridable(metaclass=_Watched):
    """A class that stands in for `_counterpart`.

    Every method of the installed PyTorch's class is watched, so one that is not known here is
    refused. It may be overridden in a subclass, or replaced on an object or on one of our classes.
    """

    _counterpart: ClassVar[type]
    _honoured: ClassVar[frozenset[str]]
    # These serve PyTorch's trial run and its warm-up of links, and we have neither.
    _without_effect: ClassVar[frozenset[str]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith(f"{__package__}."):
            _DEFINED[cls] = dict(vars(cls))

    def _overrides(self, owner: str) -> set[str]:
        """Those that are to be honoured. `owner` is for the refusal of any other."""
        names = _methods_of(self._counterpart)
        found = _changed(type(self), names)
        if not found and names.isdisjoint(vars(self)):
            return found
        found = (found | names.intersection(vars(self))) - self._without_effect
        refuse(
            owner,
            found - self._honoured,
            "move that code into the stage's module, the loss function or a hook of "
            "`schedule.executor`",
        )
        return found


def hand_out(theirs: types.ModuleType, ours: str, name: str) -> Any:
    """PyTorch's own object, for a name that our module `ours` adds nothing to."""
    if name.startswith("__") or not hasattr(theirs, name):
        raise AttributeError(f"neither {ours} nor {theirs.__name__} has {name!r}")
    return getattr(theirs, name)
