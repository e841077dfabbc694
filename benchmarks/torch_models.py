"""The benchmarks' models and data in Python. models.cc builds the same ones in C++."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

WIDTH = 256
HEADS = 4
CONTEXT = 128
BLOCKS = 8
VOCABULARY = 12288


class Embedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.empty(CONTEXT, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(self.tokens(x), self.positions)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).view(*x.shape[:2], 3 * HEADS, WIDTH // HEADS)
        query, key, value = parts.transpose(1, 2).chunk(3, dim=1)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).reshape(x.shape))
        return torch.add(x, self.down(functional.gelu(self.up(self.mlp_norm(x)))))


def output_layer() -> nn.Module:
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False))


def token_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


@dataclass(frozen=True)
class Model:
    layers: list[Callable[[], nn.Module]]
    # Of one microbatch's input and target.
    shape: tuple[int, ...]
    tokens: bool = False

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return token_loss(output, target) if self.tokens else functional.mse_loss(output, target)

    def layer(self, index: int) -> nn.Module:
        module = self.layers[index]()
        with torch.no_grad():
            for name, weight in module.named_parameters():
                if weight.dim() > 1:
                    torch.manual_seed(index + weight.numel())
                    weight.copy_(torch.randn(weight.shape) / weight.size(1) ** 0.5)
                elif name.endswith("bias"):
                    weight.zero_()
        return module

    def stage(self, index: int, count: int) -> nn.Module:
        """An even split, in which an embedding and an output layer join their neighbours."""
        ends = int(self.tokens)
        each = (len(self.layers) - 2 * ends) // count
        begin = ends + index * each if index > 0 else 0
        end = ends + (index + 1) * each if index < count - 1 else len(self.layers)
        return self.segment(begin, end)

    def segment(self, begin: int, end: int) -> nn.Module:
        return nn.Sequential(*(self.layer(layer) for layer in range(begin, end)))

    def batch(self, microbatches: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Repeats one microbatch, which takes no memory if that has a single row."""
        torch.manual_seed(0)
        inputs, targets = (
            (torch.randint(256, self.shape) if self.tokens else torch.randn(self.shape))
            .to(device)
            .expand(microbatches, *self.shape)
            .flatten(0, 1)
            for _ in range(2)
        )
        return inputs, targets


MODELS = {
    "linear": Model([lambda: nn.Linear(16, 16)] * 4, (2, 16)),
    "norm": Model([lambda: nn.LayerNorm(1024)] * 4, (1, 1024, 1024)),
    "transformer": Model([Block] * 4, (2, CONTEXT, WIDTH)),
    "gpt": Model([Embedding, *[Block] * BLOCKS, output_layer], (2, CONTEXT), tokens=True),
}
