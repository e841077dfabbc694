"""A statistic of the rows that Python reads, and brings back as a number."""

import math

import pytest
import torch
from pipeloom import Batch, Executor, ExecutorError
from ranks import (
    WIDTH,
    assert_same_gradients,
    data,
    device,
    everywhere,
    mse,
    on_ranks,
    transport,
    twins,
)
from torch import nn

SCALES = {
    "an inverse": lambda x: 1 / x.std().item(),
    "a quantiser's": lambda x: 127 / (x.abs().max().item() + 1e-8),
    "a root": lambda x: 1 / math.sqrt(x.var().item() + 1e-5),
    "a logarithm": lambda x: -math.log(x.std().item()),
}


class Calibrated(nn.Linear):
    """Its first data sets it up."""

    def __init__(self, scale_of, into):
        super().__init__(WIDTH, WIDTH, device=device())
        self.gain = nn.Parameter(torch.ones((), device=device()))
        self.scale_of, self.into, self.scale, self.is_new = scale_of, into, 1.0, True

    def forward(self, x):
        if self.is_new:
            self.is_new, scale = False, self.scale_of(x)
            if self.into == "a weight":
                self.gain.data.fill_(scale)
            else:
                setattr(self, self.into, scale)
        return super().forward(x * self.scale * self.gain) / math.sqrt(WIDTH)


@pytest.mark.parametrize("into", ["scale", "a weight"])
@pytest.mark.parametrize("name", SCALES)
def test_a_layer_that_starts_from_it_is_refused(name, into):
    @on_ranks(1)
    def _(rank):
        (x, y), stage = data(8), Calibrated(SCALES[name], into)
        with pytest.raises(ExecutorError, match="it comes back as a number"):
            Executor("gpipe:p=1,m=4", stage, mse).step(Batch(x, target=y))


@everywhere
def test_it_may_go_to_a_log(on):
    @on_ranks(1, on)
    def _(rank):
        parts, reference = twins(1, lambda: Calibrated(SCALES["a root"], "log"))
        x, y = data(8)
        Executor("gpipe:p=1,m=4", parts, mse, transport=transport()).step(Batch(x, target=y))
        mse(reference[0](x), y).backward()
        assert_same_gradients(parts, reference, [0])
