"""Stages that start a gradient by themselves, in a custom function or with backward()."""

import pytest
import torch
from pipeloom import Stage, stage_context
from ranks import assert_same_gradients, chain, data, mse, twins
from trainers import each_way


class Injecting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, balance):
        return hidden.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_ones(())


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("stage", [0, -1])
def test_a_made_up_gradient_is_refused_unless_its_weight_is_one(stage, recompute):
    @each_way()
    def _(way):
        parts, reference = twins(way.size)
        for model in parts, reference:
            model[stage][0].register_forward_hook(
                lambda _, __, hidden: Injecting.apply(hidden, 0.1 * hidden.square().mean())
            )
        stages, (x, y) = [Stage(part, recompute=recompute) for part in parts], data(8)
        if way.interface == "pipelining":
            mse(chain(reference, x), y).backward()
            way.start(stages).step(x, target=y)
            assert_same_gradients(parts, reference, way.mine)
        with way.refuses("InjectingBackward takes a loss beside a tensor"):
            way.start_on_whole_batch(stages).step(x, target=y)


def test_a_made_up_gradient_that_starts_later_is_refused():
    @each_way()
    def _(way):
        parts, (x, y) = twins(way.size)[0], data(8)
        trainer = way.start_on_whole_batch(parts).step(x, target=y)
        parts[-1][0].register_forward_hook(
            lambda _, __, hidden: Injecting.apply(hidden, hidden.square().mean())
        )
        with pytest.raises(Exception, match="InjectingBackward takes a loss"):
            trainer.step(x, target=y)


def injecting(weight):
    return lambda _, __, hidden: Injecting.apply(hidden, weight() * hidden.square().mean())


def asked():
    return stage_context().loss_weight


@pytest.mark.parametrize("reader", ["the other stages", "the loss"])
def test_a_weight_that_is_read_elsewhere_does_not_weigh_a_made_up_gradient(reader):
    @each_way(interfaces=["executor"])
    def _(way):
        parts, (x, y) = twins(way.size)[0], data(8)
        parts[-1][0].register_forward_hook(injecting(lambda: 1))
        for part in parts[:-1] if reader == "the other stages" else []:
            part[0].register_forward_hook(injecting(asked))
        loss = (lambda o, t: (asked(), mse(o, t))[1]) if reader == "the loss" else mse
        with way.refuses("its stage has not asked for this microbatch's weight"):
            way.start(parts, loss).step(x, target=y)


def test_a_weight_that_is_read_once_holds_only_while_it_stays_the_same():
    @each_way(interfaces=["executor"])
    def _(way):
        (parts, reference), kept = twins(way.size), {}

        def once():
            if not kept:
                kept["weight"] = asked()
            return kept["weight"]

        parts[0][0].register_forward_hook(injecting(once))
        reference[0][0].register_forward_hook(injecting(lambda: 1))
        x, y = data(8)
        mse(chain(reference, x), y).backward()
        trainer = way.start(parts, check_rows=False).step(x, target=y)
        assert_same_gradients(parts, reference, way.mine)
        with way.refuses("InjectingBackward takes a loss beside a tensor"):
            trainer.step(x, target=y, options={"loss_scale": 8})
            trainer.step(x, target=y)


class Asking(Injecting):
    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient.new_full((), asked())


@pytest.mark.parametrize("stage", [0, -1])
def test_a_function_may_ask_for_its_weight_in_the_backward(stage):
    @each_way(interfaces=["executor"])
    def _(way):
        (parts, reference), (x, y) = twins(way.size), data(10)
        parts[stage][0].register_forward_hook(lambda _, __, h: Asking.apply(h, h.square().mean()))
        reference[stage][0].register_forward_hook(injecting(lambda: 1))
        mse(chain(reference, x), y).backward()
        way.start(parts).step(x, target=y)
        assert_same_gradients(parts, reference, way.mine)


@pytest.mark.parametrize("into", ["weights", "inputs alone"])
def test_a_backward_in_a_stages_forward_must_be_weighed_and_run_once(into):
    def with_backward(model, weight):
        def hook(_, inputs, hidden):
            term = hidden if into == "weights" else inputs[0]
            (weight() * term.square().mean()).backward(retain_graph=True)

        return model[1][0].register_forward_hook(hook)

    @each_way(interfaces=["executor"])
    def _(way):
        (parts, reference), (x, y) = twins(way.size), data(10)
        with_backward(reference, lambda: 1)
        mse(chain(reference, x), y).backward()
        with with_backward(parts, asked):
            way.start(parts).step(x, target=y)
            assert_same_gradients(parts, reference, way.mine)
            with way.refuses("which its recomputation would add again"):
                way.start([Stage(part, recompute=True) for part in parts]).step(x, target=y)
        way = way.again()
        with with_backward(parts, lambda: 1), way.refuses("runs a backward of its own, and has"):
            way.start(parts).step(x, target=y)
