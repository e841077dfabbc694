"""What is known of a model once it has been cut into layers."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from pipeloom.errors import ExecutorError
from pipeloom.pipeline.collectors import Collectors
from pipeloom.pipeline.head import Head
from pipeloom.pipeline.store import Held, Store
from pipeloom.pipeline.units import Unit

# A unit's name, and how often a forward has called it before.
Call = tuple[str, int]
# A tensor's name, which is the same for every batch: the latest call, what has made it since, how
# often that has run since, and the tensor's place among the results.
Name = tuple[Call, str, int, int]

BY_HAND = (
    "Cut it by hand: make each stage a module that returns all that the next one needs, and give "
    "those to pipeloom.Executor"
)


def cannot_cut(why: str) -> ExecutorError:
    return ExecutorError(f"the model cannot be cut: {why}. {BY_HAND}", "INVALID_ARGUMENT")


class Tap(NamedTuple):
    """A way by which a tensor leaves a unit, other than its result."""

    path: str
    module: nn.Module
    # An attribute that it sets, or else the numbers of the forward hooks that see its output.
    attribute: str | None
    hooks: tuple[int, ...] = ()

    @property
    def label(self) -> str:
        return f"{self.path} {self.attribute or 'hook'}"


@dataclasses.dataclass
class Layer:
    """From a call of a unit up to the next layer's first call."""

    name: str
    units: dict[nn.Module, None] = dataclasses.field(default_factory=dict)
    # What its units and its glue use.
    held: dict[Held, None] = dataclasses.field(default_factory=dict)
    # The tensors of earlier layers that it or a later one needs, beside its first call's arguments.
    skips: set[Name] = dataclasses.field(default_factory=set)


class Labels(NamedTuple):
    """How the model's own cross entropy counts."""

    # Which of the batch's tensors they are: a position, or a keyword.
    key: int | str
    shift: int
    ignored: int


@dataclasses.dataclass
class Cut:
    model: nn.Module
    store: Store
    units: dict[nn.Module, Unit]
    layers: list[Layer] = dataclasses.field(default_factory=list)
    layer_of: dict[Call, int] = dataclasses.field(default_factory=dict)
    taps: dict[nn.Module, list[Tap]] = dataclasses.field(default_factory=dict)
    # The glue's functions that draw random numbers.
    random: set[object] = dataclasses.field(default_factory=set)
    # The classes of containers that units return, by name.
    classes: dict[str, type] = dataclasses.field(default_factory=dict)
    # What glue uses directly, or a forward edits.
    loose: set[Held] = dataclasses.field(default_factory=set)
    # The buffers of the modules between units, which glue may replace.
    glue_buffers: list[Held] = dataclasses.field(default_factory=list)
    edits_inputs: bool = False
    # Whether an embedding has `max_norm`, and so edits the rows that its batch looks up.
    renorms: bool = False
    # Whether glue draws from Python's or NumPy's generator.
    draws_on_host: bool = False
    # Whether its own loss is one cross entropy, and terms of what routers have handed out.
    has_balance_loss: bool = False
    # The names under which it returns such terms.
    balance_losses: set[str] = dataclasses.field(default_factory=set)
    labels: Labels | None = None
    # Which factors of its own loss are the same for any number of rows, if that was asked.
    constant_factors: bool | Callable[[], bool] = False
    # Whether it skips the mask for one row that is padded on the left, as Mamba does.
    needs_two_rows: bool = False
    collectors: Collectors = dataclasses.field(default_factory=Collectors)
    # If the output layer is in pieces.
    head: Head | None = None

    def held_by(self, begin: int, end: int) -> dict[Held, None]:
        return {held: None for layer in self.layers[begin:end] for held in layer.held}
