"""An optimiser's state by the names of its weights, as a checkpoint has it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from pipeloom.pipeline.entries import Entries


def _map_leaves(value: Any, key: str, function: Callable[[str, Any], Any]) -> Any:
    """A leaf's key is its path, with dots."""
    if type(value) is dict:
        return {k: _map_leaves(each, f"{key}.{k}", function) for k, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_leaves(e, f"{key}.{i}", function) for i, e in enumerate(value))
    return function(key, value)


def _is_large(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def _by_name(
    optimizer: torch.optim.Optimizer, packed: dict[str, Any], entries: Entries
) -> Iterator[tuple[str, int, dict[str, Any]]]:
    """Each weight's name, and its number and its group in the state dict `packed`."""
    if others := sorted(packed.keys() - {"state", "param_groups"}):
        raise ValueError(
            f"{type(optimizer).__name__} keeps {', '.join(others)} beside its weights' state, and "
            "a checkpoint has no names for that; give its state_dict() as `extra`"
        )
    names = {id(tensor): name for name, tensor in entries.tensors.items()}
    for group, listed in zip(optimizer.param_groups, packed["param_groups"], strict=True):
        for weight, number in zip(group["params"], listed["params"], strict=True):
            if id(weight) not in names:
                raise ValueError(
                    f"the optimiser has a weight of the shape {tuple(weight.shape)} that is not in "
                    "pipeline.parameters(), and a checkpoint has no name for it; make it a part of "
                    "the model, or give it an optimiser of its own and save both in `extra`"
                )
            yield names[id(weight)], number, listed


def _describe(name: str, own: Mapping[str, Any], entries: Entries) -> dict[str, Any]:
    large = []

    def take(key: str, value: Any) -> Any:
        if not _is_large(value):
            return value
        entries.add(f"optimizer.{entries.stored_name(name)}.{key}", name, value)
        large.append(key)
        return None

    rest = {key: _map_leaves(value, key, take) for key, value in own.items()}
    return {"small": {key: each for key, each in rest.items() if key not in large}, "large": large}


def describe(optimizer: torch.optim.Optimizer, entries: Entries) -> dict[str, Any]:
    """Adds its tensors to `entries`, and returns the rest. One that wraps another may have no
    `state` of its own."""
    packed = optimizer.state_dict()
    return {
        entries.stored_name(name): _describe(name, packed["state"].get(number, {}), entries)
        | {"options": {k: v for k, v in group.items() if k not in ("params", "param_names")}}
        for name, number, group in _by_name(optimizer, packed, entries)
    }


def _joined(small: Mapping[str, Any], large: dict[str, torch.Tensor]) -> dict[str, Any]:
    # Pieces must not share a count of steps.
    own = {key: _map_leaves(each, key, large.pop) for key, each in copy.deepcopy(small).items()}
    return own | large


class Restoring:
    """Adds tensors to `entries`, which are to be loaded before `finish()`."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        entries: Entries,
        described: Mapping[str, Any],
        stored: Mapping[str, Any],
    ) -> None:
        self._optimizer = optimizer
        self._packed: dict[str, Any] = optimizer.state_dict() | {"state": {}}
        for name, number, group in _by_name(optimizer, self._packed, entries):
            whole, large = entries.stored_name(name), {}
            if (own := described.get(whole)) is None:
                continue
            for key in own["large"]:
                entry = stored[full := f"optimizer.{whole}.{key}"]
                large[key] = (
                    torch.empty_like(entries.tensors[name], dtype=entry.properties.dtype)
                    if entry.size == entries.stored_shape(name)
                    else torch.empty(entry.size, dtype=entry.properties.dtype)
                )
                entries.add(full, name, large[key])
            group.update(own["options"])
            if large or own["small"]:
                self._packed["state"][number] = _joined(own["small"], large)

    def finish(self) -> None:
        self._optimizer.load_state_dict(self._packed)
