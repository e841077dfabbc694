"""Losses whose pairs of rows show in no microbatch, since each has one row."""

import pytest
import torch
from pipeloom import Batch, Executor, ExecutorError, Pipeline
from ranks import Own, data, linear, mse, on_ranks
from torch.nn import functional
from torch.testing import assert_close

SCHEDULE = "gpipe:p=1,m=4"


def differences(values):
    return values[:, 0].unsqueeze(1) - values[:, 0].unsqueeze(0)


PAIRED = {
    "a ranking": lambda o, t: functional.softplus(differences(o) * differences(t).sign()).mean(),
    "a contrastive term": lambda o, t: mse(o, t) + mse(differences(o), differences(t)),
    "a broadcast": lambda o, t: (o[:, :1] - t[:, 0]).square().mean(),
}


def start(how, model, batch):
    if how == "pipeline":
        return Pipeline(model, batch, schedule=SCHEDULE, progress=None)
    return Executor(SCHEDULE, [model], lambda own, _: own, constant_factors=True)


def step(how, loss):
    model, (x, y) = Own(loss), data(4)
    batch = Batch(x, y=y) if how == "pipeline" else Batch(x, y=y, target=y)
    assert_close(start(how, model, batch).step(batch).loss, model(x, y))


@pytest.mark.parametrize("how", ["pipeline", "executor"])
@pytest.mark.parametrize("name", PAIRED)
def test_a_models_own_is_refused(name, how):
    @on_ranks(1)
    def _(rank):
        with pytest.raises(ExecutorError, match="act on each other"):
            step(how, PAIRED[name])


def test_a_pipeline_also_finds_pairs_that_only_the_values_show():
    @on_ranks(1)
    def _(rank):
        with pytest.raises(ExecutorError, match="together than apart, in the loss"):
            step("pipeline", lambda o, t: mse(o, t) + functional.pdist(o).sum())


def centred_if_several(output, target):
    return (
        mse(output, target - target.mean(0))
        if len(target) > 1
        else functional.mse_loss(output, target)
    )


@pytest.mark.parametrize("loss", [*PAIRED.values(), centred_if_several])
def test_a_function_is_refused(loss):
    @on_ranks(1)
    def _(rank):
        x, y = data(4)
        with pytest.raises(ExecutorError, match="Set `reduction`"):
            Executor(SCHEDULE, linear(), loss).step(Batch(x, target=y))


@pytest.mark.parametrize("how", ["pipeline", "executor"])
@pytest.mark.parametrize(
    "loss",
    [
        lambda o, t: functional.mse_loss(o[:, :1].squeeze(), t[:, 0]),
        lambda o, t: (o - t)[t > 0].square().mean(),
        lambda o, t: ((o - t).square() * torch.arange(6)).sum(),
    ],
)
def test_any_other_is_the_whole_batchs(loss, how):
    on_ranks(1)(lambda rank: step(how, loss))
