"""Weights of classes that are split with the batch, since there are as many rows as classes."""

import pytest
import torch
from pipeloom import Batch, Executor, ExecutorError, Pipeline, Whole
from ranks import WIDTH, Own, data, on_ranks
from torch.nn import functional
from torch.testing import assert_close

BY_CLASS = {
    "pos_weight": lambda o, t: functional.binary_cross_entropy_with_logits(
        o, t[0].sigmoid(), pos_weight=t[1]
    ),
    "by hand": lambda o, t: ((o - t[0]).square() / t[1].to(o.dtype).sqrt()).mean(),
}


def step(loss, own, wrap=lambda table: table):
    model, (x, y), table = Own(loss), data(WIDTH), torch.arange(1.0, WIDTH + 1)
    if own:
        batch = {"x": x, "y": (y, wrap(table))}
        trainer = Pipeline(model, batch, schedule=f"gpipe:p=1,m={WIDTH}", progress=None)
    else:
        batch = Batch(x, target=(y, wrap(table)))
        trainer = Executor(f"gpipe:p=1,m={WIDTH}", [model.blocks], loss)
    assert_close(trainer.step(batch).loss, model(x, (y, table)))


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("name", BY_CLASS)
def test_they_are_refused_until_they_are_whole(name, own):
    @on_ranks(1)
    def _(rank):
        step(BY_CLASS[name], own, Whole)
        with pytest.raises(ExecutorError, match=r"pipeloom\.Whole"):
            step(BY_CLASS[name], own)


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize(
    "loss",
    [
        lambda o, t: ((o - t[0]).square() * t[1][:, None]).mean(),
        lambda o, t: ((o - t[0]).square().sum(1) * t[1]).mean(),
    ],
)
def test_weights_of_rows_are_split(loss, own):
    on_ranks(1)(lambda rank: step(loss, own))
