"""Brings DTensor weights into the gradient norm, which C++ takes over plain tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from pipeloom.executor.boundary import is_dtensor


def local_gradients(weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """This rank's part of each gradient, once, to scale in place."""
    gradients = {id(weight): weight.grad for weight in weights if weight.grad is not None}
    return [each._local_tensor if is_dtensor(each) else each for each in gradients.values()]


class ShardedNorm:
    """Stands among the weights for the DTensors: its one gradient is the norm of all theirs."""

    def __init__(self, weights: Sequence[torch.Tensor], device: torch.device) -> None:
        self.weights = list({id(weight): weight for weight in weights}.values())
        self.stand_in = torch.zeros((), dtype=torch.float64, device=device, requires_grad=True)

    def measure(self) -> None:
        from torch.distributed.tensor import Replicate

        # Summed apart for each way of sharding, which then takes one reduction.
        squares: dict[tuple[Any, tuple[int, ...]], torch.Tensor] = {}
        for gradient in filter(is_dtensor, (weight.grad for weight in self.weights)):
            placements = [Replicate() if p.is_partial() else p for p in gradient.placements]
            shard = gradient.redistribute(placements=placements).to_local()
            dtype = torch.promote_types(shard.dtype, torch.float32)
            square = torch.linalg.vector_norm(shard, dtype=dtype).to(self.stand_in).square()
            dimensions = tuple(i for i, each in enumerate(placements) if not each.is_replicate())
            key = gradient.device_mesh, dimensions
            squares[key] = squares.get(key, 0) + square
        total = torch.zeros_like(self.stand_in)
        for (mesh, dimensions), square in squares.items():
            for dimension in dimensions:
                torch.distributed.all_reduce(square, group=mesh.get_group(dimension))
            total += square
        self.stand_in.grad = total.sqrt()

    def clip(self, norm: torch.Tensor, max_norm: float) -> None:
        self.stand_in.grad = None
        if max_norm == float("inf"):
            return
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for gradient in local_gradients(self.weights):
            gradient.mul_(factor.to(gradient.device))
