"""Means over a mask that the loss itself makes of the batch."""

import copy

import pytest
import torch
import torch.distributed as dist
from pipeloom import Batch, Executor, ExecutorError, Pipeline
from ranks import (
    WIDTH,
    Own,
    assert_close_gradients,
    assert_same_gradients,
    chain,
    data,
    device,
    linear,
    on_ranks,
    twins,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional
from torch.testing import assert_close
from trainers import each_way
from whole_models import QUICK

PLACES = 5
# The first is full, and the first microbatch of the last has nothing.
LENGTHS = [
    (5,) * 14,
    (5, 5, 4, 3, 2, 2, 1, 1, 0, 4, 2, 1, 5, 3),
    (0, 0, 0, 0, *range(6), 1, 2, 4, 4),
]


def padded(lengths):
    """Targets are 0 at the padding."""
    x, y = data(len(lengths), PLACES)
    mask = torch.arange(PLACES, device=device()) < torch.tensor(lengths).to(device())[:, None]
    return x, y * mask[..., None]


def masked_mean(values, mask, epsilon=0):
    return (values * mask).sum() / (mask.sum() + epsilon)


def errors(output, target):
    return (output - target).square().mean(-1)


def classes(target):
    return (target[..., 0] > 0).long()


def without_gaps(output, target):
    gaps = target.masked_fill(target == 0, torch.nan)
    return functional.l1_loss(output[gaps == gaps], gaps[gaps == gaps])


LOSSES = {
    "by hand": lambda o, t: masked_mean(errors(o, t), (t[..., 0] != 0).to(o.dtype)),
    "shifted": lambda o, t: masked_mean(errors(o, t)[:, 1:], t[:, 1:].ne(0).any(-1), 1e-9),
    "spread": lambda o, t: masked_mean((o - t).abs(), (t[..., :1] != 0).expand_as(o)),
    "picked": lambda o, t: errors(o, t)[t[..., 0] != 0].mean(),
    "picked rows": lambda o, t: (o - t).view(-1, WIDTH)[t[..., 0].reshape(-1) != 0].abs().mean(),
    "selected": lambda o, t: (o - t).masked_select(~(t == 0)).square().mean(),
    "without gaps": without_gaps,
    "ignored": lambda o, t: functional.cross_entropy(
        o.flatten(0, 1), classes(t).masked_fill(t[..., 0] == 0, -100).flatten()
    ),
    "two masks": lambda o, t: LOSSES["picked"](o, t) + LOSSES["shifted"](o, t),
    "two terms": lambda o, t: sum(masked_mean(errors(e, t), t[..., 0] != 0) for e in (o, o.tanh())),
}


@pytest.mark.parametrize("first", range(2))
@pytest.mark.parametrize(
    ("size", "on", "name"),
    [
        *((2, "cpu", name) for name in LOSSES),
        (4, "cpu", "two terms"),
        (4, "cpu", "picked rows"),
        (4, "sim-nccl", "by hand"),
    ],
)
def test_a_loss_function_is_weighed_by_its_mask(size, on, name, first):
    @each_way(size, on, interfaces=["executor"])
    def _(way):
        parts, reference = twins(way.size)
        options = {"data_parallel": way.replicas, "share_loss": True, "shapes": "dynamic"}
        executor = way.start_on_whole_batch(parts, LOSSES[name], **options).executor
        for lengths in LENGTHS[first : first + 2]:
            x, y = padded(lengths)
            (wanted := LOSSES[name](chain(reference, x), y)).backward()
            own = [slice(8), slice(8, None)][way.replica] if size > 2 else slice(None)
            assert_close(executor.step(Batch(x[own], target=y[own])).loss, wanted)
            assert_close(executor.evaluate(Batch(x[own], target=y[own])).loss, wanted)
        assert_same_gradients(parts, reference, way.mine)


@pytest.mark.parametrize(
    ("shard", "name"), [*((None, name) for name in LOSSES), (False, "ignored"), (True, "spread")]
)
def test_a_models_own_loss_is_weighed_by_its_mask(shard, name):
    @on_ranks(2 if shard is None else 4)
    def _(rank):
        options, own = QUICK | {"microbatches": 2}, slice(None)
        if shard is not None:
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
            options |= {"mesh": mesh, "shard": shard}
            own = [slice(8), slice(8, None)][rank // 2]
        reference = copy.deepcopy(model := Own(LOSSES[name]))
        pipeline = None
        for lengths in LENGTHS[1], LENGTHS[0], LENGTHS[2]:
            x, y = padded(lengths)
            batch = {"x": x[own], "y": y[own]}
            pipeline = pipeline or Pipeline(model, batch, **options)
            (wanted := reference(x, y)).backward()
            assert_close(pipeline.evaluate(batch).loss, wanted)
            assert_close(pipeline.step(batch).loss, wanted)
        assert_close_gradients(pipeline, reference)


@pytest.mark.parametrize("floor", [lambda count: count + 1e-9, lambda count: count.clamp(min=1)])
@pytest.mark.parametrize("replicas", [1, 2])
def test_the_first_microbatch_may_be_empty(replicas, floor):
    def loss(output, target):
        mask = target[..., 0] != 0
        return (errors(output, target) * mask).sum() / floor(mask.sum())

    @on_ranks(replicas)
    def _(rank):
        reference, (x, y) = copy.deepcopy(model := Own(loss)), padded(LENGTHS[2])
        (wanted := reference(x, y)).backward()
        options = {"data_parallel": dist.group.WORLD, "group": dist.new_subgroups(1)[0]}
        executor = Executor("gpipe:p=1,m=4", model, lambda own, _: own, share_loss=True, **options)
        x, y = x.chunk(replicas)[rank], y.chunk(replicas)[rank]
        assert_close(executor.step(Batch(x, target=y, y=y)).loss, wanted)
        assert_same_gradients([model], [reference], [0])


def test_a_later_batch_may_be_longer():
    def loss(output, target):
        length = output.size(1)
        mask = target[:, :length, 0].ne(0)[:, 1:length]
        return masked_mean(errors(output, target)[:, 1:], mask)

    @on_ranks(1)
    def _(rank):
        stage, (x, y) = linear(), padded(LENGTHS[1])
        executor = Executor("gpipe:p=1,m=4", stage, loss, shapes="dynamic")
        for length in 3, PLACES:
            found = executor.step(Batch(x[:, :length], target=y[:, :length])).loss
            assert_close(found, loss(stage(x[:, :length]), y[:, :length]))


def test_weights_that_add_up_to_less_than_nothing_are_refused():
    @on_ranks(1)
    def _(rank):
        x, y = data(8)
        y[:, 0] = y.new_tensor([1, 2, -1, -2, 3, 4, 5, 6])
        executor = Executor("gpipe:p=1,m=4", linear(), lambda o, t: masked_mean(o[:, 0], t[:, 0]))
        with pytest.raises(ExecutorError, match="Set `reduction`"):
            executor.step(Batch(x, target=y))


NOT_ADDING_UP = {
    "pairs": lambda o, t: o.square().sum() / (t[:, :1, 0] > t[:, 0, 0]).sum().clamp(min=1),
    "all pairs": lambda o, t: o.square().sum() / (t[:, :1, 0] != t[:, :1, 1].t()).sum(),
    "the first row": lambda o, t: o.square().sum() / (t[:1] != 0).sum(),
    "a share": lambda o, t: o.square().sum() / ((t != 0) * (1 / len(t))).sum(),
    "of the outputs": lambda o, t: errors(o, t)[o[..., 0] > t[..., 0]].mean(),
}


@pytest.mark.parametrize("name", NOT_ADDING_UP)
@pytest.mark.parametrize("in_stage", [False, True])
def test_a_count_that_is_of_no_such_mask_is_refused(name, in_stage):
    @on_ranks(1)
    def _(rank):
        model, (x, y) = Own(NOT_ADDING_UP[name]), padded(LENGTHS[1])
        stage, loss = (model, lambda own, _: own) if in_stage else (model.blocks, model.loss)
        with pytest.raises(ExecutorError, match=r"Set `reduction`|act on each other"):
            batch = Batch(x, target=y, **({"y": y} if in_stage else {}))
            Executor("gpipe:p=1,m=4", stage, loss).step(batch)


def test_replicas_learn_a_cross_entropys_weights_from_its_first_call():
    def loss(output, labels):
        weights = torch.arange(1.0, WIDTH + 1)
        return functional.cross_entropy(
            output.flatten(0, 1), labels.flatten(), weights, ignore_index=255
        )

    @each_way(4)
    def _(way):
        parts, reference = twins(way.size)
        trainer = way.start_on_whole_batch(parts, loss, data_parallel=way.replicas, share_loss=True)
        for _ in range(2):
            x, y = padded(LENGTHS[1][:12])
            labels = classes(y).masked_fill(y[..., 0] == 0, 255)
            (wanted := loss(chain(reference, x), labels)).backward()
            trainer.step(x.split(8)[way.replica], target=labels.split(8)[way.replica])
            assert_close(trainer.loss, wanted)
        assert_same_gradients(parts, reference, way.mine)
