"""Searches for the fastest schedule, as `pipeloom tune` does."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from pipeloom import _core
from pipeloom.arguments import typed
from pipeloom.costs import Costs, CostsLike, memory_limit, native_costs, native_layers
from pipeloom.errors import ScheduleError
from pipeloom.registry import ScheduleLike, load
from pipeloom.schedule import Schedule


class LayerRange(NamedTuple):
    """A stage's layers: from `begin` up to, but not including, `end`."""

    begin: int
    end: int
    recompute: bool


class Candidate(NamedTuple):
    """A registered schedule, at the same size and costs."""

    name: str
    value: float
    peak_memory: float
    fits: bool


@dataclasses.dataclass(frozen=True)
class TuneResult:
    schedule: Schedule
    # Its objective, and the most that a rank holds.
    value: float
    peak_memory: float
    # No schedule of the kinds that were searched does better.
    lower_bound: float
    # Those of its stages.
    costs: Costs
    # With `layers`: those of each stage.
    split: list[LayerRange]
    # Fastest first.
    named: list[Candidate]
    iterations: int
    # The split as Megatron takes it, if it could run it.
    layout: str | None

    def _repr_svg_(self) -> str:
        return self.schedule.draw("svg", costs=self.costs)


@typed
def tune(
    ranks: int | None = None,
    microbatches: int | None = None,
    stages_per_rank: int | None = None,
    *,
    costs: CostsLike = None,
    layers: CostsLike = None,
    start: ScheduleLike | None = None,
    max_memory: float | str | None = None,
    offload: bool = False,
    max_host_memory: float | str | None = None,
    objective: Literal["step", "span"] = "step",
    seconds: float | None = None,
    iterations: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    on_progress: Callable[[float, int, float], object] | None = None,
) -> TuneResult:
    """Give the `costs` of stages, or those of `layers` to have the split chosen too.

    With `start` it improves that schedule, on its placement and by default within its memory.

    The search ends after `seconds` or `iterations`, or after 10 seconds. With `iterations`
    alone, every process finds the same schedule. `on_progress` gets the seconds and iterations
    so far, and the best value. Raises ScheduleError if nothing fits in `max_memory`, which
    is a size such as "80GB" if the costs have units. With `offload`, each rank may move up to
    `max_host_memory` of activations to its host.
    """
    if costs is not None and layers is not None:
        raise ScheduleError("give costs or layers, not both")
    begin = None if start is None else load(start)
    if begin is None and (ranks is None or microbatches is None):
        raise ScheduleError("give ranks and microbatches, or a start")
    if begin is not None and layers is not None:
        raise ScheduleError("give a start or layers, not both")
    if begin is not None and (
        ranks not in (None, begin.num_ranks)
        or microbatches not in (None, begin.num_microbatches)
        or stages_per_rank not in (None, begin.num_stages / max(begin.num_ranks, 1))
    ):
        raise ScheduleError(f"the size does not fit the start, {begin!r}")
    if objective not in ("step", "span"):
        raise ScheduleError(f"unknown objective {objective!r}; choose from step, span")
    for name, count in ("stages_per_rank", stages_per_rank), ("threads", threads):
        if count is not None and count < 1:
            raise ScheduleError(f"{name} must be at least 1, not {count}")
    native = native_costs(costs) if layers is None else native_layers(layers)
    if max_host_memory is not None and not offload:
        raise ScheduleError("max_host_memory needs offload=True")
    limit, host_limit = (
        None if each == math.inf else memory_limit(each, native)
        for each in (max_memory, max_host_memory)
    )
    schedule, value, peak, bound, stage_costs, split, named, done, layout = _core.tune(
        (ranks or 0, microbatches or 0, stages_per_rank or 0),
        native,
        objective == "span",
        math.inf if limit is None else limit,
        seconds,
        iterations,
        seed,
        threads or 0,
        on_progress,
        None if begin is None else begin._value,
        offload,
        math.inf if host_limit is None else host_limit,
    )
    return TuneResult(
        Schedule._wrap(schedule),
        value,
        peak,
        bound,
        Costs._from_native(stage_costs),
        [LayerRange(*fields) for fields in split],
        [Candidate(*fields) for fields in named],
        done,
        layout,
    )
