"""Trainers with random combinations of features give the unsplit model's results, or a refusal."""

import collections
import copy
import os
import random
import types

import pipeloom
import pytest
import torch
import torch.distributed as dist
from pipeloom import Stage
from ranks import WIDTH, chain, on_ranks, whole
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from trainers import INTERFACES, Way

LENGTH = 3
SCHEDULES = ["1f1b", "interleaved", "zb-v", "gpipe", "zb-h1", "interleaved-zb"]


def draw(seed):
    chance = random.Random(seed)

    def sometimes():
        return chance.random() < 0.4

    case = types.SimpleNamespace(
        schedule=chance.choice(SCHEDULES),
        interface=chance.choice(INTERFACES),
        microbatches=chance.choice([2, 4]),
        shapes=chance.choice(["static", "dynamic"]),
        wrapper=chance.choice(["none", "data_parallel", "data_parallel", "ddp", "fsdp"]),
        buffers=chance.choice(["own"] * 5 + ["flat", "flat", "named", "named", "hidden"]),
        loss=chance.choice(["module", "function", "by hand", "with a head"]),
        accumulate=chance.choice([1, 1, 2, 3]),
        scale=chance.choice([1, 1, 64]),
        max_norm=chance.choice([None, 0.05, 100.0]),
        # Which replicas take each stage's branch, in each optimiser step.
        branches=[[sometimes(), sometimes()] for _ in range(2)],
        recompute=[sometimes() for _ in range(4)],
        frozen=[chance.random() < 0.2 for _ in range(4)],
        auxiliary=[sometimes() for _ in range(4)],
        extra_rows=[chance.choice([0, 0, 1, 5]) for _ in range(2)],
        **{name: sometimes() for name in ("tied", "padded", "whole_batch")},
    )
    # A loss that is added like another has no weight beside two terms.
    case.z_loss = chance.random() < 0.25
    if case.z_loss:
        case.auxiliary = [False] * 4
    return case


def mean_over_labels(values, mask):
    return (values * mask).sum() / mask.sum().clamp(min=1)


class Layer(nn.Module):
    def __init__(self, auxiliary):
        super().__init__()
        self.first, self.second, self.branch = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.statistics = nn.BatchNorm1d(LENGTH, affine=False)
        self.auxiliary = auxiliary
        self.add_loss = None

    def forward(self, x, mask, branches):
        hidden = self.first(x).tanh()
        self.statistics(hidden.detach())
        if self.auxiliary:
            (self.add_loss or pipeloom.add_loss)(
                mean_over_labels(hidden.square().mean(1), mask), "loss"
            )
        return self.second(hidden) + (self.branch(x) if branches else x)


def make_loss(kind, head):
    """The logits' classes are their second dimension, of which there are LENGTH."""
    if kind == "module":
        return nn.CrossEntropyLoss()
    if kind == "by hand":
        return lambda o, t: mean_over_labels(
            functional.cross_entropy(o, t, reduction="none"), t >= 0
        )
    return lambda o, t: functional.cross_entropy(head(o) if kind == "with a head" else o, t)


def z_loss(output):
    return 0.1 * output.logsumexp(1).square().mean()


def make_batch(case, replica):
    rows = case.microbatches + case.extra_rows[replica]
    labels = torch.randint(LENGTH, (rows, WIDTH))
    if case.padded:
        labels[torch.arange(WIDTH) >= torch.randint(1, WIDTH + 1, (rows, 1))] = -100
    return torch.randn(rows, LENGTH, WIDTH), labels


def mask_of(labels):
    return labels >= 0


class Reference:
    def __init__(self, case, layers, head, replicas):
        self.case, self.replicas = case, replicas
        self.layers, self.head = copy.deepcopy(layers), copy.deepcopy(head)
        if case.tied:
            self.layers[-1].first.weight = self.layers[0].first.weight
        self.weights = list(nn.ModuleList([*self.layers, self.head]).parameters())
        self.added = []
        for layer in self.layers:
            layer.add_loss = lambda term, _: self.added.append(term)
        self.loss = make_loss(case.loss, self.head)

    def step(self, batches, branches, own, whole_batch):
        """This replica's microbatches move the statistics; the others' must not."""
        terms, of_rows = [], []
        for replica in self.replicas:
            kept = [copy.deepcopy(layer.statistics) for layer in self.layers]
            pieces = (each.tensor_split(self.case.microbatches) for each in batches[replica])
            for x, labels in zip(*pieces, strict=True):
                output = chain(self.layers, x, mask=mask_of(labels), branches=branches[replica])
                terms.append((self.loss(output, labels) + sum(self.added), mask_of(labels).sum()))
                of_rows += [(z_loss(output), len(x))] * self.case.z_loss
                self.added.clear()
            for layer, statistics in zip(self.layers, kept, strict=True):
                layer.statistics = layer.statistics if replica == own else statistics
        loss = 0
        for parts in filter(None, (terms, of_rows)):
            # A mean over all labels is the mean of the parts' means, each by its labels.
            counts = [count if whole_batch else 1 for _, count in parts]
            total = sum(term * count for (term, _), count in zip(parts, counts, strict=True))
            loss += total / sum(counts)
        (loss / self.case.accumulate).backward()


def keep_gradients(case, weights):
    """Returns how to read a weight's gradient, and the options that say so."""
    trainable = [weight for weight in weights if weight.requires_grad]
    if case.buffers == "own":
        return lambda weight: whole(weight.grad), {}
    flat = torch.zeros(sum(weight.numel() for weight in trainable))
    views = dict(zip(trainable, flat.split([w.numel() for w in trainable]), strict=True))

    def move(weight):
        weight.kept += weight.grad
        weight.grad = None

    for weight, view in views.items():
        if case.buffers == "flat":
            weight.grad = view.view_as(weight)
        else:
            weight.kept = view.view_as(weight)
            weight.register_post_accumulate_grad_hook(move)
    options = {"gradient_of": "kept"} if case.buffers == "named" else {}
    return lambda weight: views[weight].view_as(weight) if weight in views else None, options


def train(case, way):
    layers = [Layer(each) for each in case.auxiliary[: way.size]]
    head = nn.Linear(WIDTH, WIDTH)
    for layer, frozen in zip(layers, case.frozen, strict=False):
        layer.second.requires_grad_(not frozen)
    replicas = [way.replica] if case.wrapper == "none" else [0, 1]
    reference = Reference(case, layers, head, replicas)
    pairs = [(layers[index], reference.layers[index]) for index in way.mine]
    pairs += [(head, reference.head)] * (way.has_last and case.loss == "with a head")

    if case.wrapper == "fsdp":
        case.buffers = "own"
    stages = list(layers)
    for index in way.mine:
        module, prefix = layers[index], ""
        if case.wrapper == "fsdp":
            fully_shard(module, mesh=way.mesh())
        elif case.wrapper == "ddp":
            options = {"process_group": way.replicas, "broadcast_buffers": False}
            module, prefix = DistributedDataParallel(module, **options), "module."
        ties = case.tied and index in (0, way.size - 1)
        tied = {"ends": f"{prefix}first.weight"} if ties else {}
        stages[index] = Stage(module, tied=tied, recompute=case.recompute[index])
    gradient, options = keep_gradients(case, [w for ours, _ in pairs for w in ours.parameters()])
    options |= {"shapes": case.shapes}
    options |= {"data_parallel": way.replicas} if case.wrapper == "data_parallel" else {}
    whole_batch = case.whole_batch or case.interface == "executor"
    start = way.start_on_whole_batch if whole_batch else way.start
    own = make_loss(case.loss, head)
    trainer = start(stages, (lambda o, t: own(o, t) + z_loss(o)) if case.z_loss else own, **options)

    for branches in case.branches:
        for part in range(case.accumulate):
            batches = [make_batch(case, replica) for replica in range(2)]
            reference.step(batches, branches, way.replica, whole_batch)
            last = part == case.accumulate - 1
            step = {"weight": 1 / case.accumulate, "loss_scale": case.scale}
            step |= {"reduce_gradients": last, "max_grad_norm": case.max_norm if last else None}
            x, labels = batches[way.replica]
            inputs = {"mask": mask_of(labels), "branches": branches[way.replica]}
            trainer.step(x, target=labels, options=step, **inputs)
        if case.max_norm is not None:
            assert_close(trainer.norm, nn.utils.clip_grad_norm_(reference.weights, case.max_norm))
        for ours, theirs in pairs:
            assert_close(list(ours.buffers()), list(theirs.buffers()))
            for weight, wanted in zip(ours.parameters(), theirs.parameters(), strict=True):
                actual, expected = gradient(weight), wanted.grad
                if case.buffers != "own" and actual is not None and expected is None:
                    expected = torch.zeros_like(actual)
                assert_close(actual, expected if expected is None else expected * case.scale)
                if case.buffers == "own":
                    weight.grad = None
                elif actual is not None:
                    actual.zero_()
        for weight in reference.weights:
            weight.grad = None


REFUSALS = ["a hook has taken the gradient", "that DistributedDataParallel was to average"]


SEEDS = int(os.environ.get("PIPELOOM_SEEDS", 40))
# For one set of processes, which keep every group that a refusal has closed.
SHARE = 200


@pytest.mark.parametrize("first", range(0, SEEDS, SHARE))
def test_random_trainers(first):
    seeds = min(SHARE, SEEDS - first)

    @on_ranks(4)
    def _(rank):
        groups, refusals = None, collections.Counter()
        for seed in range(first, first + seeds):
            case = draw(seed)
            torch.manual_seed(seed)
            way = Way(case.schedule, case.interface, case.microbatches, groups)
            outcome = None
            try:
                train(case, way)
            except RuntimeError as error:
                outcome = f"{type(error).__name__}: {error}"
            except AssertionError as error:
                raise AssertionError(f"seed {seed}: {case}") from error
            outcomes = [None] * 4
            dist.all_gather_object(outcomes, outcome)
            said = " ".join(filter(None, outcomes))
            groups = None if said else (way.group, way.replicas)
            if said:
                causes = [each for each in REFUSALS if each in said]
                assert causes and case.buffers in ("named", "hidden"), (
                    f"seed {seed}: {case}: {said}"
                )
                refusals[causes[0]] += 1
        assert refusals.total() < seeds / 4 + 3
        if rank == 0:
            print(f"{seeds} seeds, refused: {dict(refusals)}", flush=True)
