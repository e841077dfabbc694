"""Counts of calls that take effect only after a warm-up, and those that never do."""

import contextlib
import copy

import pipeloom
import pytest
import torch
from pipeloom import Batch, Executor, ExecutorError, Pipeline
from ranks import assert_same_gradients, block, chain, data, device, linear, mse, on_ranks, twins
from torch import nn
from trainers import each_way
from whole_models import QUICK

WARM_UP = 50_000


class Counting(nn.Module):
    def __init__(self, use, in_buffer=False):
        super().__init__()
        self.first, self.second, self.use = linear(), linear(), use
        if in_buffer:
            self.register_buffer("calls", torch.zeros(1, dtype=torch.long, device=device()))
        else:
            self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.second(self.use(self.first, x, int(self.calls)))


def thaw(layer, x, calls):
    with torch.set_grad_enabled(calls > WARM_UP and torch.is_grad_enabled()):
        return layer(x)


def ramp_gradient(layer, x, calls):
    factor = 0.1 if calls < WARM_UP else 1.0
    if (y := layer(x)).requires_grad:
        y.register_hook(lambda gradient: gradient * factor)
    return y


LATE = {
    "a switch": lambda layer, x, calls: layer(x) if calls > WARM_UP else layer(x).tanh(),
    "annealing": lambda layer, x, calls: layer(x) * 0.99 ** max(0, calls - WARM_UP),
    "behind dropout": lambda layer, x, calls: torch.dropout(layer(x), 0.5, True) * (calls > 99),
    "a thaw": thaw,
    "a gradient's factor": ramp_gradient,
}


@pytest.mark.parametrize("in_buffer", [False, True])
@pytest.mark.parametrize("name", LATE)
def test_a_stage_that_will_go_by_its_count_is_refused_in_the_first_step(name, in_buffer):
    @each_way(interfaces=["executor"])
    def _(way):
        parts, (x, y) = twins(way.size)[0], data(8)
        parts[1] = Counting(LATE[name], in_buffer)
        with way.refuses("goes by Counting.calls, now or after a warm-up"):
            way.start(parts).step(x, target=y)

    @on_ranks(2)
    def _(rank):
        model = nn.Sequential(block(), Counting(LATE[name], in_buffer), block())
        x, y = data(8)
        with pytest.raises(Exception, match=r"goes by Counting\.calls"):
            Pipeline(model, Batch(x, target=y), loss_fn=mse, **QUICK)
        assert model[1].calls == 0


@pytest.mark.parametrize("in_buffer", [False, True])
def test_a_count_that_only_goes_to_a_log_is_allowed_and_stays_right(in_buffer):
    def log(layer, x, calls):
        if calls % 2:
            print(calls, x.mean())
        return layer(x)

    @each_way(interfaces=["executor"])
    def _(way):
        (parts, reference), (x, y) = twins(way.size, lambda: Counting(log, in_buffer)), data(8)
        way.start(parts).step(x, target=y)
        mse(chain(reference, x), y).backward()
        assert_same_gradients(parts, reference, way.mine)
        assert [int(parts[index].calls) for index in way.mine] == [4] * len(way.mine)


class LateTerm(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.calls, self.factor, self.seen = 0, factor, []

    def forward(self, output, target):
        self.calls += 1
        self.seen.append(pipeloom.stage_context().microbatch)
        loss = mse(output, target)
        return loss + self.factor * output.abs().mean() if self.calls > WARM_UP else loss


@pytest.mark.parametrize("on", ["cpu", "sim"])
def test_so_it_is_with_a_loss(on):
    @on_ranks(1, on)
    def _(rank):
        part, (x, y) = block(), data(8)
        reference, loss = copy.deepcopy(part), LateTerm(0)
        Executor("gpipe:p=1,m=4", part, loss).step(Batch(x, target=y))
        mse(reference(x), y).backward()
        assert_same_gradients([part], [reference], [0])
        assert (loss.calls, loss.seen) == (4, [0, 1, 2, 3])
        with pytest.raises(ExecutorError, match=r"goes by LateTerm\.calls"):
            Executor("gpipe:p=1,m=4", part, LateTerm(0.5)).step(Batch(x, target=y))


def test_a_stage_that_appends_to_a_log_is_tried_and_the_log_stays_whole():
    @on_ranks(1)
    def _(rank):
        log, (x, y) = [], data(8)

        def step(use):
            part = Counting(lambda *args: log.append(args[2]) or use(*args))
            Executor("gpipe:p=1,m=4", part, mse).step(Batch(x, target=y))

        step(lambda layer, x, calls: layer(x))
        assert log == [1, 2, 3, 4]
        with pytest.raises(ExecutorError, match=r"goes by Counting\.calls"):
            step(thaw)


def test_so_is_one_whose_hook_keeps_activations_in_a_dict():
    @on_ranks(1)
    def _(rank):
        kept, (x, y) = {}, data(8)

        def step(use):
            part = Counting(use)
            part.register_forward_hook(lambda *args: kept.update(output=args[2]))
            Executor("gpipe:p=1,m=2", part, mse).step(Batch(x, target=y))

        step(lambda layer, x, calls: layer(x))
        assert len(kept["output"]) == 4
        with pytest.raises(ExecutorError, match=r"goes by Counting\.calls"):
            step(thaw)


def test_so_is_one_that_prints(tmp_path):
    @on_ranks(1)
    def _(rank):
        x, y = data(8)

        def step(use):
            part = Counting(lambda *args: print(args[2], flush=True) or use(*args))
            Executor("gpipe:p=1,m=4", part, mse).step(Batch(x, target=y))

        with (tmp_path / "out").open("w") as out, contextlib.redirect_stdout(out):
            step(lambda layer, x, calls: layer(x))
            assert (tmp_path / "out").read_text().split() == ["1", "2", "3", "4"]
            with pytest.raises(ExecutorError, match=r"goes by Counting\.calls"):
                step(thaw)
