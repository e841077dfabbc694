"""The Schedule, and what can be computed from one alone."""

import dataclasses
import html
import os
from collections.abc import Iterable, Sequence, Sized
from functools import cached_property
from typing import Any, Literal, Self

from pipeloom import _core
from pipeloom._core import Action
from pipeloom.arguments import typed
from pipeloom.costs import CostsLike, Path, native_costs
from pipeloom.errors import ScheduleError

Queues = Literal["rank", "pair", "direction", "none"]
Picture = Literal["text", "svg", "html", "dot", "perfetto"]
# None and "" are idle slots. Any other object stands for the action that it prints as.
Rows = Iterable[Iterable[object]]

_FORMATS = ("text", "csv", "json", "proto", "dot", "svg", "html", "perfetto")
# Far more stages than a schedule may have; a guard against allocating by a mistyped number.
_MOST_STAGES = 1 << 19


def _parse_row(rank: int, row: Iterable[object]) -> list[Action]:
    cells = row.replace(",", " ").split() if isinstance(row, str) else row
    actions = []
    for index, cell in enumerate(cells):
        try:
            if isinstance(cell, Action):
                actions.append(cell)
            elif cell is not None and cell != "":
                actions.append(Action(str(cell)))
        except ScheduleError as error:
            raise ScheduleError(f"rank {rank}, action {index}: {error}", error.code) from None
    return actions


def selection(indices: str | Iterable[int] | None) -> str | list[tuple[int, int]]:
    if indices is None or isinstance(indices, str):
        return indices or []
    ranges = [(index, index) for index in indices]
    if not ranges or min(ranges)[0] < 0:
        raise ScheduleError("an empty selection, or a negative index, leaves nothing to draw")
    return ranges


def html_frame(page: str, height: int) -> str:
    """Wraps a whole page for a notebook, whose own styles and scripts it must not touch."""
    return (
        f'<iframe sandbox="allow-scripts" style="width:100%;height:{height}px;border:0" '
        f'srcdoc="{html.escape(page)}"></iframe>'
    )


@dataclasses.dataclass(frozen=True)
class Timeline:
    """A schedule's predicted run, in the units of its costs."""

    # From 0 to the last action's end.
    step: float
    # The longest that any rank takes from its first start to its last end.
    span: float
    # The busiest rank's idle share of `step`.
    bubble: float
    # For each rank.
    peak_memory: list[float]
    # The start and end of each action of `Schedule.rows`.
    rows: list[list[tuple[float, float]]] = dataclasses.field(repr=False)
    # What each rank holds at its peak: "weights", "activations", "buffers" and so on.
    memory_parts: list[dict[str, float]] = dataclasses.field(repr=False)
    # The most that each rank has offloaded at once. Empty without offloading.
    host_memory: list[float] = dataclasses.field(repr=False)


class Plan:
    """What each rank issues in one step: its calls, streams, events and slots."""

    def __init__(self, value: _core.Plan) -> None:
        self._value = value

    @classmethod
    def parse(cls, data: str | bytes) -> Self:
        """Reads the JSON or the binary form."""
        return cls(_core.parse_plan(data))

    @property
    def digest(self) -> int:
        """A hash of all but the name, which is the same on every machine."""
        return self._value.digest

    @typed
    def format(
        self,
        format: Literal["text", "json", "dot"] = "text",
        *,
        ranks: str | Iterable[int] | None = None,
    ) -> str:
        return self._value.print(format, selection(ranks), False).decode()

    def save(self, path: Path, *, format: str | None = None) -> None:
        data = self._value.print(format or _core.format_of(os.fsencode(path), _FORMATS), [], False)
        _core.write_file(os.fsencode(path), data)

    def __str__(self) -> str:
        return self.format()


class Schedule:
    """Where each stage lives, and the order of each rank's work. It never changes.

        Schedule(["0F0 0F1 0B0 0B1", "1F0 1B0 1F1 1B1"])

    A row is such a text, or a list of actions. The placement and the number of microbatches
    follow from the rows unless they are given. The result may be invalid: `validate` decides.
    """

    def __init__(
        self,
        rows: Rows,
        *,
        name: str = "",
        num_microbatches: int | None = None,
        placement: Sequence[int] | None = None,
        skips: Iterable[tuple[int, int]] = (),
    ) -> None:
        if isinstance(rows, str | bytes):
            raise TypeError("rows is a list with one row for each rank; see load() and parse()")
        actions = [_parse_row(rank, row) for rank, row in enumerate(rows)]
        if num_microbatches is None or placement is None:
            ranks: dict[int, int] = {}
            last = -1
            for rank, row in enumerate(actions):
                for part in (part for action in row for part in action.parts):
                    ranks.setdefault(part.stage, rank)
                    last = max(last, -1 if part.microbatch is None else part.microbatch)
            if num_microbatches is None:
                num_microbatches = last + 1
            if placement is None:
                count = min(max(ranks, default=-1) + 1, _MOST_STAGES)
                placement = [ranks.get(stage, -1) for stage in range(count)]
        edges = list(skips)
        if not all(isinstance(edge, Sized) and len(edge) == 2 for edge in edges):
            raise TypeError(f"skips takes pairs of stages, such as [(0, 2)], not {edges!r}")
        self._value = _core.Schedule(name, num_microbatches, list(placement), edges, actions)

    @classmethod
    def _wrap(cls, value: _core.Schedule) -> Self:
        schedule = cls.__new__(cls)
        schedule._value = value
        return schedule

    @classmethod
    def parse(cls, data: str | bytes) -> Self:
        """Reads CSV, JSON or the binary form, telling them apart by content."""
        return cls._wrap(_core.parse_schedule(data))

    @property
    def name(self) -> str:
        return self._value.name

    @property
    def num_ranks(self) -> int:
        return self._value.num_ranks

    @property
    def num_stages(self) -> int:
        return len(self.placement)

    @property
    def num_microbatches(self) -> int:
        return self._value.num_microbatches

    @cached_property
    def placement(self) -> tuple[int, ...]:
        """The rank of each stage."""
        return tuple(self._value.placement)

    @property
    def skips(self) -> tuple[tuple[int, int], ...]:
        """The edges beyond the chain 0, 1, 2, ..."""
        return tuple(self._value.skips())

    @cached_property
    def rows(self) -> tuple[tuple[Action, ...], ...]:
        return tuple(map(tuple, self._value.rows()))

    @property
    def has_messages(self) -> bool:
        return self._value.has_messages

    @property
    def has_backward(self) -> bool:
        return self._value.has_backward

    @typed
    def stages_of(self, rank: int) -> list[int]:
        return [stage for stage, owner in enumerate(self.placement) if owner == rank]

    def replace(self, **changes: Any) -> Self:
        """A copy in which the given arguments of the constructor differ."""
        fields = ("rows", "name", "num_microbatches", "placement", "skips")
        return type(self)(**{field: getattr(self, field) for field in fields} | changes)

    def with_messages(self, costs: CostsLike = None) -> Self:
        """Places every SEND and RECV anew, in an order that cannot hang."""
        return self._wrap(self._value.with_messages(native_costs(costs)))

    def without_messages(self) -> Self:
        return self._wrap(self._value.without_messages())

    def for_pytorch(self, costs: CostsLike = None) -> Self:
        """With the messages and sharding actions that PyTorch's runtime needs, FSDP2 included."""
        return self._wrap(self._value.for_pytorch(native_costs(costs)))

    def forward_only(self) -> Self:
        """The forwards alone, in their order."""
        return self._wrap(self._value.forward_only())

    def simulate(self, costs: CostsLike = None) -> Timeline:
        return Timeline(*self._value.simulate(native_costs(costs)))

    @typed
    def lower(self, costs: CostsLike = None, *, streams: Literal["one", "link"] = "one") -> Plan:
        """The checked Plan. Raises ScheduleError for an invalid schedule."""
        return Plan(self._value.lower(native_costs(costs), streams))

    @typed
    def draw(
        self,
        format: Picture = "text",
        *,
        comms: bool = False,
        costs: CostsLike = None,
        queues: Queues = "rank",
        ranks: str | Iterable[int] | None = None,
        microbatches: str | Iterable[int] | None = None,
        width: int = 100,
        color: bool = False,
        measured: str | None = None,
        time: Sequence[float] | None = None,
    ) -> str:
        """A picture, as `pipeloom print` draws it. Faults are marked.

        `comms` shows the messages of a schedule that holds none. `measured` is the JSON of a
        real run's trace, which "html" lays against the prediction. `time` is the start and
        the end of the stretch to show.
        """
        return self._value.print(
            format,
            comms,
            native_costs(costs),
            queues,
            selection(ranks),
            selection(microbatches),
            width,
            color,
            measured,
            costs is not None,
            None if time is None else (time[0], time[1]),
        ).decode(errors="replace")

    @typed
    def serialize(
        self, format: str = "csv", *, comms: bool = False, costs: CostsLike = None
    ) -> bytes:
        """The bytes of a file: "csv", "json", "proto", or one of the pictures."""
        return self._value.print(
            format, comms, native_costs(costs), "rank", [], [], 100, False, None, False, None
        )

    def save(
        self, path: Path, *, format: str | None = None, comms: bool = False, costs: CostsLike = None
    ) -> None:
        """Replaces the file atomically. The default format comes from its ending.

        The file that the schedule was loaded from keeps its comments.
        """
        if isinstance(costs, str | os.PathLike):
            _core.check_output(os.fsencode(path), os.fsencode(costs))
        data = self.serialize(
            format or _core.format_of(os.fsencode(path), _FORMATS), comms=comms, costs=costs
        )
        _core.write_schedule(os.fsencode(path), data, os.fsencode(self.name))

    def __eq__(self, other: object) -> bool:
        """Compares everything but the name."""
        return self._value == other._value if isinstance(other, Schedule) else NotImplemented

    def __hash__(self) -> int:
        return hash((self.placement, self.num_microbatches))

    def __getstate__(self) -> tuple[Any, ...]:
        rows = [[str(action) for action in row] for row in self._value.rows()]
        return self.name, self.num_microbatches, self.placement, self.skips, rows

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        name, count, placement, skips, rows = state
        actions = [list(map(Action, row)) for row in rows]
        self._value = _core.Schedule(name, count, placement, skips, actions)

    def __repr__(self) -> str:
        return (
            f"<Schedule {self.name!r}: {self.num_ranks} ranks, {self.num_stages} stages, "
            f"{self.num_microbatches} microbatches>"
        )

    def __str__(self) -> str:
        try:
            return self.draw()
        except ScheduleError:
            return "\n".join(" ".join(map(str, row)) for row in self.rows)

    def _repr_svg_(self) -> str | None:
        try:
            return self.draw("svg")
        except ScheduleError:
            return None
