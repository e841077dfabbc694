"""Lets a trainer watch everything that an executor does."""

import os
from collections.abc import Callable
from typing import Generic, Literal, NamedTuple, Self, TypeVar

import torch

from pipeloom._core import Action
from pipeloom.costs import Costs, Path
from pipeloom.executor._native import blocking, extension

# In the order of the C++ enumeration.
HookKind = Literal["step", "compute", "message", "collective", "wait", "copy"]


class HookEvent(NamedTuple):
    kind: HookKind
    # The same in a pre hook and its post hook.
    id: int
    step: int
    training: bool
    # The compute or the message, which gives the stage and the microbatch.
    action: Action | None
    # What an all-reduce is for.
    collective: str | None
    # The rank at the other end of a message.
    peer: int | None
    # What compute takes (before) or gives (after), or what a message or all-reduce carries.
    tensors: list[torch.Tensor | None]
    # In a post hook: whether the work has finished, or is only enqueued on `stream`.
    finished: bool
    stream: torch.Stream | None


class HookHandle:
    """Dropping it leaves the hook registered. As a context manager it removes it at the end."""

    def __init__(self, handle: extension.HookHandle, forget: Callable[[], object]) -> None:
        self._handle = handle
        self._forget = forget

    def remove(self) -> None:
        self._handle.remove()
        self._forget()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


_Native = TypeVar("_Native", extension.Tracer, extension.Profiler)


class _Observer(Generic[_Native]):
    def __init__(self, observer: _Native) -> None:
        self._observer: _Native | None = observer

    def write(self, path: Path) -> None:
        """Every rank of the pipeline calls this, and rank 0 of replica 0 writes the file."""
        blocking(self._open().write, os.fsencode(path))

    def close(self) -> None:
        """Stops recording, and drops the record."""
        self._observer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(self) -> _Native:
        if self._observer is None:
            raise RuntimeError(
                f"this {type(self).__name__} is closed, by itself or with its executor"
            )
        return self._observer


class Tracer(_Observer[extension.Tracer]):
    """Records a timeline of the training steps, for Perfetto. `Executor.trace` makes one."""

    def gather(self) -> str:
        """The whole pipeline's trace, as JSON. Every rank of it calls this."""
        return blocking(self._open().gather)


class Profiler(_Observer[extension.Profiler]):
    """Measures costs for `simulate` and `tune`. `Executor.profile` makes one."""

    def gather(self) -> Costs:
        """Each stage's median times, in milliseconds. Every rank of the pipeline calls this."""
        return Costs._from_native(blocking(self._open().gather))
