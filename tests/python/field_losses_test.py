"""Losses, their scale and random numbers as real trainers have them, against the unsplit model."""

import io
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pipeloom
import pytest
import torch
import torch.distributed as dist
from pipeloom import Batch, Executor, Stage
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
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from trainers import clip, each_way

WEIGHTS = [1.0, 2.0, 0.5, 3.0, 1.0, 0.25]


def padded(lengths=(6, 6, 5, 3, 2, 2, 1, 1), pad=-100):
    labels = torch.randint(1, WIDTH, (len(lengths), 6), device=device())
    for row, length in enumerate(lengths):
        labels[row, length:] = pad
    return data(len(lengths), 6)[0], labels


def entropy(output, labels, **options):
    return functional.cross_entropy(output.flatten(0, 1), labels.flatten(), **options)


def masked_mean(output, labels):
    return entropy(output, labels, reduction="none").sum() / (labels != -100).sum()


# Each takes the logits with their classes last.
OVER_LABELS = {
    "function": entropy,
    "smoothed": lambda o, t: entropy(o, t, label_smoothing=0.1),
    "shifted": lambda o, t: entropy(o[:, :-1], t[:, 1:]),
    "weighted": lambda o, t: entropy(o, t, weight=o.new_tensor(WEIGHTS)),
    "ignores 0": lambda o, t: entropy(o, t.clamp(min=0), ignore_index=0),
    "masked": masked_mean,
    "selected": lambda o, t: entropy(o, t, reduction="none")[t.flatten() >= 0].mean(),
    "padding too": lambda o, t: entropy(o, t, reduction="none").mean(),
    "over all tokens": lambda o, t: entropy(o, t, reduction="sum") / torch.tensor(30),
    "over a constant": lambda o, t: 0.1 * entropy(o, t, reduction="sum"),
    "times its rows": lambda o, t: o.square().mean() * len(o),
    "stacked sums": lambda o, t: torch.stack([o.square().sum(), o.abs().sum()]).mean(),
    "summed over rows": lambda o, t: o.square().sum(0).mean(),
    "by rows": lambda o, t: entropy(o, t, reduction="sum") / len(t),
    "summed": lambda o, t: 0.5 * entropy(o, t, reduction="sum") * 3,
}


@pytest.mark.parametrize("name", OVER_LABELS)
def test_a_plain_function_weighs_padded_labels_as_on_the_whole_batch(name):
    loss = OVER_LABELS[name]

    @each_way()
    def _(way):
        parts, reference = twins(way.size)
        trainer = way.start_on_whole_batch(parts, loss, share_loss=True)
        for _ in range(2):
            x, labels = padded((6, 5, 6, 5, 3, 2, 2, 2, 4, 0, 0, 0))
            x, labels = (each[: 9 if name == "selected" else 12] for each in (x, labels))
            (wanted := loss(chain(reference, x), labels)).backward()
            if name == "masked":
                # Its own gradient is NaN for a microbatch with no labels.
                x, labels = x[:9], labels[:9]
            assert_close(trainer.step(x, target=labels).loss, wanted)
            assert_close(trainer.evaluate(x, target=labels).loss, wanted)
        assert_same_gradients(parts, reference, way.mine)


@pytest.mark.parametrize(
    "options", [{}, {"ignore_index": 0, "weight": WEIGHTS}, {"reduction": "sum"}], ids=str
)
@pytest.mark.parametrize("on", ["cpu", "sim-nccl"])
def test_pytorchs_cross_entropy_weighs_labels_over_replicas(on, options):
    @each_way(4, on)
    def _(way):
        parts, reference = twins(way.size, lambda: linear(inputs=6, outputs=6))
        given = dict(options)
        if "weight" in given:
            given["weight"] = torch.tensor(WEIGHTS).to(device())
        loss = nn.CrossEntropyLoss(**given)
        trainer = way.start_on_whole_batch(parts, loss, data_parallel=way.replicas, share_loss=True)
        for _ in range(3):
            x, labels = padded((6, 6, 5, 3, 2, 2, 1, 1, 0, 4, 2, 1), loss.ignore_index)
            (wanted := loss(chain(reference, x), labels)).backward()
            trainer.step(x.split(8)[way.replica], target=labels.split(8)[way.replica])
            assert_close(trainer.loss, wanted)
        assert_same_gradients(parts, reference, way.mine)


@pytest.mark.parametrize("first", ["mean", "sum"])
@pytest.mark.parametrize("on", ["cpu", "sim-nccl"])
def test_a_cross_entropys_settings_may_change_between_calls(on, first):
    @each_way(4, on)
    def _(way):
        parts, reference = twins(way.size, lambda: linear(inputs=6, outputs=6))
        loss = nn.CrossEntropyLoss(reduction=first)
        trainer = way.start_on_whole_batch(parts, loss, data_parallel=way.replicas, share_loss=True)
        for name, value in (
            ("reduction", "sum"),
            ("reduction", "mean"),
            ("weight", torch.tensor(WEIGHTS).to(device())),
            ("ignore_index", 3),
            ("reduction", "sum"),
        ):
            setattr(loss, name, value)
            x, labels = padded((6, 6, 5, 3, 2, 2, 1, 1, 0, 4, 2, 1), loss.ignore_index)
            (wanted := loss(chain(reference, x), labels)).backward()
            trainer.step(x.split(8)[way.replica], target=labels.split(8)[way.replica])
            assert_close(trainer.loss, wanted)
        assert_same_gradients(parts, reference, way.mine)


def test_a_sum_module_that_becomes_a_mean_is_refused():
    @each_way()
    def _(way):
        loss, (x, y) = nn.MSELoss(reduction="sum"), data(8)
        trainer = way.start_on_whole_batch(twins(way.size)[0], loss)
        loss.reduction = "mean"
        with way.refuses("has become 'mean'"):
            trainer.step(x, target=y)


def test_replicas_may_meet_an_ignored_class_late():
    def loss(output, labels):
        return functional.cross_entropy(output, labels, ignore_index=255)

    @each_way(4)
    def _(way):
        parts, reference = twins(way.size, lambda: linear(inputs=6, outputs=6))
        trainer = way.start_on_whole_batch(parts, loss, data_parallel=way.replicas, share_loss=True)
        for lengths in (6,) * 12, (6, 6, 5, 3, 2, 2, 1, 1, 0, 4, 2, 1):
            x, labels = padded(lengths, 255)
            (wanted := loss(chain(reference, x), labels)).backward()
            trainer.step(x.split(8)[way.replica], target=labels.split(8)[way.replica])
            assert_close(trainer.loss, wanted)
        assert_same_gradients(parts, reference, way.mine)


@pytest.mark.parametrize(
    "loss",
    [
        nn.MSELoss(reduction="sum"),
        lambda o, t: (o - t).square().sum(),
        lambda o, t: (o - t).abs().sum(-1).mean(),
        lambda o, t: functional.huber_loss(o, t) + 0.1 * o.square().mean(),
    ],
)
def test_sums_and_means_over_uneven_rows(loss):
    @each_way()
    def _(way):
        parts, reference = twins(way.size)
        x, y = data(10)
        (wanted := loss(chain(reference, x), y)).backward()
        trainer = way.start_on_whole_batch(parts, loss, share_loss=True)
        assert_close(trainer.step(x, target=y).loss, wanted)
        assert_same_gradients(parts, reference, way.mine)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_fused_loss_is_tried_on_pairs_of_microbatches(reduction, recompute):
    @each_way()
    def _(way):
        trials = io.StringIO()

        def loss(output, target):
            pipeloom.report("calls", 1, "sum")
            trials.write("T" if pipeloom.stage_context().recomputing else "R")
            return Opaque.apply(functional.mse_loss(output, target, reduction=reduction))

        parts, reference = twins(way.size)
        trainer = way.start_on_whole_batch([Stage(p, recompute=recompute) for p in parts], loss)
        for _ in range(2):
            x, y = data(10)
            functional.mse_loss(chain(reference, x), y, reduction=reduction).backward()
            trainer.step(x, target=y)
        assert_same_gradients(parts, reference, way.mine)
        if way.has_last:
            assert (trials.getvalue(), trainer.metrics["calls"]) == ("RTT" * 8, 4)


class Given(torch.autograd.Function):
    """Has the value and the gradient that it is given."""

    @staticmethod
    def forward(ctx, output, value, gradient):
        ctx.gradient = gradient
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.gradient, None, None


def with_own_backward(head, reduction, weight=lambda: pipeloom.stage_context().loss_weight):
    def loss(output, target):
        leaf = output.detach().requires_grad_()
        value = functional.mse_loss(head(leaf), target, reduction=reduction)
        (value * weight()).backward()
        return Given.apply(output, value.detach(), leaf.grad / weight())

    return loss


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_loss_that_runs_its_own_backward_is_tried_and_leaves_no_trace(reduction):
    @each_way()
    def _(way):
        (*parts, head), reference = twins(way.size + 1)
        x, y = data(8)
        loss = with_own_backward(head, reduction)
        if reduction == "sum":
            with way.refuses("read loss_weight before the first loss had shown it"):
                way.start_on_whole_batch(parts, loss).step(x, target=y)
            return
        mse(chain(reference, x), y).backward()
        way.start_on_whole_batch(parts, loss).step(x, target=y)
        assert_same_gradients([*parts, head], reference, [*way.mine, *[-1] * way.has_last])


@pytest.mark.parametrize("why", ["has not asked for loss_weight", "own backward runs hooks"])
def test_an_own_backward_that_cannot_be_weighed_asks_for_the_reduction(why):
    @each_way()
    def _(way):
        *parts, head = twins(way.size + 1)[0]
        loss = with_own_backward(head, "mean", lambda: 1)
        if "hooks" in why:
            head[0].weight.register_post_accumulate_grad_hook(lambda _: None)
            loss = with_own_backward(head, "mean")
        x, y = data(8)
        with way.refuses(why):
            way.start_on_whole_batch(parts, loss).step(x, target=y)


@pytest.mark.parametrize("name", ["function", "shifted", "padding too", "summed", "by rows"])
@pytest.mark.parametrize("size", [2, 4])
def test_an_evaluation_before_any_training_finds_the_weights(name, size):
    loss = OVER_LABELS[name]

    @each_way(size)
    def _(way):
        parts, reference = twins(way.size)
        trainer = way.start_on_whole_batch(parts, loss, data_parallel=way.replicas, share_loss=True)
        # The first replica's rows alone leave the weights open.
        x, labels = padded((6,) * 8 * (size == 4) + (6, 5, 6, 5, 3, 2, 2, 2))
        wanted = loss(chain(reference, x), labels)
        for call in trainer.evaluate, trainer.evaluate, trainer.step:
            with torch.inference_mode(call != trainer.step):
                call(x.split(8)[way.replica], target=labels.split(8)[way.replica])
            assert_close(trainer.loss, wanted)


def test_an_evaluation_that_no_weights_fit_asks_for_the_reduction():
    @each_way()
    def _(way):
        x, labels = padded()
        x[:2] *= 10
        with way.refuses("for both. Set `reduction`"):
            trainer = way.start_on_whole_batch(twins(way.size)[0], UNCLEAR["a root"])
            trainer.evaluate(x, target=labels)


def test_a_loss_that_a_fused_stage_has_reduced_asks_for_its_reduction():
    @each_way()
    def _(way):
        *parts, last = twins(way.size)[0]
        parts.append(lambda x: Opaque.apply(last(x).sum()))
        with way.refuses("cannot be tried on more rows. Set `reduction`"):
            way.start_on_whole_batch(parts, lambda output, _: output).step(data(8)[0])


UNCLEAR = {
    "a norm": lambda o, t: o.norm(),
    "opaque, for one shape": lambda o, t: Opaque.apply(o.view(2, 6, WIDTH).sum()),
    "opaque": lambda o, t: Opaque.apply(entropy(o, t)),
    "a product of means": lambda o, t: entropy(o, t) * o.logsumexp(-1).square().mean(),
    "a mean and a sum": lambda o, t: entropy(o, t) + o.abs().sum(),
    "a root": lambda o, t: o.square().mean().sqrt(),
    "the worse mean": lambda o, t: torch.stack([entropy(o, t), entropy(-o, t)]).max(),
    "a root for each class": lambda o, t: o.square().mean((0, 1)).sqrt().mean(),
    "a hidden sum and a mean": lambda o, t: o.norm(p=1) + o.square().mean(),
    "a hidden mask": lambda o, t: Opaque.apply(entropy(o, t.clamp(min=0), ignore_index=0)),
    "a mask over its mean": lambda o, t: (o[..., 0] * ((t > 0) / (t > 0).double().mean())).mean(),
    "a computed mask": lambda o, t: (o[..., 0] * (t + 1 > 3)).sum() / (t + 1 > 3).sum(),
    "normalised weights": lambda o, t: (o[..., 0] * ((t > 0) / (t > 0).sum())).sum(),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_a_loss_that_cannot_be_read_asks_for_its_reduction(name):
    @each_way()
    def _(way):
        x, labels = padded()
        with way.refuses("Set `reduction`"):
            way.start_on_whole_batch(twins(way.size)[0], UNCLEAR[name]).step(x, target=labels)


@pytest.mark.parametrize("size", [2, 4])
def test_shifted_labels_are_told_where_the_first_rows_start_with_padding(size):
    def loss(output, labels):
        return entropy(output, functional.pad(labels, (0, 1), value=-1)[:, 1:], ignore_index=-1)

    @each_way(size)
    def _(way):
        parts, reference = twins(way.size)
        x, labels = padded((6, 5, 4, 3, 2, 6, 6, 6) * (size // 2), -1)
        labels.view(-1, 8, 6)[:, :2, 0] = -1
        loss(chain(reference, x), labels).backward()
        trainer = way.start_on_whole_batch(parts, loss, data_parallel=way.replicas)
        trainer.step(x.split(8)[way.replica], target=labels.split(8)[way.replica])
        assert_same_gradients(parts, reference, way.mine)


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_a_hidden_mask_that_comes_later_is_noticed(steps):
    @each_way()
    def _(way):
        with way.refuses("for both. Set `reduction`"):
            trainer = way.start_on_whole_batch(twins(way.size)[0], UNCLEAR["a hidden mask"])
            for x, labels in [padded([6] * 8)] * steps + [padded(pad=0)]:
                trainer.step(x, target=labels)


def contrastive(first, second):
    return functional.cross_entropy(first @ second.T / 0.1, torch.arange(len(first)))


COUPLED = {
    "contrastive": lambda o, t: contrastive(o, t),
    "two views": lambda o, t: contrastive(o[:, :3], o[:, 3:]),
    "pairwise": lambda o, t: (o[:, None] - o).square().mean(),
    "distances": lambda o, t: torch.cdist(o, t).mean(),
    "softmax over rows": lambda o, t: mse(o.softmax(0), t),
    "neighbours": lambda o, t: mse(o, o.roll(1, 0) + t),
    "standardised": lambda o, t: mse(o / o.std(0), t),
    "standardised targets": lambda o, t: mse(o, (t - t.mean()) / t.std()),
    "rolled targets": lambda o, t: mse(o, t.roll(1, 0)),
    "balanced": lambda o, t: functional.binary_cross_entropy_with_logits(
        o, (t > 0).double(), pos_weight=(t <= 0).sum() / (t > 0).sum()
    ),
    "clamped by a number": lambda o, t: mse(o.clamp(max=0.2 * o.max().item()), t),
    "dice": lambda o, t: mse(o, t) - (o.sigmoid() * t).sum() / o.sigmoid().sum(),
    "hardest": lambda o, t: (o - t).square().flatten().topk(o.numel() // 2).values.mean(),
}


@pytest.mark.parametrize("in_stage", [False, True])
@pytest.mark.parametrize("name", COUPLED)
def test_a_loss_that_couples_rows_asks_for_its_reduction(name, in_stage):
    @each_way(interfaces=["executor"])
    def _(way):
        *parts, last = twins(way.size)[0]
        stages = [lambda x, y, part=part: part(x) for part in parts]
        stages.append(lambda x, y: COUPLED[name](last(x), y) if in_stage else last(x))
        loss = (lambda output, _: output) if in_stage else COUPLED[name]
        x, y = data(12)
        way.start(stages, loss, reduction="microbatch_mean").step(x, target=y, y=y)
        with way.refuses("Set `reduction`"):
            way.start_on_whole_batch(stages, loss).step(x, target=y, y=y)


@pytest.mark.parametrize("call", ["step", "evaluate"])
@pytest.mark.parametrize("gives", ["pairs", "a scale"])
def test_a_contrastive_loss_that_the_stage_begins_asks_for_its_reduction(gives, call):
    def loss(output, _):
        pairs = output if gives == "pairs" else output[1] * output[0] @ output[0].T
        return functional.cross_entropy(pairs, torch.arange(len(pairs)))

    @each_way()
    def _(way):
        *parts, last = twins(way.size)[0]
        scale = torch.ones((), requires_grad=True)
        parts.append(lambda x: last(x) @ x.T if gives == "pairs" else (last(x), scale.exp()))
        x, y = data(12)
        with way.refuses("Set `reduction`"):
            getattr(way.start_on_whole_batch(parts, loss, check_rows=False), call)(x, target=y)


@pytest.mark.parametrize("name", ["ignores 0", "weighted"])
def test_evaluations_alone_weigh_padding_that_comes_late(name):
    @each_way()
    def _(way):
        parts, reference = twins(way.size)
        trainer = way.start_on_whole_batch(parts, OVER_LABELS[name], share_loss=True)
        for lengths in [6] * 8, [6] * 6 + [2, 1]:
            x, labels = padded(lengths, pad=0)
            wanted = OVER_LABELS[name](chain(reference, x), labels)
            assert_close(trainer.evaluate(x, target=labels).loss, wanted)


@pytest.mark.parametrize("fused", [False, True])
def test_a_mask_that_starts_in_an_evaluation_is_noticed(fused):
    def loss(output, labels):
        mean = (output[..., 0] * labels.sign()).sum() / labels.sign().sum()
        return Opaque.apply(mean) if fused else mean

    @each_way()
    def _(way):
        with way.refuses("Set `reduction`"):
            trainer = way.start_on_whole_batch(twins(way.size)[0], loss)
            for call, (x, labels) in (
                (trainer.step, padded([6] * 8)),
                (trainer.evaluate, padded(pad=0)),
            ):
                call(x, target=labels)


def test_fsdp_trains_after_a_first_evaluation_in_inference_mode():
    @each_way(4)
    def _(way):
        parts, reference = twins(way.size)
        for index in way.mine:
            fully_shard(parts[index], mesh=way.mesh())
        trainer = way.start(parts)
        x, y = data(8)
        with torch.inference_mode():
            trainer.evaluate(x, target=y)
        mse(chain(reference, x), y).backward()
        trainer.step(x, target=y)
        assert_same_gradients(parts, reference, way.mine)


@pytest.mark.parametrize("name", ["function", "shifted", "ignores 0", "masked", "a sum"])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_first_evaluation_weighs_a_loss_that_the_stage_computes(name, frozen):
    loss = OVER_LABELS.get(name, lambda o, t: entropy(o, t, reduction="sum"))

    @each_way()
    def _(way):
        (*parts, last), reference = twins(way.size)
        last.requires_grad_(not frozen)
        stages = [lambda x, labels, part=part: part(x) for part in parts]
        stages.append(lambda x, labels: loss(last(x), labels))
        trainer = way.start_on_whole_batch(stages, lambda loss, _: loss, share_loss=True)
        x, labels = padded()
        for inference in True, False:
            with torch.inference_mode(inference):
                trainer.evaluate(x, labels=labels)
            assert_close(trainer.loss, loss(chain(reference, x), labels))
            assert not trainer.loss.requires_grad


def test_a_first_evaluation_of_a_stages_unclear_loss_asks_for_the_reduction():
    @each_way()
    def _(way):
        stages = [lambda x, labels: x] * (way.size - 1) + [lambda x, labels: entropy(x, labels) + 1]
        with way.refuses("has no plain mean or sum. Set `reduction`"):
            x, labels = padded()
            way.start_on_whole_batch(stages, lambda loss, _: loss).evaluate(x, labels=labels)


def test_count_says_what_a_mean_is_over():
    @each_way()
    def _(way):
        parts, reference = twins(way.size)
        x, labels = padded([6] * 8)
        loss = UNCLEAR["a computed mask"]
        loss(chain(reference, x), labels).backward()
        trainer = way.start(
            parts, loss, reduction="token_mean", count=lambda b: (b.target > 2).sum()
        )
        trainer.step(x, target=labels)
        assert_same_gradients(parts, reference, way.mine)


def test_pipelining_keeps_pytorchs_mean_over_microbatches():
    @each_way(interfaces=["pipelining"])
    def _(way):
        parts, reference = twins(way.size)
        x, labels = padded()
        (sum(map(entropy, chain(reference, x).split(2), labels.split(2))) / 4).backward()
        way.start(parts, entropy).step(x, target=labels)
        assert_same_gradients(parts, reference, way.mine)


def test_a_batch_with_no_labels_adds_nothing():
    @each_way()
    def _(way):
        parts, reference = twins(way.size)
        trainer = way.start(
            parts,
            lambda o, t: entropy(o, t, reduction="sum"),
            reduction="per_token",
            share_loss=True,
        )
        x, labels = padded([0] * 8)
        assert trainer.step(x, target=labels, options={"token_count": 0}).loss == 0
        x, labels = padded()
        entropy(chain(reference, x), labels).backward()
        trainer.step(x, target=labels, options={"token_count": 26})
        assert_same_gradients(parts, reference, way.mine)


class Injected(torch.autograd.Function):
    """Gives a balance loss a gradient with no path to the loss, as Megatron does."""

    @staticmethod
    def forward(ctx, hidden, balance, weight):
        ctx.weight = weight
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_full((), ctx.weight), None


class Routed(nn.Linear):
    how = "kept"

    def forward(self, x):
        hidden = super().forward(x).tanh()
        self.balance = hidden.square().mean()
        if self.how == "injected":
            return Injected.apply(hidden, self.balance, pipeloom.stage_context().loss_weight)
        if self.how == "added":
            pipeloom.add_loss(self.balance)
            pipeloom.report("balance", self.balance)
            pipeloom.report("rows", len(x), "sum")
        return hidden


@pytest.mark.parametrize("how", ["injected", "added"])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("on", ["cpu", "sim-c10d"])
def test_every_stages_balance_loss_gets_the_steps_weight_and_scale(on, recompute, how):
    @each_way(on=on)
    def _(way):
        parts, reference = twins(way.size, lambda: linear(Routed))
        for part in parts:
            part.how = how
        stages = [Stage(part, recompute=recompute) for part in parts]
        trainer = way.start(stages, share_loss=True)
        for _ in range(2):
            x, y = data(10 if way.interface == "executor" else 8)
            wanted = mse(chain(reference, x), y)
            balance = sum(part.balance for part in reference)
            (8 * (wanted + balance)).backward()
            trainer.step(x, target=y, options={"loss_scale": 8} if way.has_last else {})
        assert_same_gradients(parts, reference, way.mine)
        if how == "added":
            for _ in range(2):
                assert_close(trainer.loss, wanted + balance)
                rows = balance.new_tensor(len(x) * way.size)
                assert_close(trainer.metrics, {"balance": balance, "rows": rows})
                trainer.evaluate(x, target=y)


ADDED = [
    (None, lambda part, hidden: 0.01 * hidden.square().mean()),
    (None, lambda part, hidden: torch.stack([hidden.mean(), hidden.abs().mean()]).sum()),
    (None, lambda part, hidden: 0.01 * part.weight.square().sum()),
    ("sum", lambda part, hidden: 0.01 * hidden.square().sum()),
]


class Adds(nn.Linear):
    add = staticmethod(pipeloom.add_loss)

    def forward(self, x):
        hidden = super().forward(x).tanh()
        for reduction, term in ADDED:
            self.add(term(self, hidden), reduction)
        return hidden


@pytest.mark.parametrize("name", ["function", "summed"])
@pytest.mark.parametrize(("on", "recompute"), [("cpu", False), ("cpu", True), ("sim-nccl", False)])
def test_an_added_loss_keeps_its_own_reduction_beside_any_loss(on, recompute, name):
    loss = OVER_LABELS[name]

    @each_way(4, on)
    def _(way):
        parts, reference = twins(way.size, lambda: linear(Adds))
        terms = []
        for part in reference:
            part.add = lambda term, _: terms.append(term)
        stages = [Stage(part, recompute=recompute) for part in parts]
        trainer = way.start_on_whole_batch(
            stages, loss, data_parallel=way.replicas, share_loss=True
        )
        for _ in range(3):
            x, labels = padded((6, 6, 5, 3, 2, 2, 1, 1, 3, 4, 2, 1, 5))
            terms.clear()
            (wanted := loss(chain(reference, x), labels) + sum(terms)).backward()
            for call in trainer.step, trainer.evaluate:
                call(x.split(8)[way.replica], target=labels.split(8)[way.replica])
                assert_close((trainer.loss, trainer.metrics), (wanted, {}))
        assert_same_gradients(parts, reference, way.mine)


@pytest.mark.parametrize(
    "term",
    [
        lambda h: h.square().sum() / 2,
        lambda h: h.mean(-1).sum(),
        lambda h: h.sum(0).mean(),
        lambda h: h.norm(p=1),
        lambda h: h[h > 0].square().mean(),
        lambda h: Opaque.apply(h.mean()),
    ],
)
@pytest.mark.parametrize("stage", [0, -1])
def test_an_added_loss_that_is_no_plain_mean_asks_for_its_reduction(stage, term):
    @each_way(interfaces=["executor"])
    def _(way):
        parts = twins(way.size)[0]
        parts[stage].register_forward_hook(lambda _, __, hidden: pipeloom.add_loss(term(hidden)))
        x, y = data(8)
        with way.refuses("Give add_loss its `reduction`"):
            way.start(parts).step(x, target=y)


def test_a_penalty_that_the_last_stage_returns_beside_a_sum_is_refused():
    @each_way()
    def _(way):
        *parts, last = twins(way.size)[0]
        parts.append(lambda x: (last(x), last[0].weight.square().sum()))
        x, y = data(8)
        with way.refuses("Set `reduction`"):
            way.start_on_whole_batch(parts, lambda o, t: (o[0] - t).abs().sum() + o[1]).step(
                x, target=y
            )


def test_a_weight_that_was_read_before_the_loss_proved_a_sum_is_refused():
    @each_way()
    def _(way):
        parts = twins(way.size, lambda: linear(Routed))[0]
        parts[0].how = "injected"
        x, y = data(8)
        with way.refuses("read loss_weight before the first loss"):
            way.start_on_whole_batch(parts, lambda o, t: (o - t).square().sum()).step(x, target=y)


def test_a_recomputed_last_stage_keeps_a_term_for_the_loss():
    @each_way()
    def _(way):
        parts, reference = twins(way.size, lambda: linear(Routed))
        x, y = data(8)
        (mse(chain(reference, x), y) + reference[-1].balance).backward()
        stages = [Stage(part, recompute=True) for part in parts]
        way.start(stages, lambda o, t: mse(o, t) + parts[-1].balance).step(x, target=y)
        assert_same_gradients(parts, reference, way.mine)


@pytest.mark.parametrize("how", ["scaler", "loss_scale", "in the loss"])
def test_every_rank_skips_a_step_in_which_one_overflows(how):
    @each_way()
    def _(way):
        parts, reference = twins(way.size)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        scaler.scale(torch.zeros(()))
        mine = nn.ModuleList(parts[index] for index in way.mine)
        optimizer = torch.optim.SGD(mine.parameters(), 0.1)
        wanted = torch.optim.SGD(nn.ModuleList(reference).parameters(), 0.1)
        inside = how == "in the loss"
        trainer = way.start(parts, (lambda o, t: scaler.scale(mse(o, t))) if inside else mse)
        for overflows in (False, True, False):
            x, y = data(8)
            if overflows:
                hook = parts[0][0].bias.register_hook(lambda gradient: gradient / 0)
            else:
                mse(chain(reference, x), y).backward()
                wanted.step()
            options = {
                "scaler": {"scaler": scaler},
                "loss_scale": {"loss_scale": scaler.get_scale()},
            }
            trainer.step(x, target=y, options=options.get(how))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            wanted.zero_grad()
            if overflows:
                hook.remove()
        assert scaler.get_scale() == 512
        for index in way.mine:
            assert_close(parts[index].state_dict(), reference[index].state_dict())


def test_an_accumulation_is_weighed_scaled_and_clipped():
    @each_way(4)
    def _(way):
        parts, reference = twins(way.size)
        trainer = way.start(parts, data_parallel=way.replicas)
        x, y = data(4, 2, 8)
        mse(chain(reference, x), y).backward()
        for part in range(4):
            options = {"weight": 1 / 4, "loss_scale": 16, "reduce_gradients": part == 3}
            options |= {"max_grad_norm": 0.01} if part == 3 else {}
            trainer.step(x[part, way.replica], target=y[part, way.replica], options=options)
        assert_close(trainer.norm, clip(reference, 0.01))
        for weight in nn.ModuleList(reference).parameters():
            weight.grad *= 16
        assert_same_gradients(parts, reference, way.mine)


class TakesLabels(nn.Linear):
    is_last = False

    def forward(self, x, labels):
        return entropy(super().forward(x), labels) if self.is_last else super().forward(x)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_model_that_takes_its_labels_and_returns_the_loss(recompute):
    @each_way()
    def _(way):
        parts, reference = twins(way.size, lambda: linear(TakesLabels))
        parts[-1].is_last = reference[-1].is_last = True
        stages = [Stage(part, recompute=recompute) for part in parts]
        trainer = way.start_on_whole_batch(stages, lambda loss, _: loss)
        x, labels = padded()
        (wanted := chain(reference, x, labels=labels)).backward()
        for call in trainer.evaluate, trainer.step, trainer.evaluate:
            call(x, labels=labels)
            if way.has_last:
                assert len(trainer.losses) == 4
                assert_close(trainer.loss, wanted)
        assert_same_gradients(parts, reference, way.mine)


def test_what_the_loss_returns_beside_itself_comes_back_as_metrics():
    def loss(output, labels):
        accuracy = (output.argmax(-1) == labels).sum() / (labels >= 0).sum()
        return entropy(output, labels), accuracy, {"one": 1}

    @each_way(4)
    def _(way):
        parts, reference = twins(way.size)
        x, labels = padded((6, 6, 5, 3, 2, 2, 1, 1, 3, 4, 2, 1))
        wanted, accuracy, _ = loss(chain(reference, x), labels)
        trainer = way.start_on_whole_batch(parts, loss, data_parallel=way.replicas, share_loss=True)
        trainer.step(x.split(8)[way.replica], target=labels.split(8)[way.replica])
        assert_close(trainer.loss, wanted)
        assert_close(trainer.metrics, {"1": accuracy, "one": torch.ones(())})


def test_an_added_loss_with_no_graph_is_refused():
    @on_ranks(1)
    def _(rank):
        part = linear(Routed)
        part.how = "added"
        x, y = data(4)
        with pytest.raises(RuntimeError, match="only inside a stage"):
            part(x)
        executor = Executor("gpipe:p=1,m=2", torch.no_grad()(part.forward), mse)
        with pytest.raises(pipeloom.ExecutorError, match="use_reentrant=False"):
            executor.step(Batch(x, target=y))


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def test_the_ranks_generators_stay_in_step_and_a_saved_one_resumes():
    @each_way()
    def _(way):
        parts = twins(way.size)[0]
        parts[0].append(nn.Dropout())
        x, y = data(8)
        saved = torch.get_rng_state()
        runs = []
        for _ in range(2):
            torch.set_rng_state(saved)
            trainer = way.start(parts, share_loss=True)
            calls = trainer.step, trainer.evaluate, trainer.evaluate, trainer.step
            runs.append([call(x, target=y).loss.item() for call in calls])
            first, second = gathered(torch.randperm(32).tolist())
            assert first == second
        assert runs[0] == runs[1] and len(set(runs[0])) == 4


@pytest.mark.parametrize("source", [random, np.random], ids=["python", "numpy"])
def test_pythons_and_numpys_generators_stay_in_step_too(source):
    @each_way()
    def _(way):
        parts, draws = twins(way.size)[0], []
        parts[0].register_forward_hook(lambda *_: draws.append(source.random()))
        source.seed(0)
        trainer = way.start(parts)
        x, y = data(8)
        for call in trainer.step, trainer.step, trainer.evaluate, trainer.evaluate, trainer.step:
            call(x, target=y)
        first, second = gathered(source.random())
        assert first == second
        assert len(set(draws)) == (20 if way.rank == 0 else 0)


def draws_in(source, steps):
    def hook(*_):
        context = pipeloom.stage_context()
        if context.step in steps and context.microbatch == 1:
            source.random()

    return hook


@pytest.mark.parametrize("first", [0, 2])
@pytest.mark.parametrize("source", [random, np.random], ids=["python", "numpy"])
def test_they_stay_in_step_if_a_stage_draws_now_and_then(source, first):
    @each_way()
    def _(way):
        parts = twins(way.size)[0]
        parts[0].register_forward_hook(draws_in(source, [first, 3]))
        source.seed(0)
        trainer = way.start(parts)
        x, y = data(8)
        # A thread that only waits, as a progress bar's does, hides nothing.
        waiting = threading.Timer(600, print)
        waiting.start()
        time.sleep(0.05)
        for _ in range(5):
            trainer.step(x, target=y)
            assert len(set(gathered(source.random()))) == 1
        waiting.cancel()
        waiting.join()


def test_a_loaders_thread_keeps_its_draws_and_a_stage_that_joins_in_is_refused():
    @each_way()
    def _(way):
        parts, draws = twins(way.size)[0], []
        with ThreadPoolExecutor(1) as loader:

            def load(*_):
                context = pipeloom.stage_context()
                if context.microbatch == 0 and context.step < 2:
                    draws.append(loader.submit(random.random).result())

            parts[0].register_forward_hook(load)
            parts[0].register_forward_hook(draws_in(random, [2]))
            random.seed(0)
            x, y = data(8)
            with way.refuses("draws now and then"):
                trainer = way.start(parts)
                for _ in range(3):
                    trainer.step(x, target=y)
                    time.sleep(0.05)
        alone = random.Random(0)
        assert way.rank != 0 or draws == [alone.random(), alone.random()]


@pytest.mark.parametrize("how", ["data_parallel", "ddp", "fsdp"])
@pytest.mark.parametrize("seed", [None, 7])
def test_stages_microbatches_replicas_and_calls_draw_apart(seed, how):
    @each_way(4)
    def _(way):
        stages, draws = twins(way.size)[0], []
        for index in way.mine:
            stages[index].register_forward_hook(lambda *_: draws.append(torch.rand(()).item()))
            if how == "ddp":
                stages[index] = DistributedDataParallel(stages[index], process_group=way.replicas)
            elif how == "fsdp":
                fully_shard(stages[index], mesh=way.mesh())
        replicas = way.replicas if how == "data_parallel" else None
        trainer = way.start(stages, seed=seed, data_parallel=replicas)
        x, y = data(8)
        for call in trainer.step, trainer.evaluate, trainer.evaluate, trainer.step:
            call(x, target=y)
        assert len({draw for each in gathered(draws) for draw in each}) == 2 * 4 * 4 * way.size
