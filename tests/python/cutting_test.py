"""Pipeline on models that people write by hand: those that it cuts, and those that it refuses."""

import copy
import dataclasses
import importlib
import random

import pipeloom
import pytest
import torch
from pipeloom import Batch, ExecutorError, Pipeline
from ranks import (
    WIDTH,
    assert_close_gradients,
    block,
    data,
    device,
    everywhere,
    linear,
    mse,
    on_ranks,
    transport,
)
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

# Imported here, it costs no rank its seconds.
importlib.import_module("torch._dynamo")

QUICK = {"microbatches": 4, "seconds": 0.05, "progress": None, "timeout": 60}


class Stack(nn.Module):
    """`glue(self, x)` is its forward."""

    def __init__(self, glue, make=block, count=4):
        super().__init__()
        self.glue = glue
        self.first = linear()
        self.scale = nn.Parameter(torch.randn(WIDTH))
        self.blocks = nn.ModuleList(make() for _ in range(count))
        self.last = linear()

    def forward(self, x):
        return self.glue(self, x)


def residual(self, x):
    x = self.first(x) * self.scale
    for each in self.blocks:
        x = x + each(x)
    return self.last(x)


def u_shape(self, x):
    x, kept = self.first(x), []
    for each in self.blocks[:2]:
        kept.append(x := each(x))
    for each in self.blocks[2:]:
        x = each(x + kept.pop(0))
    return self.last(x) + x.new_ones(x.shape)


def in_place(self, x):
    x /= 2
    total = torch.zeros(x.shape)
    hidden = self.first(x)
    for each in self.blocks:
        hidden = each(hidden)
        total += hidden
        hidden = hidden.clone()
        hidden[:, 0] = 1
    return self.last(total) * x


def loose_tie(self, x):
    return functional.linear(residual(self, x), self.first.weight.T) / self.scale.exp()


def repeated(self, x):
    for _ in range(4):
        x = self.blocks[0](x)
    return x


def decided_by_data(self, x):
    for each in self.blocks:
        y = each(x)
        x = y if y.detach().abs().max().item() > 1e3 else x + y
    return x


def checkpointed(self, x):
    x = self.first(x)
    x = checkpoint(self.blocks[0], x, use_reentrant=True)
    x = checkpoint(lambda x: self.blocks[1](2 * x), x, use_reentrant=True)
    return self.last(
        checkpoint_sequential([*self.blocks[2:], torch.tanh], 1, x, use_reentrant=False)
    )


def segments(self, x):
    return self.last(checkpoint_sequential(self.blocks, 2, self.first(x), use_reentrant=False))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient


def own_function(self, x):
    start = x = Reversed.apply(self.first(x))
    for each in self.blocks:
        x = Reversed.apply(each(x)) + start
    return self.last(Reversed.apply(x))


def frozen_start(self, x):
    with torch.no_grad():
        x = self.blocks[0](self.first(x))
    return self.blocks[3](self.blocks[2](self.blocks[1](x)))


class Noting(nn.Linear):
    def forward(self, x):
        self.noted = super().forward(x).square()
        return super().forward(x.tanh())


def by_attribute(self, x):
    return residual(self, x) + sum(each.noted for each in self.blocks)


GLUES = residual, u_shape, in_place, loose_tie, repeated, decided_by_data, checkpointed, segments
MODELS = {
    glue.__name__: (lambda glue=glue: Stack(glue)) for glue in (*GLUES, own_function, frozen_start)
} | {
    "by_attribute": lambda: Stack(by_attribute, lambda: linear(Noting)),
    "sequential": lambda: nn.Sequential(*[linear(), nn.ReLU(True), linear(), nn.Tanh()], block()),
    "nested": lambda: nn.Sequential(linear(), nn.Sequential(block(), block(), block()), linear()),
}


def apart(pipeline):
    """The options that give each layer a stage, as far as two ranks allow."""
    count = len(pipeline.layer_names)
    edges = [*range(count // 2 * 2), count]
    split = [(edges[i], edges[i + 1], i == 1) for i in range(len(edges) - 1)]
    return {"schedule": f"looped-bfs:p=2,m=4,v={count // 2}", "split": split}


def check(model, **options):
    reference = copy.deepcopy(model)
    x, y = data(12)
    pipeline = Pipeline(model, Batch(x, target=y), loss_fn=mse, **QUICK | options)
    for rows in 12, 7:
        reference.zero_grad()
        wanted = mse(reference(x[:rows].clone()), y[:rows])
        wanted.backward()
        assert_close(pipeline.step(Batch(x[:rows], target=y[:rows])).loss, wanted)
        assert_close_gradients(pipeline, reference)
        for weight in pipeline.parameters():
            weight.grad = None
    return pipeline


@pytest.mark.parametrize("name", MODELS)
def test_glue_between_blocks_is_followed(name):
    @on_ranks(2)
    def _(rank):
        options = apart(check(MODELS[name]()))
        check(MODELS[name](), **options)


@everywhere
def test_on_streams(on):
    @on_ranks(2, on)
    def _(rank):
        model = nn.Sequential(first := linear(), block(), block(), last := linear())
        last.weight = first.weight
        check(model, device=device(), transport=transport())


def test_layers_begin_at_blocks_and_where_a_backward_can_be_split():
    @on_ranks(1)
    def _(rank):
        names = {name: check(MODELS[name]()).layer_names for name in ("segments", "nested")}
        assert names["segments"] == ["first", "blocks.0", "blocks.2", "blocks.3", "last"]
        assert names["nested"] == ["0", "1.0", "1.1", "1.2", "2"]


def with_dropout(self, x):
    mask = torch.rand(x.shape) < 0.8
    x = functional.dropout(self.first(x), 0.3, self.training)
    for each in self.blocks:
        runs = not self.training or torch.rand([]) > 0.3
        y = each(x) if runs else x
        x = functional.dropout(y * mask, 0.2, self.training) + x if runs else y
    return self.last(x)


def test_random_numbers_do_not_depend_on_the_split():
    @on_ranks(2)
    def _(rank):
        model, (x, y) = Stack(with_dropout), data(12)
        batch, losses = Batch(x, target=y), []
        for stop in 1, 3, 5:
            split = [(0, stop, stop == 3), (stop, 6)]
            pipeline = Pipeline(copy.deepcopy(model), batch, loss_fn=mse, split=split, **QUICK)
            losses.append([pipeline.step(batch).loss.item() for _ in range(3)])
        assert len(set(losses[0])) == 3
        assert losses[1] == pytest.approx(losses[0]) and losses[2] == pytest.approx(losses[0])


class Checkpointing(nn.Module):
    """As newer transformers do, it wraps each subclass's forward, and the outermost checkpoints."""

    def __init_subclass__(cls):
        inner = cls.forward

        def forward(self, x):
            if type(self).forward is forward:
                return checkpoint(inner, self, x, use_reentrant=False)
            return inner(self, x)

        cls.forward = forward


class Checkpointed(Checkpointing):
    def __init__(self):
        super().__init__()
        self.inner = linear()

    def forward(self, x):
        return self.inner(x).tanh() * x


def test_a_blocks_class_may_wrap_the_forward_of_its_subclasses():
    @on_ranks(2)
    def _(rank):
        model, (x, y) = nn.Sequential(linear(), Checkpointed(), Checkpointed()), data(6)
        reference = copy.deepcopy(model)
        with Pipeline(model, Batch(x, target=y), loss_fn=mse, **QUICK) as pipeline:
            pipeline.step(Batch(x, target=y))
        mse(reference(x), y).backward()
        assert_close_gradients(pipeline, reference)


class Balanced(nn.Linear):
    def forward(self, x):
        pipeloom.add_loss((y := super().forward(x)).square().mean())
        return y


class OwnLoss(Stack):
    def forward(self, x, answers=None):
        pipeloom.report("rows", len(x), "sum")
        logits = residual(self, x)
        if answers is None:
            return logits, None
        return logits, functional.cross_entropy(logits, answers, ignore_index=-1)


def test_a_models_own_loss_with_added_ones_and_metrics():
    @on_ranks(2)
    def _(rank):
        model = OwnLoss(None, lambda: linear(Balanced))
        reference = copy.deepcopy(model)
        x, answers = data(12)[0], torch.randint(WIDTH, (12,))
        answers[:2] = -1
        hidden, added = reference.first(x) * reference.scale, 0
        for each in reference.blocks:
            added += (y := nn.Linear.forward(each, hidden)).square().mean()
            hidden = hidden + y
        wanted = functional.cross_entropy(reference.last(hidden), answers, ignore_index=-1) + added
        wanted.backward()
        pipeline = Pipeline(model, Batch(x, answers), **QUICK)
        result = pipeline.step(Batch(x, answers))
        assert_close(result.loss, wanted)
        assert result.metrics == {"rows": 12}
        assert_close_gradients(pipeline, reference)
        with pytest.raises(Exception, match="returns no loss; put its labels in the batch"):
            Pipeline(reference, Batch(x), **QUICK)


class Sharing(nn.Linear):
    def forward(self, x, shared):
        shared.append(y := super().forward(x))
        shared.append(y.square())
        return y + 0 * shared[1]


def through_a_list(self, x):
    shared = []
    for each in self.blocks:
        x = each(x, shared)
    return x


class Counting(nn.Linear):
    def forward(self, x, state):
        state.depth += 1
        return super().forward(x) * state.depth


def through_a_number(self, x):
    state = type("State", (), {"depth": 0})
    for each in self.blocks:
        x = each(x, state)
    return x


def hidden_by_a_head_of_zeros():
    model = Stack(lambda self, x: self.last(through_a_number(self, x)), lambda: linear(Counting))
    nn.init.zeros_(model.last.weight)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Stack(through_a_list, lambda: linear(Sharing)), "blocks.0 hands .* to blocks.1"),
        (
            lambda: Stack(through_a_number, lambda: linear(Counting)),
            "cut before blocks.1, it computes something else",
        ),
        (hidden_by_a_head_of_zeros, "cut before blocks.1, it computes something else"),
        (
            lambda: Stack(repeated, lambda: nn.BatchNorm1d(WIDTH)),
            r"both blocks.0 and blocks.0 \(call 2\) update the buffer",
        ),
        (linear, r"1 layer \(Linear\), too few for 2 stages"),
    ],
)
def test_what_cannot_be_cut_is_refused_on_all_ranks(make, message):
    @on_ranks(2)
    def _(rank):
        model, (x, y) = make(), data(12)
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(ExecutorError, match=f"{message}.* by hand"):
            Pipeline(model, Batch(x, target=y), loss_fn=mse, **QUICK)
        assert_close(model.state_dict(), before, rtol=0, atol=0)
        check(Stack(residual))


def test_a_weight_that_the_example_left_unused_is_not_used_from_afar():
    def glue(self, x):
        x = residual(self, x)
        return x if len(x) > 1 else self.first(x)

    @on_ranks(2)
    def _(rank):
        x, y = data(8)
        pipeline = Pipeline(Stack(glue), Batch(x, target=y), loss_fn=mse, schedule="1f1b", **QUICK)
        with pytest.raises(ExecutorError, match=r"first\.weight, which it did not use there"):
            pipeline.step(Batch(x[:4], target=y[:4]))


def test_every_stage_draws_the_same_from_pythons_generator():
    def glue(self, x):
        factor = 1 + random.random()
        return residual(self, x * factor) / factor

    @on_ranks(2)
    def _(rank):
        random.seed(rank)
        model = Stack(glue, lambda: nn.Linear(WIDTH, WIDTH, bias=False))
        for each in model.first, model.last:
            each.bias = None
        check(model)


def test_a_draw_that_the_example_did_not_show_is_refused():
    def glue(self, x):
        factor = 1 + random.random() if len(x) == 1 else 1
        return residual(self, x * factor) / factor

    @on_ranks(2)
    def _(rank):
        x, y = data(12)
        pipeline = Pipeline(Stack(glue), Batch(x, target=y), loss_fn=mse, schedule="1f1b", **QUICK)
        with pytest.raises(ExecutorError, match="draws from the generator of Python"):
            pipeline.step(Batch(x[:4], target=y[:4]))


@dataclasses.dataclass
class Result:
    early: torch.Tensor
    hidden: torch.Tensor


def test_a_loss_function_may_use_a_weight_and_a_dataclass():
    def glue(self, inputs):
        return Result(self.first(inputs), residual(self, inputs))

    def loss_of(model):
        return lambda out, labels: mse(out.hidden @ model.first.weight + out.early, labels)

    @on_ranks(2)
    def _(rank):
        model, (x, y) = Stack(glue), data(8)
        reference, batch = copy.deepcopy(model), {"x": x, "labels": y}
        (wanted := loss_of(reference)(reference(x), y)).backward()
        pipeline = Pipeline(model, batch, loss_fn=loss_of(model), schedule="1f1b", **QUICK)
        assert_close(pipeline.step(batch).loss, wanted)
        assert_close_gradients(pipeline, reference)

        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
        weight = model[0].weight
        with pytest.raises(ExecutorError, match="look the weight up on its module"):
            Pipeline(model, Batch(x, target=y), loss_fn=lambda o, t: mse(o @ weight, t), **QUICK)


@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
def test_glue_may_replace_a_buffer(schedule):
    def glue(self, x):
        x = self.first(x)
        self.seen = 0.5 * self.seen + x.detach().mean()
        return self.last(self.blocks[1](self.blocks[0](x)))

    @on_ranks(2)
    def _(rank):
        model, (x, y) = Stack(glue, count=2), data(8)
        model.register_buffer("seen", torch.zeros(()))
        reference = copy.deepcopy(model)
        split = [(0, 2, True), (2, 4)] if schedule == "1f1b" else None
        options = QUICK | {"schedule": schedule, "split": split}
        pipeline = Pipeline(model, Batch(x, target=y), loss_fn=mse, **options)
        for _ in range(2):
            pipeline.step(Batch(x, target=y))
            for part in x.chunk(4):
                reference(part)
        assert_close(dict(pipeline.named_buffers()), {} if rank else {"seen": reference.seen})


@pytest.mark.parametrize("late", ["written", "read"])
def test_an_attribute_that_comes_into_use_later_fails_the_step(late):
    class Late(nn.Linear):
        noted = 0

        def forward(self, x):
            y = super().forward(x)
            if is_on or late == "read":
                self.noted = y.square()
            return y

    is_on = []

    @on_ranks(2)
    def _(rank):
        model = Stack(
            lambda s, x: (by_attribute if is_on else residual)(s, x), lambda: linear(Late)
        )
        x, y = data(8)
        options = QUICK | {"split": [(0, 3), (3, 6)]}
        pipeline = Pipeline(model, Batch(x, target=y), loss_fn=mse, **options)
        is_on.append(True)
        with pytest.raises(ExecutorError, match=r"attribute 'noted'|did not use for the example"):
            pipeline.step(Batch(x, target=y))


def test_a_weight_that_the_batchs_size_scales_is_refused():
    class Scaled(nn.Linear):
        def forward(self, x):
            scaled = self.weight * self.count(x) ** -0.5
            # Only the gradient shows it.
            return x @ ((self.weight - scaled).detach() + scaled)

    @on_ranks(2)
    def _(rank):
        def start(count, **options):
            Scaled.count = staticmethod(count)
            model = nn.Sequential(Scaled(WIDTH, WIDTH), Scaled(WIDTH, WIDTH))
            return Pipeline(model, Batch(x, target=y), loss_fn=mse, **QUICK, **options)

        x, y = data(8)
        start(lambda x: x[0].numel())
        start(torch.numel, check_rows=False)
        with pytest.raises(ExecutorError, match=r"mul in .*Scaled.* changes with their number"):
            start(torch.numel)


class Mixing(nn.Linear):
    mix = staticmethod(lambda x: x)

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.mix(super().forward(x))


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize(
    "mix", [lambda x: x + torch.arange(len(x))[:, None], lambda x: x / len(x), lambda x: x * x[0]]
)
def test_rows_that_depend_on_their_place_or_their_number_are_refused(mix, rows):
    @on_ranks(2)
    def _(rank):
        model = nn.Sequential(Mixing(), Mixing(), Mixing())
        model[1].mix = mix
        x, y = data(rows * QUICK["microbatches"])
        Pipeline(copy.deepcopy(model), Batch(x, target=y), loss_fn=mse, check_rows=False, **QUICK)
        with pytest.raises(ExecutorError, match="together than apart, between 1 and 2"):
            Pipeline(model, Batch(x, target=y), loss_fn=mse, **QUICK)


def test_building_leaves_a_blocks_counter_as_it_was():
    @on_ranks(2)
    def _(rank):
        model, (x, y) = nn.Sequential(Mixing(), Mixing()), data(8)
        # Noise is no sign of rows that act on each other.
        model[0].mix = lambda x: x + torch.randn_like(x)
        Pipeline(model, Batch(x, target=y), loss_fn=mse, **QUICK)
        assert [each.calls for each in model] == [0, 0]


def test_time_first_is_refused():
    @on_ranks(2)
    def _(rank):
        def make(first):
            layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, 0, batch_first=first)
            return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

        x, y = data(8, 2)
        Pipeline(make(True), Batch(x, target=y), loss_fn=mse, **QUICK)
        with pytest.raises(ExecutorError, match=r"between layers\.0 and layers\.1"):
            Pipeline(make(False), Batch(x, target=y), loss_fn=mse, **QUICK)
