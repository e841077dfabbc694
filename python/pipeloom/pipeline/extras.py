"""Joins what the ranks have each saved as `extra`, for ranks that are now others."""

from typing import Any

import torch
from torch.utils import _pytree as pytree


def _weights_in(value: Any) -> list[torch.Tensor]:
    tensors = (each for each in pytree.tree_leaves(value) if isinstance(each, torch.Tensor))
    return [each for each in tensors if each.is_floating_point()]


def _are_same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def join(first: Any, other: Any, path: str = "extra") -> Any:
    """Dicts are united. Otherwise `first` counts, unless floating tensors would be lost."""
    if first is None or other is None:
        return other if first is None else first
    if isinstance(first, dict) and isinstance(other, dict):
        for key, each in other.items():
            first[key] = join(first.get(key), each, f"{path}[{key!r}]")
        return first
    ours, theirs = _weights_in(first), _weights_in(other)
    if len(ours) != len(theirs) or not all(map(_are_same, ours, theirs)):
        raise ValueError(
            f"{path} differs between the ranks that saved it, and the stages are now placed "
            "otherwise; resume with the same ranks and choice, or set `first_extra` to take the "
            "first rank's"
        )
    return first
