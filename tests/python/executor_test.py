"""pipeloom.Executor, on Gloo ranks and on the simulated accelerator."""

import contextlib
import contextvars
import copy
import gc
import json
import os
import signal
import threading
import time
import traceback
import weakref
from pathlib import Path

import pipeloom
import pytest
import torch
import torch.distributed as dist
from pipeloom import Batch, Executor, ExecutorError, Stage
from ranks import (
    WIDTH,
    assert_same_gradients,
    block,
    chain,
    data,
    device,
    everywhere,
    linear,
    mse,
    on_ranks,
    seed,
    transport,
    twins,
)
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint


def make(name, parts, rank, loss=mse, **options):
    schedule = pipeloom.load(name)
    mine = schedule.stages_of(rank)
    options |= {"device": device(), "transport": transport()}
    return Executor(schedule, [parts[index] for index in mine], loss, **options), mine


@everywhere
def test_every_schedule_gives_the_reference(on):
    @on_ranks(2, on)
    def _(rank):
        for generator in pipeloom.generators():
            if generator.forward_only:
                continue
            schedule = pipeloom.generate(generator.name, 2, 4)
            parts, reference = twins(schedule.num_stages)
            executor, mine = make(schedule, parts, rank, share_loss=True)
            for _ in range(2):
                x, y = data(10)
                wanted = mse(chain(reference, x), y)
                wanted.backward()
                assert_close(executor.step(Batch(x, target=y)).loss, wanted)
                evaluated = executor.evaluate(Batch(x, target=y), return_outputs=True)
                assert_close(evaluated.loss, wanted)
                if schedule.num_stages - 1 in mine:
                    assert_close(torch.cat(evaluated.outputs), chain(reference, x))
            assert_same_gradients(parts, reference, mine)
            assert executor.step_count == 2


class Spread(nn.Linear):
    def forward(self, inputs, mask, scale):
        hidden = super().forward(inputs["x"].mul_(2)) * mask
        return [hidden.t().contiguous().t(), None, inputs["ids"], hidden > 0]


class Middle(nn.Linear):
    def forward(self, hidden, nothing, ids, positive, mask, scale):
        assert nothing is None and ids.dtype == torch.int64 and positive.dtype == torch.bool
        return super().forward(hidden * positive) * scale + ids


class Join(nn.Linear):
    def forward(self, hidden, mask, scale):
        return {"y": super().forward(hidden) * mask, "name": "out"}


@pytest.mark.parametrize("recompute", [False, True])
@everywhere
def test_nested_data_of_changing_lengths(on, recompute):
    @on_ranks(3, on)
    def _(rank):
        parts = [linear(kind) for kind in (Spread, Middle, Join)]
        reference = copy.deepcopy(parts)
        stages = [Stage(part, recompute=recompute) for part in parts]

        def loss(output, target, power):
            return (output["y"] - target[0]).abs().pow(power).sum()

        executor, mine = make(
            "zb-h1:p=3,m=4", stages, rank, loss, shapes="dynamic", reduction="per_token"
        )
        for lengths in ([1, 7, 3, 2], [5, 2, 2, 9]):
            batches = []
            for length in lengths:
                x, y = data(length)
                ids = torch.randint(5, (length, 1), device=device())
                mask = torch.rand(length, 1, device=device())
                output = chain(reference, {"x": x.clone(), "ids": ids}, mask=mask, scale=3)
                (loss(output, [y], 3) / sum(lengths)).backward()
                batches.append(
                    Batch(
                        {"x": x, "ids": ids},
                        target=[y],
                        loss_kwargs={"power": 3},
                        mask=mask,
                        scale=3,
                    )
                )
            result = executor.step(batches, token_count=sum(lengths), return_outputs=True)
            if rank == 2:
                assert result.outputs[-1]["name"] == "out"
                assert_close(result.outputs[-1]["y"], output["y"])
        assert_same_gradients(parts, reference, mine)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.before, self.inner, self.reentrant = block(), block(), reentrant

    def forward(self, x):
        return checkpoint(self.inner, self.before(x), use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
@everywhere
def test_checkpointed_stages(on, reentrant):
    @on_ranks(2, on)
    def _(rank):
        for name in ("interleaved", "zb-v"):
            parts, reference = twins(4, lambda: Checkpointed(reentrant))
            executor, mine = make(f"{name}:p=2,m=4", parts, rank)
            x, y = data(8)
            mse(chain(reference, x), y).backward()
            calls = []
            parts[mine[-1]].inner.register_forward_pre_hook(lambda *_, c=calls: c.append(None))
            executor.step(Batch(x, target=y))
            assert_same_gradients(parts, reference, mine)
            # Each microbatch is recomputed once.
            assert len(calls) == 2 * 4


@pytest.mark.parametrize("on", ["sim-c10d", "sim-nccl"])
def test_the_callers_state_reaches_autograds_device_thread(on):
    variable = contextvars.ContextVar("variable")

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.stream = torch.sim.current_stream()
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            assert torch.sim.current_stream() == ctx.stream
            # An older PyTorch shows its device threads no context.
            if torch.__version__ >= "2.12":
                # Compiled backwards look for it there.
                assert torch._C._get_obj_in_tls("context")[variable] == ctx.stream
            return gradient

    class Noisy(nn.Linear):
        checkpointed = False

        def inner(self, x):
            return Probe.apply(nn.functional.dropout(super().forward(x)).tanh())

        def forward(self, x):
            return (
                checkpoint(self.inner, x, use_reentrant=False)
                if self.checkpointed
                else self.inner(x)
            )

    @on_ranks(2, on)
    def _(rank):
        variable.set(torch.Stream(device()))
        gradients = {}
        for how in "kept", "recomputed", "checkpointed":
            with torch.sim.stream(variable.get()), torch.autocast("sim", torch.bfloat16):
                seed(1)
                parts = [linear(Noisy).float() for _ in range(4)]
                for part in parts:
                    part.checkpointed = how == "checkpointed"
                stages = [Stage(part, recompute=how == "recomputed") for part in parts]
                executor, mine = make("zb-v:p=2,m=4", stages, rank, seed=3)
                x, y = (each.float() for each in data(8))
                output = executor.step(Batch(x, target=y), return_outputs=True).outputs
                assert all(each.dtype == torch.bfloat16 for each in output)
                gradients[how] = [parts[index].weight.grad.cpu() for index in mine]
                executor.close()
            assert_close(gradients[how], gradients["kept"], rtol=0.02, atol=1e-3)


@everywhere
def test_replicas_tied_weights_and_clipping(on):
    @on_ranks(4, on)
    def _(rank):
        pipelines = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
        replicas = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
        index, replica = divmod(rank, 2)
        parts, reference = twins(2)
        reference[1][0].weight = reference[0][0].weight
        stages = [Stage(part, tied={"in": part[0].weight}) for part in parts]
        executor, mine = make(
            "1f1b:p=2,m=2", stages, index, group=pipelines[replica], data_parallel=replicas[index]
        )
        x, y = data(2, 4)
        mse(chain(reference, x), y).backward()
        norm = nn.utils.clip_grad_norm_(nn.ModuleList(reference).parameters(), 0.01)
        result = executor.step(Batch(x[replica], target=y[replica]), max_grad_norm=0.01)
        assert_close(result.grad_norm, norm)
        assert_same_gradients(parts, reference, mine)


def test_tied_weights_are_checked_by_name():
    class Head(nn.Linear):
        def forward(self, output, target):
            return mse(super().forward(output), target)

    @on_ranks(1)
    def _(rank):
        parts, reference = twins(2, lambda: nn.Linear(WIDTH, WIDTH))
        for module, weight, message in [
            (parts[0], "wieght", "'in' of stage 0 names 'wieght'"),
            (torch.sin, "weight", "'in' of stage 0 names 'weight'"),
            (parts[0], 3, "'in' of stage 0 must be a tensor"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                Executor("zb-v:p=1,m=2", [Stage(module, tied={"in": weight}), parts[1]], mse)

        head = Head(WIDTH, WIDTH, bias=False)
        stages = [Stage(parts[0], tied={"in": "weight"}), Stage(parts[1], tied={"in": head.weight})]
        executor = Executor("zb-v:p=1,m=2", stages, head)
        x, y = data(4)
        mse(chain(reference, x) @ reference[0].weight.T, y).backward()
        executor.step(Batch(x, target=y))
        assert_same_gradients(parts, reference, range(2))
        assert_close(head.weight.grad, reference[0].weight.grad)
        head.load_state_dict(copy.deepcopy(head.state_dict()), assign=True)
        with pytest.raises(ValueError, match="'in' is no longer a parameter of stage 1"):
            executor.step(Batch(x, target=y))


def test_one_ranks_bad_step_option_fails_both():
    @on_ranks(2)
    def _(rank):
        executor, _ = make("1f1b:p=2,m=2", twins(2)[0], rank, timeout=30, first_step_timeout=30)
        with pytest.raises(Exception, match="does not support clip"):
            executor.step(**({"clip": 1} if rank == 0 else {}))


@everywhere
def test_a_skip_connection_with_routes(on):
    @on_ranks(3, on)
    def _(rank):
        parts, reference = twins(3)
        x, y = data(4)
        hidden = reference[0](x)
        mse(reference[2](reference[1](hidden) * hidden.sin()), y).backward()
        stages = [
            Stage(lambda x: (h := parts[0](x), h.sin()), routes={1: [0], 2: [1]}),
            parts[1],
            lambda near, far: parts[2](near * far),
        ]
        schedule = pipeloom.load("zb-h1:p=3,m=4").replace(skips=[(0, 2)])
        executor, mine = make(schedule, stages, rank)
        executor.step(Batch(x, target=y))
        assert_same_gradients(parts, reference, mine)


def test_static_shapes_say_how_to_change():
    @on_ranks(2)
    def _(rank):
        executor, _ = make("1f1b:p=2,m=2", twins(2)[0], rank)
        for rows in (4, 6):
            executor.forget_shapes()
            x, y = data(rows)
            executor.step(Batch(x, target=y))
        x, y = data(8)
        with pytest.raises(ExecutorError, match=r'shapes="dynamic".*forget_shapes'):
            executor.step(Batch(x, target=y))


class Bomb(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        explode()


def explode(*_):
    raise ZeroDivisionError("the stage blew up")


@pytest.mark.parametrize("where", ["forward", "backward", "loss", "hook"])
@everywhere
def test_an_exception_keeps_its_traceback_and_reaches_the_peer(on, where):
    @on_ranks(2, on)
    def _(rank):
        last = {"forward": explode, "backward": Bomb.apply}.get(where, block())
        loss = explode if where == "loss" else mse
        executor, _ = make("zb-h1:p=2,m=2", [block(), last], rank, loss)
        if where == "hook" and rank == 1:
            executor.register_post_hook(explode, kinds=["compute"])
        reasons = []
        executor.register_abort_hook(reasons.append)
        x, y = data(4)
        expected = ZeroDivisionError if rank == 1 else ExecutorError
        with pytest.raises(expected, match="the stage blew up") as raised:
            executor.step(Batch(x, target=y))
            executor.synchronize()
        if rank == 1:
            assert traceback.extract_tb(raised.value.__traceback__)[-1].name == "explode"
            assert "stage 1, microbatch 0" in raised.value.__notes__[0]
        assert len(reasons) == 1 and "rank 1" in str(reasons[0])
        with pytest.raises(ExecutorError, match="has failed"):
            executor.step(Batch(x, target=y))


class Opaque(torch.Tensor):
    @staticmethod
    def __new__(cls, like):
        return torch.Tensor._make_wrapper_subclass(cls, like.shape)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Opaque(args[0])


@pytest.mark.parametrize(
    ("first", "rows", "message"),
    [
        (nn.Identity(), 2, "2 rows, too few for 3 microbatches"),
        (lambda x: {"x": x}, 3, "output 0 of stage 0 is a dict"),
        (Opaque, 3, "subclass"),
    ],
)
def test_one_ranks_bad_input_fails_both(first, rows, message):
    @on_ranks(2)
    def _(rank):
        executor, _ = make("1f1b:p=2,m=3", [first, block()], rank)
        with pytest.raises(Exception, match=message):
            executor.step(Batch(data(rows)[0]) if rank == 0 else None)


@pytest.mark.parametrize("during", ["start", "step"])
def test_ctrl_c_ends_a_wait(during):
    @on_ranks(2)
    def _(rank):
        side = dist.new_group()
        if during == "step":
            executor, _ = make("1f1b:p=2,m=2", twins(2)[0], rank)
        if rank == 1:
            # That this thread gets to run also shows that the wait has released the GIL.
            threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                executor.step() if during == "step" else make("1f1b:p=2,m=2", twins(2)[0], rank)
        dist.barrier(side)


def test_a_programs_own_sigint_handler_lets_the_step_finish():
    @on_ranks(2)
    def _(rank):
        seen = []
        signal.signal(signal.SIGINT, lambda *_: seen.append(1))
        executor, _ = make("1f1b:p=2,m=2", twins(2)[0], rank)
        executor.register_pre_hook(lambda _: os.kill(os.getpid(), signal.SIGINT), kinds=["step"])
        x, y = data(4)
        executor.step(Batch(x, target=y))
        executor.check()
        assert seen == [1]


def test_a_timeout_runs_the_abort_hook_on_another_thread():
    @on_ranks(2)
    def _(rank):
        side = dist.new_group()
        executor, _ = make("1f1b:p=2,m=2", twins(2)[0], rank)
        x, y = data(4)
        executor.step(Batch(x, target=y))
        if rank == 1:
            threads = []
            executor.register_abort_hook(lambda _: threads.append(threading.get_ident()))
            executor.set_timeout(0.2)
            with pytest.raises(ExecutorError, match="timed out") as raised:
                executor.step(Batch(x, target=y))
            assert raised.value.code == "DEADLINE_EXCEEDED"
            assert len(threads) == 1 and threads[0] != threading.get_ident()
        dist.barrier(side)


def test_hooks_see_each_action_until_they_are_removed():
    @on_ranks(2)
    def _(rank):
        executor, _ = make("zb-v:p=2,m=4", twins(4)[0], rank)
        before, after = [], []
        x, y = data(8)
        with (
            executor.register_pre_hook(before.append),
            executor.register_post_hook(after.append, kinds=["compute"]),
        ):
            executor.step(Batch(x, target=y))
        count = len(before)
        executor.step(Batch(x, target=y))
        assert len(before) == count and before[0].kind == "step"
        assert tuple(event.action for event in after) == executor.schedule.rows[rank]
        assert [e.id for e in after] == [e.id for e in before if e.kind == "compute"]
        assert after[0].tensors[0].shape == (2, WIDTH) and after[0].finished
        assert {e.peer for e in before if e.kind == "message"} == {1 - rank}


def test_observers(tmp_path):
    @on_ranks(2)
    def _(rank):
        parts = twins(2)[0]
        parts[1].register_forward_hook(lambda *_: time.sleep(0.02))
        executor, _ = make("zb-h1:p=2,m=2", parts, rank, flight_record=tmp_path / "flight")
        x, y = data(4)
        with executor.trace() as tracer, executor.profile() as profiler:
            for _ in range(2):
                executor.step(Batch(x, target=y))
            tracer.write(tmp_path / "trace.json")
            assert "<html" in executor.schedule.draw("html", measured=tracer.gather())
            assert profiler.gather().forward[1] >= 20
        executor.check_finite()
        x[3, 0] = float("nan")
        with pytest.raises(ExecutorError, match="0F1"):
            executor.step(Batch(x, target=y))

    names = {
        event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    }
    assert {"0F0", "1W1"} <= names
    assert len(list((tmp_path / "flight").iterdir())) == 2


@everywhere
def test_overlapped_pairs_plan_edits_and_context(on):
    @on_ranks(2, on)
    def _(rank):
        parts, reference = twins(4)
        pairs, plans, contexts = [], [], []

        def backward_first(action, forward, backward):
            pairs.append((action, forward))
            backward()
            forward()

        def loss(output, target):
            contexts.append(pipeloom.stage_context())
            return mse(output, target)

        executor, mine = make(
            "dualpipe-v:p=2,m=4",
            parts,
            rank,
            loss,
            run_overlapped=backward_first,
            edit_plan=lambda plan: plans.append(plan.digest) or plan,
            first_step=7,
        )
        x, y = data(8)
        mse(chain(reference, x), y).backward()
        executor.step(Batch(x, target=y))
        assert_same_gradients(parts, reference, mine)
        assert executor.plan.digest in plans
        with pytest.raises(RuntimeError, match="already run"):
            pairs[0][1]()
        assert contexts == [(3, m, 7, True, False, 0.25) for m in range(4) if rank == 0]


def test_nothing_outlives_its_use():
    @on_ranks(1)
    def _(rank):
        parts = twins(2)[0]
        seen = []
        for part in parts:
            part.register_forward_hook(lambda _, __, output: seen.append(weakref.ref(output)))
        executor = Executor("zb-v:p=1,m=2", parts, mse)
        x, y = data(4)
        result = executor.step(Batch(x, target=y))
        assert len(seen) == 4 and all(each() is None for each in seen)
        assert result.loss.grad_fn is None
        executor.register_pre_hook(lambda _, owner=executor: None)
        dead = weakref.ref(executor)
        del executor
        gc.collect()
        assert dead() is None


@pytest.mark.skipif(torch.__version__ < "2.12", reason="this Gloo does not name its threads")
def test_gloos_threads_change_their_policy_only_on_request():
    def of_threads(read):
        found = {}
        for task in Path("/proc/self/task").iterdir():
            # A thread may end meanwhile.
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                found[int(task.name)] = read(task)
        return found

    def threads():
        return of_threads(lambda task: (task / "comm").read_text())

    def not_default():
        policies = of_threads(lambda task: os.sched_getscheduler(int(task.name)))
        return {thread: each for thread, each in policies.items() if each != os.SCHED_OTHER}

    if os.sched_getscheduler(0) != os.SCHED_OTHER:
        pytest.skip("threads inherit another policy than the default here")

    @on_ranks(2)
    def _(rank):
        dist.barrier()
        dist.barrier(dist.new_group())
        x, y = data(4)
        executor = Executor("1f1b:p=2,m=2", twins(2)[0][rank], mse)
        executor.step(Batch(x, target=y))
        assert not_default() == {}

        first, second = (thread for thread, name in threads().items() if name == "gloo_tcp_loop\n")
        os.sched_setscheduler(second, os.SCHED_IDLE, os.sched_param(0))
        assert pipeloom.stop_gloo_preempting() == 1
        assert not_default() == {first: os.SCHED_BATCH, second: os.SCHED_IDLE}
        assert pipeloom.stop_gloo_preempting() == 0


def test_a_batch_of_unequal_rows_is_not_split():
    with pytest.raises(ValueError, match="tensors of 4 and of 8 rows"):
        Batch(torch.ones(8, 2), target={"y": torch.ones(4, 2)}).split(4)


def test_bad_options_are_named():
    @on_ranks(1)
    def _(rank):
        for options, message in [
            ({"shape": "dynamic"}, "does not support shape"),
            ({"reduction": "avg"}, "per_token"),
            ({"timeout": 0}, "positive"),
            ({"transport": "nccl", "group": dist.group.WORLD}, "NCCL|nccl"),
        ]:
            with pytest.raises((TypeError, ValueError, ExecutorError), match=message):
                Executor("gpipe:p=1,m=2", block(), mse, **options)
        with pytest.raises(ValueError, match=r"stages \[0, 1\]"):
            Executor("zb-v:p=1,m=2", block(), mse)
        with pytest.raises(ExecutorError, match="for 2 ranks"):
            Executor("gpipe:p=2,m=2", block(), mse)
        with Executor("gpipe:p=1,m=2", block(), mse) as executor, pytest.raises(TypeError):
            executor.step(torch.ones(2))
        with pytest.raises(ExecutorError, match="closed"):
            executor.step()
