"""Products with large weights add straight to their gradients, and nobody can tell."""

import pipeloom
import pytest
import torch
from pipeloom import Batch, Executor, MemoryMeter
from ranks import assert_same_gradients, chain, device, everywhere, mse, on_ranks, transport, twins
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WIDE = 512


class Part(nn.Module):
    def __init__(self, glue):
        super().__init__()
        self.glue, self.linear = glue, nn.Linear(WIDE, WIDE, device=device())
        self.w = self.linear.weight

    def forward(self, x):
        return self.glue(self, x).tanh()


def with_hook(tensor, hook):
    tensor.register_hook(hook)
    return tensor


def looks_up(self, x):
    rows = torch.tensor([[1, 3], [3, 7]], device=x.device)
    return x * functional.embedding(rows, self.w, padding_idx=7).sum((0, 1)) + self.linear(x)


GLUES = [
    lambda self, x: self.linear(x),
    lambda self, x: self.linear(x.unsqueeze(0))[0],
    lambda self, x: self.linear(x @ self.w) + self.w.square().mean(),
    lambda self, x: torch.addmm(x, x, self.w, alpha=2, beta=3),
    lambda self, x: torch.addmm(x, x, self.w, beta=3),
    lambda self, x: (self.w @ x.t()).t(),
    lambda self, x: x @ with_hook(self.w.t(), torch.neg),
    lambda self, x: with_hook(self.linear(x), lambda gradient: 2 * gradient),
    lambda self, x: checkpoint(self.linear, x, use_reentrant=False),
    lambda self, x: x + self.linear(x.detach()),
    looks_up,
]


def start(name, parts, rank):
    options = {"device": device(), "transport": transport()}
    return Executor(pipeloom.load(f"{name}:p=2,m=2"), [parts[rank]], mse, **options)


def train(name, parts, reference, rank, shape=(4, WIDE)):
    with start(name, parts, rank) as executor:
        for _ in range(2):
            x, y = torch.randn(2, *shape, device=device())
            executor.step(Batch(x, target=y))
            for part, target in zip(x.chunk(2), y.chunk(2), strict=True):
                (mse(chain(reference, part), target) / 2).backward()
    assert_same_gradients(parts, reference, [rank])


@pytest.mark.parametrize("name", ["1f1b", "zb-h1"])
@everywhere
def test_every_use_gives_the_reference(on, name):
    @on_ranks(2, on)
    def _(rank):
        for glue in GLUES:
            train(name, *twins(2, lambda glue=glue: Part(glue)), rank)


@pytest.mark.parametrize("name", ["1f1b", "zb-h1"])
def test_a_weights_hooks_still_run(name):
    @on_ranks(2)
    def _(rank):
        parts, reference = twins(2, lambda: Part(GLUES[0]))
        for each in *parts, *reference:
            each.w.register_hook(torch.neg)
        train(name, parts, reference, rank)
        parts, reference = twins(2, lambda: Part(GLUES[0]))
        calls = []
        parts[rank].w.register_post_accumulate_grad_hook(calls.append)
        train(name, parts, reference, rank)
        assert len(calls) == 4


@pytest.mark.parametrize("name", ["1f1b", "zb-h1"])
def test_a_gradient_that_autograd_has_adopted_is_not_written_to(name):
    def glue(self, x):
        return self.linear(x) + self.w.unsqueeze(0)

    @on_ranks(2)
    def _(rank):
        train(name, *twins(2, lambda: Part(glue)), rank, shape=(2, WIDE, WIDE))


def test_a_hook_may_differentiate_a_part_of_the_graph():
    def glue(self, x):
        start = torch.ones_like(x).requires_grad_()
        result = (self.linear(start) + x).tanh()

        def hook(gradient):
            handle.remove()
            return gradient + torch.autograd.grad(result, start, gradient, retain_graph=True)[0]

        handle = result.register_hook(hook)
        return result

    @on_ranks(2)
    def _(rank):
        train("1f1b", *twins(2, lambda: Part(glue)), rank)


def test_a_product_that_microbatches_share_fails_as_a_small_one_does():
    @on_ranks(2)
    def _(rank):
        parts = twins(2, lambda: Part(lambda self, x: x + self.shared))[0]
        parts[rank].shared = parts[rank].linear(torch.ones(1, WIDE))
        with pytest.raises(
            pipeloom.ExecutorError, match="backward through the graph a second time"
        ):
            train("1f1b", parts, None, rank)


@pytest.mark.parametrize("name", ["1f1b", "zb-h1"])
def test_no_second_gradient_is_made(name):
    @on_ranks(2)
    def _(rank):
        parts = twins(2, lambda: Part(looks_up))[0]
        x, y = torch.randn(2, 4, WIDE)
        with start(name, parts, rank) as executor:
            for _ in range(2):
                executor.step(Batch(x, target=y))
            with MemoryMeter() as meter:
                executor.step(Batch(x, target=y))
        assert meter.peak < parts[rank].w.nbytes / 2
