"""The backend "pipeloom" of torch.compile, with Inductor's own kernels."""

import collections
import copy

import pipeloom
import pytest
import torch
from pipeloom import Batch, Executor
from ranks import assert_close_gradients, assert_same_gradients, chain, mse, on_ranks
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from docs import manual

WIDTH = 16


class Block(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        self.norm, self.recomputes = nn.LayerNorm(WIDTH), recomputes
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + (
            checkpoint(self.mlp, x, use_reentrant=False) if self.recomputes else self.mlp(x)
        )


@pytest.fixture(autouse=True)
def cache(monkeypatch, build):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(build / "tests/inductor"))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")


def train(block, lengths, **options):
    """Returns the matrix products of the last step, by the kind of the block's action."""
    parts = [nn.Linear(WIDTH, WIDTH), block]
    reference = copy.deepcopy(parts)
    stages = [parts[0], torch.compile(block, backend="pipeloom", **options)]
    schedule = pipeloom.Schedule(["0F0 1F0 0F1 1F1 1I0 0B0 1I1 0B1 1W0 1W1"])
    executor = Executor(schedule, stages, mse, shapes="dynamic")

    def mark(event):
        with torch.profiler.record_function(f"action {event.action.stage}{event.action.kind}"):
            pass

    executor.register_pre_hook(mark, kinds=["compute"])
    for length in lengths:
        x, y = torch.randn(2, 4, length, WIDTH)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            executor.step(Batch(x, target=y))
        mse(chain(reference, x), y).backward()
    assert_same_gradients(parts, reference, [0, 1])
    products, action = collections.Counter(), None
    for event in sorted(profile.events(), key=lambda each: each.time_range.start):
        action = event.name[7:] if event.name.startswith("action ") else action
        products[action] += event.name in ("aten::mm", "aten::addmm")
    return {name: products[name] for name in ("1F", "1I", "1W")}


def test_w_has_every_product_for_a_weight():
    @on_ranks(1)
    def _(rank):
        assert train(Block(), [6, 6]) == {"1F": 8, "1I": 8, "1W": 8}


def test_checkpointing_and_changing_shapes():
    @on_ranks(1)
    def _(rank):
        assert train(Block(recomputes=True), [6, 9, 5], dynamic=True)["1W"] == 8


def test_a_weight_in_two_regions_and_a_convolution():
    class Broken(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.convolution = nn.Linear(WIDTH, WIDTH), nn.Conv1d(6, 6, 1)

        def forward(self, x):
            x = x + self.linear(self.convolution(x))
            torch._dynamo.graph_break()
            return x + self.linear(self.linear(x))

    @on_ranks(1)
    def _(rank):
        assert train(Broken(), [6, 6])["1W"] == 6


def test_a_pipeline_cuts_a_model_of_compiled_blocks():
    @on_ranks(2)
    def _(rank):
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Block(), Block())
        reference, (x, y) = copy.deepcopy(model), torch.randn(2, 4, 6, WIDTH)
        exec(manual.sample("compile"), {"blocks": model[1:]})
        options = {"microbatches": 2, "schedule": "zb-h1", "seconds": 0.05, "progress": None}
        with pipeloom.Pipeline(model, Batch(x, target=y), loss_fn=mse, **options) as pipeline:
            pipeline.step(Batch(x, target=y))
            mse(reference(x), y).backward()
            assert_close_gradients(pipeline, reference)
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0


def test_outside_a_pipeline_it_is_an_ordinary_backend():
    @on_ranks(1)
    def _(rank):
        block, x = Block(), torch.randn(2, 6, WIDTH, requires_grad=True)
        leaves = [x, *block.parameters()]
        wanted = torch.autograd.grad(block(x).sum(), leaves)
        exec(manual.sample("compile"), {"blocks": [block]})
        torch.testing.assert_close(torch.autograd.grad(block(x).sum(), leaves), wanted)
        torch.testing.assert_close(torch.autograd.grad(block(x).sum(), x), wanted[:1])
        with pytest.raises(Exception, match="a CUDA graph overwrites"):
            torch.compile(Block(), backend="pipeloom", mode="reduce-overhead")(x)
