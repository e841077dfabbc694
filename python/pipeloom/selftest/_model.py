"""A small language model in stages, and its data. Every rank draws the same numbers."""

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, WIDTH = 48, 32
ROWS, LENGTH = 2, 8
# About 0.1 ms of a GPU's clock.
_LAG_CYCLES = 200_000


class Part(nn.Module):
    """One stage. The first embeds tokens, and the last gives logits."""

    def __init__(self, index: int, count: int, lag: bool) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(index)

        def weight(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(shape, generator=generator) / shape[-1] ** 0.5)

        self.embedding = weight(VOCABULARY, WIDTH) if index == 0 else None
        self.up, self.bias = weight(2 * WIDTH, WIDTH), weight(2 * WIDTH)
        self.down = weight(WIDTH, 2 * WIDTH)
        self.head = weight(VOCABULARY, WIDTH) if index == count - 1 else None
        self._lag = lag

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.embedding is not None:
            x = functional.embedding(x, self.embedding)
        hidden = functional.linear(functional.layer_norm(x, [WIDTH]), self.up, self.bias)
        if self._lag and x.is_cuda:
            # Kernels this small end as soon as they are issued, which would hide a missing wait.
            torch.cuda._sleep(_LAG_CYCLES)
        x = x + functional.linear(hidden.tanh(), self.down)
        return x if self.head is None else functional.linear(x, self.head)


def parts(
    count: int,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    *,
    tied: bool = False,
    lag: bool = True,
) -> list[Part]:
    model = [Part(index, count, lag).to(device, dtype) for index in range(count)]
    if tied:
        model[-1].head = model[0].embedding
    return model


def loss(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.float().flatten(0, 1), target.flatten())


def microbatches(
    count: int, step: int, replica: int, device: torch.device, *, changing: bool = False
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Tokens and targets. If `changing`, their length differs by microbatch and by step."""
    generator = torch.Generator().manual_seed(1000 * (replica + 1) + step)
    lengths = [1 + (3 * index + 5 * step) % 11 if changing else LENGTH for index in range(count)]

    def tokens(length: int) -> torch.Tensor:
        return torch.randint(VOCABULARY, (ROWS, length), generator=generator).to(device)

    return [(tokens(length), tokens(length)) for length in lengths]
