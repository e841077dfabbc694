"""From a name or a file to a Schedule, and generators written in Python."""

import dataclasses
import os
import threading
from collections.abc import Callable, Iterable
from typing import TypeVar

from pipeloom import _core
from pipeloom.arguments import typed
from pipeloom.costs import Path
from pipeloom.errors import ScheduleError
from pipeloom.schedule import Rows, Schedule

# Wherever a schedule is taken: one itself, "NAME:p=4,m=8", or the path of a file.
ScheduleLike = Schedule | Path

_Generate = TypeVar("_Generate", bound=Callable[[int, int, int], Schedule | Rows])
_ANY_NUMBER = 2**31 - 1
# What a generator written in Python last raised on this thread, on its way through C++.
_raised = threading.local()


@dataclasses.dataclass(frozen=True)
class Generator:
    """One line of `pipeloom list`."""

    name: str
    aliases: list[str]
    summary: str
    bubble: str
    memory: str
    forward_only: bool


def generators() -> list[Generator]:
    return [Generator(*fields) for fields in _core.list_generators()]


def _run(make: Callable[[], _core.Schedule]) -> Schedule:
    _raised.error = None
    try:
        return Schedule._wrap(make())
    except ScheduleError as error:
        cause = _raised.error
        if cause is None:
            raise
        if not isinstance(cause, Exception):
            raise cause from None
        raise error from cause
    finally:
        _raised.error = None


@typed
def generate(
    name: str,
    ranks: int,
    microbatches: int,
    stages_per_rank: int | None = None,
    *,
    group: int | None = None,
) -> Schedule:
    """By default the stages per rank, and an interleaved schedule's `group`, are the usual ones."""
    for key, count in ("stages_per_rank", stages_per_rank), ("group", group):
        if count == 0:
            raise ScheduleError(f"{key} must be at least 1")
    size = ranks, microbatches, stages_per_rank or 0
    return _run(lambda: _core.generate(name, size, group or 0))


def load(source: ScheduleLike) -> Schedule:
    """Takes what the command does: a file, or a name and size such as "zb-v:p=4,m=8"."""
    if isinstance(source, Schedule):
        return source
    read = _core.load_schedule if isinstance(source, str) else _core.read_schedule
    return _run(lambda: read(os.fsencode(source)))


def register(
    name: str,
    *,
    stages_per_rank: int | None = 1,
    aliases: Iterable[str] = (),
    summary: str | None = None,
    forward_only: bool = False,
) -> Callable[[_Generate], _Generate]:
    """A decorator that makes `function(ranks, microbatches, stages_per_rank)` a generator.

    The function returns a Schedule or its rows, and raises ValueError for a size that it does
    not take. With `stages_per_rank=None` it is offered any number, and 1 by default. The name
    then works wherever a built-in one does, in this process, and the tuner starts from it too.
    """

    def decorate(function: _Generate) -> _Generate:
        def call(ranks: int, microbatches: int, stages: int) -> _core.Schedule | str:
            try:
                made = function(ranks, microbatches, stages)
                schedule = made if isinstance(made, Schedule) else Schedule(made)
                size = (schedule.num_ranks, schedule.num_microbatches)
                if size != (ranks, microbatches):
                    return (
                        f"{name} was asked for p={ranks},m={microbatches}, "
                        f"and made p={size[0]},m={size[1]}"
                    )
                return schedule._value
            except BaseException as error:
                _raised.error = error
                return f"{name} raised {type(error).__name__}: {error}"

        count = stages_per_rank
        _core.add_generator(
            name,
            list(aliases),
            (function.__doc__ or "").strip().partition("\n")[0] if summary is None else summary,
            (1, _ANY_NUMBER, 1) if count is None else (count, count, count),
            forward_only,
            call,
        )
        return function

    return decorate
