"""Takes back what a loss function that is only tried has added to the trainer's logs."""

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

from pipeloom.executor import generators
from pipeloom.executor.closures import owned_by
from pipeloom.executor.replay import put_back


def _refill(window: deque[Any], earlier: deque[Any]) -> None:
    window.clear()
    window.extend(earlier)


@contextlib.contextmanager
def unlogged(function: object) -> Iterator[None]:
    """For the containers, arrays and meters in its reach. What another thread writes must stay."""
    others, undo = generators.work_of_other_threads(), contextlib.ExitStack()
    for each in owned_by(function):
        if isinstance(each, list):
            undo.callback(each.__delitem__, slice(len(each), None))
        elif isinstance(each, deque):
            undo.callback(_refill, each, each.copy())
        elif isinstance(each, tuple):
            owner, name = each
            undo.callback(object.__setattr__, owner, name, getattr(owner, name))
        elif isinstance(each, set):
            undo.callback(each.intersection_update, each.copy())
        elif isinstance(each, dict):
            undo.callback(put_back, each, each.copy())
        else:
            undo.callback(each.__setitem__, ..., each.copy())
    try:
        yield
    finally:
        if others == generators.work_of_other_threads():
            undo.close()
