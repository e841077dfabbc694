"""What a stage's operators do not show is found by trying it, and the trial leaves no trace."""

import argparse
import contextlib
import copy
import functools
import io
import itertools
import logging
import os
import random
import re
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from pipeloom import Batch, Executor, ExecutorError, Pipeline, Stage, stage_context
from ranks import (
    WIDTH,
    assert_same_gradients,
    chain,
    data,
    device,
    everywhere,
    linear,
    mse,
    on_ranks,
    twins,
    untried,
)
from torch import nn
from torch.distributed import _functional_collectives as funcol
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.testing import assert_close
from trainers import SCHEDULES, Way, each_way
from whole_models import QUICK

TIME = 4


class Schedule:
    calls = 0

    def __init__(self):
        self.calls = 0


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.inner, self.calls, self.log = function, linear(), 0, []
        self.schedule = Schedule()
        self.table = torch.randn(16, 1, WIDTH, device=device())
        if function is behind_zeros:
            self.gate = nn.Parameter(torch.zeros(WIDTH, device=device()))

    def forward(self, x):
        return self.function(self, self.inner(x))


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factors = (factor,)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factors[0], None


class SavedScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(factor)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


def hooked(x, hook):
    if x.requires_grad:
        x.register_hook(hook)
    return x


def warmed(self):
    self.calls += 1
    return 1 - 1e-9 * self.calls


def hook_that_warms_up(self, x):
    factor = warmed(self)
    return hooked(x, lambda gradient: factor * gradient)


def through_numpy(self, x):
    values = x.detach().numpy()
    return x * torch.from_numpy(values - values.mean(0))


def in_training(self, x):
    x = functional.dropout(x, 0.5, self.training) + self.training * torch.randn_like(x)
    x = x[:, torch.randperm(TIME)]
    return x + self.table[: len(x)] if self.training else x


def with_a_learnt_step(self, x):
    step = self.inner.bias[:1].abs().float()
    quantise = torch._fake_quantize_learnable_per_tensor_affine
    return quantise(x.float(), step, 0 * step, -8, 7, x.numel() ** -0.5).to(x.dtype)


def talkative(self, x):
    if x.isnan().any():
        print("not a number")
    self.log.append(len(x))
    self.inner.bias.data.clamp_(-1, 1)
    return x / len(x)


def behind_zeros(self, x):
    return x + self.gate * self.table[: len(x)]


def behind_batch_norm(self, x):
    return functional.batch_norm(x, None, None, training=True) + self.table[: len(x)]


def beside_a_dump(self, x):
    if x.isnan().any():
        with open("never", "wb") as file:
            torch.save(x, file)
    return x / len(x)


# With what the refusal says.
HIDDEN = {
    "a division by the rows": (lambda self, x: x / len(x), "div in .* their number"),
    "the same beside a log and a clamp": (talkative, "div in .* their number"),
    "a table by the row": (lambda self, x: x + self.table[: len(x)], "other values"),
    "the same behind dropout": (in_training, "other values"),
    "the same behind zeros": (behind_zeros, "other values"),
    "the same behind batch norm": (behind_batch_norm, "other values"),
    "a division beside a dump that is not made": (beside_a_dump, "div in .* their number"),
    "another path for one row": (lambda self, x: x.tanh() if len(x) == 1 else x, "other values"),
    "a kernel that is not seen": (through_numpy, "other values"),
    "a function's factor": (
        lambda self, x: ScaleGradient.apply(x, x.numel() ** -0.5),
        "ScaleGradientBackward takes a factor",
    ),
    "an operator's own factor": (with_a_learnt_step, "learnable.* their number"),
    "a counter": (lambda self, x: x * warmed(self), r"Layer\.calls"),
    "a counter in a function": (lambda self, x: ScaleGradient.apply(x, warmed(self)), "calls"),
    "a counter in a saved tensor": (
        lambda self, x: SavedScale.apply(x, torch.tensor(warmed(self))),
        r"Layer\.calls",
    ),
    "a counter of a class": (lambda self, x: x * warmed(Schedule), r"Schedule\.calls"),
    "a counter of an object": (lambda self, x: x * warmed(self.schedule), r"Schedule\.calls"),
    "a counter in a hook": (hook_that_warms_up, r"Layer\.calls"),
}


def start(parts, **options):
    return Executor("interleaved:p=1,v=2,m=3", parts, mse, **options)


@pytest.mark.parametrize("name", HIDDEN)
@pytest.mark.parametrize("recompute", [False, True])
def test_what_operators_hide_is_refused_on_any_stage(name, recompute):
    function, message = HIDDEN[name]

    @on_ranks(1)
    def _(rank):
        for place, rows in (0, 3), (1, 3), (1, 4), (0, 7):
            if rows > 3 and name == "another path for one row":
                continue
            parts = [linear(), linear()]
            parts[place] = Stage(Layer(function), recompute=recompute)
            x, y = data(rows, TIME)
            with pytest.raises(ExecutorError, match=f"stage {place}.*{message}.*`check_rows`"):
                start(parts).step(Batch(x, target=y))


def test_a_layer_that_autocast_rounds_inside_is_let_pass():
    @on_ranks(1)
    def _(rank):
        torch.set_default_dtype(torch.float32)
        layer, (x, y) = nn.GRU(64, 64, 2, batch_first=True), torch.randn(2, 6, 64, 64)
        with torch.autocast("cpu", torch.bfloat16):
            loss = start([nn.Identity(), lambda x: layer(x)[0]]).step(Batch(x, target=y)).loss
            assert_close(loss, mse(layer(x)[0], y), rtol=1e-3, atol=0)


@everywhere
def test_a_refusal_by_values_names_its_stage_and_fails_its_own_call(on):
    def decaying(self, x):
        self.inner.bias.data = 0.99 * self.inner.bias.data
        return x

    @on_ranks(1, on)
    def _(rank):
        x, y = data(6, TIME)
        for function, message in (behind_zeros, "other values"), (decaying, "moves the weight"):
            for call in Executor.step, Executor.evaluate:
                with pytest.raises(ExecutorError, match=f"stage 1.*{message}"):
                    call(start([linear(), Layer(function)]), Batch(x, target=y))


@pytest.mark.parametrize("name", HIDDEN)
def test_a_whole_model_is_tried_too(name):
    @on_ranks(2)
    def _(rank):
        model = nn.Sequential(Layer(lambda self, x: x), Layer(HIDDEN[name][0]))
        x, y = data(4, TIME)
        with pytest.raises(
            ExecutorError, match=r"act on each other|Layer.calls|two runs .* different results"
        ):
            Pipeline(model, Batch(x, target=y), loss_fn=mse, **QUICK | {"microbatches": 4})


@everywhere
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_values_that_differ_fail_the_first_step_on_every_rank(on, schedule):
    # A barrier after each schedule would look like a deadlock, until word of the failure came.
    @on_ranks(2, on)
    def _(rank):
        way = Way(schedule, "executor")
        parts = [linear() for _ in range(way.size - 1)] + [Layer(HIDDEN["a table by the row"][0])]
        x, y = data(8, TIME)
        with way.refuses("other values"):
            way.start(parts).step(x, target=y)


def test_a_compiled_stage_is_tried_uncompiled_and_tells_the_next_rank_where_the_rows_are():
    def turn(self, x):
        return x.transpose(0, 1).tanh()

    @on_ranks(2)
    def _(rank):
        def step(second):
            part = torch.compile([Layer(turn), Layer(second)][rank], fullgraph=True)
            x, y = data(4, TIME)
            Executor("1f1b:p=2,m=2", part, mse).step(Batch(x, target=y))

        step(lambda self, x: turn(self, x.softmax(0)))
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
        with pytest.raises(ExecutorError, match=r"stage 1.*softmax"):
            step(lambda self, x: turn(self, x.softmax(1)))


def test_a_stage_is_tried_again_once_it_knows_where_the_rows_are(tmp_path):
    @on_ranks(1)
    def _(rank):
        def unseen(x):
            if stage_context().microbatch == 0:
                (tmp_path / "kernel").write_text("compiled")
            return torch.from_numpy(x.detach().numpy().copy()) + bias

        bias, (x, y) = linear().bias, data(6, TIME)
        with pytest.raises(ExecutorError, match=r"stage 1, microbatch 1.*their number"):
            start([unseen, Layer(lambda self, x: x / len(x))]).step(Batch(x, target=y))


class Busy(nn.Module):
    """It draws, counts, logs, and keeps statistics and a tensor."""

    def __init__(self):
        super().__init__()
        self.inner = nn.utils.parametrizations.spectral_norm(linear())
        self.norm, self.calls = nn.InstanceNorm1d(TIME, track_running_stats=True), 0
        self.sizes, self.schedule = [], Schedule()
        self.attention = nn.MultiheadAttention(WIDTH, 2, 0.3, batch_first=True)

    def forward(self, x):
        self.calls += 1
        warmed(self.schedule)
        self.sizes.append(len(x))
        logging.getLogger("busy").warning("a log's line")
        print("a printed line")
        x = self.kept = self.norm(self.inner(x))
        x = functional.dropout(x + self.attention(x, x, x, need_weights=False)[0], 0.3)
        return x * (1 + torch.rand(len(x), 1, 1)) + random.random() * (self.calls < 0)


@pytest.mark.parametrize("training", [True, False])
def test_a_trial_changes_nothing(training):
    @on_ranks(1)
    def _(rank):
        x, y = data(6, TIME)
        ours, theirs = twins(2, Busy)
        after = []
        logging.getLogger("busy").addHandler(logging.StreamHandler(log := io.StringIO()))
        for parts, checks in (ours, True), (theirs, False):
            random.seed(0)
            executor = start(parts, seed=0, check_rows=checks)
            run = executor.step if training else executor.evaluate
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                after.append((run(Batch(x, target=y)).loss, random.random(), printed.getvalue()))
        assert log.getvalue().count("line") == 12
        assert after[0] == after[1]
        assert_same_gradients(ours, theirs, [0, 1])
        for part, wanted in zip(ours, theirs, strict=True):
            assert (part.calls, part.schedule.calls, part.sizes) == (3, 3, [2, 2, 2])
            assert_close((part.state_dict(), part.kept), (wanted.state_dict(), wanted.kept))


def test_a_stage_whose_effects_cannot_be_taken_back_is_called_once_for_each_microbatch(tmp_path):
    @on_ranks(1)
    def _(rank):
        part, (x, y) = linear(), data(6)
        log, counts, total, hidden = [], {"calls": 0}, torch.zeros(()), torch.zeros(())
        words, gate, calls = iter(range(9)), threading.Semaphore(0), 0
        generator = torch.Generator().manual_seed(0)

        marked = torch.zeros(())
        marked.calls = 0

        def write():
            with open(tmp_path / "log", "a") as file:
                file.write(".")

        def count():
            nonlocal calls
            calls += 1

        for effect in (
            lambda: log.append(stage_context().microbatch),
            lambda: counts.update(calls=counts["calls"] + 1),
            lambda: total.add_(1),
            lambda: hidden.data.add_(1),
            lambda: next(words),
            gate.release,
            count,
            lambda: torch.rand((), generator=generator),
            lambda: setattr(marked, "calls", marked.calls + 1),
            write,
            lambda: (9 * stage_context().loss_weight * part.bias.sum()).backward(),
        ):
            part.zero_grad()
            stages = [lambda x, effect=effect: (effect(), x)[1], linear()]
            start(stages).step(Batch(x, target=y))
        assert log == [0, 1, 2]
        assert [counts["calls"], total, hidden, next(words), gate._value, calls] == [3] * 6
        fresh = torch.Generator().manual_seed(0)
        assert torch.rand((), generator=generator) == torch.rand(4, generator=fresh)[3]
        assert_close(part.bias.grad, torch.full((WIDTH,), 9.0))
        assert (marked.calls, (tmp_path / "log").read_text()) == (3, "...")


def test_a_trial_does_not_overwrite_what_a_stage_has_saved(tmp_path):
    @on_ranks(1)
    def _(rank):
        # As a package's writer is, under any name.
        keep = torch.compiler.disable(torch.save)

        def dumping(x):
            x = functional.dropout(x)
            keep(x, tmp_path / str(stage_context().microbatch))
            return x

        x, y = data(6, TIME)
        start([dumping, linear()]).step(Batch(x, target=y))
        assert all((torch.load(tmp_path / str(each)) == 0).any() for each in range(3))


def test_a_branch_that_only_a_trial_takes_does_not_leave_the_process(tmp_path):
    @on_ranks(2)
    def _(rank):
        alone = [dist.new_group([each]) for each in range(2)][rank]
        for effect in (
            lambda x: torch.save(x, tmp_path / "saved"),
            lambda x: (tmp_path / "text").write_text("text"),
            lambda x: os.close(os.open(tmp_path / "opened", os.O_CREAT)),
            # No other rank would come.
            lambda x: rank or dist.all_reduce(x.detach()),
        ):
            stages = [lambda x, effect=effect: (len(x) > 2 and effect(x), x)[1], linear()]
            x, y = data(6, TIME)
            start(stages, group=alone).step(Batch(x, target=y))
        dist.all_reduce(total := torch.ones(()))
        assert (total, list(tmp_path.iterdir()), sys.getprofile()) == (2, [], None)


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, rows: table[rows],
        lambda table, rows: table.T[None][..., rows][0].T,
        lambda table, rows: functional.embedding(rows, table),
        lambda table, rows: table.index_select(dim=0, index=rows),
        lambda table, rows: torch.gather(table, 0, rows[:, None].expand(-1, WIDTH)),
    ],
)
def test_a_trial_stays_inside_a_table_for_one_microbatch(look_up):
    @on_ranks(1)
    def _(rank):
        table, (x, y) = torch.randn(2, WIDTH), data(6)
        start([lambda x: x + look_up(table, torch.arange(len(x))), linear()]).step(
            Batch(x, target=y)
        )
        # It has not ended at the table.
        stages = [lambda x: (x + look_up(table, torch.arange(len(x)))) / len(x), linear()]
        with pytest.raises(ExecutorError, match="their number"):
            start(stages).step(Batch(x, target=y))


@pytest.mark.parametrize("draw", [functional.dropout, lambda ones: ones.bernoulli_(0.5)])
def test_a_mask_that_a_cache_keeps_of_a_trial_is_real(draw):
    @on_ranks(1)
    def _(rank):
        mask = functools.cache(lambda rows: draw(torch.ones(rows, 64)))
        x, y = data(6)
        start([lambda x: (mask(len(x)), x)[1], linear()]).step(Batch(x, target=y))
        assert mask.cache_info().currsize == 2
        assert (mask(4) == 0).any()


def sharded(function, reshards, **options):
    part = nn.Sequential(Layer(lambda self, x: x), Layer(function))
    mesh = init_device_mesh("cpu", (2,))
    for each in *part, part:
        fully_shard(each, mesh=mesh, reshard_after_forward=reshards, **options)
    return part


def step_as_a_replica(part, **options):
    torch.manual_seed(1)
    x, y = data(6, TIME)
    executor = start([part, linear()], group=dist.new_subgroups(1)[0], **options)
    for _ in range(2):
        executor.step(Batch(x, target=y))
    return part


@pytest.mark.parametrize("reshards", [False, True])
def test_a_stage_under_fsdp_is_tried_with_no_collective(reshards):
    @on_ranks(2)
    def _(rank):
        # Only one replica tries.
        def uneven(self, x):
            log.update(range(len(log) + rank))
            return functional.dropout(x.tanh())

        parts = []
        for checks in True, False:
            log = set()
            torch.manual_seed(0)
            parts.append(step_as_a_replica(sharded(uneven, reshards), check_rows=checks))
        for ours, theirs in zip(*(each.parameters() for each in parts), strict=True):
            assert torch.equal(ours.grad.to_local(), theirs.grad.to_local())


@pytest.mark.parametrize("reshards", [False, True])
@pytest.mark.parametrize("name", ["a function's factor", "the same behind zeros", "compiled"])
def test_what_operators_hide_is_refused_under_fsdp(name, reshards, tmp_path):
    function, message = HIDDEN.get(name, (lambda self, x: x - x.mean(0), "mean in"))

    @on_ranks(2)
    def _(rank):
        policy = MixedPrecisionPolicy(torch.float32, output_dtype=torch.float64)
        part = sharded(function, reshards, mp_policy=policy)
        if name == "compiled":
            part[1].compile()
        with pytest.raises(ExecutorError) as error:
            step_as_a_replica(part)
        (tmp_path / str(rank)).write_text(str(error.value))

    # The first replica to fail cuts the other off.
    assert any(re.search(message, (tmp_path / rank).read_text()) for rank in "01")


def test_what_only_a_trial_does_is_taken_back_and_what_a_cache_keeps_of_it_is_real():
    @functools.cache
    def table(rows):
        return torch.randn(WIDTH, generator=torch.Generator().manual_seed(rows))

    @on_ranks(1)
    def _(rank):
        log, meter, total = ["before"], argparse.Namespace(count=0), torch.zeros(())

        def first(x):
            if len(x) > 2:
                log.append(table(len(x)))
                meter.count += 1
                total.add_(1)
            return x

        x, y = data(6)
        start([first, linear()]).step(Batch(x, target=y))
        assert (log, meter.count, total, table.cache_info().currsize) == (["before"], 0, 0, 1)
        assert_close(table(4), table.__wrapped__(4))


def test_a_stage_may_hold_a_proxy_whose_object_is_gone():
    @on_ranks(1)
    def _(rank):
        part, (x, y) = linear(), data(6)
        vars(part)["trainer"] = weakref.proxy(nn.Identity())
        assert start([part, linear()]).step(Batch(x, target=y)).loss > 0


def test_noise_must_differ_between_microbatches():
    def noisy(x, seed):
        generator = torch.Generator().manual_seed(seed)
        return x + torch.randn(x.shape, generator=generator)

    def dropping(x, seed):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return functional.dropout(x.transpose(0, 1)).transpose(0, 1)

    @on_ranks(1)
    def _(rank):
        def step(first, loss=mse):
            stages = [lambda x: first(part(x)), linear()]
            executor = Executor("interleaved:p=1,v=2,m=3", stages, loss, reduction="mean")
            executor.step(Batch(x, target=y))

        part, (x, y) = linear(), data(6, TIME)
        step(lambda x: x + noisy(x.new_zeros(2, WIDTH), 0).sum(0))
        for draw in noisy, dropping:
            step(lambda x, draw=draw: draw(x, stage_context().microbatch))
            with pytest.raises(ExecutorError, match=r"stage 0.* draws the same numbers"):
                step(lambda x, draw=draw: draw(x, 0))
        with pytest.raises(ExecutorError, match=r"stage 1.* draws the same numbers"):
            step(lambda x: x, lambda x, y: mse(noisy(x, 0), y))


def test_a_stage_that_takes_only_a_microbatchs_rows_trains():
    @on_ranks(1)
    def _(rank):
        parts, reference = twins(2, lambda: Layer(lambda self, x: x.view(2, TIME, WIDTH)))
        x, y = data(6, TIME)
        start(parts).step(Batch(x, target=y))
        mse(torch.cat([chain(reference, each) for each in x.chunk(3)]), y).backward()
        assert_same_gradients(parts, reference, [0, 1])


def test_a_trial_that_has_no_memory_says_so():
    def large(self, x):
        if len(x) > 2:
            raise torch.OutOfMemoryError
        return x

    @on_ranks(1)
    def _(rank):
        x, y = data(6, TIME)
        with pytest.warns(UserWarning, match="no memory to try"):
            start([Layer(large), linear()]).step(Batch(x, target=y))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_rounding_is_no_difference(dtype):
    def quantised(self, x):
        # As another kernel may, for another number of rows.
        values = x.detach().nextafter(2 * x.detach()) if len(x) > 2 else x.detach()
        steps = (values / (4 * torch.finfo(dtype).eps)).round() % 2
        return x + (steps - x).detach()

    @on_ranks(1)
    def _(rank):
        x, y = (each.to(dtype) for each in data(6, 512))
        parts = [Layer(lambda self, x: x.tanh()).to(dtype), Layer(quantised).to(dtype)]
        assert start(parts).step(Batch(x, target=y)).loss > 0


@pytest.mark.parametrize("through_data", [False, True])
def test_a_forward_may_clamp_a_weight_and_not_decay_it(through_data):
    def editing(edit):
        def function(self, x):
            if through_data:
                self.inner.bias.data = edit(self.inner.bias.data)
            else:
                self.inner.bias.data.copy_(edit(self.inner.bias.data))
            return x

        return [Layer(function), linear()]

    @on_ranks(1)
    def _(rank):
        x, y = data(6, TIME)
        start(editing(lambda bias: bias.clamp(-0.1, 0.1))).step(Batch(x, target=y))
        with pytest.raises(
            ExecutorError, match="moves the weight" if through_data else "other values"
        ):
            start(editing(lambda bias: 0.99 * bias)).step(Batch(x, target=y))


@pytest.mark.parametrize("frozen", [False, True])
def test_nor_may_it_decay_a_frozen_one_or_average_into_one_that_is_not(frozen):
    def follow(self, x):
        own, other = self.teacher.weight.data, self.inner.weight.data
        self.teacher.weight.data = 0.9 * own if frozen else 0.9 * own + 0.1 * other
        return x + self.teacher(x).detach()

    @on_ranks(1)
    def _(rank):
        layer, (x, y) = Layer(follow), data(6, TIME)
        layer.teacher = copy.deepcopy(layer.inner).requires_grad_(not frozen)
        executor = start([layer, linear()])
        for _ in range(0 if frozen else 3):
            executor.step(Batch(x, target=y))
        layer.inner.weight.data += 0.1
        with pytest.raises(ExecutorError, match="moves the weight"):
            executor.step(Batch(x, target=y))


def summed(x):
    dist.all_reduce(total := x.detach().clone())
    return x + (total - x.detach())


def gathered_and_scattered(x):
    own = x.detach().transpose(0, 1).contiguous()
    dist.all_gather(parts := [torch.empty_like(own) for _ in range(2)], own)
    dist.all_gather_into_tensor(whole := torch.cat(parts).zero_(), own)
    dist.reduce_scatter_tensor(total := torch.empty_like(own), whole)
    return x + total.transpose(0, 1)


COLLECTIVES = {
    "all-reduce": summed,
    "functional": lambda x: x + 1 * funcol.all_reduce(x.detach(), "sum", dist.group.WORLD),
    "sequence parallel": gathered_and_scattered,
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_stage_with_collectives_is_tried_without_its_peers(name):
    collective = COLLECTIVES[name]

    @on_ranks(2)
    def _(rank):
        alone = [dist.new_group([each]) for each in range(2)][rank]
        x, y = data(4, TIME)

        def step(function, tries):
            part = Layer(lambda self, x: function(self, collective(x)))
            reference = copy.deepcopy(part)
            executor = Executor("gpipe:p=1,m=2", part if tries else untried(part), mse, group=alone)
            executor.step(Batch(x, target=y))
            mse(reference(x), y).backward()
            assert_same_gradients([part], [reference], [0])

        step(lambda self, x: x.tanh(), tries=rank == 0)
        with pytest.raises(ExecutorError, match="changes with their number"):
            step(lambda self, x: ScaleGradient.apply(x, 1 / len(x)), tries=True)


def test_a_mask_that_is_skipped_for_a_lone_row_is_refused_before_any_padding():
    @on_ranks(1)
    def _(rank):
        part, (x, y), mask = linear(), data(4, TIME), torch.ones(4, TIME, dtype=torch.long)

        def step(fewest):
            def stage(x, mask):
                return part(x * mask[..., None] if len(x) >= fewest else x).cumsum(1)

            Executor("gpipe:p=1,m=4", stage, mse).step(Batch(x, target=y, mask=mask))

        step(1)
        assert mask.all()
        with pytest.raises(ExecutorError, match="other values"):
            step(2)


def test_a_global_that_is_only_named_like_an_attribute_does_not_keep_a_stage_from_its_trial():
    script = {"tanh": iter(()), "Alias": list[int] | None, "ScaleGradient": ScaleGradient}
    function = eval("lambda self, x: Alias and ScaleGradient.apply(x.tanh(), 1 / len(x))", script)

    @on_ranks(1)
    def _(rank):
        x, y = data(6, TIME)
        with pytest.raises(ExecutorError, match="changes with their number"):
            start([linear(), Layer(function)]).step(Batch(x, target=y))


class Bags(nn.Linear):
    def forward(self, lengths, flat):
        ends = lengths.cumsum(0).tolist()
        bags = [flat[begin:end].sum(0) for begin, end in itertools.pairwise([0, *ends])]
        return super().forward(torch.stack(bags))


class Tabled(nn.Linear):
    def forward(self, x, table):
        return super().forward(x + table[0])


@pytest.mark.parametrize("layer", [Bags, Tabled])
def test_an_input_that_is_a_multiple_of_the_rows_by_chance_is_refused(layer):
    @each_way(interfaces=["executor"])
    def _(way):
        parts, (x, y) = [linear(layer), *twins(way.size - 1)[0]], data(8)
        first = torch.tensor([1, 2, 3, 2, 2, 3, 1, 2]) if layer is Bags else x
        with way.refuses("see that no table was split with the batch"):
            way.start(parts).step(first, data(16)[0], target=y)


@pytest.mark.parametrize("make", [random.Random, np.random.RandomState, np.random.default_rng])
def test_a_generator_of_its_own_spares_a_stage_its_trial_only_if_it_draws(make):
    @on_ranks(1)
    def _(rank):
        layer, (x, y), own, twin = linear(), data(8), make(0), make(0)

        def step(draws):
            def stage(x):
                return layer(x) + own.random() if draws else layer(x) / len(x)

            Executor("gpipe:p=1,m=4", stage, mse).step(Batch(x, target=y))

        with pytest.raises(ExecutorError, match="changes with their number"):
            step(draws=False)
        step(draws=True)
        assert own.random() == [twin.random() for _ in range(5)][-1]
