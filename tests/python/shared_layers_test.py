"""A layer that starts as constants, and that the model has handed to several blocks."""

import copy

import pytest
from pipeloom import Stage
from ranks import WIDTH, assert_same_gradients, chain, data, linear, mse
from torch import nn
from trainers import each_way

LAYERS = {"PReLU": nn.PReLU, "LayerNorm": lambda: nn.LayerNorm(WIDTH)}


def check_a_step(way, parts, stages):
    reference, (x, y) = copy.deepcopy(parts), data(8)
    way.start(stages).step(x, target=y)
    mse(chain(reference, x), y).backward()
    assert_same_gradients(parts, reference, way.mine)


@pytest.mark.parametrize("name", LAYERS)
def test_it_is_refused_unless_it_is_tied(name):
    @each_way()
    def _(way):
        layer = LAYERS[name]()
        parts = [nn.Sequential(linear(), layer) for _ in range(way.size)]
        tied = dict(layer.named_parameters())
        check_a_step(way, parts, [Stage(each, tied=tied) for each in parts])
        with way.refuses("list both in `tied`"):
            check_a_step(way, parts, parts)


@pytest.mark.parametrize("name", LAYERS)
def test_equal_layers_are_not_though_other_wrappers_hold_them_too(name):
    @each_way()
    def _(way):
        model = nn.Sequential(*(m for _ in range(way.size) for m in (linear(), LAYERS[name]())))
        parts, wrapped_again = (
            [nn.Sequential(*model[2 * index : 2 * index + 2]) for index in range(way.size)]
            for _ in range(2)
        )
        check_a_step(way, parts, wrapped_again)
