"""Losses of 16 bits, whose rounding could hide how they treat their rows."""

import copy

import pytest
import torch
from pipeloom import Batch, Executor, ExecutorError
from ranks import WIDTH, data, device, linear, mse, on_ranks
from torch import nn
from torch.testing import assert_close

each_precision = pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "weights"])


class Trainer:
    """`loss` takes a head too. Without `autocast`, the weights and the data have 16 bits."""

    def __init__(self, loss, autocast, wrap=lambda function: function):
        torch.set_default_dtype(torch.float32)
        self.autocast, self.dtype = autocast, torch.float32 if autocast else torch.bfloat16
        self.parts = nn.ModuleList([linear(), nn.Linear(WIDTH, WIDTH, device=device())])
        stage, head = self.parts.to(self.dtype)
        self.reference, self.loss = copy.deepcopy(self.parts), loss
        self.executor = Executor("gpipe:p=1,m=4", stage, wrap(lambda o, t: loss(o, t, head)))

    def casting(self):
        return torch.autocast(device().type, torch.bfloat16, enabled=self.autocast)

    def step(self, x, y):
        with self.casting():
            return self.executor.step(Batch(x.to(self.dtype), target=y.to(self.dtype)))

    def check_step(self, x, y):
        stage, head = self.reference
        with self.casting():
            wanted = self.loss(stage(x.to(self.dtype)), y.to(self.dtype), head)
        wanted.backward()
        assert_close(self.step(x, y).loss.float(), wanted.float(), rtol=2e-2, atol=0)
        found, right = self.parts[0].weight.grad, stage.weight.grad
        assert (found - right).norm() < 2e-2 * right.norm()


def cloned_behaviour(output, target, head=None):
    """As in TD3+BC, the values are divided by their mean size."""
    values = output.tanh().mean(1) + 1
    return mse(output, target) - 2.5 * values.mean() / values.abs().mean().detach()


def masked_error(output, target, head):
    mask = (target != 0).to(output.dtype)
    return ((output - target).abs() * (mask / mask.mean())).mean()


@each_precision
@pytest.mark.parametrize("way", ["plain", "behind a head", "compiled"])
def test_a_statistic_that_differs_by_a_few_per_cent_is_refused(way, autocast):
    def loss(output, target, head):
        return cloned_behaviour(head(output) if way == "behind a head" else output, target)

    def wrap(function):
        return torch.compile(function, backend="aot_eager") if way == "compiled" else function

    @on_ranks(1)
    def _(rank):
        with pytest.raises(ExecutorError, match="Set `reduction`"):
            Trainer(loss, autocast, wrap).step(*data(2048))


@each_precision
def test_a_few_gaps_in_a_late_batch_are_refused(autocast):
    @on_ranks(1)
    def _(rank):
        trainer = Trainer(masked_error, autocast)
        for _ in range(4):
            trainer.check_step(*data(256))
        x, y = data(256)
        y[:3] = 0
        with pytest.raises(ExecutorError, match="Set `reduction`"):
            trainer.step(x, y)
            trainer.executor.synchronize()


def into_a_short_buffer(output, target, head):
    """It takes no float32."""
    spread = torch.zeros_like(output, dtype=torch.bfloat16)
    spread = spread.scatter(1, target.argsort(1), output)
    return (spread.square() * target.sigmoid()).mean()


RIGHT = {
    "weighted": lambda o, t, head: ((o - t).square() * t.sigmoid()).mean(),
    "behind a head": lambda o, t, head: (head(o).relu().float() * t.sigmoid()).square().mean(),
    "cast by hand": lambda o, t, head: ((o.bfloat16() - t).square() * t.sigmoid()).mean(),
    "into a short buffer": into_a_short_buffer,
}


@each_precision
@pytest.mark.parametrize("name", RIGHT)
def test_a_loss_that_works_row_by_row_trains(name, autocast):
    @on_ranks(1)
    def _(rank):
        trainer = Trainer(RIGHT[name], autocast)
        for rows in 64, 10, 64:
            trainer.check_step(*data(rows))


def test_a_loss_with_products_is_seldom_tried_in_float32():
    @on_ranks(1)
    def _(rank):
        seen = []

        def loss(output, target, head):
            # A trial's entries in a list would be taken back.
            note(output.dtype)
            return RIGHT["behind a head"](output, target, head)

        note = seen.append
        trainer, widened = Trainer(loss, autocast=True), []
        for _ in range(8):
            seen.clear()
            trainer.step(*data(8))
            assert len(seen) > 4
            widened.append(torch.float32 in seen)
        assert widened == [True, True, False, True, False, False, False, True]
