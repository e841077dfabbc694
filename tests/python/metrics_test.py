"""What a loss function returns beside the loss is the whole batch's, or is refused."""

import pipeloom
import pytest
import torch
from pipeloom import Batch, Executor, ExecutorError, Pipeline
from ranks import WIDTH, data, device, everywhere, linear, mse, on_ranks, twins
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from trainers import each_way

RIGHT = {
    "a constant": lambda output, labels: 7,
    "a count": lambda output, labels: (labels >= 0).sum(),
    "a count that Python has read": lambda output, labels: int((output > 0).sum()),
    "the rows": lambda output, labels: len(labels),
    "a sum of floats": lambda output, labels: output.square().sum(),
    "a mask's sum that Python has read": lambda output, labels: (labels >= 0).float().sum().item(),
    "a mean over labels": lambda output, labels: output[labels >= 0].square().mean(),
    "a zero": lambda output, labels: 0,
}
NEITHER = {
    "perplexity": lambda output, labels: entropy(9 * output, labels).exp(),
    "a maximum": lambda output, labels: output.max(),
    "a whole maximum": lambda output, labels: (labels >= 0).sum(1).max(),
    "a flag": lambda output, labels: (labels[:, 1] < 0).any(),
    "a mean that some microbatches lack": lambda output, labels: output[labels[:, 1] < 0].mean(),
    "a mean over rows": lambda output, labels: (labels >= 0).sum() / len(labels),
}


def entropy(output, labels, **options):
    return functional.cross_entropy(output.flatten(0, 1), labels.flatten(), **options)


def padded():
    lengths = torch.tensor([[5], [5], [1], [2], [3], [4], [1]])
    labels = torch.arange(35).view(7, 5).remainder(WIDTH).where(torch.arange(5) < lengths, -100)
    return data(7, 5)[0], labels.to(device())


def start(layer, loss, **options):
    return Executor("gpipe:p=1,m=3", layer, loss, device=device(), **options)


@everywhere
@pytest.mark.parametrize("reduction", [None, "token_mean"])
def test_means_sums_and_constants_are_told_apart(on, reduction):
    def loss(output, labels):
        return entropy(output, labels), {name: each(output, labels) for name, each in RIGHT.items()}

    @on_ranks(1, on)
    def _(rank):
        executor = start(layer := linear(), loss, reduction=reduction)
        for call in executor.evaluate, executor.step, executor.step:
            x, labels = padded()
            found = {k: float(v) for k, v in call(Batch(x, target=labels)).metrics.items()}
            with torch.no_grad():
                assert found == pytest.approx(
                    {k: float(v) for k, v in loss(layer(x), labels)[1].items()}
                )


@pytest.mark.parametrize("name", NEITHER)
def test_what_is_neither_is_refused_and_can_be_reported(name):
    def reporting(output, labels):
        pipeloom.report(name, NEITHER[name](output, labels))
        return entropy(output, labels)

    @on_ranks(1)
    def _(rank):
        x, labels = padded()
        executor = start(linear(), lambda o, t: (entropy(o, t), {name: NEITHER[name](o, t)}))
        with pytest.raises(ExecutorError, match=f'the metric "{name}".*neither.*report'):
            executor.step(Batch(x, target=labels))
        reported = start(layer := linear(), reporting).step(Batch(x, target=labels)).metrics[name]
        parts = list(zip(layer(x).tensor_split(3), labels.tensor_split(3), strict=True))
        weighed = sum(NEITHER[name](*each) * (each[1] >= 0).sum() for each in parts)
        assert_close(reported, weighed / (labels >= 0).sum(), equal_nan=True)


def test_of_keys_that_some_microbatches_leave_out_only_a_sum_is_taken():
    @on_ranks(1)
    def _(rank):
        x, y = data(6)
        y[0, 0], y[4:, 0] = 60, 90

        def step(reduce):
            def loss(output, target):
                outliers = target[target > 50]
                return mse(output, target), reduce(outliers) if len(outliers) else None

            return start(linear(), loss).step(Batch(x, target=y)).metrics

        assert step(torch.sum) == {"1": 240}
        with pytest.raises(ExecutorError, match="neither"):
            step(torch.mean)


def test_a_number_that_starts_as_zero_is_tried_once_it_is_not():
    def loss(output, target):
        return mse(output, target), {"epoch": epoch[0], "outliers": (target > 50).double().sum()}

    epoch = [0]

    @on_ranks(1)
    def _(rank):
        executor, (x, y) = start(linear(), loss), data(6)
        for _ in range(4):
            assert executor.step(Batch(x, target=y)).metrics == {"epoch": 0, "outliers": 0}
        epoch[0], y[3:, 0] = 2, 100
        assert executor.step(Batch(x, target=y)).metrics == {"epoch": 2, "outliers": 3}


def test_where_nothing_can_be_tried_a_whole_number_is_refused():
    @on_ranks(1)
    def _(rank):
        layer, (x, y) = linear(), data(6)

        def step(beside, **options):
            def loss(own, _):
                return own, beside(own)

            executor = start(lambda x, y: mse(layer(x), y), loss, **options)
            return executor.step(Batch(x, target=y, y=y)).metrics["1"].item()

        assert step(lambda own: 2 * own) == pytest.approx(2 * mse(layer(x), y).item())
        assert step(lambda own: 3, reduction="microbatch_mean") == 3
        with pytest.raises(ExecutorError, match=r'metric "1".*cannot be tried'):
            step(lambda own: 3)


def test_what_stops_being_a_mean_later_turns_nan_and_the_run_goes_on(capfd):
    def loss(output, labels):
        return entropy(output, labels), {"length": (labels >= 0).sum() / len(labels), "none": None}

    @on_ranks(1)
    def _(rank):
        executor, (x, labels) = start(linear(), loss), padded()
        for _ in range(4):
            assert executor.step(Batch(x[:6], target=labels[:6].clamp(min=0))).metrics == {
                "length": 5
            }
        result = executor.step(Batch(x, target=labels))
        assert result.metrics["length"].isnan() and result.loss.isfinite()

    assert 'the metric "length"' in capfd.readouterr().err


def test_an_evaluation_may_sum_what_training_averages():
    def loss(output, target):
        reduce = torch.mean if pipeloom.stage_context().training else torch.sum
        return mse(output, target), reduce(target)

    @on_ranks(1)
    def _(rank):
        executor, (x, y) = start(linear(), loss), data(6)
        assert_close(executor.step(Batch(x, target=y)).metrics["1"], y.mean())
        assert_close(executor.evaluate(Batch(x, target=y)).metrics["1"], y.sum())


def test_a_replica_that_has_seen_only_zeros_learns_from_the_other():
    def loss(output, target):
        outliers = (target > 50).double()
        return mse(output, target), {"sum": outliers.sum(), "mean": outliers.mean()}

    @each_way(4)
    def _(way):
        options = {"data_parallel": way.replicas, "share_loss": True}
        trainer = way.start_on_whole_batch(twins(way.size)[0], loss, **options)
        x, y = data(2, 8)
        y[1, :3, 0] = 100
        trainer.step(x[way.replica], target=y[way.replica])
        assert_close(trainer.metrics, loss(x, y)[1])


def test_a_pipeline_has_room_for_the_trials_of_metrics():
    def loss(output, target):
        return mse(output, target), target.mean()

    @on_ranks(1)
    def _(rank):
        model, (x, y), tops = nn.Sequential(linear(), linear()), data(512), []
        for each in mse, loss:
            options = {"microbatches": 2, "seconds": 0.05, "progress": None, "reduction": "mean"}
            with Pipeline(model, Batch(x, target=y), loss_fn=each, **options) as pipeline:
                tops.append(pipeline.layers.transient_forward[-1])
        assert tops[1] > tops[0] + y.nbytes
