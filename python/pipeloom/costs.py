"""How long each action takes, and how it changes a rank's memory."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from pipeloom import _core

Path = str | os.PathLike[str]
PerStage = float | Sequence[float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Costs:
    """Each value but `comm` is one number, or a list with one for each stage."""

    forward: PerStage = 1.0
    backward_input: PerStage = 1.0
    backward_weight: PerStage = 1.0
    comm: float = 0.0
    memory_forward: PerStage = 1.0
    # Each is -0.5 if left out, which is refused beside a `memory_forward` that they do not cancel.
    memory_input: PerStage | None = None
    memory_weight: PerStage | None = None

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls._from_json(_core.read_costs(os.fsencode(path)))

    def save(self, path: Path) -> None:
        _core.write_file(os.fsencode(path), costs_to_json(self) + "\n")

    @classmethod
    def _from_json(cls, text: str) -> Self:
        values = json.loads(text)
        names = {field.name for field in dataclasses.fields(cls)}
        if [values.get(f"memory_{part}") for part in ("forward", "input", "weight")] == [
            1,
            -0.5,
            -0.5,
        ]:
            names -= {"memory_input", "memory_weight"}
        return cls(**{name: value for name, value in values.items() if name in names})


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerCosts(Costs):
    """Costs whose lists have an entry for each layer, for `tune(layers=...)`."""

    # What a recomputing stage that begins with the layer keeps.
    memory_checkpoint: PerStage = 0.0
    # The number of layers, needed only if no value is a list.
    layers: int | None = None

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls._from_json(_core.read_layer_costs(os.fsencode(path)))


# Wherever costs are taken: a Costs, a dict with its keys, or the path of a costs file.
CostsLike = Costs | Mapping[str, Any] | Path | None


def _plain(value: Any) -> Any:
    """Converts arrays and tensors, and their scalars."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a cost must be a number or a list of numbers, not {type(value).__name__}")


def costs_to_json(costs: CostsLike) -> str:
    if costs is None:
        return "{}"
    if isinstance(costs, str | os.PathLike):
        costs = Costs.load(costs)
    if isinstance(costs, Costs):
        costs = {name: value for name, value in vars(costs).items() if value is not None}
    return json.dumps(dict(costs), default=_plain)
