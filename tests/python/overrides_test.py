"""What trainers put in place of the methods and attributes of PyTorch's stages and schedules."""

import collections
import functools
import gc
import inspect
import itertools
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pipeloom
import pipeloom.pipelining as ours
import pytest
import torch
import torch.distributed.pipelining as theirs
from pipelining_test import CPU, SINGLE, build, placed, tensor_parallel
from ranks import (
    assert_same_gradients,
    block,
    chain,
    data,
    device,
    everywhere,
    mse,
    on_ranks,
    seed,
    transport,
    twins,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from docs import manual

NAMES = ["1F1B", "Interleaved1F1B", "ZBVZeroBubble", "DualPipeV"]
# PyTorch's own classes are the reference for what an override means.
has_reference = pytest.mark.skipif(torch.__version__ < "2.14", reason="it leans on 2.14's stages")


def count_of(name):
    return 2 if name in SINGLE else 4


def run(library, name, rank, change, stage_class=None, **arguments):
    """Trains for two steps, with `change(schedule, stages, step)` before each."""
    seed(1)
    parts = [block() for _ in range(count_of(name))]
    stage_class = stage_class or library.PipelineStage
    stages = [stage_class(parts[i], i, len(parts), device()) for i in placed(name, rank)]
    kind = library.schedules.get_schedule_class(name)
    if library is ours:
        arguments["transport"] = transport()
    schedule = kind(stages[0] if name in SINGLE else stages, 4, loss_fn=mse, **arguments)
    record = []
    for step, (x, y) in enumerate([data(8), data(8)]):
        change(schedule, stages, step)
        losses = []
        output = schedule.step(*[x][not stages[0].is_first :], target=y, losses=losses)
        weights = [weight for stage in stages for weight in stage.submod.parameters()]
        record.append((losses, output, [weight.grad for weight in weights]))
        for weight in weights:
            weight.grad = None
    return record


def assert_honoured(rank, change, stage_class=lambda base: base, names=NAMES):
    """The result is PyTorch's, and is not that without the change."""
    for name in names:
        actual, wanted = (
            run(each, name, rank, change, stage_class(each.PipelineStage))
            for each in (ours, theirs)
        )
        assert_close(actual, wanted, rtol=1e-12, atol=1e-14, msg=lambda m, n=name: f"{n}: {m}")
        plain = run(ours, name, rank, unchanged)
        if rank == 0:
            with pytest.raises(AssertionError):
                assert_close(actual, plain)


def unchanged(*_):
    pass


def rewiring(base):
    class Rewiring(base):
        """Gives its module a new leaf, and so must pass that leaf's gradient on by hand."""

        def forward_one_chunk(self, fwd_chunk_id, args, kwargs=None, save_forward_output=True):
            (x,) = args if self.is_first else self._retrieve_recv_activations(fwd_chunk_id)
            leaf = (2 * x).detach().requires_grad_()
            output = self.forward_maybe_with_nosync(leaf)
            if self.is_last and save_forward_output:
                self.output_chunks.append(output)
            self.fwd_cache[fwd_chunk_id] = (output,), [leaf]
            return output

        def _retrieve_recv_grads(self, bwd_chunk_id):
            return tuple(each + 1e-3 for each in super()._retrieve_recv_grads(bwd_chunk_id))

        def backward_one_chunk(self, chunk, loss=None, full_backward=True, last_backward=False):
            super().backward_one_chunk(chunk, loss, full_backward, last_backward)
            if not self.is_first:
                self.bwd_cache[chunk] = (2 * self.bwd_cache[chunk][0],)

    return Rewiring


@has_reference
@everywhere
def test_a_subclass_that_overrides_forward_one_chunk(on):
    # PyTorch's runtime needs the implicit launch order.
    @on_ranks(2, on, ordered=True)
    def _(rank):
        assert_honoured(rank, unchanged, rewiring)


@has_reference
@everywhere
def test_a_replaced_backward_maybe_with_nosync(on):
    def clamping(self, backward_type, bwd_kwargs, last_backward=False):
        self.lasts.append(last_backward)
        given = bwd_kwargs["output_grads"]
        given = given and tuple(each.clamp(-1e-3, 1e-3) for each in given)
        outputs, inputs = bwd_kwargs["stage_output"], bwd_kwargs["input_values"]
        return ours._backward.stage_backward(outputs, given, inputs), None

    def change(schedule, stages, step):
        for stage in stages:
            assert step == 0 or stage.lasts == [False, False, False, True]
            stage.backward_maybe_with_nosync = types.MethodType(clamping, stage)
            stage.lasts = []

    @on_ranks(2, on, ordered=True)
    def _(rank):
        assert_honoured(rank, change, names=NAMES[:2])
        # A split backward runs whole, and so gives the same.
        whole_backwards = run(ours, "Interleaved1F1B", rank, change)
        assert_close(run(ours, "InterleavedZeroBubble", rank, change), whole_backwards)


def test_a_replaced_loss_fn():
    def change(schedule, stages, step):
        schedule._loss_fn = lambda output, target: mse(output, (step + 2) * target)

    @on_ranks(2)
    def _(rank):
        assert_honoured(rank, change, names=NAMES[:2])


def test_a_subclass_that_overrides_step_microbatches():
    def change(schedule, stages, step):
        class Negating(type(schedule)):
            def _step_microbatches(self, args, kwargs, targets, *others, **named):
                args, kwargs = self._check_inputs(args, kwargs, targets)
                negated = targets and [-each for each in targets]
                return super()._step_microbatches(args, kwargs, negated, *others, **named)

        if step == 0:
            schedule.__class__ = Negating

    @on_ranks(2)
    def _(rank):
        assert_honoured(rank, change, names=NAMES[:2])


@has_reference
def test_other_methods_are_honoured():
    def doubling(self, *args):
        return 2 * self.submod(*args)

    def halves(self, args, kwargs=None):
        pieces = args[0].flip(0).chunk(4) if args else [None] * 4
        return [(each,) if args else () for each in pieces], [{}] * 4

    def zeroing(self):
        type(self).clear_runtime_states(self)
        nn.init.zeros_(self.submod[2].bias)

    def on_stages(name, function):
        return lambda _, stages, __: [setattr(s, name, function.__get__(s)) for s in stages]

    def on_schedule(name, function):
        return lambda schedule, *_: setattr(schedule, name, function.__get__(schedule))

    def swap(schedule, stages, step):
        if step == 0:
            old = schedule._stage
            new = rewiring(type(old))(old.submod, old.stage_index, 2, CPU)
            schedule._stage = new

    @on_ranks(2)
    def _(rank):
        for change in (
            on_stages("forward_maybe_with_nosync", doubling),
            on_stages("clear_runtime_states", zeroing),
            on_schedule("_compute_loss", lambda _, output, target, kwargs: mse(output, -target)),
            on_schedule("_split_inputs", halves),
            swap,
        ):
            assert_honoured(rank, change, names=["1F1B"])
        merging = on_schedule("_merge_outputs", lambda _, chunks: len(chunks))
        assert run(ours, "1F1B", rank, merging)[0][1] == [None, 4][rank]


def test_every_method_of_pytorchs_is_called_or_refused():
    def spy(original, calls, name):
        return lambda *args, **kwargs: calls.add(name) or original(*args, **kwargs)

    @on_ranks(1)
    def _(rank):
        x, y = data(8)
        schedule = build_alone()
        # These do nothing in a step, or serve PyTorch's trial run and warm-up.
        idle = {"step", "eval", "register_custom_function", "_load_csv", "_dump_csv"}
        idle |= {"_validate_and_set_stage_mapping", "_prepare_schedule_with_comms"}
        for owner, counterpart in (
            (schedule._stages[1], theirs.PipelineStage),
            (schedule._stages[0], theirs.PipelineStage),
            (schedule, theirs.ScheduleZBVZeroBubble),
        ):
            calls, accepted = owner.__dict__.setdefault("calls", set()), set()
            for name, _ in inspect.getmembers(counterpart, callable):
                if name.startswith("__") or name in idle | owner._without_effect:
                    continue
                setattr(owner, name, spy(getattr(owner, name, None), calls, name))
                try:
                    schedule.step(x, target=y)
                    accepted.add(name)
                except NotImplementedError as error:
                    assert f"overrides {name}," in str(error)
                delattr(owner, name)
            # The first stage receives no activation, and the last no gradient.
            ends = {"_retrieve_recv_activations", "_retrieve_recv_grads"}
            assert len(accepted) > 5 and len(accepted - calls) <= 1 and accepted - calls <= ends


def build_alone(kind=ours.ScheduleZBVZeroBubble, parts=None, loss=mse, stage=None, **options):
    stage = stage or ours.PipelineStage
    stages = [stage(part, i, 2, CPU) for i, part in enumerate(parts or twins(2)[0])]
    return kind(stages, 4, loss, **options)


def test_a_method_that_is_replaced_on_our_class_is_seen(monkeypatch):
    @on_ranks(1)
    def _(rank):
        schedule, (x, y), seen = build_alone(), data(8), []
        schedule.step(x, target=y)
        original = ours.PipelineStage.backward_weight_one_chunk

        def counted(self, chunk, last_backward=False):
            seen.append((self.stage_index, chunk, last_backward))
            original(self, chunk, last_backward)

        monkeypatch.setattr(ours.stage._PipelineStageBase, "backward_weight_one_chunk", counted)
        schedule.step(x, target=y)
        assert sorted(seen) == [(s, m, m == 3) for s in range(2) for m in range(4)]
        monkeypatch.setattr(ours.PipelineStage, "is_last", property(lambda _: False))
        with pytest.raises(NotImplementedError, match="stage 0 overrides is_last"):
            schedule.step(x, target=y)


@pytest.mark.parametrize(
    ("on_stage", "name", "value"),
    [
        (False, "_n_microbatches", 2),
        (False, "stage_index_to_group_rank", {0: 0, 1: 1}),
        (False, "_loss_fn", None),
        (True, "stage_index_to_group_rank", {0: 0, 1: 1}),
        (True, "num_stages", 3),
        (True, "device", "meta"),
    ],
)
def test_an_attribute_that_is_read_once_cannot_be_replaced(on_stage, name, value):
    @on_ranks(1)
    def _(rank):
        schedule, (x, y) = build_alone(), data(8)
        schedule.step(x, target=y)
        setattr(schedule._stages[0] if on_stage else schedule, name, value)
        with pytest.raises(RuntimeError, match=f"{name.strip('_')}.* cannot be changed"):
            schedule.step(x, target=y)


class Passing(ours.PipelineStage):
    def backward_one_chunk(self, *args, **kwargs):
        super().backward_one_chunk(*args, **kwargs)


class Balancing(nn.Identity):
    def forward(self, x):
        pipeloom.add_loss(x.mean())
        return x


def test_what_an_override_cannot_do_is_refused():
    class Looping(ours.ScheduleZBVZeroBubble):
        def _step_microbatches(self, args, kwargs, *_, **__):
            self._stages[0].forward_one_chunk(0, args[0], kwargs[0])

    class Sending(ours.ScheduleZBVZeroBubble):
        def _step_microbatches(self, *_, **__):
            self._stages[0].get_fwd_recv_ops(0)

    class Idle(ours.ScheduleZBVZeroBubble):
        def _step_microbatches(self, *_, **__):
            pass

    def stage(**methods):
        return type("Own", (ours.PipelineStage,), methods)

    def early(self, chunk, *args, **kwargs):
        return ours.PipelineStage.forward_one_chunk(self, chunk + 1, *args, **kwargs)

    def new_loss():
        schedule = build_alone(loss=nn.MSELoss(reduction="sum"), reduction=None)
        schedule.executor.check()
        schedule._loss_fn = mse
        return schedule

    @on_ranks(1)
    def _(rank):
        x, y = data(8)
        with pytest.raises(NotImplementedError, match="of the schedule itself"):
            build_alone(stage=Passing).executor.step(pipeloom.Batch(x, target=y))
        recomputed = functools.partial(Passing, recompute=True)
        for message, arguments in {
            "a loop of your own cannot call it": {"kind": Looping},
            "does not support get_fwd_recv_ops": {"kind": Sending},
            "must call the original": {"kind": Idle},
            "recompute=True cannot go with an override of backward_one": {"stage": recomputed},
            "reduction=None cannot go with": {"stage": Passing, "reduction": None},
            "_loss_fn cannot take the place of a MSELoss": None,
            "add_loss cannot be used": {"stage": Passing, "parts": [block(), Balancing()]},
            "0F0 has left nothing": {"stage": stage(forward_one_chunk=lambda *_, **__: None)},
            "1I0 has not left a gradient": {"stage": stage(backward_one_chunk=lambda *_, **__: 0)},
            "outside the schedule's action": {"stage": stage(forward_one_chunk=early)},
        }.items():
            group = torch.distributed.new_group()
            schedule = new_loss() if arguments is None else build_alone(**arguments)
            for each in schedule._stages if arguments else ():
                each.group = group
            with pytest.raises(Exception, match=message):
                schedule.step(x, target=y)


def test_an_overriding_stage_keeps_the_executors_arithmetic():
    class Scaled(nn.Linear):
        def forward(self, x, by):
            return super().forward(x) * by

    @on_ranks(1)
    def _(rank):
        def gradients(stage, kind, frozen):
            torch.manual_seed(1)
            parts = [Scaled(6, 6).requires_grad_(not frozen), Scaled(6, 6)]
            (x, y), head, builds = data(8), torch.randn(6, requires_grad=True), []
            by = torch.randn(8, 1, requires_grad=not frozen)
            x.requires_grad_(not frozen)
            stage = functools.partial(stage, dw_builder=lambda: lambda: builds.append(1))
            schedule = build_alone(kind, parts, lambda out, y: mse(out * head, y), stage)
            for options in ({"weight": 0.5, "loss_scale": 8.0}, {"max_grad_norm": 0.1}):
                output = schedule.step(x, by=by, target=y, step_options=options)
            losses = []
            few = schedule.eval(x[:3], by=by[:3], target=y[:3], losses=losses)
            leaves = [x, by, head, *nn.ModuleList(parts).parameters()]
            return output, few, losses, len(builds), [each.grad for each in leaves]

        for kind in ours.ScheduleInterleaved1F1B, ours.ScheduleZBVZeroBubble:
            for frozen in False, True:
                assert_close(*(gradients(s, kind, frozen) for s in (Passing, ours.PipelineStage)))


def test_no_tensor_and_no_cycle_outlives_an_overriding_step():
    @on_ranks(1)
    def _(rank):
        schedule, (x, y), made = build_alone(stage=Passing), data(8), []
        schedule.step(x, target=y)
        for stage in schedule._stages:
            stage.submod.register_forward_hook(lambda _, __, out: made.append(weakref.ref(out)))
        gc.disable()
        schedule.step(x, target=y)
        schedule.eval(x, target=y)
        assert len(made) == 16 and not any(each() is not None for each in made)


def test_the_manuals_override():
    @on_ranks(1)
    def _(rank):
        names = {"PipelineStage": ours.PipelineStage}
        exec(manual.sample("override"), names)
        (parts, reference), (x, y) = twins(2), data(8)
        for piece, target in zip(x.chunk(4), y.chunk(4), strict=True):
            hidden = reference[0](piece)
            hidden.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
            mse(reference[1](hidden), target).backward()
        build_alone(parts=parts, stage=names["Clamping"], scale_grads=False).step(x, target=y)
        assert_same_gradients(parts, reference, range(2))


def custom_functions(library, calls, in_parallel=False):
    """One for each kind of compute, as they are written for PyTorch's runtime."""
    module = library.schedules

    def find(action, context):
        schedule = context.schedule_ref
        stages = {stage.stage_index: stage for stage in schedule._stages}
        calls[action.computation_type.value] += 1
        schedule._assert_unsharded(stages[action.stage_index])
        return schedule, stages, action.stage_index, action.microbatch_index

    def forward(action, context):
        schedule, stages, index, chunk = find(action, context)
        if index > 0 and index - 1 not in stages:
            module._wait_batch_p2p(schedule.fwd_recv_ops.pop((index, chunk)))
        inputs = context.arg_mbs[chunk], context.kwarg_mbs[chunk]
        output = stages[index].forward_one_chunk(chunk, *inputs)
        schedule._maybe_compute_loss(stages[index], output, context.target_mbs, chunk)
        if index + 1 in stages:
            stages[index + 1].set_local_fwd_input(output, chunk)

    def backward(action, context):
        schedule, stages, index, chunk = find(action, context)
        stage, full = stages[index], action.computation_type == module.FULL_BACKWARD
        if not stage.is_last and index + 1 not in stages:
            module._wait_batch_p2p(schedule.bwd_recv_ops.pop((index, chunk)))
        schedule.backward_counter[index] += full
        last = full and schedule.backward_counter[index] == 4
        stage.backward_one_chunk(chunk, schedule._maybe_get_loss(stage, chunk), full, last)
        if index - 1 in stages:
            stages[index - 1].set_local_bwd_input(stage.get_local_bwd_output(chunk), chunk)

    def weights(action, context):
        schedule, stages, index, chunk = find(action, context)
        schedule.backward_counter[index] += 1
        stages[index].backward_weight_one_chunk(chunk, schedule.backward_counter[index] == 4)

    def overlap(action, context):
        calls["pair"] += 1
        first, second = action.sub_actions
        if not in_parallel:
            backward(second, context)
            return forward(first, context)
        # Each half waits for the other to be under way.
        barrier = threading.Barrier(2, timeout=30)

        def meet(*_):
            barrier.wait()

        stages = {stage.stage_index: stage for stage in context.schedule_ref._stages}
        ahead, behind = stages[first.stage_index], stages[second.stage_index]
        root = context.schedule_ref._maybe_get_loss(behind, second.microbatch_index)
        if root is None:
            root = behind.fwd_cache[second.microbatch_index][0][0]
        root.register_hook(meet)
        thread = threading.Thread(target=backward, args=(second, context))
        with ahead.submod.register_forward_pre_hook(meet):
            thread.start()
            forward(first, context)
        thread.join()

    return {
        module.FORWARD: forward,
        module.FULL_BACKWARD: backward,
        module.BACKWARD_INPUT: backward,
        module.BACKWARD_WEIGHT: weights,
        module.OVERLAP_F_B: overlap,
    }


def register(schedule, functions):
    for kind, function in functions.items():
        schedule.register_custom_function(kind, function)


@has_reference
@everywhere
def test_custom_functions_run_every_kind_of_compute(on):
    @on_ranks(2, on, ordered=True)
    def _(rank):
        results = []
        for library in ours, theirs:
            calls = collections.Counter()

            def change(schedule, stages, step, library=library, calls=calls):
                register(schedule, {} if step else custom_functions(library, calls))

            results.append((run(library, "DualPipeV", rank, change), dict(calls)))
        assert results[0][1].keys() == {"F", "B", "I", "W", "pair"}
        assert_close(*results, rtol=1e-12, atol=1e-14)


def test_the_halves_of_a_pair_run_on_two_threads():
    @on_ranks(2)
    def _(rank):
        calls, pair = collections.Counter(), ours.schedules.OVERLAP_F_B
        functions = {pair: custom_functions(ours, calls, in_parallel=True)[pair]}

        def change(schedule, *_):
            register(schedule, functions)

        actual, wanted = (
            run(ours, "DualPipeV", rank, each, scale_grads=False) for each in (change, unchanged)
        )
        assert calls["pair"] > 0
        assert_close(actual, wanted, rtol=1e-12, atol=1e-14)


def test_what_a_custom_function_cannot_do_is_refused():
    def scaling(action, context):
        context.schedule_ref._stages[0].scale_grads(3)

    def elsewhere(function):
        def call(*arguments):
            with ThreadPoolExecutor() as pool:
                pool.submit(function, *arguments).result()

        return call

    @on_ranks(1)
    def _(rank):
        x, y = data(8)
        module, functions = ours.schedules, custom_functions(ours, collections.Counter())
        pair = module.OVERLAP_F_B
        stages = [ours.PipelineStage(block(), i, 2, CPU) for i in range(2)]
        rows = ["0F0 0F1 1F0 1B0 1F1 1B1 0F2 (1F2;0B0)OVERLAP_F_B 1B2 0B1 0B2"]
        schedule = ours.ScheduleCustom(stages, pipeloom.Schedule(rows), mse)
        schedule.step(x, target=y)
        with pytest.raises(RuntimeError, match="whether OVERLAP_F_B has a custom function"):
            schedule.register_custom_function(pair, print)
        same = pipeloom.Schedule(["0F0 0F1 (1F0;1B0)OVERLAP_F_B 1F1 1B1 0B0 0B1"])
        with pytest.raises(NotImplementedError, match="different microbatches"):
            ours._driver.check_pairs(same)
        for ranks, count in itertools.product(range(1, 5), range(1, 13)):
            ours._driver.check_pairs(pipeloom.generate("dualpipe-v", ranks, count))
        for message, kind, function in (
            ("on another thread", module.FULL_BACKWARD, elsewhere(functions[module.B])),
            ("scale_grads cannot be called", module.FORWARD, scaling),
        ):
            group = torch.distributed.new_group()
            stages = [ours.PipelineStage(block(), i, 2, CPU, group=group) for i in range(2)]
            schedule = ours.ScheduleCustom(stages, pipeloom.Schedule(rows), mse)
            schedule.register_custom_function(kind, function)
            with pytest.raises(Exception, match=message):
                schedule.step(x, target=y)


def reducing(self, backward_type, bwd_kwargs, last_backward=False):
    """Has the wrapper reduce in the last backward, ahead of the executor."""
    if hasattr(self.submod, "set_requires_gradient_sync"):
        self.submod.set_requires_gradient_sync(last_backward)
        self.submod.set_is_last_backward(last_backward)
    return ours.PipelineStage.backward_maybe_with_nosync(self, backward_type, bwd_kwargs)


@pytest.mark.parametrize("mode", ["ddp", "fsdp", "dtensor"])
@pytest.mark.parametrize("on", ["cpu", "sim-nccl"])
def test_overrides_and_custom_functions_on_wrapped_stages(on, mode):
    @on_ranks(4, on)
    def _(rank):
        mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("pp", "inner"))
        (index, replica), inner = divmod(rank, 2), mesh["inner"]
        for name in "ZBVZeroBubble", "DualPipeV":
            (parts, reference), mine = twins(4), placed(name, index)
            for i in mine:
                if mode == "ddp":
                    parts[i] = DistributedDataParallel(parts[i], process_group=inner.get_group())
                elif mode == "fsdp":
                    fully_shard(parts[i][0], mesh=inner)
                    fully_shard(parts[i], mesh=inner)
                else:
                    tensor_parallel(parts[i], inner, Replicate(), i == 0, i == 3)
            schedule = build(ours, name, parts, index, group=mesh.get_group("pp"))
            if name == "DualPipeV":
                register(schedule, custom_functions(ours, collections.Counter()))
            for stage in schedule._stages:
                stage.backward_maybe_with_nosync = types.MethodType(reducing, stage)
            for final in False, True:
                x, y = data(2, 8)
                mse(chain(reference, x), y).backward()
                x, y = (t.flatten(0, 1) if mode == "dtensor" else t[replica] for t in (x, y))
                schedule.step(x, target=y, finalize_gradients=final)
            assert_same_gradients(parts, reference, mine)


@pytest.mark.parametrize("name", ["Interleaved1F1B", "ZBVZeroBubble"])
def test_an_early_reduction_misses_no_part_of_a_float32_sum(name):
    @on_ranks(2)
    def _(rank):
        mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("dp", "pp"))
        (parts, reference), (x, y) = twins(2), data(2, 8)
        mse(chain(reference, x), y).backward()
        for part in parts:
            fully_shard(part.bfloat16(), mesh=mesh["dp"])
        stage = type("Own", (ours.PipelineStage,), {"backward_maybe_with_nosync": reducing})
        stage = functools.partial(stage, group=mesh.get_group("pp"))
        schedule = build_alone(ours.schedules.get_schedule_class(name), parts, stage=stage)
        schedule.step(x[rank].bfloat16(), target=y[rank].bfloat16())
        weights = (nn.ModuleList(each).parameters() for each in (parts, reference))
        for weight, wanted in zip(*weights, strict=True):
            assert (weight.grad.full_tensor() - wanted.grad).norm() < 0.03 * wanted.grad.norm()
