"""What a loss does alike in all of a replica's microbatches, and otherwise on another replica."""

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
        # A stage's own product with a bool is refused whatever that is.
        for _ in range(0 if in_stage and name == "a gate" else steps):
            executor.step(batch_of(*labelled(*BOTH)))
        with pytest.raises(ExecutorError, match="Set `reduction`"):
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
        with pytest.raises(ExecutorError, match=r"take another path|0 or empty in all"):
            getattr(executor, call)(batch_of(*labelled(*UNTAGGED)))


@pytest.mark.parametrize("read", [float, lambda tensor: tensor])
def test_a_metric_that_one_replica_has_no_rows_for(read):
    def loss(output, words, tags):
        rare = read(output[tags >= 0].detach().square().mean()) if tags.ge(0).any() else 0.0
        return {"loss": z_loss(output), "rare": rare, "share": int(tags.ge(0).sum()) / len(tags)}

    @on_ranks(2)
    def _(rank):
        model, executor, batch_of = start(loss, False, rank, 2)
        x, targets = labelled("101100000000", BOTH[1])
        wanted = model(x, *targets)
        for call in executor.step, executor.evaluate:
            for name, value in call(batch_of(x, targets)).metrics.items():
                assert_close(float(value), float(wanted[name]))


@pytest.mark.parametrize("is_read", [False, True])
def test_a_table_of_samples_that_the_loss_keeps_may_only_be_a_log(is_read):
    table = torch.zeros(100, dtype=torch.float64)

    def loss(output, words, tags):
        table[tags] = 0.7 * table[tags] + 0.3 * output.detach()[:, 0, 0]
        return (output[:, 0, 0] - (table[tags] if is_read else 1)).square().mean()

    @on_ranks(2)
    def _(rank):
        model, executor, batch_of = start(loss, False, rank, 2)
        reference, (x, (words, _)) = copy.deepcopy(model), labelled(*BOTH)
        batch = batch_of(x, (words, samples := torch.arange(12)))
        if is_read:
            with pytest.raises(ExecutorError, match="each replica would fill its own"):
                executor.step(batch)
        else:
            assert_close(executor.step(batch).loss, reference(x, words, samples))


COUPLED = {
    "a scale from the outputs": lambda o, w, t: z_loss(o) / o.abs().mean().detach(),
    "the hardest half": lambda o, w, t: o.flatten().topk(o.numel() // 2).values.mean(),
    "a variance": lambda o, w, t: o.square().mean() - 0.5 * o.mean().square(),
    "a maximum beside it": lambda o, w, t: {"loss": z_loss(o), "top": o.max()},
}


@pytest.mark.parametrize("call", ["step", "evaluate"])
@pytest.mark.parametrize("name", COUPLED)
def test_one_microbatch_on_each_replica_is_tried_beside_other_rows(name, call):
    @on_ranks(2)
    def _(rank):
        _, executor, batch_of = start(COUPLED[name], False, rank, 2, "gpipe:p=1,m=1")
        with pytest.raises(ExecutorError, match="cannot tell"):
            getattr(executor, call)(batch_of(*labelled(*BOTH)))
