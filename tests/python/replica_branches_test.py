"""A loss of one term that goes by its data alike in all of a replica's microbatches."""

import copy

import pytest
import torch
from loss_terms_test import BOTH, UNLIKE, by_hand, labelled, of_tags, of_words, start, z_loss
from pipeloom import ExecutorError
from ranks import assert_same_gradients, on_ranks
from torch.testing import assert_close

# The second replica has no tags.
UNTAGGED = UNLIKE["some both"]
WRONG = {
    "a sum times 0": lambda o, w, t: z_loss(o) if t.ge(0).any() else o.sum() * 0,
    "a mean times 0": lambda o, w, t: z_loss(o) if t.ge(0).sum() > 0 else o.mean() * 0,
    "a constant": lambda o, w, t: (
        of_words(o, w) if t.ge(0).any().item() else torch.zeros((), requires_grad=True)
    ),
    "a count": lambda o, w, t: z_loss(o) if t.ge(0).sum().item() else o.sum() * 0,
    "a length": lambda o, w, t: z_loss(o) if len(t[t >= 0]) else o.sum() * 0,
    "another factor": lambda o, w, t: z_loss(o) * (2 if t.ge(0).any() else 3),
    "a gate": lambda o, w, t: z_loss(o) * t.ge(0).any(),
    "a choice": lambda o, w, t: torch.where(t.ge(0).sum() > 0, z_loss(o), 0),
}
RIGHT = {
    "its own labels": lambda o, w, t: of_tags(o, t) if t.ge(0).any() else o.sum() * 0,
    "its own mask": lambda o, w, t: by_hand(o, t) if t.ge(0).any() else o.sum() * 0,
    "what it picks": lambda o, w, t: o[t >= 0].square().mean() if t.ge(0).any() else o.sum() * 0,
    "its own gate": lambda o, w, t: by_hand(o, t) * t.ge(0).any(),
    "a sum": lambda o, w, t: o[t >= 0].square().sum() if t.ge(0).any() else o.sum() * 0,
    "a log": lambda o, w, t: (bool(t.ge(0).any()), z_loss(o))[1],
}


@pytest.mark.parametrize("call", ["step", "evaluate"])
@pytest.mark.parametrize(("in_stage", "steps"), [(False, 0), (False, 1), (True, 1)])
@pytest.mark.parametrize("name", WRONG)
def test_one_that_the_whole_batch_would_not_take_is_refused(name, in_stage, steps, call):
    @on_ranks(2)
    def _(rank):
        _, executor, batch_of = start(WRONG[name], in_stage, rank, 2)
        with pytest.raises(ExecutorError, match="Set `reduction`"):
            for _ in range(steps):
                executor.step(batch_of(*labelled(*BOTH)))
            getattr(executor, call)(batch_of(*labelled(*UNTAGGED)))


def test_so_is_one_in_an_earlier_step_of_an_accumulation():
    @on_ranks(2)
    def _(rank):
        _, executor, batch_of = start(WRONG["a sum times 0"], False, rank, 2)
        executor.step(batch_of(*labelled(*BOTH)))
        executor.step(batch_of(*labelled(*UNTAGGED)), reduce_gradients=False)
        with pytest.raises(ExecutorError, match="other replicas take another path"):
            executor.step(batch_of(*labelled(*BOTH)))


@pytest.mark.parametrize(("in_stage", "replicas"), [(False, 1), (True, 1), (False, 2)])
def test_so_is_a_sum_that_stands_aside_by_another_mask(in_stage, replicas):
    def loss(output, words, tags):
        return output.square().sum() if tags.ge(0).any() else output.sum() * 0

    @on_ranks(replicas)
    def _(rank):
        _, executor, batch_of = start(loss, in_stage, rank, replicas)
        with pytest.raises(ExecutorError, match="Set `reduction`"):
            executor.step(batch_of(*labelled(*UNTAGGED)))


@pytest.mark.parametrize("first", ["111111111111", "000111000111"])
@pytest.mark.parametrize("in_stage", [False, True])
def test_labels_that_are_not_the_first_target_are_counted_as_they_are(in_stage, first):
    """At first there are as many tags as words."""

    @on_ranks(1)
    def _(rank):
        model, executor, batch_of = start(lambda o, w, t: of_tags(o, t), in_stage)
        reference = copy.deepcopy(model)
        for tasks in (first, first), ("000001110111", "000000555555"):
            x, targets = labelled(*tasks)
            (wanted := reference(x, *targets)).backward()
            assert_close(executor.step(batch_of(x, targets)).loss, wanted)
        assert_same_gradients([model], [reference], [0])


@pytest.mark.parametrize("name", RIGHT)
def test_a_replica_may_have_nothing_to_count(name):
    @on_ranks(2)
    def _(rank):
        model, executor, batch_of = start(RIGHT[name], False, rank, 2)
        reference = copy.deepcopy(model)
        for tasks in BOTH, UNTAGGED, ("000111111111", BOTH[1]):
            x, targets = labelled(*tasks)
            (wanted := reference(x, *targets)).backward()
            assert_close(executor.step(batch_of(x, targets)).loss, wanted)
            assert_close(executor.evaluate(batch_of(x, targets)).loss, wanted)
        assert_same_gradients([model], [reference], [0])


OWN = ["its own labels", "its own mask", "what it picks"]


@pytest.mark.parametrize("tags", ["000111111111", "111111000111", "000101000111"])
@pytest.mark.parametrize("name", OWN)
def test_the_very_first_microbatch_may_stand_aside(name, tags):
    @on_ranks(2)
    def _(rank):
        model, executor, batch_of = start(RIGHT[name], False, rank, 2)
        reference, (x, targets) = copy.deepcopy(model), labelled(tags, BOTH[1])
        (wanted := reference(x, *targets)).backward()
        assert_close(executor.step(batch_of(x, targets)).loss, wanted)
        assert_same_gradients([model], [reference], [0])


@pytest.mark.parametrize("call", ["step", "evaluate"])
@pytest.mark.parametrize("name", OWN)
def test_a_replica_that_has_never_shown_its_mask_is_refused(name, call):
    @on_ranks(2)
    def _(rank):
        _, executor, batch_of = start(RIGHT[name], False, rank, 2)
        with pytest.raises(ExecutorError, match="take another path|0 or empty in all"):
            getattr(executor, call)(batch_of(*labelled(*UNTAGGED)))
