"""Fails PyTorch's clip_grad_norm_ where it has been given one rank's part of a model.

The gradients show that only after an update, and only once some rank's norm passes the bound.
"""

import functools
import inspect
import math
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from pipeloom.executor.stage import Runner

# Python has given the other numbers to debuggers, profilers and the like.
_TOOLS = 3, 4
# For each open executor, its stages.
_watched: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Runner]] = weakref.WeakKeyDictionary()


def _is_all_of(runners: Iterable[Runner], given: set[int]) -> bool:
    own = {id(w) for each in runners for w in each.parameters() if w.grad is not None}
    return len(own) > 1 and own <= given


def _on_return(*_: object) -> None:
    arguments = sys._getframe(1).f_locals
    # That only measures the norm, for the trainer to reduce.
    if arguments["max_norm"] == math.inf:
        return
    given = set(map(id, arguments["parameters"]))
    if any(_is_all_of(each, given) for each in list(_watched.values())):
        raise RuntimeError(
            "clip_grad_norm_ has gone by the norm of this rank's gradients alone; give "
            "`max_grad_norm` to the step, or turn `check_clipping` off"
        )


@functools.cache
def _install() -> None:
    if sys.version_info >= (3, 12):
        monitoring, function = sys.monitoring, inspect.unwrap(torch.nn.utils.clip_grad_norm_)
        for tool in [each for each in _TOOLS if monitoring.get_tool(each) is None][:1]:
            monitoring.use_tool_id(tool, "pipeloom")
            monitoring.register_callback(tool, monitoring.events.PY_RETURN, _on_return)
            monitoring.set_local_events(tool, function.__code__, monitoring.events.PY_RETURN)


def watch(executor: object, runners: Iterable[Runner]) -> None:
    _watched[executor] = weakref.WeakSet(runners)
    _install()


def forget(executor: object) -> None:
    _watched.pop(executor, None)
