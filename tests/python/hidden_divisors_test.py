"""Losses that fit their weights by chance: on one replica, in training or on one row."""

import pytest
import torch.distributed as dist
from pipeloom import Batch, Executor, ExecutorError, Pipeline
from ranks import Own, chain, data, linear, mse, on_ranks, twins
from torch.nn import functional
from torch.testing import assert_close
from trainers import each_way


def over_picked(output, target):
    return (output - target)[target.square() < 50].square().mean()


@pytest.mark.parametrize("call", ["step", "evaluate"])
@pytest.mark.parametrize("loss", [over_picked, lambda o, t: mse(o.tanh(), 0) + over_picked(o, t)])
def test_a_divisor_that_is_even_on_each_replica_and_differs_between_them_is_refused(loss, call):
    @each_way(4, interfaces=["executor"])
    def _(way):
        options = {"data_parallel": way.replicas, "share_loss": True}
        x, y = data(8)
        y[:, : 4 * way.replica] = 100
        with way.refuses("other things on other replicas"):
            executor = way.start_on_whole_batch(twins(way.size)[0], loss, **options).executor
            getattr(executor, call)(Batch(x, target=y))
            executor.synchronize()


def over_the_masks_mean(output, target):
    mask = (target != 0).to(output.dtype)
    return ((output - target).abs() * (mask / mask.mean()).nan_to_num()).nan_to_num().mean()


@pytest.mark.parametrize("call", ["step", "evaluate"])
@pytest.mark.parametrize("gaps", [1, 99])
def test_a_statistic_that_is_even_on_each_replica_and_differs_between_them_is_refused(gaps, call):
    @each_way(4, interfaces=["executor"])
    def _(way):
        options = {"data_parallel": way.replicas, "share_loss": True}
        x, y = data(8)
        with way.refuses("another on other replicas" if call == "step" else "a term divides by"):
            trainer = way.start_on_whole_batch(twins(way.size)[0], over_the_masks_mean, **options)
            trainer.step(x, target=y)
            y[:, : gaps * way.replica] = 0
            getattr(trainer.executor, call)(Batch(x, target=y))


def test_a_statistic_that_cancels_may_differ_between_replicas():
    def loss(output, target):
        return mse((output - output.detach().max()).softmax(1), target)

    @each_way(4, interfaces=["executor"])
    def _(way):
        (parts, reference), (x, y) = twins(way.size), data(16)
        trainer = way.start_on_whole_batch(parts, loss, data_parallel=way.replicas, share_loss=True)
        trainer.step(x.chunk(2)[way.replica], target=y.chunk(2)[way.replica])
        assert_close(trainer.loss, loss(chain(reference, x), y))


@pytest.mark.parametrize("empty", [2, 4, 6])
def test_first_microbatches_that_show_nothing_alone_are_tried_beside_the_next(empty):
    @on_ranks(1)
    def _(rank):
        x, y = data(8)
        y[:empty] = 0
        with pytest.raises(ExecutorError, match="Set `reduction`"):
            Executor("gpipe:p=1,m=4", linear(), over_the_masks_mean).step(Batch(x, target=y))


def start(model, batch, microbatches):
    return Pipeline(model, batch, microbatches=microbatches, seconds=0.05, progress=None)


@pytest.mark.parametrize("finish", [lambda total: 0 - total, lambda total: total.nan_to_num()])
def test_an_evaluation_does_not_trust_a_count_that_was_even_in_training(finish):
    def loss(output, target):
        return finish(output.square().sum() / (target.square() > 50).double().sum())

    @on_ranks(1)
    def _(rank):
        x, y = data(8)
        y[:, 0] = 100
        pipeline = start(Own(loss), {"x": x, "y": y}, 4)
        pipeline.step({"x": x, "y": y})
        y[0, 0] = 0
        with pytest.raises(ExecutorError, match="Set `reduction`"):
            pipeline.evaluate({"x": x, "y": y})


def preference(output, target):
    scores = (output * target).sum(1)
    half = len(scores) // 2
    return -functional.logsigmoid(scores[:half] - scores[half:]).mean()


@pytest.mark.parametrize("call", ["step", "evaluate"])
@pytest.mark.parametrize("microbatches", [2, 4, 8])
def test_a_models_own_loss_may_not_pair_the_halves_of_its_rows(microbatches, call):
    @on_ranks(1)
    def _(rank):
        x, y = data(8)
        with pytest.raises(ExecutorError, match=r"Set `reduction`|act on each other"):
            getattr(start(Own(preference), {"x": x, "y": y}, microbatches), call)({"x": x, "y": y})


def test_it_may_pair_the_halves_of_each_row():
    @on_ranks(1)
    def _(rank):
        x, y = data(8, 2)
        model = Own(lambda o, t: functional.softplus((o[:, 0] - o[:, 1]).sum(1)).mean())
        wanted = model(x, y)
        assert_close(start(model, {"x": x, "y": y}, 4).evaluate({"x": x, "y": y}).loss, wanted)


def test_a_deviation_over_rows_is_refused_where_one_row_makes_it_nan():
    def loss(output, target):
        return (
            output[:, 0] * (target[:, 0] - target[:, 0].mean()) / (target[:, 0].std() + 1)
        ).mean()

    @on_ranks(1)
    def _(rank):
        x, y = data(4)
        with pytest.raises(ExecutorError, match="not on the same rows twice"):
            Executor("gpipe:p=1,m=4", linear(), loss).step(Batch(x, target=y))


def by_the_rarity_of_each_column(output, target):
    shares = target.ne(0).to(output.dtype).mean(0)
    return ((output - target).square() * target.ne(7).to(output.dtype).mean() * (2 - shares)).mean()


@pytest.mark.parametrize("early", [False, True])
def test_so_is_a_second_one_with_its_values_swapped_or_early_in_an_accumulation(early):
    @each_way(4, interfaces=["executor"])
    def _(way):
        x, y = data(8)
        swapped = y.clone()
        swapped[:, way.replica] = 0
        parts, loss = twins(way.size)[0], by_the_rarity_of_each_column
        with way.refuses("another on other replicas"):
            executor = way.start_on_whole_batch(parts, loss, data_parallel=way.replicas).executor
            executor.step(Batch(x, target=swapped if early else y), reduce_gradients=False)
            executor.step(Batch(x, target=y if early else swapped))


BY_ROWS = {
    "soft labels": lambda o, t: functional.cross_entropy(o, t.softmax(1)),
    "cosines": lambda o, t: functional.cosine_embedding_loss(o, t, t.new_ones(len(t))),
    "triplets": lambda o, t: functional.triplet_margin_loss(o, t, -t),
    "alignments": lambda o, t: functional.ctc_loss(
        o.view(-1, 2, 3).log_softmax(2).transpose(0, 1),
        t[:, :1].gt(0).long() + 1,
        [2] * len(o),
        [1] * len(o),
    ),
}


@pytest.mark.parametrize("name", BY_ROWS)
def test_replicas_evaluate_a_loss_that_divides_by_its_rows_as_they_train_it(name):
    @on_ranks(2)
    def _(rank):
        layer, (x, y), loss = linear(), data(8), BY_ROWS[name]
        alone = [dist.new_group([each]) for each in range(2)][rank]
        options = {"group": alone, "data_parallel": dist.group.WORLD, "share_loss": True}
        executor = Executor("gpipe:p=1,m=2", layer, loss, **options)
        batch = Batch(x.chunk(2)[rank], target=y.chunk(2)[rank])
        for call in executor.step, executor.evaluate:
            assert_close(call(batch).loss, loss(layer(x), y))


def test_a_statistic_that_differs_in_an_earlier_step_of_an_accumulation_is_refused():
    @on_ranks(2)
    def _(rank):
        options = {"data_parallel": dist.group.WORLD, "group": dist.new_subgroups(1)[0]}
        executor = Executor(
            "gpipe:p=1,m=2", linear(), over_the_masks_mean, share_loss=True, **options
        )
        x, y = data(8)
        executor.step(Batch(x, target=y))
        sparse = y.clone()
        sparse[:, :rank] = 0
        executor.step(Batch(x, target=sparse), reduce_gradients=False)
        with pytest.raises(ExecutorError, match="another on other replicas"):
            executor.step(Batch(x, target=y))
