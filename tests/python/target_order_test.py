"""Batches whose whole differs from their parts: targets in another order, caps, and ensembles."""

import pytest
import torch
from pipeloom import Batch, Executor, ExecutorError
from ranks import WIDTH, assert_same_gradients, chain, data, linear, mse, on_ranks, twins
from torch import nn
from trainers import each_way

TWO_VIEWS = {
    "one after the other": lambda x: torch.cat([x, -x]),
    "repeated": lambda x: x.repeat(2, 1),
    "time first": lambda x: torch.stack([x, -x]).flatten(0, 1),
}


def train(way, views, loss=mse):
    (parts, reference), x, y = twins(way.size), data(8)[0], data(16)[1]
    stages = [lambda x: parts[0](views(x)), *parts[1:]]
    trainer = way.start(stages, loss)
    trainer.step(*[x] * (0 in way.mine), target=y if way.has_last else None)
    loss(chain(reference, views(x)), y).backward()
    return parts, reference


@pytest.mark.parametrize("name", TWO_VIEWS)
def test_a_longer_target_is_refused_unless_the_outputs_come_row_after_row(name):
    @each_way(interfaces=["executor"])
    def _(way):
        assert_same_gradients(
            *train(way, lambda x: torch.stack([x, -x], 1).flatten(0, 1)), way.mine
        )
        with way.refuses("could meet other rows' targets"):
            train(way, TWO_VIEWS[name])


def test_so_is_one_that_the_loss_takes_in_another_order():
    def flat(first):
        return lambda output, target: mse(output.transpose(0, first).flatten(0, 1), target)

    @each_way(interfaces=["executor"])
    def _(way):
        assert_same_gradients(*train(way, lambda x: torch.stack([x, -x], 1), flat(0)), way.mine)
        with way.refuses("Set `reduction`"):
            train(way, lambda x: torch.stack([x, -x], 1), flat(1))


def hardest(output, target):
    errors = (output - target).square().flatten()
    return errors.topk(min(6 * WIDTH, len(errors)))[0].mean()


def first_hardest(output, target):
    return (output - target).square().flatten().sort(descending=True)[0][: 6 * WIDTH].mean()


@pytest.mark.parametrize("loss", [hardest, first_hardest])
def test_a_loss_with_a_cap_that_only_the_whole_batch_reaches_is_refused(loss):
    @on_ranks(1)
    def _(rank):
        x, y = data(8)
        with pytest.raises(ExecutorError, match="it compares rows with each other"):
            Executor("1f1b:p=1,m=4", linear(), loss).step(Batch(x, target=y))


class Capped(nn.Linear):
    def forward(self, x):
        chosen = (x[:, 0] > -9).nonzero()[:, 0][:6]
        return x.index_add(0, chosen, super().forward(x[chosen]))


class Ensemble(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.members = nn.Parameter(torch.ones(2, WIDTH))

    def forward(self, x):
        return super().forward((x.view(2, -1, WIDTH) * self.members[:, None]).view_as(x))


@pytest.mark.parametrize("layer", [Capped, Ensemble])
def test_so_is_a_fixed_capacity_and_an_ensemble_whose_members_start_alike(layer):
    @each_way(interfaces=["executor"])
    def _(way):
        parts, (x, y) = [layer(WIDTH, WIDTH), *twins(way.size - 1)[0]], data(8)
        with way.refuses("rows may act on each other"):
            way.start(parts).step(x, target=y)
