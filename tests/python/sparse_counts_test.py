"""A detector's loss over max(1, positives) is neither a sum nor a mean where those are few."""

import copy

import pytest
import torch
from pipeloom import Batch, Executor, ExecutorError, generate
from ranks import WIDTH, assert_same_gradients, data, device, linear, mse, on_ranks, transport
from torch.nn import functional
from torch.testing import assert_close

OVER = {
    "clamp": lambda total, t: total / t.sum().clamp(min=1),
    "maximum": lambda total, t: total / torch.maximum(t.sum(), t.new_ones(())),
    "where": lambda total, t: total / torch.where(t.sum() > 0, t.sum(), 1),
    "clamp and item": lambda total, t: total / t.sum().clamp(min=1).item(),
    "max of item": lambda total, t: total / max(1, t.sum().item()),
    "max of tensor": lambda total, t: total / max(t.sum(), 1),
    "nonzero": lambda total, t: total / max(len(t.nonzero()), 1),
    "mask": lambda total, t: total / max(len(t[t > 0]), 1),
    "branch": lambda total, t: total if t.sum() == 0 else total / t.sum(),
}
# For each step, which of four microbatches of one row have a positive.
STEPS = [[(0, 1, 0, 1)], [(1, 0, 1, 0)], [(1,) * 4, (1, 0, 1, 1)], [(0,) * 4, (0, 1, 0, 1)]]


def batch_with(positives):
    x, y = data(4)
    y = torch.zeros_like(y)
    y[:, 0] = y.new_tensor(positives)
    return x, y


def start(layer, loss, in_stage, **options):
    stage = (lambda x, t: loss(layer(x), t)) if in_stage else layer
    function = (lambda own, _: own) if in_stage else loss
    schedule = generate("1f1b", 1, 4)
    return Executor(schedule, [stage], function, device=device(), transport=transport(), **options)


@pytest.mark.parametrize("name", OVER)
@pytest.mark.parametrize("on", ["cpu", "sim-c10d"])
@pytest.mark.parametrize("training", [True, False])
def test_each_call_is_right_or_refused(name, on, training):
    def loss(output, target):
        total = functional.binary_cross_entropy_with_logits(output, target, reduction="sum")
        return OVER[name](total, target)

    @on_ranks(1, on)
    def _(rank):
        for in_stage, constant_factors in (False, False), (True, False), (True, True):
            for steps in STEPS:
                reference = copy.deepcopy(layer := linear())
                executor = start(layer, loss, in_stage, constant_factors=constant_factors)
                with pytest.raises(ExecutorError, match="Set `reduction`"):
                    for positives in steps:
                        x, y = batch_with(positives)
                        batch = Batch(*(x, y)[: 1 + in_stage], target=y)
                        result = (executor.step if training else executor.evaluate)(batch)
                        executor.synchronize()
                        assert_close(result.loss, loss(reference(x), y))


@pytest.mark.parametrize("call", ["step", "evaluate"])
@pytest.mark.parametrize("floor", [lambda count: count.clamp(min=1), lambda count: count + 1e-6])
def test_the_background_of_a_row_without_labels_is_not_dropped(floor, call):
    def loss(output, labels):
        return functional.softplus(output).sum() / floor((labels >= 0).sum())

    @on_ranks(1)
    def _(rank):
        x, y = batch_with((1, 1, 0, 1))
        with pytest.raises(ExecutorError, match="nothing to count, and yet a sum"):
            getattr(start(linear(), loss, True), call)(Batch(x, y.long() - 1, target=y.long() - 1))


@pytest.mark.parametrize("name", OVER)
def test_a_count_that_never_meets_its_floor_trains(name):
    def loss(output, target):
        return OVER[name]((output - target).square().sum(), target)

    @on_ranks(1)
    def _(rank):
        reference = copy.deepcopy(layer := linear())
        executor = start(layer, loss, False)
        for _ in range(2):
            x, y = batch_with((1,) * 4)
            loss(reference(x), y).backward()
            executor.step(Batch(x, target=y))
        assert_same_gradients([layer], [reference], [0])


@pytest.mark.parametrize("over", [len, lambda _: 1])
def test_a_count_that_only_goes_to_a_log_is_no_divisor(over):
    def loss(output, target):
        correct = (output > 1e9).sum()
        value = (output - target).square().sum() / over(output)
        share = correct / correct.clamp(min=1)
        return {"loss": value, "correct": correct.item(), "share": share, "all": output.numel()}

    @on_ranks(1)
    def _(rank):
        reference = copy.deepcopy(layer := linear())
        executor = start(layer, loss, False)
        for _ in range(2):
            x, y = data(4)
            loss(reference(x), y)["loss"].backward()
            metrics = executor.step(Batch(x, target=y)).metrics
            assert metrics == {"correct": 0, "share": 0, "all": 4 * WIDTH}
        assert_same_gradients([layer], [reference], [0])


@pytest.mark.parametrize("positives", [(0, 1, 1, 1), (1, 1, 0, 1)])
def test_a_share_that_is_a_whole_zero_in_some_microbatches_stays_a_mean(positives):
    def loss(output, target):
        return {"loss": mse(output, target), "share": target.any(1).double().mean().item() or 0}

    @on_ranks(1)
    def _(rank):
        x, y = batch_with(positives)
        result = start(linear(), loss, False).step(Batch(x, target=y))
        assert result.metrics == {"share": y.any(1).double().mean()}


@pytest.mark.parametrize("positives", [(0, 1, 0, 1), (0,) * 4])
def test_the_sum_over_the_whole_batchs_count_is_the_remedy(positives):
    def total(output, target):
        return (output - target).square().sum()

    @on_ranks(1)
    def _(rank):
        reference, (x, y) = copy.deepcopy(layer := linear()), batch_with(positives)
        OVER["clamp"](total(reference(x), y), y).backward()
        executor = start(layer, total, False, reduction="per_token")
        executor.step(Batch(x, target=y), token_count=max(1, sum(positives)))
        assert_same_gradients([layer], [reference], [0])
