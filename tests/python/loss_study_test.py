"""Losses that hide how they treat their rows: behind zeros, the host, or a late start."""

import argparse
import collections
import contextlib
import copy
import dataclasses
import io
import types

import numpy
import pipeloom
import pytest
import torch
import torch.distributed as dist
from pipeloom import Batch, Executor, ExecutorError, Stage
from ranks import (
    WIDTH,
    Opaque,
    assert_same_gradients,
    chain,
    data,
    device,
    linear,
    mse,
    on_ranks,
    twins,
)
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from trainers import Way, each_way


def start(stage, loss, in_stage=False, **options):
    if in_stage:
        return Executor(
            "gpipe:p=1,m=4", lambda x, y: loss(stage(x), y), lambda loss, _: loss, **options
        )
    return Executor("gpipe:p=1,m=4", lambda x, y: stage(x), loss, **options)


def step(executor, x, y):
    return executor.step(Batch(x, target=y, y=y))


def refused():
    return pytest.raises(pipeloom.ExecutorError, match="Set `reduction`")


def zeroed():
    stage = linear()
    for weight in stage.parameters():
        nn.init.zeros_(weight)
    return stage


def contrastive(output, target):
    return functional.cross_entropy(output @ target.t(), torch.arange(len(output)))


def prioritised(output, target, strength):
    weights = 1 + strength * target[:, 0].abs()
    return ((output - target).square().mean(1) * weights / weights.max()).mean()


WARMED_UP = {
    "spread": lambda o, t, s: mse(o, t) + s * (o - o.mean(0)).square().mean(),
    "contrastive": lambda o, t, s: mse(o, t) + s * contrastive(o, t),
    "prioritised": prioritised,
    "whitened": lambda o, t, s: mse(o, t - t.mean() if s else t),
    "by the host": lambda o, t, s: mse(o, t - t.mean().item() if s else t),
    "by NumPy": lambda o, t, s: mse(o, t - torch.tensor(t.numpy().mean(0)) if s else t),
    "a scale": lambda o, t, s: mse(o, t) * t.std() if s else mse(o, t),
    "a scale of the host's": lambda o, t, s: mse(o, t) / (t.std().item() if s else 1),
}


@pytest.mark.parametrize("name", WARMED_UP)
def test_a_coupling_that_is_warmed_up_from_nothing_is_refused(name):
    @on_ranks(1)
    def _(rank):
        for in_stage in False, True:
            strengths = [0.0]
            executor = start(
                linear(), lambda o, t, s=strengths: WARMED_UP[name](o, t, s[-1]), in_stage
            )
            # A stage's loss cannot be tried, so a coupling that is there but idle is refused.
            if not in_stage or name not in ("spread", "contrastive", "prioritised"):
                for _ in range(2):
                    step(executor, *data(8))
            strengths.append(0.5)
            with refused():
                step(executor, *data(8))


HIDDEN = {
    "centred": lambda o, t: mse(o - o.mean(0), t),
    "centred and fused": lambda o, t: Opaque.apply(mse(o - o.mean(0), t)),
    "centred and hooked": lambda o, t: (o.register_hook(torch.clone), mse(o - o.mean(0), t))[1],
    "with no value": lambda o, t: mse(o, t) + (contrastive(o, t) - contrastive(o, t).detach()),
    "beside a large constant": lambda o, t: 1e9 + mse(o, t) + contrastive(o, t),
    "beside a fused term": lambda o, t: Opaque.apply(mse(o, t)) + 1e-9 * contrastive(o, t),
    "tiny": lambda o, t: 1e-12 * contrastive(o, t),
    "a mean divided again": lambda o, t: mse(o, t) / len(t),
    "a share of the data": lambda o, t: mse(o, t) + len(t) / 1000 * o.exp().mean(),
    "the first row": lambda o, t: mse(o, t - t[0]),
    "turned targets": lambda o, t: mse(o, t - t.T.mean(1)),
    "turned outputs": lambda o, t: ((o * t).T.sum(1) / o.exp().T.sum(1)).mean(),
    "over its own value": lambda o, t: mse(o, t) / mse(o, t).item(),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_coupling_that_no_value_shows_is_refused_in_the_first_step(name):
    @on_ranks(1)
    def _(rank):
        for make in zeroed, linear:
            with refused():
                step(start(make(), HIDDEN[name]), *data(8))


class Counting(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.calls = way, 0
        self.register_buffer("count", torch.zeros(()))

    def forward(self, output, target):
        self.calls += 1
        self.count += 1
        now = {"attribute": self.calls, "buffer": self.count.clone()}.get(self.way)
        now = pipeloom.stage_context().step if now is None else now
        return mse(output, target) + 1e-5 * now * output.abs().mean()


@pytest.mark.parametrize("microbatches", [2, 4])
def test_a_loss_may_go_by_the_step_and_not_by_its_calls_however_slowly(microbatches):
    def train(way):
        executor = Executor(f"1f1b:p=1,m={microbatches}", linear(), Counting(way))
        for _ in range(3):
            x, y = data(8)
            executor.step(Batch(x, target=y))

    @on_ranks(1)
    def _(rank):
        train("step")
        for way in "attribute", "buffer":
            with pytest.raises(ExecutorError, match=r"the loss goes by Counting\.c"):
                train(way)


def test_a_sum_may_have_a_term_over_a_constant_and_not_over_its_rows():
    def smoothed(output, target, divisor):
        return 0.9 * (output * target).sum() + 1 / divisor * output.square().sum()

    @on_ranks(1)
    def _(rank):
        (stage,), (reference,) = twins(1)
        x, y = data(8)
        step(start(stage, lambda output, target: smoothed(output, target, 470)), x, y)
        smoothed(reference(x), y, 470).backward()
        assert_same_gradients([stage], [reference], [0])
        with refused():
            step(start(stage, lambda output, target: smoothed(output, target, len(output))), x, y)
        with refused():
            step(start(stage, lambda o, y: smoothed(o, y, 470), in_stage=True), x, y)


MASKED_MEANS = {
    "a quotient": lambda errors, mask: (errors * mask).sum() / mask.sum(),
    "a reciprocal": lambda errors, mask: (errors * mask).sum() * (1 / mask.sum()),
    "weights": lambda errors, mask: (errors * (mask / mask.sum())).sum(),
}


@pytest.mark.parametrize("on", ["cpu", "sim"])
@pytest.mark.parametrize("place", ["loss", "stage", "recomputed stage"])
@pytest.mark.parametrize("name", MASKED_MEANS)
def test_a_mean_by_hand_over_a_microbatch_without_labels_adds_nothing(name, place, on):
    def loss(output, labels):
        return MASKED_MEANS[name]((output.sum(1) - labels).square(), labels >= 0)

    @on_ranks(1, on)
    def _(rank):
        (first, last), reference = twins(2)
        functions = (lambda x, y: last(x), loss)
        if place != "loss":
            functions = (lambda x, y: loss(last(x), y), lambda loss, _: loss)
        stages = [lambda x, y: first(x), Stage(functions[0], recompute="recomputed" in place)]
        is_read = (name, place) == ("a quotient", "loss")
        options = {"reduction": None if is_read else "token_mean"}
        # Stages that are functions show no device.
        options |= {} if place == "stage" else {"device": device()}
        executor = Executor("zb-v:p=1,m=4", stages, functions[1], **options)
        for empty in 1, 0, 2:
            x, y = data(8)[0], torch.arange(8, device=device())
            y = y.masked_fill(y // 2 == empty, -100)
            (wanted := loss(chain(reference, x), y)).backward()
            assert_close(step(executor, x, y).loss, wanted)
            assert_same_gradients([first, last], reference, [0, 1])


OVER_A_COUNT = {
    "the sum": lambda errors, items: errors.sum() / items,
    "each element": lambda errors, items: (errors / items).sum(),
    "one term of two": lambda errors, items: errors.sum() / int(items) + errors.sqrt().sum(),
    "fused": lambda errors, items: Opaque.apply(errors.sum() / items),
}


@pytest.mark.parametrize("kind", [int, torch.as_tensor])
@pytest.mark.parametrize("name", OVER_A_COUNT)
def test_a_sum_over_a_count_that_may_be_one_replicas_is_refused(name, kind):
    @on_ranks(2)
    def _(rank):
        def loss(output, target, items):
            return OVER_A_COUNT[name]((output - target).square(), items)

        executor = Executor("gpipe:p=1,m=2", linear(), loss, data_parallel=dist.group.WORLD)
        x, y = data(8)
        with pytest.raises(ExecutorError, match=r"counts this replica's batch|connection"):
            executor.step(Batch(x, target=y, loss_kwargs={"items": kind(22)}))


def test_halves_of_a_lone_row_are_refused():
    def preference(output, target):
        scores, half = (output * target).sum(1), len(output) // 2
        return (scores[:half] - scores[half:]).sigmoid().mean()

    @on_ranks(1)
    def _(rank):
        with pytest.raises(ExecutorError, match="a mean over nothing"):
            Executor("gpipe:p=1,m=4", linear(), preference).step(
                Batch(data(4)[0], target=data(4)[1])
            )


def errors(output, target):
    return (output - target).square().mean(1)


def noisy(output):
    return output + 1e-9 * torch.randn_like(output)


def halves(output, target):
    first = torch.arange(len(output) // 2)
    return (output[first] - output[first + len(first)]).sigmoid().mean()


def same_class(output, target):
    classes = target.argmax(1)
    return (errors(output, target) * (classes[:, None] == classes[None]).sum(1)).mean()


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH, dtype=torch.float64))

    def forward(self, output, target):
        loss = mse(output, target - self.centre)
        self.centre = self.centre.lerp(target.mean(0), 0.1)
        return loss


EVERYWHERE = {
    **{
        name: HIDDEN[name]
        for name in ("turned outputs", "over its own value", "a share of the data")
    },
    "a mean and a small sum": lambda o, t: mse(o, t) + 0.01 * o.abs().sum(),
    "a sum and a constant": lambda o, t: (o - t).square().sum() + 5.5,
    "above the mean": lambda o, t: ((e := errors(o, t)) * (e > e.mean())).mean(),
    "a detached scale": lambda o, t: mse(o / o.abs().mean().detach(), t),
    "capped": lambda o, t: torch.where((e := mse(o, t)) < 1.2, e, e.square().detach() * e),
    "balanced terms": lambda o, t: (b := o.abs().mean()) * (mse(o, t) / b).detach(),
    "scaled logits": lambda o, t: functional.cross_entropy(o / o.abs().mean(), t.argmax(1)),
    "noisy, and divided again": lambda o, t: mse(noisy(o), t) / len(o),
    "halves": halves,
    "same class": same_class,
    "one list": lambda o, t: (t[:, 0] * o[:, 0].reshape(1, -1).log_softmax(1)).mean(),
    "a running centre": Centred(),
}


ONE_ROW = {
    "a baseline": lambda o, t: ((t[:, 0] - t[:, 0].mean()) * o.log_softmax(1)[:, 0]).mean(),
    "relative to the targets": lambda o, t: functional.softplus(t[:, 0].mean() - o[:, 0]).mean(),
    "relative to itself": lambda o, t: functional.softplus(o[:, 0] - o[:, 1].mean()).mean(),
}


@pytest.mark.parametrize("in_stage", [False, True])
@pytest.mark.parametrize("name", EVERYWHERE | ONE_ROW)
def test_these_are_refused_in_a_stage_as_in_a_function(name, in_stage):
    loss, rows = (ONE_ROW[name], 4) if name in ONE_ROW else (EVERYWHERE[name], 16)

    @on_ranks(1)
    def _(rank):
        with refused():
            step(start(linear(), loss, in_stage), *data(rows))


@pytest.mark.parametrize("rows", [1, 2, 4])
def test_a_sum_over_a_constant_that_equals_the_rows_is_a_sum(rows):
    def loss(output, target):
        return (output - target).square().sum() / rows

    @on_ranks(1)
    def _(rank):
        x, y = data(4 * rows)
        for in_stage, options in (False, {}), (True, {"constant_factors": True}):
            (stage,), (reference,) = twins(1)
            (wanted := loss(reference(x), y)).backward()
            executor = start(stage, loss, in_stage, **options)
            assert_close(executor.evaluate(Batch(x, target=y, y=y)).loss, wanted)
            assert_close(step(executor, x, y).loss, wanted)
            assert_same_gradients([stage], [reference], [0])
        with pytest.raises(pipeloom.ExecutorError, match="set `constant_factors`"):
            step(start(stage, loss, in_stage=True), x, y)


@pytest.mark.parametrize("in_stage", [False, True])
def test_a_count_that_the_host_has_read_weighs_padding_that_starts_late(in_stage):
    def loss(output, labels):
        total = functional.cross_entropy(output, labels, reduction="sum")
        return total / (labels >= 0).sum().item()

    @on_ranks(1)
    def _(rank):
        (stage,), (reference,) = twins(1)
        executor = start(stage, loss, in_stage)
        for padded in 0, 2:
            x, labels = data(12)[0], torch.randint(WIDTH, (12,))
            labels[:padded] = -100
            loss(reference(x), labels).backward()
            step(executor, x, labels)
        assert_same_gradients([stage], [reference], [0])


def test_a_frozen_head_with_a_word_for_each_token_is_no_contrastive_loss():
    @on_ranks(1)
    def _(rank):
        (stage, head), reference = twins(2, linear)
        head.requires_grad_(False)

        def loss(hidden, labels):
            return functional.cross_entropy(head(hidden).flatten(0, 1), labels.flatten())

        x, labels = data(8, 3)[0], torch.randint(WIDTH, (8, 3))
        loss(reference[0](x), labels).backward()
        step(start(stage, loss, in_stage=True), x, labels)
        assert_same_gradients([stage], reference, [0])


def test_trials_leave_the_losses_state_alone():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(()))
            self.calls = 0

        def forward(self, output, target):
            self.rows += len(target)
            self.calls += 1
            return Opaque.apply(mse(output, target))

    @on_ranks(1)
    def _(rank):
        step(start(linear(), loss := Counting()), *data(8))
        assert (loss.rows, loss.calls) == (8, 4)


def test_a_penalty_beside_a_sum_is_refused_however_small():
    @on_ranks(1)
    def _(rank):
        stage = linear()
        with refused():
            loss = lambda o, t: (o - t).square().sum() + 1e-12 * stage.weight.square().sum()  # noqa: E731
            step(start(stage, loss), *data(8))


def outlier(target):
    return (target > 50).any()


BRANCHING = {
    "another term": lambda o, t: mse(o, t) + o.abs().mean() if outlier(t) else mse(o, t),
    "rescaled": lambda o, t: mse(o, t / t.max() if outlier(t) else t),
    "dropped": lambda o, t: 0 * o.sum() if outlier(t) else mse(o, t),
    "constant": lambda o, t: torch.zeros(()) if outlier(t) else mse(o, t),
}


@pytest.mark.parametrize("row", [0, 3, 7])
@pytest.mark.parametrize("name", BRANCHING)
def test_a_branch_that_one_microbatch_takes_is_refused(name, row):
    @on_ranks(1)
    def _(rank):
        for in_stage in False, True:
            executor = start(linear(), BRANCHING[name], in_stage)
            step(executor, *data(8))
            x, y = data(8)
            y[row, 0] = 100
            with refused():
                step(executor, x, y)


def advantaged(output, target):
    """A policy's loss before its first update, which is 0 but for rounding."""
    ratio = (output - output.detach()).exp()
    return -(
        ratio
        * (target - target.mean(1, keepdim=True)).cumsum(1).diff(dim=1, prepend=0 * target[:, :1])
    ).mean()


def optional_sum(output, target):
    chosen = target[:, 0] > 1
    extra = output[chosen].abs().sum() if chosen.any() else 0
    return (output - target).square().sum() + extra


RIGHT = {
    "cancelling": advantaged,
    "cancelling and weighted": lambda o, t: (t.abs() * (o - o.detach())).mean(),
    "cosine": lambda o, t: 1 - functional.cosine_similarity(o + 1, t).mean(),
    "an optional sum": optional_sum,
    "a mean times its rows": lambda o, t: 0.1 * len(t) * mse(o, t),
    "tiny and fused": lambda o, t: Opaque.apply(1e-12 * (o - t).square().sum()),
    "an unused sum": lambda o, t: mse(o, t) + 0 * o.sum(),
    "the host's weights": lambda o, t: (torch.tensor(t.tolist()) * o).mean(),
    "checkpointed": lambda o, t: checkpoint(RIGHT["cosine"], o, t, use_reentrant=False),
    "in place": lambda o, t: RIGHT["cosine"](o.mul_(2), t),
    "probabilities": lambda o, t: functional.binary_cross_entropy(
        o.sigmoid(), t.sigmoid(), t.abs()
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", RIGHT)
def test_a_loss_that_only_looks_doubtful_trains(name, dtype):
    @on_ranks(1)
    def _(rank):
        torch.set_default_dtype(dtype)
        for make in zeroed, linear:
            reference = copy.deepcopy(stage := make())
            executor = start(stage, RIGHT[name])
            for rows in 8, 10, 4:
                x, y = data(rows)
                (wanted := RIGHT[name](reference(x), y)).backward()
                assert_close(step(executor, x, y).loss, wanted)
                assert_close(executor.evaluate(Batch(x, target=y, y=y)).loss, wanted)
                scale = reference.weight.grad.norm()
                assert_close(stage.weight.grad / scale, reference.weight.grad / scale)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_trials_leave_the_losses_own_weights_and_their_hooks_alone_under_autocast(dtype):
    @on_ranks(1)
    def _(rank):
        torch.set_default_dtype(torch.float32)
        parts, reference = twins(2)
        hooked = []
        parts[1][0].weight.register_hook(hooked.append)

        def loss(output, target, head=parts[1]):
            return RIGHT["cosine"](head(output).relu().float(), target)

        executor = start(parts[0], loss)
        for _ in range(3):
            x, y = data(10)
            with torch.autocast("cpu", dtype):
                wanted = loss(reference[0](x), y, reference[1])
                step(executor, x, y)
            wanted.backward()
        assert len(hooked) == 3 * 4
        assert_same_gradients(parts, reference, [0, 1], rtol=0.05, atol=3e-3)


def test_a_trial_runs_no_backward_of_a_custom_function():
    class Head(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, layer):
            ctx.hidden, ctx.layer = hidden.detach(), layer
            return hidden @ layer.weight.T

        @staticmethod
        def backward(ctx, gradient):
            ctx.layer.weight.grad += gradient.T @ ctx.hidden
            return gradient @ ctx.layer.weight, None

    @on_ranks(1)
    def _(rank):
        (stage, head), reference = twins(2, lambda: nn.Linear(WIDTH, WIDTH, bias=False))
        head.weight.grad = torch.zeros_like(head.weight)
        x, y = data(8)
        mse(chain(reference, x), y).backward()
        step(start(stage, lambda o, t: mse(Head.apply(o, head), t)), x, y)
        assert_same_gradients([stage, head], reference, [0, 1])


@pytest.mark.parametrize(
    ("loss", "extra_calls"),
    [
        (mse, [0, 0]),
        (lambda o, t: functional.cross_entropy(o, t.softmax(1)), [3, 0]),
        (lambda o, t: mse(o, t) + 0.1 * o.abs().mean(), [3, 0]),
        (lambda o, t: mse(o + torch.randn_like(o), t), [0, 0]),
        (lambda o, t: 0.1 * mse(o.view(2, 2, 3), t.view(2, 2, 3)), [3, 0]),
        (lambda o, t: Opaque.apply(mse(o, t)), [8, 8]),
    ],
)
def test_only_a_doubt_costs_calls_in_every_step(loss, extra_calls):
    @on_ranks(1)
    def _(rank):
        # A list would be put back.
        calls = io.StringIO()

        def counted(output, target):
            calls.write("T" if pipeloom.stage_context().recomputing else "R")
            output.tolist()
            return loss(output, target)

        executor = start(linear(), counted)
        for wanted in extra_calls:
            before = calls.tell()
            step(executor, *data(8))
            assert sorted(calls.getvalue()[before:]) == [*"RRRR", *"T" * wanted]


def test_a_trial_leaves_nothing_in_the_trainers_logs():
    class Meter:
        def __init__(self):
            self.rows, self.window = 0, collections.deque(maxlen=2)
            self.sizes, self.table, self.seen = collections.Counter(), numpy.zeros(5), set()

    @on_ranks(1)
    def _(rank):
        rows, by_name, meter = [], collections.defaultdict(list), Meter()

        def loss(output, target):
            rows.extend(target.tolist())
            by_name[f"of {len(target)}"].append(1)
            meter.rows += len(target)
            meter.window.append(len(target))
            meter.sizes[len(target)] += 1
            meter.table[len(target)] += 1
            meter.seen.add(len(target))
            return Opaque.apply(mse(output, target))

        x, y = data(8)
        step(start(linear(), loss), x, y)
        assert (rows, by_name) == (y.tolist(), {"of 2": [1] * 4})
        assert (meter.rows, list(meter.window)) == (8, [2, 2])
        assert (meter.sizes, meter.table.tolist(), meter.seen) == ({2: 4}, [0, 0, 4, 0, 0], {2})


@dataclasses.dataclass(slots=True)
class SlottedMeter:
    rows: int


@pytest.mark.parametrize("kind", [SlottedMeter, argparse.Namespace, types.SimpleNamespace])
def test_nor_in_a_meter_that_a_loss_module_holds(kind):
    class Loss(nn.Module):
        def forward(self, output, target):
            self.meter.rows += len(target)
            return Opaque.apply(mse(output, target))

    @on_ranks(1)
    def _(rank):
        loss = Loss()
        loss.meter = kind(rows=0)
        step(start(linear(), loss), *data(8))
        assert loss.meter.rows == 8


@pytest.mark.parametrize("row", [0, 7])
@pytest.mark.parametrize(("on", "steps"), [("cpu", 0), ("cpu", 2), ("sim-nccl", 0)])
def test_no_rank_ends_the_step_that_the_last_refuses(on, steps, row):
    def loss(output, target):
        known = ~target.cos().isnan()
        return (output - target.nan_to_num()).square().mul(known).sum() / known.sum()

    @each_way(on=on)
    def _(way):
        trainer = way.start_on_whole_batch(twins(way.size)[0], loss)
        for _ in range(steps):
            x, y = data(8)
            trainer.step(x, target=y)
        x, y = data(8)
        y[row, 0] = torch.nan
        with refused():
            trainer.step(x, target=y)


def test_no_rank_ends_a_step_in_which_replicas_come_to_divide_differently():
    def loss(output, target):
        known = target[:, 0].square() < 50
        return 0.5 * (output - target).square().sum(1).mul(known).sum() / (3 * known.sum())

    @each_way(4)
    def _(way):
        trainer = way.start_on_whole_batch(twins(way.size)[0], loss, data_parallel=way.replicas)
        for _ in range(2):
            x, y = data(8)
            trainer.step(x, target=y)
        y[::2, 0] = 100 * way.replica
        with refused():
            trainer.step(x, target=y)


def test_closing_tells_of_a_last_step_that_the_device_shows_to_be_wrong():
    @on_ranks(1, "sim-nccl")
    def _(rank):
        def loss(output, target):
            return output.mul(target.square() < 50).sum() / (target.square() < 50).sum()

        stage = linear()
        executor = Executor("gpipe:p=1,m=4", stage, loss, device=stage.weight.device)
        x, y = data(8)
        executor.step(Batch(x, target=y))
        y[0, 0] = 100
        executor.step(Batch(x, target=y))
        with refused():
            executor.close()
        executor.close()


@pytest.mark.parametrize("on", ["cpu", "sim"])
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("first_rows", [(2, 5), (6, 6), (0, 0)])
def test_a_mean_over_a_mask_among_the_targets_is_the_whole_batchs(first_rows, replicas, on):
    def loss(output, target):
        values, mask = target
        mask = mask.view(-1).to(output.dtype)
        return torch.sum((output - values).square().view(-1) * mask) / mask.sum()

    @on_ranks(2 * replicas, on)
    def _(rank):
        way = Way("zb-v", "executor")
        parts, reference = twins(way.size)
        trainer = way.start(parts, loss, data_parallel=way.replicas, share_loss=True)
        lengths = torch.tensor([*first_rows, 6, 1, 3, 3, 0, 4, 5, 2, 6, 6, 1, 1, 2, 6])
        for step in range(3):
            x, y = data(8 * replicas)
            mask = (torch.arange(WIDTH) < lengths.roll(step)[: len(x), None]).to(device())
            (wanted := loss(chain(reference, x), (y, mask))).backward()
            x, *target = (each.chunk(replicas)[way.replica] for each in (x, y, mask))
            assert_close(trainer.step(x, target=tuple(target)).loss, wanted)
            assert_same_gradients(parts, reference, way.mine)
            assert_close(trainer.evaluate(x, target=tuple(target)).loss, wanted)
            torch.nn.ModuleList(parts + reference).zero_grad()


@pytest.mark.parametrize("rows", [4, 8])
@pytest.mark.parametrize("loss", [functional.mse_loss, nn.L1Loss(), nn.MSELoss(reduction="sum")])
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_column_of_outputs_against_a_vector_of_targets_is_refused(loss, rows):
    @on_ranks(1)
    def _(rank):
        x, y = data(rows)
        with pytest.raises((ExecutorError, ValueError), match=r"for both|the same shape"):
            Executor("gpipe:p=1,m=4", linear(outputs=1), loss).step(Batch(x, target=y[:, 0]))


def test_a_step_may_run_under_a_dispatch_mode():
    def loss(output, target):
        return 0.5 * (output - target).square().sum() / len(output)

    @on_ranks(1)
    def _(rank):
        (stage,), (reference,) = twins(1)
        x, y = data(8)
        with FlopCounterMode(display=False):
            Executor("gpipe:p=1,m=4", lambda x: 1.5 * stage(x), loss).step(Batch(x, target=y))
        loss(1.5 * reference(x), y).backward()
        assert_same_gradients([stage], [reference], [0])


def test_advantages_that_are_normalised_only_over_several_rows_are_refused():
    def loss(output, target):
        wanted, advantages = target
        if len(advantages) > 1:
            advantages = (advantages - advantages.mean()) / advantages.std()
        return ((output - wanted).square().mean(1) * advantages).mean()

    @on_ranks(1)
    def _(rank):
        x, y = data(4)
        with refused():
            Executor("gpipe:p=1,m=4", linear(), loss).step(Batch(x, target=(y, y[:, 0])))


@pytest.mark.parametrize("fallback", ["except", "allow_unused"])
def test_a_loss_that_takes_another_path_in_its_trial_is_refused(fallback):
    """VQGAN's adaptive weight needs the last layer's gradient, which no trial has."""

    @on_ranks(1)
    def _(rank):
        layer, (x, y) = linear(), data(8)

        def size_of(term):
            options = {"retain_graph": True, "allow_unused": fallback == "allow_unused"}
            return torch.autograd.grad(term, layer.weight, **options)[0]

        def loss(output, target):
            first, second, weight = mse(output, target), output.tanh().mean(), 0
            with contextlib.suppress(RuntimeError, AttributeError):
                weight = size_of(first).norm() / size_of(second).norm()
            return first + weight * second

        with pytest.raises(ExecutorError, match="in a trial, for rows that have just given"):
            Executor("gpipe:p=1,m=2", layer, loss).step(Batch(x, target=y))
