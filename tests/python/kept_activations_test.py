"""Hooks that keep one microbatch's activations for a backward or an update."""

import pytest
import torch
from pipeloom import Batch, Executor, ExecutorError
from ranks import block, data, linear, mse, on_ranks
from torch import nn
from torch.testing import assert_close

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
