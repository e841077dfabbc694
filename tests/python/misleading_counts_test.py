"""Losses whose operators or first counts suggest other weights than they have."""

import copy

import pytest
import torch
from loss_terms_test import labelled, of_tags, of_words, start
from ranks import assert_same_gradients, on_ranks
from torch.nn import functional
from torch.testing import assert_close


def by_image(output, words, tags):
    """As RetinaNet's does."""
    terms = [
        functional.cross_entropy(scores, own, reduction="sum") / max(1, (own >= 0).sum())
        for scores, own in zip(output, words, strict=True)
    ]
    return sum(terms) / len(terms)


def by_utterance(output, words, tags):
    """One row's looks like a sum."""
    return of_words(output, words, reduction="sum") / len(output)


@pytest.mark.parametrize("loss", [by_image, by_utterance])
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("microbatches", [2, 6])
def test_it_is_weighed_by_the_rows(microbatches, replicas, loss):
    @on_ranks(replicas)
    def _(rank):
        model, executor, batch_of = start(
            loss, False, rank, replicas, f"gpipe:p=1,m={microbatches}", constant=False
        )
        reference = copy.deepcopy(model)
        for lengths in "554322124355", "5" * 12, "000111543210":
            x, targets = labelled("1" * 12, lengths)
            (wanted := reference(x, *targets)).backward()
            assert_close(executor.step(batch_of(x, targets)).loss, wanted)
            assert_close(executor.evaluate(batch_of(x, targets)).loss, wanted)
        assert_same_gradients([model], [reference], [0])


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


@pytest.mark.parametrize("first", ["step", "evaluate"])
def test_a_sum_over_a_stack_of_means_is_a_mean(first):
    """As RAFT's is, over its iterations."""

    def loss(output, words, tags):
        errors = torch.stack([output * 0.5, output]).abs().mean((1, 2, 3))
        return (errors * errors.new_tensor([0.8, 1])).sum()

    @on_ranks(1)
    def _(rank):
        model, executor, batch_of = start(loss, False, constant=False)
        x, targets = labelled("1" * 12, "5" * 12)
        for call in first, "step", "evaluate":
            assert_close(getattr(executor, call)(batch_of(x, targets)).loss, model(x, *targets))


def test_a_look_up_in_an_attention_mask_picks_no_rows():
    def loss(output, words, tags):
        is_word = words >= 0
        if not is_word.all():
            is_word = is_word[torch.arange(len(words))[:, None], torch.arange(words.size(1))]
        return (output * is_word[..., None])[:, 0].square().mean()

    @on_ranks(1)
    def _(rank):
        model, executor, batch_of = start(loss, True, rank, 1)
        reference, (x, targets) = copy.deepcopy(model), labelled("1" * 12, "554321542111")
        (wanted := reference(x, *targets)).backward()
        assert_close(executor.step(batch_of(x, targets)).loss, wanted)
        assert_same_gradients([model], [reference], [0])
