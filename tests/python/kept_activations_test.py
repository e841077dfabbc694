"""Hooks that keep one microbatch's activations for a backward or an update."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from pipeloom import Batch, Executor, ExecutorError
from ranks import assert_same_gradients, block, chain, data, linear, mse, on_ranks, twins
from torch import nn
from torch.testing import assert_close
from trainers import Way

KEEPERS = {
    "the last": lambda before, x: x,
    "an average": lambda before, x: x.detach().square().mean(0, True).add_(before, alpha=0.9),
}


def keeping(keep):
    """A stage, and a list with what it has kept of its second layer's inputs."""
    stage, kept = nn.Sequential(block(), linear()), [torch.zeros(())]
    stage[1].register_forward_pre_hook(lambda _, x: kept.__setitem__(0, keep(kept[0], x[0])))
    return stage, kept


@pytest.mark.parametrize("name", KEEPERS)
@pytest.mark.parametrize("into", ["gradient", "new gradient", "weight"])
def test_an_update_by_them_is_refused(name, into):
    @on_ranks(2)
    def _(rank):
        (stage, kept), (x, y) = keeping(KEEPERS[name]), data(8)
        executor, weight = Executor("1f1b:p=2,m=4", stage, mse), stage[1].weight
        executor.step(Batch(x, target=y))
        with pytest.raises(ExecutorError, match="activations that a forward or its hook has kept"):
            curvature = kept[0].detach().square().mean(0) + 1
            if into == "new gradient":
                weight.grad = weight.grad / curvature
            else:
                (weight.grad if into == "gradient" else weight.data).div_(curvature)
            torch.optim.SGD(stage.parameters()).step()


@pytest.mark.parametrize("kind", [nn.Buffer, lambda zeros: nn.Parameter(zeros, False)])
def test_so_is_one_of_a_buffer_or_a_frozen_weight(kind):
    """A router's bias, or a quantiser's scale, is set so."""

    @on_ranks(2)
    def _(rank):
        (stage, kept), (x, y) = keeping(KEEPERS["the last"]), data(8)
        stage.state = kind(torch.zeros(()))
        executor = Executor("1f1b:p=2,m=4", stage, mse)
        executor.step(Batch(x, target=y))
        stage.state.copy_(kept[0].detach().abs().max())
        with pytest.raises(ExecutorError, match="activations that a forward or its hook has kept"):
            executor.step(Batch(x, target=y))


def clipping(write):
    """A stage that keeps its largest activation in a buffer, as QK-Clip does."""
    stage = nn.Sequential(block(), linear())
    stage.largest, stage.table = nn.Buffer(torch.zeros(1)), nn.Buffer(torch.ones(()))
    stage[1].register_forward_pre_hook(
        lambda _, x: (write(stage.largest, (x[0] * stage.table).detach().amax()), None)[1]
    )
    return stage


def clip_late(stage, x, y):
    executor = Executor("1f1b:p=2,m=4", stage, mse)
    for step in range(7):
        executor.step(Batch(x, target=y))
        torch.optim.SGD(stage.parameters(), lr=0.01).step()
        if step == 5:
            stage[1].weight.data.mul_((0.1 / stage.largest).sqrt())


OVERWRITES = {
    "a copy": lambda buffer, largest: buffer.copy_(largest),
    "a fresh sum": lambda buffer, largest: buffer.zero_().add_(largest),
    "an element": lambda buffer, largest: buffer.__setitem__(0, largest),
}


@pytest.mark.parametrize("name", OVERWRITES)
def test_a_buffer_that_each_forward_overwrites_counts_as_kept(name):
    @on_ranks(2)
    def _(rank):
        with pytest.raises(ExecutorError, match="activations that a forward or its hook has kept"):
            clip_late(clipping(OVERWRITES[name]), *data(8))


def test_one_that_gathers_all_microbatches_may_go_into_a_weight():
    @on_ranks(2)
    def _(rank):
        stage = clipping(lambda buffer, largest: buffer.copy_(buffer.maximum(largest)))
        before = stage[1].weight.norm()
        clip_late(stage, *data(8))
        assert stage[1].weight.norm() < 0.8 * before


class Router(nn.Linear):
    def __init__(self, *sizes, **options):
        super().__init__(*sizes, **options)
        self.counts, self.shift = (nn.Buffer(torch.zeros(self.out_features)) for _ in range(2))

    def forward(self, x):
        scores = super().forward(x) + self.shift
        self.counts += (scores > 0).sum(0)
        return scores.relu()

    def balance(self):
        self.shift += 0.1 * (self.counts.mean() - self.counts).sign()
        self.counts.zero_()


@pytest.mark.parametrize("reduces", [False, True])
def test_a_replicas_counts_must_be_reduced_before_an_update(reduces):
    @on_ranks(4)
    def _(rank):
        way, (parts, reference) = Way("1f1b", "executor"), twins(2, lambda: linear(Router))
        trainer = way.start(parts, mse, data_parallel=way.replicas)
        (index,), refusal = way.mine, pytest.raises(ExecutorError, match="only this replica's")
        with contextlib.nullcontext() if reduces else refusal:
            for _ in range(3):
                x, y = data(16)
                trainer.step(x.chunk(2)[way.replica], target=y.chunk(2)[way.replica])
                mse(chain(reference, x), y).backward()
                if reduces:
                    dist.all_reduce(parts[index].counts, group=way.replicas)
                for router in parts[index], *reference:
                    router.balance()
            assert_same_gradients(parts, reference, way.mine)


def test_they_may_go_to_a_log():
    @on_ranks(2)
    def _(rank):
        (stage, kept), (x, y) = keeping(KEEPERS["the last"]), data(8)
        executor, sizes = Executor("1f1b:p=2,m=4", stage, mse), []
        for _ in range(2):
            executor.step(Batch(x, target=y))
            sizes.append(kept[0].norm() / stage[1].weight.norm())
            torch.optim.SGD(stage.parameters(), lr=0.1).step()
        assert sizes[0] != sizes[1]


class Ranked(nn.Linear):
    """It ranks its units by their activations times their gradients, as for pruning."""

    has_closure, ranks = False, 0

    def forward(self, x):
        own = self.hidden = super().forward(x)

        def add(gradient):
            self.ranks += ((own if self.has_closure else self.hidden) * gradient).sum(0).detach()

        own.register_hook(add)
        return own.tanh()


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
def test_a_gradient_hook_must_keep_its_own(schedule):
    @on_ranks(2)
    def _(rank):
        parts, (x, y) = [linear(Ranked), linear()], data(8)
        mse(parts[1](parts[0](x)), y).backward()
        wanted, parts[0].ranks, parts[0].has_closure = parts[0].ranks, 0, True
        executor = Executor(f"{schedule}:p=2,m=4", parts[rank], mse)
        executor.step(Batch(x, target=y))
        if rank == 0:
            assert_close(parts[0].ranks, wanted)
        executor.close()
        parts[0].has_closure = False
        with pytest.raises(ExecutorError, match="another microbatch's forward has left behind"):
            executor = Executor(f"{schedule}:p=2,m=4", parts[rank], mse)
            for _ in range(2):
                executor.step(Batch(x, target=y))
