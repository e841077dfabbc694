"""A mean over the rows whose graph suggests the labels."""

import copy

import pytest
from loss_terms_test import labelled, of_words, start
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
