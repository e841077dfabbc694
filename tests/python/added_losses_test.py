"""A loss that a stage adds with no `reduction` must be a mean over the rows."""

import copy

import pytest
import torch
from loss_terms_test import by_hand, labelled, of_tags, of_words, z_loss
from pipeloom import Batch, Executor, ExecutorError, add_loss
from ranks import assert_same_gradients, linear, on_ranks
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

TASKS = "101100000011", "554321542111"
MEANS = {
    "a z-loss": lambda o, w, t: z_loss(o),
    "a masked error over all rows": lambda o, w, t: (o[..., 0].square() * (w >= 0)).mean(),
    "each row's mean": lambda o, w, t: ((o[..., 0] * (w >= 0)).sum(1) / (w >= 0).sum(1)).mean(),
    "one of PyTorch's": lambda o, w, t: functional.mse_loss(o, o.detach().tanh()),
}
OTHERS = {
    "a sum": lambda o, w, t: o.square().sum(),
    "a cross entropy": lambda o, w, t: of_words(o, w) + of_tags(o, t),
    "a masked mean": lambda o, w, t: by_hand(o, t),
    "a mean of what is picked": lambda o, w, t: o[w >= 0].square().mean(),
    "a mean over a mask's": lambda o, w, t: (
        (o[..., 0] * (w >= 0)).mean() / (w >= 0).double().mean()
    ),
    "a gated mean": lambda o, w, t: z_loss(o) * t.ge(0).any(),
    "a guarded mean": lambda o, w, t: z_loss(o) if t.ge(0).any() else o.mean() * 0,
}


class Adding(nn.Module):
    def __init__(self, term, head=nn.Identity):
        super().__init__()
        self.layer, self.head, self.term, self.is_whole = linear(), head(), term, False

    def forward(self, x, labels, tags):
        output = self.layer(x)
        added = self.term(output, labels, tags)
        own = self.head(output).abs().mean()
        if self.is_whole:
            return own + added
        add_loss(added)
        return own


def start(model):
    return Executor("gpipe:p=1,m=3", model, lambda own, _: own)


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_is_right_beside_a_loss_that_the_stage_computes(name):
    @on_ranks(1)
    def _(rank):
        reference = copy.deepcopy(model := Adding(MEANS[name]))
        reference.is_whole = True
        executor, (x, (words, tags)) = start(model), labelled(*TASKS)
        (wanted := reference(x, words, tags)).backward()
        for call in executor.evaluate, executor.step:
            assert_close(call(Batch(x, labels=words, tags=tags)).loss, wanted)
        assert_same_gradients([model], [reference], [0])


@pytest.mark.parametrize("call", ["step", "evaluate"])
@pytest.mark.parametrize("name", OTHERS)
def test_any_other_is_refused_in_an_evaluation_too(name, call):
    @on_ranks(1)
    def _(rank):
        executor, (x, (words, tags)) = start(Adding(OTHERS[name])), labelled(*TASKS)
        with pytest.raises(ExecutorError, match="Give add_loss its `reduction`"):
            getattr(executor, call)(Batch(x, labels=words, tags=tags))


def test_a_routers_balance_loss_may_count_its_tokens():
    def balance(output, words, tags):
        scores = output.flatten(0, 1).softmax(-1)
        counts = functional.one_hot(scores.argmax(-1), scores.size(1)).sum(0)
        return (scores.mean(0) * counts / counts.sum()).sum()

    @on_ranks(1)
    def _(rank):
        reference = copy.deepcopy(model := Adding(balance, linear))
        reference.is_whole = True
        executor, (x, targets) = start(model), labelled(*TASKS)
        parts = zip(*(each.chunk(3) for each in (x, *targets)), strict=True)
        wanted = torch.stack([reference(*each) for each in parts]).mean()
        for call in executor.evaluate, executor.step:
            assert_close(call(Batch(x, labels=targets[0], tags=targets[1])).loss, wanted)
