"""Random metrics beside a plain loss are right, refused or NaN.

$PIPELOOM_SEEDS is the number of draws, if that is more than the usual.
"""

import collections
import math
import multiprocessing
import os
import random
import warnings

import torch
from pipeloom import Batch, ExecutorError
from pipeloom.executor.losses import take_loss
from random_losses_test import MASKS, MEANS, SUMS, Model, draw_batch, start
from ranks import on_ranks

LOSSES = ["o.square().mean()", "entropy(o.flatten(0, 1), words.flatten())", "o.square().sum()"]
# Accuracies are often 0, and often equal by chance.
ERRORS = ["o[..., 0].square()", "(o[..., 1] > 0).double()", "(o.argmax(-1) == words).double()"]
READS = ["{t}", "{t}.item()", "({t}.item() if {m}.any() else 0.0)", "({t} if {m}.any() else None)"]
# Python works these out.
QUOTIENTS = [
    "({e} * {m}).sum().item() / len(o)",
    "({e} * {m}).sum().item() / words.numel()",
    "({e} * {m}).sum().item() / max({m}.sum().item(), 1)",
    "100 * ({e} * {m}).sum().item() / ({m}.sum().item() + 1e-12)",
    "({e}[{m}].sum().item() / int({m}.sum()) if {m}.any() else 0)",
    "100 * {e}[{m}].mean().item()",
]


def draw_metric(draw):
    form, own = draw.choice(list((SUMS if draw.random() < 0.2 else MEANS).items()))
    mask = draw.choice(MASKS)
    if draw.random() < 0.2:
        return draw.choice(QUOTIENTS).format(e=draw.choice(ERRORS), m=mask)
    term = f"({form.format(e=draw.choice(ERRORS), m=mask)}).detach()"
    has_mask = "{m}" in form or own != "{m}"
    return draw.choice(READS if has_mask else READS[:2]).format(t=term, m=own.format(m=mask))


class WithOwnMetrics(Model):
    """Its numbers reach the executor as those of a Pipeline's model do."""

    def forward(self, x, labels, tags, marks):
        return take_loss(super().forward(x, labels, tags, marks))


def outcome_of(seed):
    draw = random.Random(seed)
    metrics = "".join(f", {name}={draw_metric(draw)}" for name in "abc"[: draw.randint(1, 3)])
    text = f"dict(loss={draw.choice(LOSSES)}{metrics})"
    count, replicas = draw.choice([(1, 2), (2, 1), (2, 2), (3, 1), (3, 1), (3, 2)])
    sizes = [[draw.randint(1, 3)] * count for _ in range(replicas)]
    calls = draw.choices(["step", "step", "evaluate"], k=6)
    in_stage = draw.random() < 0.3
    outcome = multiprocessing.get_context("fork").Array("c", 8)

    @on_ranks(replicas)
    def _(rank):
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        model = (WithOwnMetrics if in_stage else Model)(text)
        executor = start(model, text, in_stage, count, replicas)
        for index, call in enumerate(calls):
            batch = draw_batch(draw, sizes)
            wanted = Model.forward(model, *batch)
            if not wanted.pop("loss").isfinite():
                continue
            x, *targets = (each.split(list(map(sum, sizes)))[rank] for each in batch)
            named = dict(zip(("labels", "tags", "marks"), targets, strict=True))
            own = Batch(x, **named) if in_stage else Batch(x, target=tuple(targets))
            try:
                found = getattr(executor, call)(own).metrics
            except ExecutorError:
                outcome.value = b"refused"
                return
            for name, value in wanted.items():
                if value is None or math.isnan(value):
                    continue
                ours = float(found[name])
                if math.isnan(ours):
                    outcome.value = b"NaN"
                    continue
                about = f"{seed=}: {name} is {ours}, not {value}, in {call} {index} of {text}"
                assert math.isclose(ours, value, rel_tol=1e-6), (
                    f"{about}, {in_stage=}, {sizes=}, {batch[1:]}"
                )

    return outcome.value.decode() or "right"


def test_each_is_right_or_refused():
    seeds = max(100, int(os.environ.get("PIPELOOM_SEEDS", 0)))
    outcomes = collections.Counter(map(outcome_of, range(seeds)))
    print(outcomes)
    assert outcomes["right"] > 0.5 * seeds


def test_those_that_fit_another_divisor_by_chance():
    for seed in 30445, 30735:
        outcome_of(seed)
