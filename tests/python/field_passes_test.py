"""Backwards, recomputation, batches and quarrelling ranks, against the unsplit model."""

import collections
import copy
import functools
import os
import random
import threading

import pipeloom
import pytest
import torch
from pipeloom import Stage, Whole, pipelining
from ranks import WIDTH, assert_same_gradients, block, chain, data, linear, mse, twins
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from trainers import clip, each_way


def check_a_step(way, make, around=torch.enable_grad, **tolerance):
    parts, reference = twins(way.size, make)
    x, y = data(8)
    with around():
        for part, wanted in zip(x.split(2), y.split(2), strict=True):
            (mse(chain(reference, part), wanted) / 4).backward()
        way.start(parts).step(x, target=y)
    assert_same_gradients(parts, reference, way.mine, **tolerance)


class Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return gradient.mul_(2)


class TwoPaths(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = linear(), linear()

    def forward(self, x):
        return (Doubles.apply(self.b(x)) + self.a(x)).tanh()


def test_a_backward_that_edits_its_gradient_in_place():
    each_way()(lambda way: check_a_step(way, TwoPaths))


def test_lossy_saved_tensor_hooks_pack_each_tensor_once():
    hooks = functools.partial(
        torch.autograd.graph.saved_tensors_hooks, lambda t: 0.9 * t.detach(), lambda t: t
    )
    each_way()(lambda way: check_a_step(way, block, hooks))


class Selective(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = block()
        nn.utils.parametrizations.weight_norm(self.inner[0])

    def forward(self, x):
        saved = [torch.ops.aten.addmm.default, torch.ops.aten._weight_norm_interface.default]
        contexts = functools.partial(create_selective_checkpoint_contexts, saved)
        return checkpoint(self.inner, x, use_reentrant=False, context_fn=contexts)


def test_selective_checkpointing_around_a_derived_weight():
    each_way()(lambda way: check_a_step(way, Selective))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.utils.parametrizations.spectral_norm(linear())
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return self.norm(self.layer(x)) * self.calls


@pytest.mark.parametrize("behind_a_lambda", [False, True])
def test_recomputation_leaves_the_buffers_as_the_forwards_did(behind_a_lambda):
    @each_way()
    def _(way):
        parts, reference = twins(way.size, Stateful)
        modules = [lambda x, part=part: part(x) for part in parts] if behind_a_lambda else parts
        trainer = way.start([Stage(each, recompute=True) for each in modules], check_rows=False)
        for _ in range(2):
            x, y = data(16)
            for part, wanted in zip(x.split(4), y.split(4), strict=True):
                (mse(chain(reference, part), wanted) / 4).backward()
            trainer.step(x, target=y)
        assert_same_gradients(parts, reference, way.mine)
        for index in way.mine:
            assert_close(parts[index].state_dict(), reference[index].state_dict())


class Codebook(nn.Linear):
    def forward(self, x):
        scale = self.table.mean()
        self.table.data.mul_(1.5)
        return super().forward(x) * scale


@pytest.mark.parametrize("size", [1 << 15, 1 << 21])
def test_a_large_buffer_that_is_written_through_data_is_replayed_or_refused(size):
    @each_way()
    def _(way):
        parts, reference = twins(way.size, lambda: linear(Codebook))
        for part in (*parts, *reference):
            part.register_buffer("table", torch.ones(size))
        stages = [Stage(part, recompute=True) for part in parts]
        x, y = data(4)
        if size > 1 << 20:
            with way.refuses("a second time|gave other outputs"):
                way.start(stages).step(x, target=y)
            return
        for row, wanted in zip(x.split(1), y.split(1), strict=True):
            (mse(chain(reference, row), wanted) / 4).backward()
        way.start(stages).step(x, target=y)
        assert_same_gradients(parts, reference, way.mine)
        assert_close(parts[way.mine[0]].table, reference[0].table)


def test_a_frozen_weight_that_a_recomputation_changes_is_refused():
    @each_way()
    def _(way):
        parts = twins(way.size)[0]
        average = parts[0].average = nn.Parameter(torch.zeros(()), requires_grad=False)
        parts[0].register_forward_hook(lambda *_: average.add_(1) and None)
        x, y = data(8)
        with way.refuses("frozen weight 'average' a second time"):
            stages = [Stage(part, recompute=True) for part in parts]
            way.start(stages, check_rows=False).step(x, target=y)


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.source.random()


def test_a_recomputation_repeats_pythons_random_numbers_and_notices_any_others():
    @each_way()
    def _(way):
        gradients = []
        parts = twins(way.size, lambda: linear(Noisy))[0]
        x, y = data(8)
        Noisy.source = random
        for recompute in (False, True):
            random.seed(1)
            nn.ModuleList(parts).zero_grad()
            way.start([Stage(part, recompute=recompute) for part in parts]).step(x, target=y)
            gradients.append(([parts[index].weight.grad for index in way.mine], random.random()))
        assert_close(*gradients)
        Noisy.source = random.Random(1)
        with way.refuses("gave other outputs than its forward"):
            way.start([Stage(part, recompute=True) for part in parts]).step(x, target=y)


@pytest.mark.parametrize("on", ["cpu", "sim-nccl"])
def test_the_stages_context_is_there_while_a_checkpoint_recomputes(on):
    class Asks(nn.Linear):
        def inner(self, x):
            return (super().forward(x) * (1 + pipeloom.stage_context().microbatch)).sin()

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=False)

    @each_way(on=on)
    def _(way):
        parts, reference = twins(way.size, lambda: linear(Asks))
        x, y = data(4)
        hidden = x
        for part in reference:
            hidden = (nn.Linear.forward(part, hidden) * torch.arange(1, 5).to(x).view(4, 1)).sin()
        mse(hidden, y).backward()
        way.start(parts).step(x, target=y)
        assert_same_gradients(parts, reference, way.mine)


@pytest.mark.parametrize("computed", [False, True])
def test_a_tensor_that_an_earlier_stage_of_the_rank_has_cached(computed):
    @each_way()
    def _(way):
        parts, reference = twins(way.size)
        cache = {}
        # The two stages of rank 1, or under 1f1b a single one.
        writer, reader = way.schedule.stages_of(1)[0], way.schedule.stages_of(1)[-1]

        def stage(index, models, key, x):
            if index == writer:
                cache[key()] = x.sin() if computed else x
            return models[index](x) + (cache[key()] if index == reader else 0)

        def stages(models, key):
            return [functools.partial(stage, index, models, key) for index in range(way.size)]

        x, y = data(8)
        mse(chain(stages(reference, lambda: None), x), y).backward()
        mine = stages(parts, lambda: pipeloom.stage_context().microbatch)
        if computed and way.name == "zb-v":
            with way.refuses("cached from another stage"):
                way.start(mine).step(x, target=y)
        else:
            way.start(mine).step(x, target=y)
            assert_same_gradients(parts, reference, way.mine)


@pytest.mark.parametrize("on", ["cpu", "sim-nccl"])
def test_two_executors_that_are_called_in_another_order_are_named(on):
    @each_way(on=on)
    def _(way):
        x, y = data(8)
        with way.refuses("rank 0 has executor 1, and rank 1 has executor 2"):
            trainers = [way.start(twins(way.size)[0]) for _ in range(2)]
            trainers[way.rank].step(x, target=y)


def test_two_executors_on_two_threads_do_not_swap_tensors():
    @each_way()
    def _(way):
        models = [twins(way.size) for _ in range(2)]
        trainers = [way.start(parts) for parts, _ in models]
        x, y = data(8)
        errors = []

        def step(trainer):
            try:
                trainer.step(x, target=y)
            except pipeloom.ExecutorError as error:
                errors.append(str(error))

        threads = [threading.Thread(target=step, args=[each]) for each in trainers]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert not errors or any("has executor 2" in error for error in errors)
        for parts, reference in [] if errors else models:
            mse(chain(reference, x), y).backward()
            assert_same_gradients(parts, reference, way.mine)


@pytest.mark.parametrize("alone", [0, 1])
def test_one_rank_evaluates_while_the_other_steps(alone):
    @each_way()
    def _(way):
        x, y = data(8)
        calls = ["step", "step"]
        calls[alone] = "evaluate"
        with way.refuses(f"the call: rank 0 has {calls[0]}, and rank 1 has {calls[1]}"):
            trainer = way.start(twins(way.size)[0]).step(x, target=y)
            getattr(trainer, calls[way.rank])(x, target=y)


@pytest.mark.parametrize("name", ["max_grad_norm", "loss_scale", "weight"])
def test_ranks_with_unequal_settings_are_told_both(name):
    @each_way()
    def _(way):
        x, y = data(8)
        with way.refuses(f"{name}: rank 0 has 2, and rank 1 has 0.5"):
            way.start(twins(way.size)[0]).step(x, target=y, options={name: [2, 0.5][way.rank]})


def test_replicas_with_unequal_scales_are_told_both():
    @each_way(4)
    def _(way):
        x, y = data(8)
        with way.refuses("loss_scale: replica 0 has 2, and replica 1 has 4"):
            trainer = way.start(twins(way.size)[0], data_parallel=way.replicas)
            trainer.step(x, target=y, options={"loss_scale": 2 + 2 * way.replica})


def test_a_forked_child_drops_the_executor_and_the_parent_trains_on():
    @each_way()
    def _(way):
        parts, reference = twins(way.size)
        x, y = data(8)
        (2 * mse(chain(reference, x), y)).backward()
        trainer = way.start(parts).step(x, target=y)
        if (child := os.fork()) == 0:
            trainer.executor.close()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        trainer.step(x, target=y)
        assert_same_gradients(parts, reference, way.mine)


def test_a_dict_with_a_scalar_is_merged():
    @each_way(interfaces=["pipelining"])
    def _(way):
        parts, reference = twins(way.size)
        stages = [*parts[:-1], lambda x: {"y": (y := parts[-1](x)), "top": y.max(), "name": "out"}]
        x, y = data(8)
        trainer = way.start(stages, lambda o, t: mse(o["y"], t))
        output = trainer.step(x, target=y, options={"return_outputs": True}).output
        if way.has_last:
            wanted = chain(reference, x)
            assert output.pop("name") == "out"
            assert_close(output, {"y": wanted, "top": wanted.view(4, -1).amax(1)})


def test_the_input_and_the_target_come_from_trainable_encoders():
    @each_way()
    def _(way):
        models = twins(way.size + 2)
        (encoder, teacher, *parts), (wanted, taught, *reference) = models
        trainer = way.start(parts)
        for _ in range(2):
            x, y = data(8)
            mse(chain(reference, wanted(x)), taught(y)).backward()
            trainer.step(encoder(x), target=teacher(y), options={"max_grad_norm": 0.01})
            assert_close(trainer.norm, clip(models[1], 0.01))
        assert_same_gradients(parts, reference, way.mine)
        assert_same_gradients(*models, [0] * (way.rank == 0) + [1] * way.has_last)


class Positioned(nn.Linear):
    def forward(self, x, position_ids, table=None, lengths=None):
        return super().forward(x) + (position_ids if table is None else table[position_ids])


def test_keyword_inputs_that_are_no_part_of_the_batch_go_whole():
    @each_way()
    def _(way):
        parts, reference = twins(way.size, lambda: linear(Positioned))
        x, y = data(8)
        positions, table = torch.arange(WIDTH).view(1, -1), torch.randn(12)
        mse(chain(reference, x, position_ids=positions, table=table), y).backward()
        way.start(parts).step(x, target=y, position_ids=positions, table=Whole(table))
        assert_same_gradients(parts, reference, way.mine)


@pytest.mark.parametrize(
    ("keyword", "message"),
    [
        ({"table": torch.ones(12)}, "'table' has 12 rows"),
        ({"table": torch.ones(16)}, "'table' has 16 rows"),
        ({"lengths": [1] * 8}, "'lengths' has a list with an entry for each"),
        ({"lengths": collections.UserDict(a=torch.ones(8))}, "'lengths' has a UserDict"),
    ],
)
def test_keyword_inputs_that_cannot_be_split_are_refused(keyword, message):
    @each_way()
    def _(way):
        x, y = data(8)
        with way.refuses(message):
            trainer = way.start(twins(way.size, lambda: linear(Positioned))[0])
            trainer.step(x, target=y, position_ids=torch.zeros(1, WIDTH).long(), **keyword)


def test_a_table_on_a_rank_with_no_other_data_is_refused():
    @each_way()
    def _(way):
        x, y = data(8)
        with way.refuses("rank 0 has 8 rows, and rank 1 has 12 rows"):
            trainer = way.start(twins(way.size)[0])
            trainer.step(x, target=y) if way.rank == 0 else trainer.step(table=torch.ones(12))


@pytest.mark.parametrize("on", ["cpu", "sim-nccl"])
def test_evaluation_batches_of_any_size(on):
    @each_way(on=on)
    def _(way):
        parts, reference = twins(way.size)
        trainer = way.start_on_whole_batch(parts, shapes="static")
        for rows in (16, 12, 12, 3, 1, 16):
            x, y = data(rows)
            trainer.evaluate(*[x][way.rank :], target=y if way.has_last else None)
            if way.has_last:
                assert len(trainer.losses) == min(rows, 4)
                assert_close(trainer.loss, mse(chain(reference, x), y))


def test_a_frozen_stage_may_write_every_result_into_one_buffer():
    @each_way()
    def _(way):
        parts, reference = twins(way.size)
        for model in parts, reference:
            model[0].requires_grad_(False)
        buffer = torch.empty(2, WIDTH)
        x, y = data(8)
        mse(chain(reference, x), y).backward()
        way.start([lambda x: buffer.copy_(parts[0](x)), *parts[1:]]).step(x, target=y)
        assert_same_gradients(parts, reference, way.mine)


@pytest.mark.parametrize("shapes", ["static", "dynamic"])
def test_an_activation_keeps_its_layout(shapes):
    class Pixels(nn.Linear):
        def forward(self, image):
            pixels = super().forward(image.permute(0, 2, 3, 1).view(-1, WIDTH)).tanh()
            return pixels.view(len(image), 2, 3, WIDTH).permute(0, 3, 1, 2)

    @each_way()
    def _(way):
        parts, reference = twins(way.size, lambda: linear(Pixels))
        trainer = way.start(parts, shapes=shapes)
        for _ in range(2):
            x, y = (each.permute(0, 3, 1, 2) for each in data(8, 2, 3))
            mse(chain(reference, x), y).backward()
            trainer.step(x, target=y)
        assert_same_gradients(parts, reference, way.mine)


@pytest.mark.parametrize("name", ["get_fwd_send_ops", "perform_reduce_grad", "_update_losses"])
def test_an_override_that_would_be_ignored_is_refused(name):
    @each_way(interfaces=["pipelining"])
    def _(way):
        x, y = data(8)
        with way.refuses(f"overrides {name}"):
            trainer = way.start(twins(way.size)[0])
            owner = trainer.schedule if name.startswith("_") else trainer.stages[0]
            assert isinstance(trainer.stages[0], pipelining.PipelineStage)
            owner.__class__ = type("Own", (type(owner),), {name: print})
            trainer.step(x, target=y)


def test_a_loss_that_is_replaced_later_is_used():
    @each_way(interfaces=["pipelining"])
    def _(way):
        parts = twins(way.size)[0]
        reference = copy.deepcopy(parts)
        x, y = data(8)
        (mse(chain(reference, x), y) + mse(chain(reference, x), -y)).backward()
        trainer = way.start(parts).step(x, target=y)
        trainer.schedule._loss_fn = lambda output, target: mse(output, -target)
        trainer.step(x, target=y)
        assert_same_gradients(parts, reference, way.mine)


class Smoothed(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("average", torch.zeros(WIDTH))

    def forward(self, x):
        self.average.data.lerp_(x.detach().mean(0), 0.5)
        return super().forward(x - self.average)


def test_a_recomputed_stage_may_write_its_buffer_through_data():
    @each_way()
    def _(way):
        parts, reference = twins(way.size, Smoothed)
        x, y = data(8)
        for part, wanted in zip(x.split(2), y.split(2), strict=True):
            (mse(chain(reference, part), wanted) / 4).backward()
        stages = [Stage(part, recompute=True) for part in parts]
        way.start(stages, check_rows=False).step(x, target=y)
        assert_same_gradients(parts, reference, way.mine)
        for index in way.mine:
            assert_close(parts[index].average, reference[index].average)


def test_a_loss_argument_for_each_row_is_not_broadcast():
    x = torch.zeros(4, WIDTH)
    batch = pipeloom.Batch(x, target=x, loss_kwargs={"weights": torch.ones(4)})
    with pytest.raises(ValueError, match=r"loss_kwargs\['weights'\] has an entry for each"):
        batch.split(4)
    batch.loss_kwargs = {"weights": pipeloom.Whole(torch.ones(4))}
    assert [len(each.loss_kwargs["weights"]) for each in batch.split(4)] == [4] * 4
