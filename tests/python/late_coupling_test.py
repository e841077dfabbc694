"""A loss whose rows start to act on each other only after the first step."""

import pipeloom
import pytest
import torch
from pipeloom import Batch, Executor
from torch.nn import functional


def spread(output, target, strength):
    return (
        functional.mse_loss(output, target) + strength * (output - output.mean(0)).square().mean()
    )


def contrastive(output, target, strength):
    pairs = functional.cross_entropy(output @ target.t(), torch.arange(len(output)))
    return functional.mse_loss(output, target) + strength * pairs


def prioritised(output, target, strength):
    weights = 1 + strength * target[:, 0].abs()
    return ((output - target).square().mean(1) * weights / weights.max()).mean()


def whitened(output, target, strength):
    return functional.mse_loss(output, target - target.mean() if strength else target)


@pytest.mark.parametrize("loss", [spread, contrastive, prioritised, whitened])
def test_a_coupling_that_is_warmed_up_from_nothing_is_refused(loss):
    torch.manual_seed(0)
    strength = 0.0
    stage, batch = torch.nn.Linear(4, 4), Batch(torch.randn(8, 4), target=torch.randn(8, 4))
    with Executor("gpipe:p=1,m=4", stage, lambda *pair: loss(*pair, strength)) as executor:
        for _ in range(2):
            executor.step(batch)
        strength = 0.5
        with pytest.raises(pipeloom.ExecutorError, match="Set `reduction`"):
            executor.step(batch)
            executor.synchronize()
