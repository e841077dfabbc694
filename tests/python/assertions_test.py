"""A trial fails no kernel's assertion, after which a GPU could run nothing."""

import pytest
import torch
from pipeloom import Batch, Executor, ExecutorError
from ranks import ACCELERATORS, data, device, linear, mse, on_ranks
from torch.nn import functional
from torch.testing import assert_close

on_accelerators = pytest.mark.parametrize("on", [each for each in ACCELERATORS if "c10d" in each])


def sure(condition):
    torch._assert_async(condition)
    return condition


# Each takes rows of two columns and the rows' numbers, and so fails on more than two rows.
FAIL_ON_MORE_ROWS = {
    "nll_loss_forward": lambda x, rows: functional.cross_entropy(x, rows, reduction="none"),
    "nll_loss2d_forward": lambda x, rows: functional.nll_loss(
        x[:, :, None, None], rows[:, None, None], reduction="none"
    ),
    "index": lambda x, rows: x[rows, rows],
    "index_put": lambda x, rows: x.index_put((rows, rows), x.new_zeros(())),
    "gather": lambda x, rows: x.gather(1, rows[:, None]),
    "scatter": lambda x, rows: x.scatter(1, rows[:, None], 0),
    "index_select": lambda x, rows: x * functional.embedding(rows, x.new_ones(2, 2)),
    "take": lambda x, rows: x * x.new_ones(2).take(rows)[:, None],
    "binary_cross_entropy": lambda x, rows: functional.binary_cross_entropy(
        x[:, 0].sigmoid(), rows.to(x.dtype), reduction="none"
    ),
    "_assert_async": lambda x, rows: x * sure((rows < 2).all()),
}


def terms(name, x):
    return FAIL_ON_MORE_ROWS[name](x[:, :2], torch.arange(len(x), device=device()))


@on_accelerators
def test_a_loss_that_fails_on_two_microbatches_is_refused_as_on_the_cpu(on):
    @on_ranks(1, on)
    def _(rank):
        x, y = data(4)
        for name in FAIL_ON_MORE_ROWS:

            def loss(output, target, name=name):
                return terms(name, output).mean().exp()

            with pytest.raises(ExecutorError, match=rf"\({name} is given a value out of its range"):
                Executor("gpipe:p=1,m=2", linear(), loss).evaluate(Batch(x, target=y))
        assert x.sum().isfinite().item()


@on_accelerators
def test_a_stage_that_fails_on_two_microbatches_runs_on_each(on):
    @on_ranks(1, on)
    def _(rank):
        (x, y), layer = data(4), linear()

        def stage(x):
            return layer(x) * terms("nll_loss_forward", x)[:, None]

        loss = Executor("gpipe:p=1,m=2", stage, mse, device=device()).step(Batch(x, target=y)).loss
        assert_close(loss, mse(torch.cat([stage(each) for each in x.chunk(2)]), y))


@on_accelerators
def test_an_index_that_the_trainer_keeps_gets_its_values_back(on):
    @on_ranks(1, on)
    def _(rank):
        (x, y), kept = data(4), {rows: torch.arange(rows, device=device()) for rows in (2, 4)}

        def loss(output, target):
            return functional.cross_entropy(output[:, :2], kept[len(output)]).exp()

        with pytest.raises(ExecutorError, match="out of its range"):
            Executor("gpipe:p=1,m=2", linear(), loss).evaluate(Batch(x, target=y))
        assert kept[4].tolist() == [0, 1, 2, 3]
