"""Random losses, on batches whose labels are missing in parts, are right or refused.

$PIPELOOM_SEEDS is the number of draws, if that is more than the usual.
"""

import collections
import copy
import multiprocessing
import os
import random
import re

import torch
import torch.distributed as dist
from pipeloom import Batch, Executor, ExecutorError, Stage
from ranks import WIDTH, linear, on_ranks
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

PLACES = 4
# These are source text, so that a failure shows the loss. `o` are the outputs.
MASKS = ["(words >= 0)", "(words > 0)", "(tags >= 0)[:, None].expand_as(words)", "(marks > 0)"]
ERRORS = ["o[..., 0].square()", "o.logsumexp(-1)", "(o[..., 1] - marks).abs()"]
# Each with the mask that a guard would ask about.
MEANS = {
    "{e}.mean()": "{m}",
    "{e}.sum() / len(o)": "{m}",
    "({e} * {m}).mean()": "{m}",
    "{e}[{m}].mean()": "{m}",
    "{e}[{m}].sum() / len(o)": "{m}",
    "({e} * {m}).sum() / {m}.sum()": "{m}",
    "({e} * {m}).sum() / {m}.sum().clamp(min=1)": "{m}",
    "({e} * {m}).sum() / ({m}.sum() + 1e-12)": "{m}",
    "({e} * {m}).sum() / max({m}.sum().item(), 1)": "{m}",
    "({e} * {m} / {m}.sum().clamp(min=1)).sum()": "{m}",
    "({e} * {m}).mean() / {m}.double().mean()": "{m}",
    "(({e} * {m}).sum(1) / {m}.sum(1).clamp(min=1)).mean()": "{m}",
    "{e}.where({m}, torch.nan).nanmean()": "{m}",
    "({e} * marks).sum() / marks.sum()": "(marks > 0)",
    "sum(a[b].sum() / max(1, b.sum()) for a, b in zip({e}, {m})) / len(o)": "{m}",
    "entropy(o.flatten(0, 1), words.flatten())": "(words >= 0)",
    "entropy(o[:, :-1].flatten(0, 1), words[:, 1:].flatten())": "(words[:, 1:] >= 0)",
    "entropy(o.transpose(1, 2), words.clamp(min=0), ignore_index=0)": "(words > 0)",
    "entropy(o[:, 0], tags)": "(tags >= 0)",
    "entropy(o[:, 0], tags, weight=classes)": "(tags >= 0)",
    "entropy(o[{m}], words.clamp(min=0)[{m}])": "{m}",
}
SUMS = {"{e}.sum()": "{m}", "{e}[{m}].sum()": "{m}", "({e} * {m}).sum()": "{m}"}
GUARDS = [
    "({t} if {m}.any() else o.sum() * 0)",
    "({t} if {m}.sum() > 0 else o.mean() * 0)",
    "({t} if {m}.sum().item() else torch.zeros((), requires_grad=True))",
    "({t}).nan_to_num()",
    "({t}).nan_to_num() * {m}.any()",
    "torch.where({m}.sum() > 0, {t}, 0)",
    "(o.sum() * 0 if ({t}).isnan() else {t})",
]
JOINS = ["{} + {}", "{} + 0.3 * {}", "({} + {}) / 2", "torch.stack([{}, {}]).mean()"]
# Seeds whose first microbatch, or whose whole replica, suggests another divisor than the loss has.
CHANCES = [102, 105, 135, 146, 151, 153, 165, 181, 200, 290, 329, 382, 386, 538, 589, 590, 598]
CHANCES += [617, 627, 709, 725, 728, 809, 844, 1211, 1401, 1463, 1877, 2129, 2738, 3395]
CHANCES += [4066, 4366, 4567, 6020, 6021, 6037, 6113, 6210, 6254, 6470, 10093, 10184, 10297, 10321]
CHANCES += [10738, 10969, 10987, 11107, 11427, 11464, 11686, 11748, 12425, 12733, 13061, 13444]
CHANCES += [13535, 13730, 15663]


def draw_term(draw, forms):
    form, own = draw.choice(list(forms.items()))
    mask = draw.choice(MASKS)
    term = form.format(e=draw.choice(ERRORS), m=mask)
    if draw.random() < 0.4:
        return f"({term})"
    tested = own.format(m=mask) if draw.random() < 0.7 else draw.choice(MASKS)
    return f"({draw.choice(GUARDS).format(t=term, m=tested)})"


def draw_loss(draw):
    forms = SUMS if draw.random() < 0.1 else MEANS
    first = draw_term(draw, forms)
    return (
        first if draw.random() < 0.6 else draw.choice(JOINS).format(first, draw_term(draw, forms))
    )


def draw_lengths(draw, sizes):
    """For each row. `sizes` has the rows of each replica's microbatches."""
    of_replica = draw.choice(["full", "any", "any", "own", "own"])
    lengths = []
    for parts in sizes:
        kind = draw.choice(["full", "none", "even", "any"]) if of_replica == "own" else of_replica
        even = {"full": PLACES, "none": 0, "even": draw.randint(1, PLACES), "any": None}[kind]
        for rows in parts:
            most = PLACES * (draw.random() < 0.7)
            lengths += [draw.randint(0, most) if even is None else even for _ in range(rows)]
    return torch.tensor(lengths)


def draw_batch(draw, sizes):
    rows = sum(map(sum, sizes))
    has_word, has_mark = (torch.arange(PLACES) < draw_lengths(draw, sizes)[:, None] for _ in "wm")
    words = torch.randint(WIDTH, (rows, PLACES)).where(has_word, -100)
    tags = torch.randint(WIDTH, (rows,)).where(draw_lengths(draw, sizes) > 0, -100)
    return torch.randn(rows, PLACES, WIDTH), words, tags, has_mark.double()


class Model(nn.Module):
    def __init__(self, text):
        super().__init__()
        self.blocks = nn.Sequential(linear(), linear())
        names = {"torch": torch, "entropy": functional.cross_entropy}
        names["classes"] = torch.arange(1.0, WIDTH + 1)
        self.loss = eval(f"lambda o, words, tags, marks: {text}", names)

    def forward(self, x, labels, tags, marks):
        return self.loss(self.blocks(x), labels, tags, marks)


def gradients_of(model):
    """It clears them too."""
    found = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    model.zero_grad()
    return torch.cat([each.flatten() for each in found])


def start(model, text, in_stage, count, replicas):
    options = {"constant_factors": in_stage and "len(" not in text and "item" not in text}
    if replicas > 1:
        options |= {"data_parallel": dist.group.WORLD, "group": dist.new_subgroups(1)[0]}
    stage, loss = model.blocks, lambda output, targets: model.loss(output, *targets)
    if in_stage:
        stage, loss = model, lambda own, _: own
    return Executor(f"gpipe:p=1,m={count}", Stage(stage), loss, share_loss=True, **options)


def outcome_of(seed):
    draw = random.Random(seed)
    text, in_stage = draw_loss(draw), draw.random() < 0.3
    count, replicas = draw.choice([(1, 2), (2, 1), (2, 2), (2, 2), (3, 1), (3, 2)])
    sizes = [[draw.randint(1, 3)] * count for _ in range(replicas)]
    calls = draw.choices(["step", "step", "evaluate"], k=4)
    outcome = multiprocessing.get_context("fork").Array("c", 8)

    @on_ranks(replicas)
    def _(rank):
        torch.manual_seed(seed)
        reference = copy.deepcopy(model := Model(text))
        executor = start(model, text, in_stage, count, replicas)
        for call in calls:
            batch = draw_batch(draw, sizes)
            (wanted := reference(*batch)).backward()
            gradients = gradients_of(reference)
            if not (wanted + gradients.sum()).isfinite():
                continue
            x, words, tags, marks = (each.split(list(map(sum, sizes)))[rank] for each in batch)
            named = {"labels": words, "tags": tags, "marks": marks}
            own = Batch(x, **named) if in_stage else Batch(x, target=(words, tags, marks))
            try:
                loss = getattr(executor, call)(own).loss
            except ExecutorError as error:
                assert re.search("Set `reduction`|on each other|losses' terms", str(error)), error
                outcome.value = b"refused"
                return
            ours = gradients_of(model)
            # A mean over nothing that no guard catches is not silent.
            if (loss + ours.sum()).isnan():
                outcome.value = b"NaN"
                return
            about = f"{seed=}: {text}, {in_stage=}, {sizes=}, {call}, {batch[1:]}"
            assert_close(loss.double(), wanted.detach(), msg=about)
            assert_close(ours, gradients * (call == "step"), msg=about)

    return outcome.value.decode() or "right"


def test_each_is_right_or_refused():
    seeds = max(100, int(os.environ.get("PIPELOOM_SEEDS", 0)))
    outcomes = collections.Counter(map(outcome_of, range(seeds)))
    print(outcomes)
    assert outcomes["right"] > 0.35 * seeds
    assert outcomes["NaN"] < 0.03 * seeds


def test_those_that_fit_other_counts_by_chance():
    for seed in CHANCES:
        outcome_of(seed)
