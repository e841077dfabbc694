"""Numbers that scale a model's own loss, and that are 0 or absent when its Pipeline is built."""

import copy

import pytest
import torch
from pipeloom import Batch, Executor, ExecutorError, Pipeline
from ranks import assert_close_gradients, data, linear, mse, on_ranks
from torch import nn
from torch.testing import assert_close
from whole_models import QUICK


class Head(nn.Linear):
    def forward(self, x, y, loss, beta):
        return loss(super().forward(x), y, beta)


class Net(nn.Module):
    def __init__(self, loss, in_head):
        super().__init__()
        self.loss, self.in_head, self.beta = loss, in_head, 0.0
        self.blocks = nn.ModuleList(linear() for _ in range(3))
        self.head = linear(Head if in_head else nn.Linear)

    def forward(self, x, y):
        for block in self.blocks:
            x = block(x).tanh()
        if self.in_head:
            return self.head(x, y, self.loss, self.beta)
        return self.loss(self.head(x), y, self.beta)


def start(loss, in_head=False):
    reference = copy.deepcopy(model := Net(loss, in_head))
    batch = dict(zip("xy", data(8), strict=True))
    return Pipeline(model, batch, **QUICK), reference, batch


def penalty(output):
    return output.square().mean()


BY_THE_ROWS = {
    "from 0": lambda o, t, beta: mse(o, t) + beta * (len(t) / 20) * penalty(o),
    "beside a constant": lambda o, t, beta: 0.5 * mse(o, t) + beta / len(t) * penalty(o),
    "absent": lambda o, t, beta: 0.5 * mse(o, t) + (beta * penalty(o) / len(t) if beta else 0),
    "in a tensor": lambda o, t, beta: mse(o, t) + torch.tensor(beta * len(t)) * penalty(o),
    "filled in": lambda o, t, beta: mse(o, t) + o.new_full((), beta * len(t)) * penalty(o),
    "times a tensor": lambda o, t, beta: mse(o, t) + torch.tensor(beta) * len(t) * penalty(o),
}


@pytest.mark.parametrize("call", ["step", "evaluate"])
@pytest.mark.parametrize("in_head", [False, True])
@pytest.mark.parametrize("name", BY_THE_ROWS)
def test_a_late_factor_that_goes_by_the_rows_is_refused(name, in_head, call):
    @on_ranks(2)
    def _(rank):
        with pytest.raises(ExecutorError, match=r"Set `reduction`|rows may act on each other"):
            pipeline, _, batch = start(BY_THE_ROWS[name], in_head)
            pipeline.step(batch)
            pipeline.model.beta = 0.25
            getattr(pipeline, call)(batch)


@pytest.mark.parametrize("name", BY_THE_ROWS)
def test_an_executor_refuses_them_too(name):
    @on_ranks(1)
    def _(rank):
        model, (x, y) = Net(BY_THE_ROWS[name], in_head=False), data(8)
        model.beta = 0.25
        with pytest.raises(ExecutorError, match=r"Set `reduction`|rows may act on each other"):
            Executor("gpipe:p=1,m=4", model, lambda loss, _: loss).step(Batch(x, target=y, y=y))


@pytest.mark.parametrize(
    "loss",
    [
        lambda o, t, beta: mse(o, t) + beta * penalty(o),
        lambda o, t, beta: 0.5 * mse(o, t) + (beta * penalty(o) if beta else 0),
        lambda o, t, beta: mse(o, t) + torch.tensor(beta) * penalty(o),
    ],
)
@pytest.mark.parametrize("in_head", [False, True])
def test_a_constant_may_be_warmed_up_from_nothing(loss, in_head):
    @on_ranks(2)
    def _(rank):
        pipeline, reference, batch = start(loss, in_head)
        assert pipeline.model.beta == 0
        for beta in 0.0, 0.25, 0.75:
            pipeline.model.beta = reference.beta = beta
            (wanted := reference(**batch)).backward()
            assert_close(pipeline.step(batch).loss, wanted)
            assert_close(pipeline.evaluate(batch).loss, wanted)
        assert_close_gradients(pipeline, reference)


@pytest.mark.parametrize("raised", [1e-2, 0.1])
def test_a_sum_beside_a_mean_is_refused_once_its_factor_matters(raised):
    """As a KL term's is annealed."""
    factor = [1e-12]

    def loss(output, target):
        return mse(output, target) + factor[0] * output.square().sum()

    @on_ranks(1)
    def _(rank):
        executor, (x, y) = Executor("gpipe:p=1,m=4", linear(), loss), data(8)
        for _ in range(3):
            executor.step(Batch(x, target=y))
        factor[0] = raised
        with pytest.raises(ExecutorError, match="Set `reduction`"):
            executor.step(Batch(x, target=y))
