"""Offloading under what only Python can put into a graph, and chosen by a Pipeline."""

import copy

import pipeloom
import pytest
import torch
from pipeloom import Batch, Executor, ExecutorError, Pipeline
from ranks import (
    assert_close_gradients,
    assert_same_gradients,
    block,
    chain,
    data,
    device,
    everywhere,
    linear,
    mse,
    on_ranks,
    transport,
    twins,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

ROWS = [
    "0F0 0OFFLOAD0 0F1 0OFFLOAD1 0RELOAD0 0B0 0RELOAD1 0B1",
    "1F0 1OFFLOAD0 1F1 1OFFLOAD1 1RELOAD0 1I0 1RELOAD1 1I1 1W0 1W1",
]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.factor = x.detach()[:, :]
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] * ctx.factor * gradient


class Part(nn.Module):
    def __init__(self, glue):
        super().__init__()
        self.glue, self.inner, self.last = glue, block(), linear()
        self.register_buffer("scale", torch.rand(6, device=device()))

    def forward(self, x):
        return self.last(self.glue(self, x))


def kept_by_the_model(self, x):
    self.kept = self.inner(x).tanh()
    return self.kept * self.scale


def hooked(self, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.neg):
        return self.inner(x)


def start(parts, rank, **options):
    options |= {"device": device(), "transport": transport()}
    return Executor(pipeloom.Schedule(ROWS), [parts[rank]], mse, **options)


@everywhere
def test_whatever_a_stage_saves_gives_the_reference(on):
    @on_ranks(2, on)
    def _(rank):
        for glue in (
            lambda self, x: Cube.apply(self.inner(x)),
            lambda self, x: checkpoint(self.inner, x, use_reentrant=False),
            lambda self, x: self.inner(x).relu_().t().softmax(0).t()[:, :1].expand_as(x) * x,
            kept_by_the_model,
            hooked,
        ):
            parts, reference = twins(2, lambda glue=glue: Part(glue))
            with start(parts, rank, shapes="dynamic") as executor:
                for rows in 4, 10, 6:
                    x, y = data(rows)
                    executor.step(Batch(x, target=y))
                    mse(chain(reference, x), y).backward()
            assert_same_gradients(parts, reference, [rank])
            if glue is kept_by_the_model:
                torch.testing.assert_close(parts[rank].kept, reference[rank].kept[3:])


def test_an_edit_of_what_was_saved_is_still_an_error():
    def glue(self, x):
        return self.inner(x).tanh().mul_(2)

    @on_ranks(2)
    def _(rank):
        x, y = data(4)
        with pytest.raises(ExecutorError, match="modified by an inplace operation"):
            start(twins(2, lambda: Part(glue))[0], rank).step(Batch(x, target=y))


def test_the_hosts_limit_takes_a_size():
    @on_ranks(2)
    def _(rank):
        x, y = data(400)
        with pytest.raises(ExecutorError, match=r"out of memory for the .* that stage \d"):
            start(twins(2)[0], rank, max_host_memory="0.001MB").step(Batch(x, target=y))


def test_a_pipeline_on_the_cpu_has_nowhere_to_offload_to():
    @on_ranks(1)
    def _(rank):
        x, y = data(8)
        with pytest.raises(ExecutorError, match="offload"):
            Pipeline(block(), Batch(x, target=y), loss_fn=mse, microbatches=2, offload=True)


@pytest.mark.parametrize("given", [False, True])
def test_a_pipeline_measures_the_hosts_link(given):
    @on_ranks(2, "sim-c10d")
    def _(rank):
        model = nn.Sequential(*(block() for _ in range(4)))
        reference, (x, y) = copy.deepcopy(model), data(64)
        options = {"loss_fn": mse, "microbatches": 2, "seconds": 0.1, "progress": None}
        options |= {"schedule": pipeloom.Schedule(ROWS)} if given else {"offload": True}
        with Pipeline(model, Batch(x, target=y), device=device(), memory="1GB", **options) as ours:
            assert sum(ours.layers.offload) > 0
            assert any(action.kind == "OFFLOAD" for action in ours.schedule.rows[0]) == given
            ours.step(Batch(x, target=y))
            mse(reference(x), y).backward()
            assert_close_gradients(ours, reference)
