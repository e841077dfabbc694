"""A loss that gathers terms from the model's modules, of which a rank runs only some."""

import pytest
from ranks import assert_same_gradients, chain, data, linear, mse, twins
from torch import nn
from trainers import each_way


class Keeping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = linear()

    def forward(self, x):
        y = self.layer(x)
        self.term = y.square().mean()
        return y


def terms_of(model):
    return sum(each.term for each in model.modules() if getattr(each, "term", None) is not None)


def penalty_on(model):
    return sum(each.abs().sum() for each in model.parameters())


def test_one_that_looks_in_the_whole_model_is_refused():
    @each_way()
    def _(way):
        model, (x, y) = nn.ModuleList(twins(way.size, Keeping)[0]), data(8)
        with way.refuses("reads Keeping.term, which a forward sets"):
            way.start(model, lambda o, t: mse(o, t) + terms_of(model)).step(x, target=y)
        assert {type(each) for each in model} == {Keeping}


@pytest.mark.parametrize("gather", [terms_of, penalty_on])
def test_one_that_goes_over_each_ranks_own_modules_is_refused(gather):
    @each_way()
    def _(way):
        parts, (x, y) = twins(way.size, Keeping)[0], data(8)
        own = nn.ModuleList(parts[index] for index in way.mine)
        with way.refuses("goes over this rank's .* but runs only on the last stage's rank"):
            way.start(parts, lambda o, t: mse(o, t) + gather(own)).step(x, target=y)


@pytest.mark.parametrize("gather", [terms_of, penalty_on])
def test_one_that_keeps_to_the_last_stage_is_right(gather):
    @each_way()
    def _(way):
        (parts, reference), (x, y) = twins(way.size, Keeping), data(8)
        trainer = way.start(parts, lambda o, t: mse(o, t) + gather(parts[-1]), reduction="mean")
        trainer.step(x, target=y)
        (mse(chain(reference, x), y) + gather(reference[-1])).backward()
        assert_same_gradients(parts, reference, way.mine)
