"""Branches that a loss or a stage takes only for some microbatches, and only now and then."""

import math

import pytest
import torch
from pipeloom import Batch, Executor, ExecutorError
from ranks import WIDTH, data, device, linear, mse, on_ranks, transport
from torch.nn import functional
from torch.testing import assert_close


def start(stage, loss, in_stage=False):
    forward = (lambda x, y: loss(stage(x), y)) if in_stage else (lambda x, y: stage(x))
    function = (lambda own, _: own) if in_stage else loss
    options = {"device": device(), "transport": transport(), "constant_factors": in_stage}
    return Executor("gpipe:p=1,m=4", forward, function, **options)


def batch(x, y):
    return Batch(x, target=y, y=y)


def entropy_if_any(output, labels):
    return functional.cross_entropy(output, labels) if (labels >= 0).any() else output.sum() * 0


@pytest.mark.parametrize("on", ["cpu", "sim-c10d"])
@pytest.mark.parametrize("in_stage", [False, True])
@pytest.mark.parametrize("trains_first", [False, True])
def test_an_evaluation_stays_a_mean_where_a_guard_returns_zero(on, in_stage, trains_first):
    @on_ranks(1, on)
    def _(rank):
        executor, x = start(layer := linear(), entropy_if_any, in_stage), data(8)[0]
        full = torch.arange(8).remainder(WIDTH).to(device())
        if trains_first:
            executor.step(batch(x, full))
        for empty in slice(0, 2), slice(0, 5), slice(4, 6), slice(0, 8), slice(0, 0):
            labels = full.clone()
            labels[empty] = -100
            assert_close(executor.evaluate(batch(x, labels)).loss, entropy_if_any(layer(x), labels))
        executor.synchronize()


@pytest.mark.parametrize("call", ["step", "evaluate"])
@pytest.mark.parametrize("in_stage", [False, True])
def test_a_floor_that_only_the_whole_batch_reaches_is_refused(in_stage, call):
    def loss(output, target):
        valid = target != 0
        return output.sum() * 0 if valid.sum() < 7 else mse(output[valid], target[valid])

    @on_ranks(1)
    def _(rank):
        executor, (x, y) = start(linear(), loss, in_stage), data(8)
        executor.step(batch(x, y))
        y[:, 1:] = 0
        y[:2] = 0
        assert getattr(executor, call)(batch(x, y)).loss == 0
        y[0, 0] = 1
        with pytest.raises(ExecutorError, match="the whole batch's count reaches that floor"):
            getattr(executor, call)(batch(x, y))


def test_a_share_of_the_best_rows_is_refused_while_it_is_all_of_a_microbatch():
    def loss(output, target):
        errors = (output - target).square().mean(1)
        return errors[errors.argsort()[: math.ceil(0.85 * len(errors))]].mean()

    @on_ranks(1)
    def _(rank):
        with pytest.raises(ExecutorError, match="compares rows with each other"):
            start(linear(), loss).step(batch(*data(8)))


OTHER_BRANCH = {
    "zero with a graph": lambda output, target: output.sum() * 0,
    "a constant": lambda output, target: output.new_zeros(()),
    "another term": lambda output, target: mse(output, target) + output.square().mean(),
}


@pytest.mark.parametrize("on", ["cpu", "sim"])
@pytest.mark.parametrize("name", OTHER_BRANCH)
@pytest.mark.parametrize("in_stage", [False, True])
@pytest.mark.parametrize("trains_first", [False, True])
def test_an_evaluation_whose_rows_take_different_branches_is_refused(
    name, in_stage, trains_first, on
):
    def loss(output, target):
        return (mse if target.any() else OTHER_BRANCH[name])(output, target)

    @on_ranks(1, on)
    def _(rank):
        for rows in slice(0, 2), slice(4, 6), slice(6, 8):
            executor, (x, y) = start(linear(), loss, in_stage), data(8)
            if trains_first:
                executor.step(batch(x, y))
            y[rows] = 0
            with pytest.raises(ExecutorError, match="Set `reduction`"):
                executor.evaluate(batch(x, y))


@pytest.mark.parametrize("row", [0, 5])
def test_a_branch_for_rare_inputs_is_watched_when_it_is_first_taken(row):
    def filling(dim):
        layer = linear()
        return lambda x: layer(x.where(~x.isnan(), x.nanmean(dim, True)) if x.isnan().any() else x)

    @on_ranks(1)
    def _(rank):
        by_row, by_column, (x, y) = start(filling(1), mse), start(filling(0), mse), data(8)
        for executor in [by_row, by_column] * 3:
            executor.step(batch(x, y))
        x[row, 0] = torch.nan
        assert by_row.step(batch(x, y)).loss.isfinite()
        with pytest.raises(ExecutorError, match=r"nansum in .* works across them"):
            by_column.step(batch(x, y))


@pytest.mark.parametrize(
    "use",
    [
        lambda x, top: x.roll(int(top[0]), 1),
        lambda x, top: x * x[:, top.tolist()[0], None],
        lambda x, top: x * x[:, top.numpy()].sum(1, keepdim=True),
    ],
)
def test_places_that_a_statistic_picks_are_watched_in_every_step(use):
    @on_ranks(1)
    def _(rank):
        layer, (x, y) = linear(), data(8)
        executor = Executor("gpipe:p=1,m=4", lambda x: layer(use(x, x.mean(0).topk(1)[1])), mse)
        x[:, 2] = 10
        for _ in range(6):
            executor.step(Batch(x, target=y))
        x[:2, 4] = 20
        with pytest.raises(ExecutorError, match="once the host has read that"):
            executor.step(Batch(x, target=y))


def test_an_evaluation_is_read_though_some_microbatches_take_a_statistic_before_a_layer():
    @on_ranks(1)
    def _(rank):
        layer, (x, y) = linear(), data(8)

        def marking(x):
            return layer(x + (x > 9).sum().clamp(max=0) if (x > 9).any() else x)

        options = {"constant_factors": True, "check_rows": False}
        executor = Executor(
            "gpipe:p=1,m=4", lambda x, y: mse(marking(x), y), lambda own, _: own, **options
        )
        x[0, 0] = 10
        for call in executor.step, executor.evaluate:
            assert_close(call(batch(x, y)).loss, mse(layer(x), y))


@pytest.mark.parametrize(
    "curve",
    [torch.sqrt, torch.tanh, lambda mean: mean * mean, lambda mean: (1 / mean).log10()],
)
def test_a_stages_own_loss_may_not_bend_its_mean_in_an_evaluation(curve):
    def loss(output, target):
        return mse(output, target) if output.requires_grad else curve(mse(output, target))

    @on_ranks(1)
    def _(rank):
        executor, (x, y) = start(linear(), loss, in_stage=True), data(8)
        executor.step(batch(x, y))
        with pytest.raises(ExecutorError, match="passes a mean through a curve"):
            executor.evaluate(batch(x, y))


def test_a_curve_of_weights_alone_may_stay():
    @on_ranks(1)
    def _(rank):
        layer, (x, y) = linear(), data(8)

        def loss(output, target):
            return mse(output, target) + layer.weight.square().mean().sqrt()

        executor = start(layer, loss, in_stage=True)
        for call in executor.step, executor.evaluate:
            assert_close(call(batch(x, y)).loss, loss(layer(x), y))


def test_a_sum_that_is_divided_twice_is_evaluated_on_uneven_microbatches():
    def loss(output, target):
        return mse(output, target) + output.square().sum() / 90 / len(output)

    @on_ranks(1)
    def _(rank):
        executor, (x, y) = start(layer := linear(), loss), data(10)
        for call in executor.step, executor.evaluate:
            assert_close(call(batch(x, y)).loss, loss(layer(x), y))
