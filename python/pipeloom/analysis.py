"""Validates, compares and simulates schedules, as the commands of those names do."""

import dataclasses
import json
import os
from functools import cached_property
from typing import Any, Literal, TypedDict, Unpack, get_args

from pipeloom import _core
from pipeloom.arguments import check_types, typed
from pipeloom.costs import CostsLike, native_costs
from pipeloom.errors import ScheduleError
from pipeloom.registry import ScheduleLike, load
from pipeloom.schedule import Queues, Schedule, Timeline, html_frame

# In the order of the C++ enumeration.
ReportFormat = Literal["text", "json", "github", "sarif", "junit"]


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


class ValidateOptions(TypedDict, total=False):
    queues: Queues
    runtime: Literal["pipeloom", "pytorch"]
    # The size to expect.
    ranks: int
    microbatches: int
    stages_per_rank: int
    # Budgets, and the costs under which they hold.
    max_memory: float | None
    max_bubble: float | None
    costs: CostsLike
    max_diagnostics: int


def validate(schedule: ScheduleLike, **options: Unpack[ValidateOptions]) -> Report:
    """Checks that a schedule is complete, cannot hang, and keeps to the given budgets.

    A file's faults, even of syntax, are findings with a line and a column.
    """
    if unknown := options.keys() - ValidateOptions.__annotations__:
        raise TypeError(f"validate() takes no argument named {', '.join(sorted(unknown))}")
    check_types(options, ValidateOptions.__annotations__, "validate")
    runtime = options.get("runtime", "pipeloom")
    if runtime not in ("pipeloom", "pytorch"):
        raise ScheduleError(f"unknown runtime {runtime!r}; choose from pipeloom, pytorch")
    parsed = _core.ValidateOptions(
        options.get("queues", "rank"),
        runtime == "pytorch",
        (
            options.get("ranks", 0),
            options.get("microbatches", 0),
            options.get("stages_per_rank", 0),
        ),
        native_costs(options.get("costs")),
        options.get("max_memory"),
        options.get("max_bubble"),
        options.get("max_diagnostics", 20),
    )
    if not isinstance(schedule, Schedule):
        path = os.fsencode(schedule)
        if not isinstance(schedule, str) or _core.is_schedule_file(path):
            return Report(_core.validate_file(path, parsed))
    return Report(_core.validate(load(schedule)._value, parsed))


def simulate(schedule: ScheduleLike, costs: CostsLike = None) -> Timeline:
    return load(schedule).simulate(costs)


class Diff:
    """The difference between two schedules."""

    def __init__(self, value: _core.Diff) -> None:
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
    before: ScheduleLike, after: ScheduleLike, *, comms: bool = False, costs: CostsLike = None
) -> Diff:
    """Messages are compared if both schedules hold them, or with `comms`."""
    return Diff(_core.Diff(load(before)._value, load(after)._value, comms, native_costs(costs)))
