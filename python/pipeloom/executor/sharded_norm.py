"""The parts of the gradient norm that only DTensor knows."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from pipeloom.executor.boundary import is_dtensor


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def squared_norm(
    device: torch.device,
    gradient_of: Callable[[torch.Tensor], torch.Tensor | None],
    weights: Sequence[Any],
) -> torch.Tensor:
    """Its collectives follow from the weights alone, whichever of them have gradients here."""
    zero = torch.zeros((), dtype=torch.float64, device=device)
    # Summed apart for each way of sharding, which then takes one reduction.
    squares: dict[tuple[Any, tuple[int, ...]], torch.Tensor] = {}
    for weight in weights:
        dimensions = tuple(i for i, each in enumerate(weight.placements) if not each.is_replicate())
        key = weight.device_mesh, dimensions
        squares.setdefault(key, zero.clone())
        gradient = gradient_of(weight)
        gradient = weight.grad if gradient is None else gradient
        if gradient is None:
            continue
        if is_dtensor(gradient) and gradient.placements != weight.placements:
            gradient = gradient.redistribute(placements=weight.placements)
        shard = gradient.to_local() if is_dtensor(gradient) else gradient
        dtype = torch.promote_types(shard.dtype, torch.float32)
        squares[key] += torch.linalg.vector_norm(shard, dtype=dtype).to(zero).square()
    for (mesh, dimensions), square in squares.items():
        for dimension in dimensions:
            torch.distributed.all_reduce(square, group=mesh.get_group(dimension))
    return sum(squares.values(), zero)
