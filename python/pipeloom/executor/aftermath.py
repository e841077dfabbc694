"""Whether a real call has done anything that a repeat of it could not take back."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pipeloom.executor import generators
from pipeloom.executor.counts import Counts
from pipeloom.executor.outward import Writes
from pipeloom.executor.surroundings import Surroundings

_MOST_KEPT = 4096


class Aftermath:
    """Made before the call."""

    def __init__(self, before: Surroundings) -> None:
        self.modules = before.of_kind(torch.nn.Module)
        # The other objects whose numbers it has moved on.
        self.holders: list[Any] = []
        # The lists and dicts that it has filled, beside its modules' own.
        self.containers: list[Any] = []
        self._before, self._counts = before, Counts(before.holders())
        self._others, self.writes = generators.work_of_other_threads(), Writes()

    def is_undoable(self, may_set: bool) -> bool:
        """With `may_set`, it may have set attributes, and filled lists and dicts."""
        has_written = self.writes.any()
        # A loader's thread may have moved them, or a rank that is one.
        is_main = threading.current_thread() is threading.main_thread()
        is_alone = is_main and self._others == generators.work_of_other_threads()
        moved = self._counts.moved() if is_alone else Counts(())
        now = moved.now()
        moved.put_back()
        changed = self._before.changed(may_set)
        now.put_back()
        self.holders = moved.holders()
        self.containers = changed or []
        kinds = (dict, list) if may_set and is_alone else ()
        return (
            changed is not None
            and not has_written
            and all(isinstance(each, kinds) for each in changed)
        )


def _write_back(tensor: torch.Tensor, values: torch.Tensor, version: int) -> None:
    if tensor._version != version and tensor.shape == values.shape:
        tensor.data.copy_(values)


@contextlib.contextmanager
def restoring(before: Surroundings, containers: Sequence[object]) -> Iterator[None]:
    """For a repeat, which may do more than fill the `containers` that the real call has."""
    others = generators.work_of_other_threads()
    try:
        with contextlib.ExitStack() as stack:
            for own in before.of_kind(torch.Generator):
                stack.callback(own.set_state, own.get_state())
            for tensor in before.of_kind(torch.Tensor):
                is_small = type(tensor) is torch.Tensor and tensor.numel() <= _MOST_KEPT
                if is_small and not tensor.is_inference():
                    stack.callback(_write_back, tensor, tensor.detach().clone(), tensor._version)
            yield
    finally:
        # What another thread has written must stay.
        before.put_back(None if others == generators.work_of_other_threads() else containers)
