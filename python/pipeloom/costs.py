"""How long each action takes, and how it changes a rank's memory."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pipeloom import _core
from pipeloom.errors import ScheduleError

Path = str | os.PathLike[str]
PerStage = float | Sequence[float]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Costs:
    """The keys of a costs file. A PerStage is one number, or a list with one for each stage."""

    forward: PerStage = 1.0
    backward_input: PerStage = 1.0
    backward_weight: PerStage = 1.0
    comm: float = 0.0
    memory_forward: PerStage = 1.0
    # Left out, I frees nothing and W all. Given one, the other frees the rest.
    memory_input: PerStage | None = None
    memory_weight: PerStage | None = None
    # Of the rest, what is left out is zero.
    transient_forward: PerStage | None = None
    transient_input: PerStage | None = None
    transient_weight: PerStage | None = None
    transient_backward: PerStage | None = None
    weights: PerStage | None = None
    gradients: PerStage | None = None
    optimizer_state: PerStage | None = None
    tied_copy: PerStage | None = None
    tied_exchange: float | None = None
    optimizer_step: PerStage | None = None
    transient_optimizer: PerStage | None = None
    transient_optimizer_summed: PerStage | None = None
    boundary: PerStage | None = None
    bandwidth: float | None = None
    comm_between_nodes: float | None = None
    bandwidth_between_nodes: float | None = None
    message_overhead: float | None = None
    overlap: float | None = None
    offload: PerStage | None = None
    ranks_per_node: int | None = None
    units: Literal["ms, bytes"] | None = None

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls._from_native(_core.Costs.read(os.fsencode(path)))

    def save(self, path: Path) -> None:
        self._check()
        _core.write_file(os.fsencode(path), json.dumps(stated(self)) + "\n")

    def _check(self) -> None:
        _core.Costs(stated(self))

    @classmethod
    def _from_native(cls, native: _core.Costs | _core.LayerCosts) -> Self:
        values = native.values()
        if [values[f"memory_{part}"] for part in ("forward", "input", "weight")] == [1, 0, -1]:
            del values["memory_input"], values["memory_weight"]
        return cls(**values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerCosts(Costs):
    """Costs whose lists have an entry for each layer, for `tune(layers=...)`."""

    # What a recomputing stage that begins with the layer keeps. Without it, none recomputes.
    memory_checkpoint: PerStage | None = None
    # The number of layers, needed only if no value is a list.
    layers: int | None = None
    memory_shared: PerStage | None = None
    memory_loss: float | None = None
    # A layout's letter for each layer, such as "EttttL".
    kinds: str | None = None

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls._from_native(_core.LayerCosts.read(os.fsencode(path)))

    def _check(self) -> None:
        _core.LayerCosts(stated(self))


# Wherever costs are taken: a Costs, a dict with its keys, or the path of a costs file.
CostsLike = Costs | Mapping[str, Any] | Path | None


def _numbers(key: str, value: Any) -> float | list[float] | str:
    if key in ("units", "kinds"):
        return str(value)
    plain = value.tolist() if hasattr(value, "tolist") else value
    try:
        return list(map(float, plain)) if isinstance(plain, list | tuple) else float(plain)
    except (TypeError, ValueError):
        raise ScheduleError(f'"{key}" must be a number or a list of numbers: {value!r}') from None


def stated(costs: Costs | Mapping[str, Any]) -> dict[str, float | list[float] | str]:
    if not isinstance(costs, Costs | Mapping):
        raise TypeError(f"costs and layers take a Costs, a dict or a path, not {costs!r}")
    values = vars(costs) if isinstance(costs, Costs) else costs
    return {key: _numbers(key, value) for key, value in values.items() if value is not None}


def native_costs(costs: CostsLike) -> _core.Costs:
    if isinstance(costs, str | os.PathLike):
        return _core.Costs.read(os.fsencode(costs))
    return _core.Costs(stated(costs or {}))


def native_layers(layers: CostsLike) -> _core.LayerCosts:
    if isinstance(layers, str | os.PathLike):
        return _core.LayerCosts.read(os.fsencode(layers))
    return _core.LayerCosts(stated(layers or {}))


def memory_limit(limit: float | str | None, costs: _core.Costs | _core.LayerCosts) -> float | None:
    """With units it must be a size such as "80GB", and otherwise a number."""
    if limit is None:
        return None
    return costs.limit(limit if isinstance(limit, str) else repr(float(limit)))
