"""Refuses a loss that gathers terms from the model's modules, of which a rank runs only some."""

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from pipeloom.executor.closures import reachable
from pipeloom.executor.surroundings import names_in

_REMEDY = "let each stage give its share to add_loss, or turn `check_ties` off"


@functools.lru_cache(maxsize=1024)
def _set_in(code: types.CodeType) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR"}


def _left_by(module: nn.Module) -> set[str]:
    """The attributes that its forward sets, or a method which that names."""

    def code_of(name: str) -> list[types.CodeType]:
        method: Any = inspect.unwrap(getattr(type(module), name, id))
        return [method.__code__] if inspect.isfunction(method) else []

    forward = code_of("forward")
    named = [code for each in forward for name in each.co_names for code in code_of(name)]
    return {name for code in forward + named for name in _set_in(code)}


def _all_of(roots: Iterable[nn.Module]) -> list[nn.Module]:
    return list(dict.fromkeys(each for root in roots for each in root.modules()))


def _is_unset(module: nn.Module, name: str) -> bool:
    value = getattr(module, name, None)
    return value is None or (isinstance(value, int | float) and value == 0)


def refuse_loss_over_own_modules(loss_fn: object, stages: Iterable[nn.Module]) -> None:
    """For a rank without the last stage, where that function will never run."""
    own, reached = _all_of(stages), _all_of(reachable(loss_fn, nn.Module))
    weights, theirs = (
        {id(w) for m in each for w in m.parameters(False)} for each in (own, reached)
    )
    if not (theirs and theirs <= weights):
        return
    call = type(loss_fn).forward if isinstance(loss_fn, nn.Module) else loss_fn
    functions = reachable(call, types.FunctionType)
    names = {name for each in functions for name in names_in(each, strings=True)}
    # The first weight often only shows the device.
    takes_weights = names & {"parameters", "named_parameters"} and "next" not in names
    takes_terms = names & {"modules", "named_modules"} and any(
        names & _left_by(each) for each in own
    )
    if takes_weights or takes_terms:
        raise ValueError(
            f"the loss function goes over this rank's {'weights' if takes_weights else 'modules'}, "
            f"but runs only on the last stage's rank, and would leave them out; {_REMEDY}"
        )


@contextlib.contextmanager
def refusing_absent_terms(loss_fn: object, stages: Iterable[nn.Module]) -> Iterator[None]:
    """Around a loss. It fails if that looks for what another rank's forward would have left."""
    own, read = set(_all_of(stages)), set[tuple[nn.Module, str]]()

    def watch(module: nn.Module, name: str) -> Any:
        read.add((module, name))
        return object.__getattribute__(module, name)

    unset = [
        (module, name)
        for module in _all_of(reachable(loss_fn, nn.Module))
        if module not in own and type(module).__getattribute__ is object.__getattribute__
        for name in sorted(_left_by(module))
        if _is_unset(module, name)
    ]
    with contextlib.ExitStack() as stack:
        for module in dict(unset):
            kind = type(module)
            stack.callback(object.__setattr__, module, "__class__", kind)
            module.__class__ = type(kind.__name__, (kind,), {"__getattribute__": watch})
        yield
    for module, name in unset:
        if (module, name) in read and (module, "forward") not in read and _is_unset(module, name):
            raise RuntimeError(
                f"the loss reads {type(module).__name__}.{name}, which a forward sets, from a "
                f"module that does not run on this rank; {_REMEDY}"
            )
