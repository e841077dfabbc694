"""A model as a chain of layers: their estimated costs, and those of a schedule's stages."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

from pipeloom import _core
from pipeloom.arguments import typed
from pipeloom.costs import CostsLike, LayerCosts, Path, native_layers
from pipeloom.errors import ScheduleError


class Estimate(NamedTuple):
    layers: LayerCosts
    # A tied weight counts once.
    num_weights: int
    assumptions: list[str]


@typed
def estimate(
    config: Path | Mapping[str, Any],
    sequence: int,
    *,
    rows: int = 1,
    device: Path = "a100",
    attention: Literal["fused", "eager"] = "fused",
    kernels: Literal["fused", "transformers"] = "fused",
    tensor_parallel: int = 1,
    shards: int = 1,
    bytes_per_weight: float = 18,
    ranks_per_node: int | None = None,
    overlap: float = 0,
    output_pieces: int = 1,
) -> Estimate:
    """As `pipeloom estimate`. `config` is a config.json, its folder, or its keys and values."""
    for name, value, other in (
        ("attention", attention, "eager"),
        ("kernels", kernels, "transformers"),
    ):
        if value not in ("fused", other):
            raise ScheduleError(f"unknown {name} {value!r}; choose from fused, {other}")
    if isinstance(config, Mapping):
        text = json.dumps(dict(config), default=str).encode()
    else:
        text = _core.read_config(os.fsencode(config))
    fields = {
        "sequence": sequence,
        "rows": rows,
        "eager": attention == "eager",
        "transformers": kernels == "transformers",
        "tensor_parallel": tensor_parallel,
        "shards": shards,
        "bytes_per_weight": bytes_per_weight,
        "ranks_per_node": ranks_per_node,
        "overlap": overlap,
        "output_pieces": output_pieces,
    }
    layers, count, assumptions = _core.estimate(text, os.fsencode(device), fields)
    return Estimate(LayerCosts._from_native(layers), count, assumptions)


class ModelOptions(TypedDict, total=False):
    # In place of `costs`.
    layers: CostsLike
    # Each stage's LayerRange, or a file of them. By default the split is even.
    split: Sequence[tuple[int, int, bool]] | Path | None
    # The same, as Megatron writes it.
    layout: str | None
    # Whether every stage recomputes.
    recompute: bool


def native_model(options: ModelOptions, costs: CostsLike) -> _core.LayeredModel | None:
    layers, split, layout = options.get("layers"), options.get("split"), options.get("layout")
    recompute = options.get("recompute", False)
    if layers is None:
        if split is not None or layout is not None or recompute:
            raise ScheduleError("split, layout and recompute need layers")
        return None
    if costs is not None:
        raise ScheduleError("give costs or layers, not both")
    if split is not None and layout is not None:
        raise ScheduleError("give a split or a layout, not both")
    ranges = _core.read_split(os.fsencode(split)) if isinstance(split, str | os.PathLike) else split
    return _core.LayeredModel(native_layers(layers), ranges, layout, recompute)
