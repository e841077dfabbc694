"""Masks that are picked from the gradients of some steps, and applied in later ones."""

import pytest
import torch
import torch.distributed as dist
from pipeloom import Batch, Executor, ExecutorError
from ranks import block, data, mse, on_ranks
from torch import nn


def by_places(scores):
    joined = torch.cat([each.flatten() for each in scores])
    mask = torch.zeros_like(joined)
    mask[joined.topk(len(joined) // 2).indices] = 1
    parts = mask.split([each.numel() for each in scores])
    return [part.view_as(each) for part, each in zip(parts, scores, strict=True)]


def by_a_bound(scores, over_ranks=False):
    bound = torch.cat([each.flatten() for each in scores]).mean()
    if over_ranks:
        dist.all_reduce(bound)
    return [(each > bound).to(each.dtype) for each in scores]


def train(pick, scoring_steps):
    stage, (x, y) = nn.Sequential(block(), block()), data(8)
    executor, weights = Executor("1f1b:p=2,m=2", stage, mse), list(stage.parameters())
    optimizer, scores = torch.optim.SGD(weights), [torch.zeros_like(each) for each in weights]
    for _ in range(scoring_steps):
        executor.step(Batch(x, target=y))
        for score, weight in zip(scores, weights, strict=True):
            score += weight.grad.square()
        optimizer.zero_grad()
    masks = pick(scores)
    for _ in range(2):
        executor.step(Batch(x, target=y))
        for mask, weight in zip(masks, weights, strict=True):
            weight.grad.mul_(mask)
        optimizer.step()
    return masks


@pytest.mark.parametrize("scoring_steps", [1, 6, 200])
@pytest.mark.parametrize("pick", [by_places, by_a_bound])
def test_one_that_is_picked_among_a_ranks_own_scores_is_refused(pick, scoring_steps):
    @on_ranks(2)
    def _(rank):
        with pytest.raises(ExecutorError, match="this rank's gradients alone"):
            train(pick, scoring_steps)


@pytest.mark.parametrize(
    "pick",
    [
        lambda scores: by_a_bound(scores, over_ranks=True),
        lambda scores: [by_places([each])[0] for each in scores],
    ],
    ids=["over the ranks", "in each weight"],
)
def test_any_other_is_allowed(pick):
    @on_ranks(2)
    def _(rank):
        assert not all(each.all() for each in train(pick, 6))
