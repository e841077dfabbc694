"""Validates, explains, repairs, compares and simulates schedules, as the command does."""

import copy
import dataclasses
import json
import os
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal, NamedTuple, Unpack, get_args

from pipeloom import _core
from pipeloom._core import Action
from pipeloom.arguments import check_types, typed
from pipeloom.costs import Costs, CostsLike, memory_limit, native_costs, native_layers
from pipeloom.errors import ScheduleError
from pipeloom.layers import ModelOptions, native_model
from pipeloom.registry import ScheduleLike, load
from pipeloom.schedule import Plan, Queues, Schedule, Timeline, html_frame, selection

# In the order of the C++ enumeration.
ReportFormat = Literal["text", "json", "github", "sarif", "junit", "markdown"]


@dataclasses.dataclass(frozen=True)
class Diagnostic:
    """One finding. A part of its place that is not known is None."""

    code: str
    severity: Literal["error", "warning", "note"]
    message: str
    remedy: str
    rank: int | None
    index: int | None
    action: str | None
    line: int | None
    column: int | None


class Report:
    """What `validate` found. It is true if the schedule is valid."""

    def __init__(self, value: _core.Validation) -> None:
        self._value = value

    @property
    def valid(self) -> bool:
        return self._value.valid

    @cached_property
    def diagnostics(self) -> list[Diagnostic]:
        """Errors first, then warnings and notes."""
        return [Diagnostic(*fields) for fields in self._value.diagnostics()]

    def format(self, format: ReportFormat = "text", *, color: bool = False) -> str:
        formats = get_args(ReportFormat)
        if format not in formats:
            raise ScheduleError(f"unknown format {format!r}; choose from {', '.join(formats)}")
        return self._value.print(formats.index(format), color)

    def check(self) -> None:
        """Raises ScheduleError, with the whole report, unless the schedule is valid."""
        if not self.valid:
            raise ScheduleError(str(self))

    def __bool__(self) -> bool:
        return self.valid

    def __repr__(self) -> str:
        return self.format().rstrip()


class ValidateOptions(ModelOptions, total=False):
    queues: Queues
    runtime: Literal["pipeloom", "pytorch"]
    # The size to expect.
    ranks: int
    microbatches: int
    stages_per_rank: int
    # Budgets, and the costs under which they hold.
    max_memory: float | str | None
    max_bubble: float | None
    costs: CostsLike
    max_diagnostics: int
    # An earlier version, and the shares by which step and peak memory may exceed its own.
    baseline: ScheduleLike | None
    max_slowdown: float
    max_memory_growth: float


def validate(schedule: ScheduleLike | Plan, **options: Unpack[ValidateOptions]) -> Report:
    """Checks that a schedule is complete, cannot hang, and keeps to the given budgets.

    A file's faults, even of syntax, are findings with a line and a column.
    """
    if unknown := options.keys() - ValidateOptions.__annotations__:
        raise TypeError(f"validate() takes no argument named {', '.join(sorted(unknown))}")
    check_types(options, ValidateOptions.__annotations__, "validate")
    runtime = options.get("runtime", "pipeloom")
    if runtime not in ("pipeloom", "pytorch"):
        raise ScheduleError(f"unknown runtime {runtime!r}; choose from pipeloom, pytorch")
    model, costs = native_model(options, options.get("costs")), native_costs(options.get("costs"))
    units = costs if model is None else native_layers(options.get("layers"))
    parsed = _core.ValidateOptions(
        options.get("queues", "rank"),
        runtime == "pytorch",
        (
            options.get("ranks", 0),
            options.get("microbatches", 0),
            options.get("stages_per_rank", 0),
        ),
        costs,
        memory_limit(options.get("max_memory"), units),
        options.get("max_bubble"),
        options.get("max_diagnostics", 20),
        None if (baseline := options.get("baseline")) is None else load(baseline)._value,
        options.get("max_slowdown", 0),
        options.get("max_memory_growth", 0),
        model,
    )
    if isinstance(schedule, Plan):
        return Report(_core.validate_plan(schedule._value, parsed))
    if not isinstance(schedule, Schedule):
        path = os.fsencode(schedule)
        if not isinstance(schedule, str) or _core.is_schedule_file(path):
            return Report(_core.validate_file(path, parsed))
    return Report(_core.validate(load(schedule)._value, parsed))


def stage_costs(schedule: ScheduleLike, **model: Unpack[ModelOptions]) -> Costs:
    """The costs of the schedule's stages, made of `layers`, for wherever costs are taken."""
    if unknown := model.keys() - ModelOptions.__annotations__:
        raise TypeError(f"there is no argument named {', '.join(sorted(unknown))}")
    check_types(model, ModelOptions.__annotations__, "stage_costs")
    if (native := native_model(model, None)) is None:
        raise ScheduleError("give the layers")
    return Costs._from_native(native.stage_costs(load(schedule)._value))


def simulate(
    schedule: ScheduleLike, costs: CostsLike = None, **model: Unpack[ModelOptions]
) -> Timeline:
    """Takes the `costs` of stages, or else the arguments of `stage_costs`."""
    loaded = load(schedule)
    if model and costs is not None:
        raise ScheduleError("give costs or layers, not both")
    return loaded.simulate(stage_costs(loaded, **model) if model else costs)


class Explanation:
    """Why a schedule is as slow and as large as it is. It prints as one screen of text."""

    def __init__(self, text: str, result: dict[str, Any]) -> None:
        self._text, self._result = text, result

    @property
    def step(self) -> float:
        return float(self._result["step"])

    @property
    def critical_path(self) -> list[Action]:
        """The compute that bounds the step, first to last."""
        return [Action(name) for name in self._result["critical_path"]]

    def to_dict(self) -> dict[str, Any]:
        """One result of `pipeloom explain --format json`: "ranks", "gaps", "advice" and more."""
        return copy.deepcopy(self._result)

    def __repr__(self) -> str:
        return self._text.rstrip()


@typed
def explain(
    schedule: ScheduleLike, costs: CostsLike = None, *, ranks: str | Iterable[int] | None = None
) -> Explanation:
    """Raises ScheduleError if the schedule's compute cannot run."""
    text, report = load(schedule)._value.explain(native_costs(costs), selection(ranks))
    return Explanation(text, json.loads(report)["results"][0])


class Repair(NamedTuple):
    schedule: Schedule
    # Such as "move 0F1 before 0B0 on rank 0", in the order to make them.
    moves: list[str]


@typed
def repair(schedule: ScheduleLike, costs: CostsLike = None, *, queues: Queues = "rank") -> Repair:
    """Mends the order by as few moves as it can. Raises ScheduleError if no move can."""
    mended, moves = load(schedule)._value.repair(native_costs(costs), queues)
    return Repair(Schedule._wrap(mended), moves)


class Diff:
    """The difference between two schedules, or two Plans."""

    def __init__(self, value: _core.Diff | _core.PlanDiff) -> None:
        self._value = value

    @property
    def equal(self) -> bool:
        return self._value.equal

    def to_dict(self) -> dict[str, Any]:
        """What `pipeloom diff --format json` prints: "changes", "before", "after" and more."""
        return dict(json.loads(self.format("json")))

    @typed
    def format(
        self,
        format: Literal["text", "json", "html"] = "text",
        *,
        color: bool = False,
        max_changes: int = 200,
    ) -> str:
        return self._value.print(format, color, max_changes)

    def __repr__(self) -> str:
        return self.format().rstrip()

    def _repr_html_(self) -> str | None:
        try:
            return html_frame(self.format("html"), 560)
        except ScheduleError:
            return None


@typed
def diff(
    before: ScheduleLike | Plan,
    after: ScheduleLike | Plan,
    *,
    comms: bool = False,
    no_comms: bool = False,
    costs: CostsLike = None,
) -> Diff:
    """Messages are compared if both schedules hold them, or with `comms`; never with `no_comms`."""
    if comms and no_comms:
        raise ScheduleError("give comms or no_comms, not both")
    if isinstance(before, Plan) and isinstance(after, Plan):
        return Diff(_core.PlanDiff(before._value, after._value, no_comms))
    if isinstance(before, Plan) or isinstance(after, Plan):
        raise ScheduleError("one is a Plan and the other a schedule; lower() the schedule")
    return Diff(
        _core.Diff(load(before)._value, load(after)._value, comms, native_costs(costs), no_comms)
    )
