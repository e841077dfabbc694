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
import zlib
from collections.abc import Callable, Iterator
from typing import Any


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


def states() -> dict[Generator, Any]:
    loaded = (_PYTHON, _NUMPY) if "numpy.random" in sys.modules else (_PYTHON,)
    return {each: each.get() for each in loaded}


def moved_since(earlier: dict[Generator, Any]) -> dict[Generator, Any]:
    return {each: state for each, state in earlier.items() if each.get() != state}


class Generators:
    """A stage draws from one if it moves in all the stage's forwards of a first call."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._drawn: set[Generator] = set()
        self._calls = collections.Counter[bool]()
        # By stage, in the first training step and the first evaluation.
        self._always_moved: dict[int, set[Generator]] | None = None

    def watching(self, stage: int | None) -> contextlib.AbstractContextManager[None]:
        if self._always_moved is None or stage is None:
            return _NOTHING
        return self._watching(self._always_moved, stage)

    @staticmethod
    @contextlib.contextmanager
    def _watching(always_moved: dict[int, set[Generator]], stage: int) -> Iterator[None]:
        earlier = states()
        yield
        always_moved.setdefault(stage, set(earlier)).intersection_update(moved_since(earlier))

    @contextlib.contextmanager
    def call(self, training: bool, step: int) -> Iterator[None]:
        self._calls[training] += 1
        # Ranks that are threads share the generators.
        if self._calls[training] == 1 and threading.current_thread() is threading.main_thread():
            self._always_moved = {}
            earlier = states()
        else:
            earlier = {each: each.get() for each in self._drawn}
        place = self._rank, step, 0 if training else self._calls[False]
        for each in self._drawn:
            each.seed(zlib.crc32(repr((earlier[each], place)).encode()))
        try:
            yield
        finally:
            self._drawn.update(*(self._always_moved or {}).values())
            self._always_moved = None
            for each in self._drawn:
                each.set(earlier[each])
