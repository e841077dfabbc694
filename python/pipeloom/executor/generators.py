"""Keeps the generators of Python and NumPy from depending on what this rank's stages draw.

C++ does that for PyTorch's, in every call. These may serve a loader's thread at the same time, so
one is left alone unless a stage is seen to draw from it.
"""

import collections
import contextlib
import dataclasses
import random
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Generator:
    # The states that it gives can be compared.
    get: Callable[[], Any]
    set: Callable[[Any], None]
    seed: Callable[[int], None]


def _numpy_state() -> Any:
    name, keys, *rest = sys.modules["numpy.random"].get_state()
    return name, keys.tobytes(), *rest


def _set_numpy_state(state: Any) -> None:
    name, keys, *rest = state
    numpy = sys.modules["numpy"]
    numpy.random.set_state((name, numpy.frombuffer(keys, numpy.uint32), *rest))


_NOTHING = contextlib.nullcontext()
_PYTHON = Generator(random.getstate, random.setstate, random.seed)
_NUMPY = Generator(_numpy_state, _set_numpy_state, lambda n: sys.modules["numpy.random"].seed(n))


def _loaded() -> tuple[Generator, ...]:
    return (_PYTHON, _NUMPY) if "numpy.random" in sys.modules else (_PYTHON,)


def states() -> dict[Generator, Any]:
    return {each: each.get() for each in _loaded()}


def moved_since(earlier: dict[Generator, Any]) -> dict[Generator, Any]:
    return {each: state for each, state in earlier.items() if each.get() != state}


def work_of_other_threads() -> dict[int, int | None]:
    """The processor time of each, which stands still while it waits."""
    times: dict[int, int | None] = {}
    for thread in threading.enumerate():
        if thread is not threading.current_thread() and (number := thread.native_id):
            try:
                # Linux's clock of a thread. Unlike pthread_getcpuclockid, safe if that has ended.
                times[number] = time.clock_gettime_ns(~number << 3 | 6)
            except OSError:
                times[number] = None
    return times


@contextlib.contextmanager
def keeping() -> Iterator[None]:
    earlier = states()
    try:
        yield
    finally:
        for each, state in earlier.items():
            each.set(state)


def seed_all(seed: int) -> None:
    for each in _loaded():
        each.seed(seed)


class DrawWatch:
    def __init__(self) -> None:
        self._others = work_of_other_threads()
        self.earlier = states()

    def end(self) -> tuple[set[Generator], bool]:
        """The generators that have moved, and whether only this thread can have moved them."""
        moved = set(moved_since(self.earlier))
        return moved, bool(moved) and self._others == work_of_other_threads()


@contextlib.contextmanager
def replaying(tensors: Iterable[torch.Tensor | None]) -> Iterator[None]:
    """Takes back what this thread draws on the host, and on the device of `tensors`."""
    watch = DrawWatch()
    devices = {each.device for each in tensors if each is not None and not each.is_cpu}
    try:
        with torch.random.fork_rng(devices, device_type=next((d.type for d in devices), "cpu")):
            yield
    finally:
        moved, alone = watch.end()
        for each in moved if alone else ():
            each.set(watch.earlier[each])


class Generators:
    """A stage draws from one if that moves while no other thread runs, or in all the stage's
    forwards of a first call."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._drawn: set[Generator] = set()
        # Those that have moved in an earlier call, perhaps on another thread.
        self._suspected: set[Generator] = set()
        self._calls = collections.Counter[bool]()
        self._watches_forwards = False
        # By stage, in the first training step and the first evaluation.
        self._always_moved: dict[int, set[Generator]] | None = None

    def watching(self, stage: int | None) -> contextlib.AbstractContextManager[None]:
        return self._watching(stage) if self._watches_forwards and stage is not None else _NOTHING

    @contextlib.contextmanager
    def _watching(self, stage: int) -> Iterator[None]:
        watch = DrawWatch()
        yield
        moved, alone = watch.end()
        if self._always_moved is not None:
            self._always_moved.setdefault(stage, moved).intersection_update(moved)
        if alone and moved & self._suspected:
            raise RuntimeError(
                "this stage draws now and then from the generator of Python or NumPy, which moved "
                "in an earlier call while another thread ran, so the ranks' may be out of step; "
                "draw from PyTorch's, or from a random.Random of your own"
            )
        if alone:
            self._drawn |= moved

    @contextlib.contextmanager
    def call(self, training: bool, step: int) -> Iterator[None]:
        # Ranks that are threads share the generators.
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        self._calls[training] += 1
        self._always_moved = {} if self._calls[training] == 1 else None
        self._watches_forwards = self._always_moved is not None or bool(self._suspected)
        watch = DrawWatch()
        place = self._rank, step, 0 if training else self._calls[False]
        for each in self._drawn:
            each.seed(zlib.crc32(repr((watch.earlier[each], place)).encode()))
        try:
            yield
        finally:
            moved, alone = watch.end()
            self._drawn.update(moved if alone else (), *(self._always_moved or {}).values())
            self._suspected = (self._suspected | moved) - self._drawn
            self._watches_forwards = False
            for each in self._drawn & watch.earlier.keys():
                each.set(watch.earlier[each])
