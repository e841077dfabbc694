"""A trainer's own code in the backward must give for microbatches what it would for the batch."""

import copy
import math

import pytest
import torch
from pipeloom import Stage
from ranks import WIDTH, assert_same_gradients, chain, data, linear, mse, twins
from torch import nn
from trainers import each_way

TIME = 3


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.inner = function, linear()

    def forward(self, x):
        return self.function(self, self.inner(x))


def hooked(x, hook):
    x.register_hook(hook)
    return x


def check_a_step(way, function, recompute=False):
    parts = twins(way.size, lambda: Layer(function))[0]
    reference, (x, y) = copy.deepcopy(parts), data(4, TIME)
    way.start([Stage(each, recompute=recompute) for each in parts]).step(x, target=y)
    mse(chain(reference, x), y).backward()
    assert_same_gradients(parts, reference, way.mine)


class Scale(torch.autograd.Function):
    """Multiplies by a weight. `bend` is given the input's gradient, and `reduce` the weight's."""

    @staticmethod
    def forward(ctx, x, weight, bend, reduce=lambda each: each.sum((0, 1))):
        ctx.bend, ctx.reduce = bend, reduce
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return ctx.bend(gradient * weight, x), ctx.reduce(gradient * x), None, None


def through_a_module(bend):
    module = nn.Identity()
    module.register_full_backward_hook(lambda _, given, __: (bend(given[0], given[0]),))
    return lambda self, x: module(x)


def in_chunks(gradient):
    total = gradient.new_zeros(WIDTH)
    for chunk in gradient.unbind(1):
        total += chunk.sum(0)
    return 0.01 * total


PLACES = {
    "a function": lambda bend: lambda self, x: Scale.apply(x, self.inner.bias, bend, in_chunks),
    "a hook": lambda bend: lambda self, x: hooked(x, lambda g: bend(g, x.detach())).tanh(),
    "a module's hook": through_a_module,
}
BENDS = {
    "linalg_vector_norm": lambda g, x: g / g.norm(),
    "mean": lambda g, x: g * (x > 0).double().mean((0, 1)),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("name", "recompute"), [("linalg_vector_norm", False), ("mean", True)])
def test_rows_that_meet_in_the_backward_are_refused(place, name, recompute):
    def of_each_row(g, x):
        return g.clamp(-1e-3, 1e-3) / (1 + g.norm(dim=-1, keepdim=True))

    @each_way(interfaces=["executor"])
    def _(way):
        check_a_step(way, PLACES[place](of_each_row), recompute)
        with way.refuses(f"in the backward, {name} in"):
            check_a_step(way, PLACES[place](BENDS[name]), recompute)


class Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, bend):
        ctx.bend = bend
        ctx.save_for_backward(weight)
        return weight.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.bend(gradient, *ctx.saved_tensors), None


def after_the_sum(bend):
    def function(self, x):
        weight = self.inner.bias
        return Scale.apply(x, weight, lambda g, _: g, lambda g: bend(g.sum((0, 1)), weight))

    return function


OF_WEIGHTS = {
    "a function": lambda bend: lambda self, x: x * Through.apply(self.inner.bias, bend),
    "a hook": lambda bend: (
        lambda self, x: x * hooked(self.inner.bias.exp(), lambda g: bend(g, self.inner.bias))
    ),
    "a fused layer": after_the_sum,
}
CURVES = {"clamp": lambda g, w: g.clamp(-1e-3, 1e-3), "add": lambda g, w: g + 1e-3 * w}


@pytest.mark.parametrize("place", OF_WEIGHTS)
@pytest.mark.parametrize("name", CURVES)
def test_a_backward_must_be_linear_in_a_weights_gradient(place, name):
    @each_way(interfaces=["executor"])
    def _(way):
        check_a_step(way, OF_WEIGHTS[place](lambda g, w: 0.3 * g * (w.abs() < 0.2)))
        with way.refuses(f"passes a weight's gradient through {name}"):
            check_a_step(way, OF_WEIGHTS[place](CURVES[name]))


def test_a_backward_that_divides_a_weights_gradient_by_the_root_of_a_count_is_refused():
    def dividing(count):
        def reduce(g):
            return g.sum((0, 1)) / math.sqrt(7 * count(g))

        return lambda self, x: Scale.apply(x, self.inner.bias, lambda g, _: g, reduce)

    @each_way(interfaces=["executor"])
    def _(way):
        check_a_step(way, dividing(lambda g: g.size(-1)))
        with way.refuses("div takes a factor from their number"):
            check_a_step(way, dividing(torch.numel))


def test_an_activations_gradient_may_be_clipped_only_without_replicas():
    def clipped(self, x):
        return hooked(x, lambda gradient: gradient.clamp(-1e-3, 1e-3))

    @each_way(interfaces=["executor"])
    def _(way):
        check_a_step(way, clipped)

    @each_way(4, interfaces=["executor"])
    def _(way):
        parts, (x, y) = twins(way.size, lambda: Layer(clipped))[0], data(4, TIME)
        with way.refuses("as many times too large as there are replicas|(?i:connection)"):
            way.start(parts, data_parallel=way.replicas).step(x, target=y)
