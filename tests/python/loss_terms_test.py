"""A loss whose terms divide by different things."""

import copy
import threading

import pytest
import torch
import torch.distributed as dist
from pipeloom import Batch, Executor, ExecutorError, Pipeline, Stage, add_loss, stage_context
from ranks import (
    WIDTH,
    Opaque,
    assert_close_gradients,
    assert_same_gradients,
    chain,
    device,
    everywhere,
    linear,
    on_ranks,
    report,
    twins,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional
from torch.testing import assert_close
from trainers import Way, each_way
from whole_models import QUICK, ROWS, TEXT, check_family, make, masked_tokens, tokens

PLACES = 5
# Which rows have a tag, and how many words. The last one's first microbatch has neither.
BATCHES = [
    ("11111111111111", "55555555555555"),
    ("10110000111011", "55432211042153"),
    ("00000110100111", "00000123451244"),
]


def labelled(tagged, lengths, places=PLACES):
    def numbers(digits):
        return torch.tensor([int(each) for each in digits], device=device())

    rows = len(tagged)
    x = torch.randn(rows, places, WIDTH, device=device())
    words = torch.randint(WIDTH, (rows, places), device=device())
    tags = torch.randint(WIDTH, (rows,), device=device())
    is_word = torch.arange(places, device=device()) < numbers(lengths)[:, None]
    return x, (words.where(is_word, -100), tags.where(numbers(tagged) > 0, -100))


def of_words(output, words, **options):
    return functional.cross_entropy(output.flatten(0, 1), words.flatten(), **options)


def of_tags(output, tags):
    return functional.cross_entropy(output[:, 0], tags)


def z_loss(output):
    return output.logsumexp(-1).square().mean()


def by_hand(output, tags):
    mask = (tags >= 0).to(output.dtype)
    return (output[:, 1, 0].square() * mask).sum() / mask.sum().clamp(min=1)


def in_place(output, words, tags):
    loss = torch.zeros((), device=output.device)
    loss += of_words(output, words)
    second = of_tags(output, tags)
    loss -= second
    second *= 2
    loss /= 4
    return loss + second


def where_labelled(output, words, tags):
    loss = output.square().mean()
    if (words >= 0).any():
        loss = loss + of_words(output, words)
    if (tags >= 0).sum() > 0:
        loss = loss + 0.3 * functional.cross_entropy(output[tags >= 0, 0], tags[tags >= 0])
    return loss


def class_weights():
    return torch.arange(1.0, WIDTH + 1, device=device())


LOSSES = {
    "two heads": lambda o, w, t: of_words(o, w) + of_tags(o, t),
    "a z-loss": lambda o, w, t: 0.1 * z_loss(o) + of_words(o, w),
    "by hand": lambda o, w, t: (of_words(o, w) - by_hand(o, t)) / 2 + 1,
    "picked": lambda o, w, t: o[w >= 0].abs().mean() + o[t >= 0].square().mean(),
    "stacked": lambda o, w, t: torch.stack([of_words(o, w), z_loss(o), by_hand(o, t)]).mean(),
    "a list": lambda o, w, t: (
        torch.stack([of_words(o, w), z_loss(o)]) * o.new_tensor([0.3, 2]) / 2 - o.new_ones(2)
    ).sum(),
    "a stand-in": lambda o, w, t: (
        of_words(o, w) + (of_tags(o, t) if t.ge(0).any() else o.mean() * 0)
    ),
    "shifted": lambda o, w, t: sum(of_words(o[:, : PLACES - n], w[:, n:]) for n in range(3)),
    "padded": lambda o, w, t: (
        of_words(o, functional.pad(w, (0, 1), value=-100)[:, 1:]) + z_loss(o).add(1, alpha=2)
    ),
    "rolled": lambda o, w, t: of_words(o, w) + of_words(o, w.roll(1, 1)) + z_loss(o),
    "ignoring others": lambda o, w, t: (
        of_words(o, w.clamp(min=0), ignore_index=0) + of_words(o, w.clamp(min=0), ignore_index=1)
    ),
    "class weights": lambda o, w, t: of_words(o, w, weight=class_weights()) + z_loss(o),
    "without NaN": lambda o, w, t: of_words(o, w).nan_to_num() + of_tags(o, t).nan_to_num(),
    "in place": in_place,
    "where labelled": where_labelled,
}


def check(executor, parts, reference, loss, batch, own=slice(None)):
    x, targets = batch
    (wanted := loss(chain(reference, x), *targets)).backward()
    ours = Batch(x[own], target=tuple(each[own] for each in targets))
    assert_close(executor.evaluate(ours).loss, wanted)
    assert_close(executor.step(ours).loss, wanted)


def as_function(loss):
    return lambda output, targets: loss(output, *targets)


@pytest.mark.parametrize("first", range(3))
@pytest.mark.parametrize("name", LOSSES)
def test_each_term_is_weighed_by_its_own_count(name, first):
    @each_way(interfaces=["executor"])
    def _(way):
        parts, reference = twins(way.size)
        trainer = way.start_on_whole_batch(parts, as_function(LOSSES[name]), share_loss=True)
        for batch in BATCHES[first:] + BATCHES[:first]:
            check(trainer.executor, parts, reference, LOSSES[name], labelled(*batch))
        assert_same_gradients(parts, reference, way.mine)


@everywhere
@pytest.mark.parametrize("name", ["two heads", "stacked", "picked", "ignoring others"])
def test_replicas_pool_each_terms_count(name, on):
    @each_way(4, on)
    def _(way):
        parts, reference = twins(way.size)
        options = {"data_parallel": way.replicas, "share_loss": True}
        trainer = way.start_on_whole_batch(parts, as_function(LOSSES[name]), **options)
        own = [slice(8), slice(8, 12)][way.replica]
        for batch in reversed(BATCHES):
            x, targets = labelled(*(each[:12] for each in batch))
            (wanted := LOSSES[name](chain(reference, x), *targets)).backward()
            trainer.step(x[own], target=tuple(each[own] for each in targets))
            assert_close(trainer.loss, wanted)
        assert_same_gradients(parts, reference, way.mine)


@pytest.mark.parametrize("replicas", [1, 2])
def test_no_host_waits_for_the_counts(replicas):
    counts = []
    meeting = threading.Barrier(2 * replicas, lambda: counts.append(report().host_waits))

    @on_ranks(2 * replicas, "sim-nccl", ordered=True)
    def _(rank):
        way = Way("1f1b", "executor")
        loss, (x, targets) = as_function(LOSSES["by hand"]), labelled(*BATCHES[1])
        trainer = way.start(twins(2)[0], loss, data_parallel=way.replicas)
        for steps in 5, 2:
            for _ in range(steps):
                trainer.step(x, target=targets)
            meeting.wait()
        assert counts[0] == counts[1]


class Uncertain(nn.Module):
    """It learns the terms' weights, and has a penalty."""

    def __init__(self):
        super().__init__()
        self.logs = nn.Parameter(torch.tensor([0.2, -0.4], device=device()))
        self.width = nn.Parameter(torch.tensor(1.5, device=device()))

    def forward(self, output, words, tags):
        loss = 0
        for log, term in zip(self.logs, (of_words(output, words), z_loss(output)), strict=True):
            loss = loss + torch.exp(-log) * term + log
        loss = loss + of_tags(output, tags)
        return loss / self.width**2 + self.logs.square().mean()


class UncertainList(Uncertain):
    def forward(self, output, words, tags):
        terms = torch.stack([of_words(output, words), z_loss(output) + of_tags(output, tags)])
        return (torch.exp(-self.logs) * terms + self.logs).mean() * self.width


@pytest.mark.parametrize("kind", [Uncertain, UncertainList])
def test_the_terms_weights_may_train(kind):
    @each_way(interfaces=["executor"])
    def _(way):
        (parts, reference), losses = twins(way.size), twins(1, kind)
        trainer = way.start_on_whole_batch(parts, as_function(losses[0][0]), share_loss=True)
        for batch in reversed(BATCHES):
            check(trainer.executor, parts, reference, losses[1][0], labelled(*batch))
        assert_same_gradients(parts, reference, way.mine)
        assert_same_gradients(*losses, [0] * way.has_last)


class OwnTerms(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.blocks, self.loss = nn.Sequential(linear(), linear()), loss

    def forward(self, x, labels, tags):
        return self.loss(self.blocks(x), labels, tags)


def start(
    loss, in_stage, rank=0, replicas=1, schedule="gpipe:p=1,m=2", recompute=False, constant=True
):
    model, options = OwnTerms(loss), {"constant_factors": constant, "share_loss": True}
    if replicas > 1:
        options |= {"data_parallel": dist.group.WORLD, "group": dist.new_subgroups(1)[0]}
    stage, function = (model, lambda own, _: own) if in_stage else (model.blocks, as_function(loss))
    executor = Executor(schedule, Stage(stage, recompute=recompute), function, **options)

    def batch_of(x, targets):
        x, words, tags = (each.chunk(replicas)[rank] for each in (x, *targets))
        return Batch(x, labels=words, tags=tags) if in_stage else Batch(x, target=(words, tags))

    return model, executor, batch_of


@pytest.mark.parametrize(
    ("shard", "name"),
    [
        *((None, name) for name in LOSSES if name not in ("a list", "shifted", "in place")),
        (False, "two heads"),
        (True, "a z-loss"),
    ],
)
def test_a_models_own_terms(shard, name):
    @on_ranks(2 if shard is None else 4)
    def _(rank):
        options, own = QUICK | {"microbatches": 2}, slice(None)
        if shard is not None:
            mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("dp", "pp"))
            options |= {"mesh": mesh, "shard": shard}
            own = [slice(8), slice(8, None)][rank // 2]
        reference = copy.deepcopy(model := OwnTerms(LOSSES[name]))
        pipeline = None
        for each in BATCHES[1], BATCHES[0], BATCHES[2]:
            x, (words, tags) = labelled(*each)
            batch = {"x": x[own], "labels": words[own], "tags": tags[own]}
            pipeline = pipeline or Pipeline(model, batch, **options)
            (wanted := reference(x, words, tags)).backward()
            assert_close(pipeline.evaluate(batch).loss, wanted)
            assert_close(pipeline.step(batch).loss, wanted)
        assert_close_gradients(pipeline, reference)


@pytest.mark.parametrize("schedule", ["gpipe:p=1,m=4", "zb-h1:p=1,m=4"])
@pytest.mark.parametrize("in_stage", [False, True])
def test_the_last_stage_may_be_recomputed(schedule, in_stage):
    @on_ranks(1)
    def _(rank):
        model, executor, batch_of = start(
            LOSSES["two heads"], in_stage, schedule=schedule, recompute=True
        )
        reference, (x, targets) = copy.deepcopy(model), labelled(*BATCHES[2])
        (wanted := reference(x, *targets)).backward()
        assert_close(executor.step(batch_of(x, targets)).loss, wanted)
        assert_same_gradients([model], [reference], [0])


def test_microbatches_of_other_lengths():
    """A plain mean may grow with the rows, or with their elements."""

    def sums(output, words, tags):
        return (
            (of_words(output, words, reduction="sum"), (words >= 0).sum()),
            (output.square().sum(), output.numel()),
            (output[:, 1:].abs().sum(), output[:, 1:].numel()),
            (output[:, 0, 0].sum(), len(output)),
        )

    def loss(output, words, tags):
        rest = output.square().mean() + output[:, 1:].abs().mean() + output[:, 0, 0].mean()
        return of_words(output, words) + rest

    @on_ranks(1)
    def _(rank):
        parts, reference = twins(1)
        batches = [labelled("111", "352", 11), labelled("11", "14", 4), labelled("1", "3", 7)]
        terms = zip(*(sums(reference[0](x), *targets) for x, targets in batches), strict=True)
        wanted = sum(sum(s for s, _ in each) / sum(n for _, n in each) for each in terms)
        wanted.backward()
        executor = Executor("gpipe:p=1,m=3", parts, as_function(loss), shapes="dynamic")
        assert_close(executor.step([Batch(x, target=y) for x, y in batches]).loss, wanted)
        assert_same_gradients(parts, reference, [0])


def test_a_scale_an_added_loss_and_metrics_go_with_the_terms():
    def loss(output, words, tags):
        terms = {"words": of_words(output, words), "tags": of_tags(output, tags)}
        return {"loss": sum(terms.values()), **terms}

    def with_added(output, targets):
        add_loss(output.abs().mean())
        return loss(output, *targets)

    @on_ranks(1)
    def _(rank):
        (parts, reference), (x, targets) = twins(1), labelled(*BATCHES[1])
        wanted = loss(output := reference[0](x), *targets)
        (8 * (total := wanted.pop("loss") + output.abs().mean())).backward()
        executor = Executor("gpipe:p=1,m=4", parts, with_added)
        result = executor.step(Batch(x, target=targets), loss_scale=8)
        assert_close((result.loss, result.metrics), (total, wanted))
        assert_same_gradients(parts, reference, [0])


def test_a_sum_of_means_times_the_rows_stays_a_sum():
    def loss(output, words, tags):
        return len(output) * (of_words(output, words) + z_loss(output))

    @on_ranks(1)
    def _(rank):
        (parts, reference), (x, targets) = twins(1), labelled(*BATCHES[0])
        (wanted := loss(reference[0](x), *targets)).backward()
        executor = Executor("gpipe:p=1,m=4", parts, as_function(loss))
        assert_close(executor.step(Batch(x, target=targets)).loss, wanted)
        assert_same_gradients(parts, reference, [0])


def hooked(output, words, tags):
    loss = LOSSES["two heads"](output, words, tags)
    loss.register_hook(lambda gradient: gradient.mul_(2))
    return loss


def asking(output, words, tags):
    float(stage_context().loss_weight)
    return LOSSES["two heads"](output, words, tags)


def adding_alike(output, words, tags):
    add_loss(z_loss(output), "loss")
    return LOSSES["two heads"](output, words, tags)


def late(output, words, tags):
    loss = of_words(output, words) + z_loss(output)
    return loss + of_tags(output, tags) if stage_context().microbatch > 0 else loss


REFUSED = {
    "a product": lambda o, w, t: of_words(o, w) * z_loss(o),
    "a ratio": lambda o, w, t: of_words(o, w) + z_loss(o) / z_loss(o).detach(),
    "a root": lambda o, w, t: of_words(o, w) + z_loss(o) + of_tags(o, t).sqrt(),
    "a sum": lambda o, w, t: of_words(o, w) + z_loss(o) + o.square().sum(),
    "a sum over a constant": lambda o, w, t: of_words(o, w) + o.square().sum() / 100,
    "a fused term": lambda o, w, t: of_words(o, w) + z_loss(o) + Opaque.apply(of_tags(o, t)),
    "a mask of the outputs": lambda o, w, t: of_words(o, w) + z_loss(o) + o[o > 0].mean(),
    "a share": lambda o, w, t: of_words(o, w) + z_loss(o) * (t >= 0).double().mean(),
    "centred rows": lambda o, w, t: of_words(o, w) + (o - o.mean(0)).square().mean(),
    "a smoothed count": lambda o, w, t: z_loss(o) + o[t >= 0].square().sum() / ((t >= 0).sum() + 1),
    "a product of plain means": lambda o, w, t: z_loss(o) * o.square().mean(),
    "the first row's factor": lambda o, w, t: of_words(o, w) + z_loss(o) * w[0, 0].double(),
    "a hook": hooked,
    "loss_weight": asking,
    "an added loss that is like it": adding_alike,
    "a term that comes late": late,
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("in_stage", [False, True])
def test_what_is_no_sum_of_such_means_is_refused(name, in_stage):
    @on_ranks(1)
    def _(rank):
        _, executor, batch_of = start(
            REFUSED[name], in_stage, schedule="gpipe:p=1,m=4", constant=False
        )
        with pytest.raises(ExecutorError, match=r"[Ss]et `reduction`|act on each other"):
            executor.step(batch_of(*labelled("101101101110", "554322113421")))


def test_so_is_loss_weight_that_an_earlier_rank_first_reads_in_a_later_step():
    def stage(x):
        return x * (float(stage_context().loss_weight) if stage_context().step else 1)

    @on_ranks(2)
    def _(rank):
        x, targets = labelled(*BATCHES[1])
        executor = Executor(
            "gpipe:p=2,m=2", [stage, linear()][rank], as_function(LOSSES["a z-loss"])
        )
        executor.step(Batch(x, target=targets))
        with pytest.raises(ExecutorError, match="loss_weight may have no right value"):
            executor.step(Batch(x, target=targets))


@pytest.mark.parametrize("call", ["step", "evaluate"])
def test_and_an_added_loss_that_is_like_it_where_only_replicas_differ(call):
    @on_ranks(2)
    def _(rank):
        _, executor, batch_of = start(adding_alike, False, rank, 2)
        executor.step(batch_of(*labelled(*BOTH)))
        executor.evaluate(batch_of(*labelled(*BOTH)))
        with pytest.raises(ExecutorError, match="has no one weight"):
            getattr(executor, call)(batch_of(*labelled("1" * 12, "555555222222")))


def test_replicas_with_other_terms_are_refused():
    @on_ranks(2)
    def _(rank):
        options = {"data_parallel": dist.group.WORLD, "group": dist.new_subgroups(1)[0]}
        loss = as_function(LOSSES[["two heads", "a z-loss"][rank]])
        x, targets = labelled(*BATCHES[1])
        with pytest.raises(ExecutorError, match="other things on other replicas"):
            Executor("gpipe:p=1,m=4", linear(), loss, **options).step(Batch(x, target=targets))


def over_tasks(join):
    def loss(output, words, tags):
        tasks = (output[:, 0], words[:, 0]), (output[:, 1], tags)
        return join([functional.cross_entropy(*each) for each in tasks if (each[1] >= 0).any()])

    return loss


BOTH = "1" * 12, "5" * 12
BRANCHES = {
    "their mean": over_tasks(lambda terms: sum(terms) / len(terms)),
    "a term that goes by other labels": lambda o, w, t: (
        o[:, 0, 0].abs().mean() + by_hand(o, t) + (z_loss(o) if t.ge(0).any() else 0)
    ),
    "a constant for each": over_tasks(lambda terms: sum(each + 1 for each in terms)),
}
# In each, the microbatches or the replicas have other tasks.
UNLIKE = {"never both": ("000000111111", "555555000000"), "some both": ("111111000000", "5" * 12)}


@pytest.mark.parametrize("call", ["step", "evaluate"])
@pytest.mark.parametrize(("in_stage", "replicas"), [(True, 1), (False, 1), (False, 2)])
@pytest.mark.parametrize("tasks", UNLIKE)
@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_that_changes_the_other_terms_is_refused(name, tasks, in_stage, replicas, call):
    @on_ranks(replicas)
    def _(rank):
        _, executor, batch_of = start(BRANCHES[name], in_stage, rank, replicas)
        executor.step(batch_of(*labelled(*BOTH)))
        with pytest.raises(ExecutorError, match="Set `reduction`"):
            getattr(executor, call)(batch_of(*labelled(*UNLIKE[tasks])))


GATES = {
    "a gate on another term": lambda o, w, t: by_hand(o, t) + z_loss(o) * t.ge(0).any(),
    "a gate on a constant": lambda o, w, t: z_loss(o) + (by_hand(o, t) + 1) * (t.ge(0).sum() > 0),
}


@pytest.mark.parametrize("call", ["step", "evaluate"])
@pytest.mark.parametrize("name", GATES)
def test_so_is_a_factor_that_is_0_on_a_replica_without_labels(name, call):
    @on_ranks(2)
    def _(rank):
        _, executor, batch_of = start(GATES[name], False, rank, 2)
        executor.step(batch_of(*labelled(*BOTH)))
        with pytest.raises(ExecutorError, match="drops a term that is not 0"):
            getattr(executor, call)(batch_of(*labelled(*UNLIKE["some both"])))


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("in_stage", [False, True])
def test_a_branch_that_only_leaves_a_term_out_is_allowed(in_stage, replicas):
    @on_ranks(replicas)
    def _(rank):
        model, executor, batch_of = start(over_tasks(sum), in_stage, rank, replicas)
        reference = copy.deepcopy(model)
        for tasks in BOTH, UNLIKE["some both"]:
            x, targets = labelled(*tasks)
            (wanted := reference(x, *targets)).backward()
            assert_close(executor.step(batch_of(x, targets)).loss, wanted)
            assert_close(executor.evaluate(batch_of(x, targets)).loss, wanted)
        assert_same_gradients([model], [reference], [0])


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_term_that_cannot_be_counted_leaves_the_loss_one_weight(replicas):
    def loss(output, words, tags):
        more = of_words(output, torch.cat([words[:, 1:], words[:, :1]], 1)) if steps else 0
        return of_words(output, words) + z_loss(output) + more

    steps = []

    @on_ranks(replicas)
    def _(rank):
        model, executor, batch_of = start(loss, True, rank, replicas)
        reference = copy.deepcopy(model)
        for _ in range(2):
            x, targets = labelled(*BOTH)
            reference(x, *targets).backward()
            steps.append(executor.step(batch_of(x, targets)))
        assert_same_gradients([model], [reference], [0])


def test_replicas_may_have_factors_of_their_own():
    """Each mixes its batch up by a number that it has drawn."""

    def mixed(share):
        return lambda o, w, t: share * of_words(o, w) + (1 - share) * of_tags(o, t)

    @on_ranks(2)
    def _(rank):
        model, executor, batch_of = start(mixed([0.3, 0.8][rank]), False, rank, 2)
        reference, (x, (words, tags)) = copy.deepcopy(model), labelled(*BOTH)
        for share, *half in zip(
            (0.3, 0.8), *(each.chunk(2) for each in (x, words, tags)), strict=True
        ):
            (mixed(share)(reference.blocks(half[0]), *half[1:]) / 2).backward()
        executor.step(batch_of(x, (words, tags)))
        assert_same_gradients([model], [reference], [0])


def test_a_models_own_terms_may_have_weights_that_train():
    @on_ranks(1)
    def _(rank):
        model, executor, batch_of = start(Uncertain(), True, rank, 1)
        reference, (x, targets) = copy.deepcopy(model), labelled(*BATCHES[2])
        (wanted := reference(x, *targets)).backward()
        assert_close(executor.evaluate(batch_of(x, targets)).loss, wanted)
        assert_close(executor.step(batch_of(x, targets)).loss, wanted)
        assert_same_gradients([model], [reference], [0])


def test_one_term_of_a_stages_own_may_not_take_the_first_rows_factor():
    @on_ranks(1)
    def _(rank):
        x, (words, _) = labelled(*BOTH)
        model = OwnTerms(lambda output, words, weights: z_loss(output) * weights[0, 0, 0])
        executor = Executor("gpipe:p=1,m=2", model, lambda own, _: own)
        with pytest.raises(ExecutorError, match="scales a term by another number"):
            executor.step(Batch(x, labels=words, tags=x + 1))


@pytest.mark.parametrize("in_stage", [False, True])
def test_a_sum_that_only_an_evaluation_adds_is_refused(in_stage):
    def loss(output, words, tags):
        return z_loss(output) + (0 if output.requires_grad else output.square().sum() / 100)

    @on_ranks(1)
    def _(rank):
        _, executor, batch_of = start(loss, in_stage, constant=in_stage)
        executor.step(batch := batch_of(*labelled(*BOTH)))
        with pytest.raises(ExecutorError, match="Set `reduction`"):
            executor.evaluate(batch)


def pretraining(length):
    return masked_tokens(length) | {"next_sentence_label": torch.randint(2, (ROWS,))}


def answers(length):
    """An answer past the end is ignored."""
    batch = tokens(length)
    del batch["labels"]
    starts = torch.tensor([1, length, 2, 3, length + 4, length])
    return batch | {"start_positions": starts, "end_positions": starts.roll(1) + 1}


@pytest.mark.parametrize(
    ("head", "batch_of"), [("PreTraining", pretraining), ("QuestionAnswering", answers)]
)
def test_berts_own_losses(head, batch_of):
    @on_ranks(2)
    def _(rank):
        check_family(make(head, "bert", **TEXT), batch_of)
