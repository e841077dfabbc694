"""Tensors that train, though the model has not registered them."""

import copy

import pytest
import torch
from pipeloom import ExecutorError, Pipeline
from ranks import WIDTH, assert_close_gradients, data, linear, mse, on_ranks
from torch import nn
from torch.testing import assert_close
from whole_models import QUICK


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = linear()

    def forward(self, x, mix=1):
        return self.layer(x) * mix


class Search(nn.Module):
    def __init__(self, pass_cell, scale=lambda self: 1):
        super().__init__()
        self.cells, self.ways = nn.ModuleList(Cell() for _ in range(4)), (pass_cell, scale)
        self.alphas, self.helpers = torch.zeros(WIDTH, requires_grad=True), [linear()]

    def forward(self, x, y):
        for cell in self.cells:
            x = self.ways[0](self, cell, x)
        return mse(x * self.ways[1](self), y)


def build(model, batch):
    return Pipeline(model, batch, schedule="1f1b", **QUICK)


@pytest.mark.parametrize(
    "pass_cell",
    [
        lambda self, cell, x: cell(x, self.alphas.softmax(0)),
        lambda self, cell, x: cell(x, self.alphas),
        lambda self, cell, x: cell(x) * self.alphas[0].exp(),
        lambda self, cell, x: self.helpers[0](cell(x)),
    ],
)
def test_one_that_several_layers_use_is_refused(pass_cell):
    @on_ranks(2)
    def _(rank):
        with pytest.raises(ExecutorError, match="needs a gradient and is no parameter"):
            build(Search(pass_cell), dict(zip("xy", data(8), strict=True)))


@pytest.mark.parametrize(
    "pass_cell",
    [
        lambda self, cell, x: cell(x),
        lambda self, cell, x: cell(x, self.alphas.detach().exp()),
        lambda self, cell, x: cell(x, torch.ones(WIDTH, requires_grad=True)),
    ],
)
def test_one_whose_gradient_comes_from_one_layer_gets_it(pass_cell):
    @on_ranks(2)
    def _(rank):
        reference = copy.deepcopy(model := Search(pass_cell, lambda self: self.alphas.exp()))
        batch = dict(zip("xy", data(8), strict=True))
        (pipeline := build(model, batch)).step(batch)
        reference(**batch).backward()
        assert_close_gradients(pipeline, reference)
        assert_close(model.alphas.grad, reference.alphas.grad if rank else None)
