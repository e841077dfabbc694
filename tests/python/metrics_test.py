"""What a loss function returns beside the loss is the whole batch's, or is refused."""

import copy
import math
import statistics

import numpy
import pipeloom
import pytest
import torch
import torch.distributed as dist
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
    "a mean over rows": lambda output, labels: (labels >= 0).sum() / len(labels),
    "the same, in Python": lambda output, labels: int((labels >= 0).sum()) / len(labels),
    "a mean that some microbatches lack": lambda output, labels: output[labels[:, 1] < 0].mean(),
    "the same, read by Python": lambda output, labels: output[labels[:, 1] < 0].mean().item(),
    "a precision": lambda output, labels: hits(output, labels).sum() / (output[..., 0] > 0).sum(),
    "over a floored count": lambda output, labels: (
        output[labels[:, 1] < 0].sum() / (labels[:, 1] < 0).sum().clamp(min=1)
    ),
    "over a count and a little": lambda output, labels: (
        output[labels[:, 1] < 0].sum() / ((labels[:, 1] < 0).double().sum() + 1e-9)
    ),
    "a share of some rows, in per cent": lambda output, labels: (
        100 * output[labels[:, 1] < 0].mean().item()
    ),
    "a precision, in Python": lambda output, labels: (
        int(hits(output, labels).sum()) / max(int((output[..., 0] > 0).sum()), 1)
    ),
    "a mean of what is no NaN": lambda output, labels: output.where(output > 0, math.nan).nanmean(),
    "a mean over a mask's mean": lambda output, labels: (
        output.detach().relu().mean() / (output > 0).double().mean()
    ),
    "rows over a count": lambda output, labels: (output.relu() / (output > 0).sum()).sum(),
    "a sum over a constant": lambda output, labels: output.square().sum() / 4,
}
NEITHER = {
    "perplexity": lambda output, labels: entropy(9 * output, labels).exp(),
    "a maximum": lambda output, labels: output.max(),
    "a whole maximum": lambda output, labels: (labels >= 0).sum(1).max(),
    "a flag": lambda output, labels: (labels[:, 1] < 0).any(),
    "a third of some rows' mean, in Python": lambda output, labels: (
        output[labels[:, 1] < 0].mean().item() / 3
    ),
    "a variance": lambda output, labels: (output - output.mean()).square().mean(),
    "a sum over a maximum": lambda output, labels: output.sum() / output.max(),
    "a smoothed ratio": lambda output, labels: output.sum() / ((labels >= 0).sum() + 1),
}


def hits(output, labels):
    return (output[..., 0] > 0) & (labels > 1)


def entropy(output, labels, **options):
    return functional.cross_entropy(output.flatten(0, 1), labels.flatten(), **options)


def floats(metrics):
    return {name: torch.as_tensor(value).item() for name, value in metrics.items()}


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
            found = floats(call(Batch(x, target=labels)).metrics)
            assert found == pytest.approx(floats(loss(layer(x), labels)[1]))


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


def test_a_key_that_some_microbatches_leave_out_needs_a_sum_or_a_divisor():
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
        assert step(torch.mean) == step(lambda outliers: outliers.mean().item()) == {"1": 80}
        with pytest.raises(ExecutorError, match="neither"):
            step(lambda outliers: statistics.mean(outliers.tolist()))


@everywhere
def test_a_mask_that_turns_uneven_in_a_step_with_no_trial_weighs_its_own_metric(on):
    def loss(output, target):
        is_valid = (target[:, 0] < 50).double()
        error = ((output - target)[:, 1].abs() * is_valid).sum() / is_valid.sum()
        return mse(output, target), {
            "error": error,
            "read": error.item(),
            "invalid": (1 - is_valid).sum(),
        }

    @on_ranks(1, on)
    def _(rank):
        executor, (x, y) = start(layer := linear(), loss), data(6)
        for step in range(7):
            y[:3, 0] = 100 * (step > 4)
            assert floats(executor.step(Batch(x, target=y)).metrics) == pytest.approx(
                floats(loss(layer(x), y)[1])
            )


@pytest.mark.parametrize(
    "options", [{"reduction": "sum"}, {"weight": torch.arange(1.0, 1 + WIDTH).double()}]
)
def test_an_accuracy_is_right_beside_a_loss_that_weighs_otherwise(options):
    def loss(output, labels):
        right = (output.argmax(-1) == labels).double()
        metrics = {"of labels": right.sum() / (labels >= 0).sum(), "of all": right.mean().item()}
        return entropy(output, labels, **options), metrics

    @on_ranks(1)
    def _(rank):
        executor, (x, labels) = start(layer := linear(), loss), padded()
        found = executor.step(Batch(x, target=labels)).metrics
        assert floats(found) == pytest.approx(floats(loss(layer(x), labels)[1]))


def test_a_lone_microbatchs_numbers_come_back_as_they_are():
    @on_ranks(1)
    def _(rank):
        x, labels = padded()
        loss = lambda o, t: (entropy(o, t), len(t), o.max())  # noqa: E731
        executor = Executor("gpipe:p=1,m=1", layer := linear(), loss, reduction="token_mean")
        found = executor.step(Batch(x, target=torch.full_like(labels, -100))).metrics
        assert found == {"1": 7, "2": layer(x).max()}


class WithNumbers(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.blocks, self.pack = nn.Sequential(linear(), linear()), pack

    def forward(self, x, labels):
        output = self.blocks(x)
        loss = entropy(output, labels)
        names = "a count", "a sum of floats", "a mean over labels", "a precision"
        numbers = {name: RIGHT[name](output, labels) for name in names}
        for name in "a variance", "a maximum":
            numbers[name] = NEITHER[name](output.detach(), labels)
        return self.pack(loss, numbers | {"perplexity": loss.exp(), "rows": len(x)})


@pytest.mark.parametrize("reduction", [None, "token_mean"])
@pytest.mark.parametrize(
    ("prefix", "pack"),
    [
        ("", lambda loss, numbers: {"loss": loss, **numbers}),
        ("", lambda loss, numbers: (loss, numbers)),
        ("log.", lambda loss, numbers: {"loss": loss, "log": numbers}),
    ],
)
def test_a_models_own_numbers_are_right_or_else_nan_with_a_warning(prefix, pack, reduction, capfd):
    @on_ranks(2)
    def _(rank):
        model, (x, labels) = WithNumbers(pack), padded()
        reference = copy.deepcopy(model)
        reference.pack = lambda loss, numbers: numbers
        options = {"microbatches": 3, "seconds": 0.05, "progress": None, "reduction": reduction}
        with Pipeline(model, {"x": x, "labels": labels.clamp(min=0)}, **options) as pipeline:
            for call in pipeline.step, pipeline.evaluate, pipeline.step, pipeline.step:
                x, labels = padded()
                wanted = reference(x, labels)
                wanted |= dict.fromkeys(("a variance", "a maximum", "perplexity", "rows"), math.nan)
                wanted = {prefix + k: torch.as_tensor(v).double() for k, v in wanted.items()}
                assert_close(call({"x": x, "labels": labels}).metrics, wanted, equal_nan=True)

    assert f'the metric "{prefix}perplexity"' in capfd.readouterr().err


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

        assert step(lambda own: 5 * own) == pytest.approx(5 * mse(layer(x), y).item())
        assert step(lambda own: 3, reduction="microbatch_mean") == 3
        with pytest.raises(ExecutorError, match=r'metric "1".*cannot be tried'):
            step(lambda own: 3)


def test_what_stops_being_a_mean_later_turns_nan_and_the_run_goes_on(capfd):
    def loss(output, labels):
        return entropy(output, labels), {"length": (labels >= 0).sum(1).max(), "none": None}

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


@everywhere
def test_a_meter_of_tensors_counts_no_trials_rows(on):
    @on_ranks(1, on)
    def _(rank):
        rows, by_class = torch.zeros((), device=device()), torch.zeros(2, WIDTH, device=device())

        def loss(output, target):
            rows.add_(len(target))
            by_class[0] += (target > 0).sum(0)
            torch._foreach_add_([by_class[1]], [target.sum(0)])
            return mse(output, target) / 3, target.mean()

        executor, (x, y) = start(linear(), loss), data(6)
        for call in executor.evaluate, executor.step, executor.step:
            call(Batch(x, target=y))
        assert rows == 18
        assert_close(by_class, 3 * torch.stack([(y > 0).sum(0), y.sum(0)]))


def test_building_a_pipeline_leaves_nothing_in_the_losss_logs():
    @on_ranks(2)
    def _(rank):
        rows, log, table, (x, y) = torch.zeros(()), [], numpy.zeros(2), data(6)

        def loss(output, target):
            rows.add_(len(target))
            table[1] += len(target)
            log.append(len(target))
            return mse(output, target)

        options = {"microbatches": 2, "seconds": 0.05, "progress": None, "schedule": "1f1b"}
        model = nn.Sequential(linear(), linear())
        Pipeline(model, Batch(x, target=y), loss_fn=loss, **options).step(Batch(x, target=y))
        assert (rows, table[1], log) == (6 * rank, 6 * rank, [3, 3] * rank)


@pytest.mark.parametrize("finish", [torch.Tensor.detach, torch.Tensor.item])
@pytest.mark.parametrize("counts_empty_rows", [False, True])
def test_a_zero_that_stands_in_for_a_mean_weighs_what_it_does_in_the_batch(
    counts_empty_rows, finish
):
    def loss(output, target):
        is_kept, errors = target[:, 0] < 50, (output - target)[:, 1].abs()
        error = torch.tensor(0.0)
        if is_kept.any():
            error = (errors * is_kept if counts_empty_rows else errors[is_kept]).mean()
        return mse(output, target), finish(error)

    @on_ranks(1)
    def _(rank):
        executor, (x, y) = start(layer := linear(), loss), data(6)
        for step in range(7):
            y[2:4, 0] = 100 * (step > 4)
            found = executor.step(Batch(x, target=y)).metrics["1"].item()
            assert found == pytest.approx(floats({0: loss(layer(x), y)[1]})[0])


def test_a_ratio_that_python_works_out_turns_nan_in_the_call_in_which_it_is_no_mean():
    def loss(output, target):
        return mse(output, target), 7 * int((target > 0).sum()) / int((target > -50).sum())

    @on_ranks(1)
    def _(rank):
        executor, (x, y) = start(linear(), loss), data(6)
        y[:2], y[2:4] = 1, -1
        for _ in range(5):
            assert executor.step(Batch(x, target=y)).metrics["1"].item() == pytest.approx(
                loss(x, y)[1]
            )
        y[2] = -100
        assert executor.step(Batch(x, target=y)).metrics["1"].isnan()


def test_a_perplexity_is_not_taken_for_a_mean_that_sixteen_bits_have_rounded():
    def loss(output, labels):
        value = entropy(output.float(), labels)
        return value, math.exp(value.item())

    @on_ranks(1)
    def _(rank):
        x, labels = padded()
        with pytest.raises(ExecutorError, match="neither"):
            start(linear().bfloat16(), loss).step(Batch(x.bfloat16(), target=labels.clamp(min=0)))


def test_a_mean_that_is_put_together_row_by_row_goes_by_the_rows():
    def loss(output, target):
        errors = [(o - t).abs().max() for o, t in zip(output.detach(), target, strict=True)]
        return mse(output, target), torch.stack(errors).mean()

    @on_ranks(1)
    def _(rank):
        executor, (x, y) = start(layer := linear(), loss), data(7)
        assert_close(executor.step(Batch(x, target=y)).metrics["1"], loss(layer(x), y)[1])


def test_a_guards_zero_is_not_taken_for_another_number_that_python_has_read():
    def loss(output, labels):
        is_kept = labels >= 0
        share = (hits(output, labels).sum() / is_kept.sum()).item() if is_kept.any() else 0.0
        return entropy(output, labels), {"share": share, "rows": is_kept.double().mean().item()}

    @on_ranks(1)
    def _(rank):
        executor, (x, labels) = start(layer := linear(), loss), padded()
        for step in range(7):
            labels[3:5] = -100 if step > 4 else 2
            found = executor.step(Batch(x, target=labels)).metrics
            assert floats(found) == pytest.approx(loss(layer(x), labels)[1])


def test_a_replica_may_leave_a_metric_out_but_not_a_report():
    def loss(output, target):
        outliers = target[target > 50]
        if len(outliers) and reports:
            pipeloom.report("seen", 1)
        return mse(output, target), {"outliers": outliers.mean()} if len(outliers) else {}

    reports = []

    @each_way(4, interfaces=["executor"])
    def _(way):
        reports.clear()
        options = {"data_parallel": way.replicas, "share_loss": True}
        trainer = way.start_on_whole_batch(twins(way.size)[0], loss, **options)
        x, y = data(2, 8)
        y[1, :3, 0] = torch.tensor([60, 70, 110])
        trainer.step(x[way.replica], target=y[way.replica])
        assert floats(trainer.metrics) == {"outliers": 80}
        reports.append(True)
        with way.refuses('they have "seen", and each must have all'):
            trainer.step(x[way.replica], target=y[way.replica])


def test_what_only_the_replicas_weigh_differently_is_nan_until_trials_tell(capfd):
    def loss(output, labels):
        return entropy(output, labels), statistics.fmean(output.flatten().tolist())

    @on_ranks(2)
    def _(rank):
        group = dist.new_subgroups(1)[0]
        options = {"group": group, "data_parallel": dist.group.WORLD, "share_loss": True}
        executor = Executor("gpipe:p=1,m=2", layer := linear(), loss, **options)
        x = data(2, 2, 5)[0]
        for lengths, is_told in ([[5, 5], [2, 2]], False), ([[5, 3], [2, 2]], True):
            labels = torch.where(torch.arange(5) < torch.tensor(lengths)[..., None], 1, -100)
            found = executor.step(Batch(x[rank], target=labels[rank])).metrics["1"].item()
            assert found == pytest.approx(
                layer(x).mean().item() if is_told else math.nan, nan_ok=True
            )

    assert 'the metric "1", which comes beside the loss, is NaN until' in capfd.readouterr().err


class WithPenalty(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.blocks, self.finish = nn.Sequential(linear(), linear()), finish

    def forward(self, x, y):
        return self.finish((self.blocks(x) - y).square(), self.blocks[1].weight.square().sum())


def with_penalty(finish, rows):
    model, batch = WithPenalty(finish), dict(zip("xy", data(rows), strict=True))
    wanted = copy.deepcopy(model)(**batch)
    return Pipeline(model, batch, microbatches=4, seconds=0.05, progress=None), batch, wanted


def test_a_models_sum_over_its_weights_counts_once():
    def finish(errors, penalty):
        return {"loss": errors.mean(), "penalty": penalty, "read": penalty.item()}

    @on_ranks(1)
    def _(rank):
        pipeline, batch, wanted = with_penalty(finish, 8)
        del wanted["loss"]
        for call in pipeline.evaluate, pipeline.step, pipeline.step:
            assert floats(call(batch).metrics) == pytest.approx(floats(wanted))


def test_nor_does_an_evaluation_add_it_to_each_microbatchs_sum():
    @on_ranks(1)
    def _(rank):
        pipeline, batch, _ = with_penalty(lambda errors, penalty: errors.sum() + penalty, 8)
        with pytest.raises(ExecutorError, match="Set `reduction`"):
            pipeline.evaluate(batch)


def test_a_models_mean_times_its_one_row_is_not_averaged():
    def finish(errors, penalty):
        return {"loss": errors.mean(), "running": errors.mean().detach() * len(errors)}

    @on_ranks(1)
    def _(rank):
        pipeline, batch, _ = with_penalty(finish, 4)
        assert pipeline.step(batch).metrics["running"].isnan()


def test_a_running_loss_is_a_sum_where_microbatches_have_one_row():
    def loss(output, target):
        error = mse(output, target)
        return error, error.item() * len(target)

    @on_ranks(1)
    def _(rank):
        executor, (x, y) = start(layer := linear(), loss), data(3)
        for call in executor.evaluate, executor.step, executor.step, executor.step:
            found = call(Batch(x, target=y)).metrics["1"].item()
            assert found == pytest.approx(loss(layer(x), y)[1])
