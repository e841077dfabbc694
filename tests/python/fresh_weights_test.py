"""First values for a model that was built on the meta device."""

import pytest
import torch
from pipeloom import ExecutorError, Pipeline
from ranks import WIDTH, data, mse, on_ranks
from torch import nn
from whole_models import QUICK


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))
        self.blocks[2].weight = self.blocks[0].weight
        self.apply(self._init_weights)

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=0.1)

    def forward(self, x, y):
        return mse(self.blocks(x), y)


class ZeroedOnce(Plain):
    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.blocks[3].weight)


class Zeroed(Plain):
    def __init__(self):
        super().__init__()
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.zeros_(self.blocks[3].weight)


class ZeroedByData(Plain):
    def __init__(self):
        super().__init__()
        self.blocks[3].weight.data.zero_()


def zero_linear(module):
    if isinstance(module, nn.Linear):
        module.weight.data.zero_()


class ZeroedByAHelper(Plain):
    def __init__(self):
        super().__init__()
        self.start()

    def start(self):
        self.apply(zero_linear)


class ResetByData(Zeroed):
    def reset_parameters(self):
        self.blocks[3].weight.data.zero_()


def last_weight(kind, **options):
    with torch.device("meta"):
        model = kind()
    x, y = data(8)
    Pipeline(model, {"x": x, "y": y}, schedule="1f1b", **QUICK, **options)
    return model.blocks[3].weight


def test_what_only_a_constructor_has_written_is_not_lost_unasked():
    @on_ranks(2)
    def _(rank):
        with pytest.raises(ExecutorError, match=r"blocks\.3\.weight .* such as a constructor"):
            last_weight(ZeroedOnce)
        unzeroed = [last_weight(ZeroedOnce, weights=False), last_weight(Plain)]
        zeroed = last_weight(Zeroed)
        assert rank == 0 or (all(each.all() for each in unzeroed) and not zeroed.any())


@pytest.mark.parametrize("kind", [ZeroedByData, ZeroedByAHelper])
def test_nor_is_what_it_has_written_through_data(kind):
    @on_ranks(2)
    def _(rank):
        with pytest.raises(ExecutorError, match="such as a constructor"):
            last_weight(kind)
        zeroed = last_weight(ResetByData)
        assert rank == 0 or not zeroed.any()
