"""pipeloom.pipelining and the bridge, beside torch.distributed.pipelining."""

import copy
import os

import pipeloom
import pipeloom.bridge
import pipeloom.pipelining as ours
import pytest
import torch
import torch.distributed as dist
import torch.distributed.pipelining as theirs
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
    whole,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

SINGLE = ["GPipe", "1F1B"]
V = ["ZBVZeroBubble", "DualPipeV"]
SEVEN = [*SINGLE, "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", *V]
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def no_warm_up(monkeypatch):
    """An older PyTorch warms up the links of a V with a send to itself, which Gloo refuses."""
    if torch.__version__ < "2.14":
        monkeypatch.setattr(theirs.PipelineStage, "_get_init_p2p_neighbors_ops", lambda _: [])


def placed(name, rank):
    return [rank] if name in SINGLE else [rank, 3 - rank] if name in V else [rank, rank + 2]


def build(library, name, parts, rank, loss=mse, group=None, get_mesh=None, csv=None, **arguments):
    meshes = {"get_mesh": get_mesh} if library is ours or torch.__version__ >= "2.12" else {}
    stages = [
        library.PipelineStage(parts[i], i, len(parts), device(), group=group, **meshes)
        for i in placed(name, rank)
    ]
    schedules = library.schedules
    kind = schedules._PipelineScheduleRuntime if csv else schedules.get_schedule_class(name)
    single = issubclass(kind, schedules.PipelineScheduleSingle)
    if library is ours:
        arguments["transport"] = transport()
    schedule = kind(stages[0] if single else stages, n_microbatches=4, loss_fn=loss, **arguments)
    if csv:
        schedule._load_csv(str(csv))
    return schedule


def tensor_parallel(part, mesh, boundary, first, last):
    """With a `boundary` placement, DTensors pass between stages."""
    inner = boundary or Replicate()
    plan = {
        "0": ColwiseParallel(input_layouts=Replicate() if first else inner),
        "2": RowwiseParallel(
            output_layouts=Replicate() if last else inner,
            use_local_output=last or boundary is None,
        ),
    }
    parallelize_module(part, mesh, plan)


def train(library, name, rank, mesh=None, mode=None, csv=None):
    """The one training script. Returns its losses, outputs and gradients."""
    seed(1)
    parts = [block() for _ in range(2 if name in SINGLE else 4)]
    group, replica = None, 0
    if mesh is not None:
        group, inner = mesh.get_group("pp"), mesh["inner"]
        rank = group.rank()
        for index in placed(name, rank):
            if mode == "fsdp":
                replica = inner.get_local_rank()
                # PyTorch's split backward misses the weights that a forward has resharded.
                fully_shard(parts[index][0], mesh=inner, reshard_after_forward=False)
                fully_shard(parts[index], mesh=inner)
            else:
                boundary = {"tp": None, "dtensor": Replicate()}[mode]
                tensor_parallel(parts[index], inner, boundary, index == 0, index == len(parts) - 1)
                if library is theirs:
                    # Its split backward fails on an output that is a view.
                    parts[index].register_forward_hook(lambda _, __, output: output.clone())
    schedule = build(library, name, parts, rank, group=group, csv=csv, get_mesh=lambda *_: inner)
    mine = placed(name, rank)
    weights = [weight for index in mine for weight in parts[index].parameters()]
    record = []
    for batch in [data(2, 8) for _ in range(2)]:
        x, y = (each[replica] for each in batch)
        losses = []
        args = (x,) if 0 in mine else ()
        output = schedule.step(*args, target=y if len(parts) - 1 in mine else None, losses=losses)
        record.append((losses, output, [whole(weight.grad) for weight in weights]))
        with torch.no_grad():
            for weight in weights:
                weight -= 0.1 * weight.grad
                weight.grad = None
    return record


@pytest.mark.parametrize("mode", [None, "fsdp", "tp", "dtensor"])
@everywhere
def test_one_script_gives_the_same_under_both_imports(on, tmp_path, mode):
    if mode == "dtensor" and torch.__version__ < "2.12":
        pytest.skip("this PyTorch passes no DTensor between stages")
    csv = tmp_path / "schedule.csv"
    pipeloom.load("v-half:p=2,m=4").save(csv)
    cases = [*((name, None) for name in SEVEN), (V[0], csv)]
    if mode is not None and "PIPELOOM_SEEDS" not in os.environ:
        cases = [("1F1B" if mode == "tp" else "DualPipeV", None)]

    # PyTorch's runtime needs the implicit launch order.
    @on_ranks(2 if mode is None else 4, on, ordered=True)
    def _(rank):
        mesh = mode and init_device_mesh(device().type, (2, 2), mesh_dim_names=("pp", "inner"))
        for name, file in cases:
            wanted = train(theirs, name, rank, mesh, mode, file)
            actual = train(ours, name, rank, mesh, mode, file)
            assert_close(actual, wanted, rtol=1e-12, atol=1e-14, msg=lambda m, n=name: f"{n}: {m}")


@pytest.mark.parametrize("mode", ["fsdp", "tp", "dtensor"])
@pytest.mark.parametrize("on", ["sim-c10d", "sim-nccl"])
def test_a_fence_stands_in_for_the_implicit_launch_order(on, mode):
    @on_ranks(4, on, ordered=False)
    def _(rank):
        mesh = init_device_mesh("sim", (2, 2), mesh_dim_names=("pp", "inner"))
        assert_close(*(train(ours, name, rank, mesh, mode) for name in V), rtol=1e-12, atol=1e-14)


class Masked(nn.Linear):
    def forward(self, x, mask, name):
        assert name == "text" and torch.is_autocast_cache_enabled() is False
        return super().forward(x) * mask


@everywhere
def test_split_calls_accumulate_with_changing_shapes(on):
    @on_ranks(2, on)
    def _(rank):
        for name in ("1F1B", "ZBVZeroBubble"):
            parts, reference = twins(2 if name in SINGLE else 4, lambda: linear(Masked))
            placeholders = [nn.Linear(1, 1, device="meta") for _ in parts]

            def loss(output, target, weight, shift):
                return weight * mse(output, target + shift)

            schedule = build(ours, name, placeholders, rank, loss)
            mine = placed(name, rank)
            for stage in schedule._stages:
                stage.submod = parts[stage.stage_index]
            for lengths in ([8] * 4, [12, 3, 5, 1]):
                xs, ys = zip(*(data(2, length) for length in lengths), strict=True)
                kwarg_mbs = [{"mask": torch.rand_like(x[..., :1]), "name": "text"} for x in xs]
                call = {
                    "arg_mbs": [(x,) for x in xs] if 0 in mine else None,
                    "kwarg_mbs": kwarg_mbs,
                    "target_mbs": list(ys),
                    "loss_kwargs": {"weight": 3},
                    "loss_kwarg_mbs": [{"shift": m} for m in range(4)],
                    "return_outputs": False,
                }
                with torch.autocast(device().type, enabled=False, cache_enabled=False):
                    wanted = [
                        loss(chain(reference, xs[m], **kwarg_mbs[m]), ys[m], 3, m) for m in range(4)
                    ]
                    torch.stack(wanted).mean().backward()
                    for method in (schedule.eval, schedule.step):
                        losses = ["stale"]
                        assert method(losses=losses, **call) is None
                        if len(parts) - 1 in mine:
                            assert_close(losses, wanted)
                dist.barrier()
            assert_same_gradients(parts, reference, mine)


class Handed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, loss, gradient):
        ctx.gradient = gradient
        return loss.clone()

    @staticmethod
    def backward(ctx, scale):
        return ctx.gradient * scale, None, None


@everywhere
def test_scale_grads_reaches_a_loss_with_its_own_backward_and_the_input(on):
    @on_ranks(2, on)
    def _(rank):
        parts, reference = twins(3)
        x, y = data(8)
        x, wanted = x.requires_grad_(), x.clone().detach().requires_grad_()
        mse(chain(reference, wanted), y).backward()

        def chunked(hidden, target):
            leaf = hidden.detach().requires_grad_()
            loss = mse(parts[2](leaf), target)
            loss.backward()
            return Handed.apply(hidden, loss.detach(), leaf.grad)

        parts[1].head = parts[2]
        parts[1].forward = lambda x: chain(list(parts[1])[:3], x)
        build(ours, "1F1B", parts[:2], rank, chunked).step(x, target=y)
        del parts[1].head
        assert_same_gradients(parts, reference, [[0], [1, 2]][rank])
        if rank == 0:
            assert_close(x.grad, wanted.grad)


class Shifted(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.p = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x, own, nested):
        x = x["x"] if isinstance(x, dict) else x
        return super().forward(x + own) * self.p + nested["v"][0] * nested["v"][1]


@pytest.mark.parametrize("kind", [ours.ScheduleInterleaved1F1B, ours.ScheduleZBVZeroBubble])
def test_scale_grads_divides_each_leaf_once(kind):
    @on_ranks(1)
    def _(rank):
        def loss(output, target, scale):
            return mse(output * scale["by"], target[0])

        def gradients(pipelined):
            torch.manual_seed(1)
            parts = [Shifted(), Shifted()]
            x, y, q, r, s = (torch.randn(4, 2, WIDTH, requires_grad=True) for _ in range(5))
            stages = [ours.PipelineStage(part, i, 2, CPU) for i, part in enumerate(parts)]
            schedule = kind(stages, 4, loss)
            for _ in range(2):
                args = [({"x": x[m]},) for m in range(4)]
                kwargs = [
                    {"own": parts[0].p, "nested": {"v": [q, r[m] - parts[1].p]}} for m in range(4)
                ]
                targets = [[y[m]] for m in range(4)]
                shared = {"scale": {"by": s}}
                if pipelined:
                    schedule.step(
                        arg_mbs=args, kwarg_mbs=kwargs, target_mbs=targets, loss_kwargs=shared
                    )
                else:
                    for m in range(4):
                        output = chain(parts, *args[m], **kwargs[m])
                        (loss(output, targets[m], **shared) / 4).backward()
            return [each.grad for each in (x, y, q, r, s, *nn.ModuleList(parts).parameters())]

        assert_close(gradients(True), gradients(False))


def replace_weights(stage, wanted, how):
    if how == "assign":
        stage.submod.load_state_dict(copy.deepcopy(wanted.state_dict()), assign=True)
    elif how == "to_empty":
        stage.submod.to("meta").to_empty(device=CPU).load_state_dict(wanted.state_dict())
    else:
        stage.submod = copy.deepcopy(wanted)


@pytest.mark.parametrize("how", ["assign", "to_empty", "submod"])
def test_replaced_weights_stay_tied_or_are_refused(how):
    @on_ranks(2)
    def _(rank):
        parts, reference = twins(2)
        reference[1][0].weight = reference[0][0].weight
        x, y = data(8)
        mse(chain(reference, x), y).backward()
        stale, named = (
            ours.PipelineStage(parts[rank], rank, 2, CPU, tied={"in": weight})
            for weight in (parts[rank][0].weight, "0.weight")
        )
        refused, schedule = (ours.Schedule1F1B(stage, 4, mse) for stage in (stale, named))
        for stage in (stale, named):
            replace_weights(stage, reference[rank], how)
        with pytest.raises(ValueError, match=f"'in' is no longer a parameter of stage {rank}"):
            refused.step(x, target=y)
        schedule.step(x, target=y)
        assert_same_gradients({rank: named.submod}, reference, [rank])

        if rank == 1:
            replace_weights(named, reference[rank], how)
        schedule.eval(x)
        dist.barrier()
        with pytest.raises(Exception, match="'in' is no longer a parameter of stage 1"):
            schedule.step(x, target=y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"arg_mbs": [()]}, "1 entries"),
        ({"arg_mbs": [0] * 4}, "must be a tuple"),
        ({"kwarg_mbs": ({},) * 4}, "must be a list"),
        ({"target_mbs": [0] * 4, "target": 0}, "already split"),
        ({"loss_kwarg_mbs": [{}]}, "1 entries"),
        ({"losses": ()}, "losses must be a list"),
        ({"step_options": {"clip": 1}}, "does not support clip"),
        ({}, "call eval"),
    ],
)
def test_one_ranks_bad_argument_fails_both(call, message):
    @on_ranks(2)
    def _(rank):
        schedule = build(ours, "1F1B", twins(2)[0], rank, timeout=30, first_step_timeout=30)
        with (
            torch.set_grad_enabled(rank == 1 or bool(call)),
            pytest.raises(Exception, match=message),
        ):
            schedule.step(**(call if rank == 0 else {"target": data(8)[1]}))


@pytest.mark.parametrize(
    ("name", "value"),
    [("recompute", True), ("tied", {"a": "0.bias"}), ("routes", {1: [0]}), ("dw_builder", list)],
)
def test_settings_are_fixed_by_the_first_step(name, value):
    @on_ranks(1)
    def _(rank):
        parts, reference = twins(1)
        x, y = data(8)
        (4 * mse(chain(reference, x), y)).backward()
        schedule = build(ours, "1F1B", parts, rank)
        schedule.scale_grads = False
        schedule.step(x, target=y)
        schedule.scale_grads = False
        with pytest.raises(RuntimeError, match="scale_grads cannot be changed"):
            schedule.scale_grads = True
        assert schedule.scale_grads is False
        setattr(schedule._stages[0], name, value)
        with pytest.raises(RuntimeError, match=f"{name} of stage 0 cannot be changed"):
            schedule.step(x, target=y)
        assert_same_gradients(parts, reference, [0])


def test_a_refused_step_leaves_the_gradients():
    @on_ranks(1)
    def _(rank):
        parts, reference = twins(1)
        x, y = data(8)
        mse(chain(reference, x), y).backward()
        schedule = build(ours, "1F1B", parts, rank)
        schedule.step(x, target=y)
        with pytest.raises(Exception, match="max_grad_norm"):
            schedule.step(x, target=y, step_options={"max_grad_norm": -1.0})
        assert_same_gradients(parts, reference, [0])


@pytest.mark.parametrize("shard", [fully_shard, distribute_module])
def test_check_finite_sees_dtensor_weights(shard):
    class Root(nn.Linear):
        def forward(self, x):
            # The output is finite, and the gradient of the bias is not.
            return x @ self.weight + self.bias.sqrt()

    @on_ranks(1)
    def _(rank):
        mesh = init_device_mesh("cpu", (1,))
        part = Root(WIDTH, WIDTH)
        nn.init.zeros_(part.bias)
        x, y = data(2)
        if shard is fully_shard:
            fully_shard(part, mesh=mesh)
        else:
            distribute_module(part, mesh)
            x, y = (distribute_tensor(each, mesh) for each in (x, y))
        executor = pipeloom.Executor("gpipe:p=1,m=1", part, mse)
        batches = [pipeloom.Batch(x, target=y)]
        executor.check_finite().remove()
        with executor.check_finite(allow_infinity=True):
            executor.step(batches)
        executor.check_finite()
        executor.evaluate(batches)
        part.zero_grad()
        with pytest.raises(pipeloom.ExecutorError, match=r"stage 0 ended step 1 .* weight 'bias'"):
            executor.step(batches)


def test_chunk_specs_examples_and_inference():
    @on_ranks(2)
    def _(rank):
        parts, _ = twins(2)
        x = data(3, 8)[0]
        spec = theirs.microbatch.TensorChunkSpec(1)
        example = torch.empty(3, 2, WIDTH, device="meta")
        stage = ours.PipelineStage(parts[rank], rank, 2, CPU, example, example)
        schedule = ours.ScheduleGPipe(stage, 4, args_chunk_spec=(spec,), output_merge_spec=spec)
        with torch.inference_mode():
            output = schedule.step(*[x][rank:])
        assert_close(output, chain(parts, x) if rank == 1 else None)
        stage = ours.PipelineStage(parts[rank], rank, 2, CPU, example)
        with pytest.raises(Exception, match=r"input_args\[0\] of stage 0"):
            ours.ScheduleGPipe(stage, 3).step(x)


def test_dw_builder_runs_once_for_each_backward():
    @on_ranks(1)
    def _(rank):
        runs = []
        stages = [
            ours.PipelineStage(block(), i, 2, CPU, dw_builder=lambda i=i: lambda: runs.append(i))
            for i in range(2)
        ]
        x, y = data(4)
        ours.ScheduleZBVZeroBubble(stages, 4, mse).step(x, target=y)
        assert sorted(runs) == [0] * 4 + [1] * 4


def test_a_pipeline_order_of_ones_own_is_run():
    @on_ranks(1)
    def _(rank):
        parts, reference = twins(2)
        stages = [ours.PipelineStage(part, i, 2, CPU) for i, part in enumerate(parts)]
        schedule = ours.schedules.PipelineScheduleMulti(stages, 2, mse)
        cells = ["0F0", "0F1", "1F1", "1F0", "", "1B0", "1I1", "0B1", "0B0", "1W1"]
        schedule.pipeline_order[0] = list(map(ours.schedules._Action.from_str, cells))
        x, y = data(4)
        mse(chain(reference, x), y).backward()
        schedule.step(x, target=y)
        assert_same_gradients(parts, reference, range(2))
        assert schedule.pipeline_order[0][-1].computation_type == theirs.schedules.BACKWARD_WEIGHT


def test_what_is_not_supported_is_refused_by_name(tmp_path):
    @on_ranks(1)
    def _(rank):
        stages = [ours.PipelineStage(block(), index, 2, CPU) for index in range(2)]
        runtime = ours.schedules._PipelineScheduleRuntime
        for name in ("defer_pp_recv", "use_full_backward", "max_outstanding_sends", "novelty"):
            with pytest.raises(TypeError, match=f"does not support {name}"):
                runtime(stages, 2, mse, **{name: True})
        with pytest.raises(TypeError, match=r"not of torch\.distributed"):
            ours.Schedule1F1B(theirs.PipelineStage(block(), 0, 1, CPU), 2)
        schedule = runtime(stages, 2, mse)
        with pytest.raises(NotImplementedError, match="does not support REDUCE_GRAD"):
            schedule.register_custom_function(ours.schedules.REDUCE_GRAD, print)
        with pytest.raises(ValueError, match="invalid computation type"):
            schedule.register_custom_function(ours.schedules.SEND_F, print)
        x, y = data(4)
        with pytest.raises(RuntimeError, match="_load_csv"):
            schedule.step(x, target=y)
        path = tmp_path / "schedule.csv"
        for text, message in [
            ("0F0,1B0,1F0,0B0", "csv:1:5"),
            ("0F0,1F0,1B0,0B0", "1 microbatches"),
        ]:
            path.write_text(text)
            with pytest.raises(ValueError, match=message):
                schedule._load_csv(path)
        ours.ScheduleLoopedBFS(stages, 2, mse)._dump_csv(path)
        schedule._load_csv(path, format="compute_comms")
        assert schedule.step(x, target=y).shape == y.shape


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@everywhere
def test_replicas_reduce_once_in_a_step(on, wrapper):
    @on_ranks(4, on)
    def _(rank):
        mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("pp", "dp"))
        index, replica = divmod(rank, 2)
        reductions = []

        def counted(group, bucket):
            reductions.append(1)
            return allreduce_hook(group, bucket)

        def make():
            # The weight is derived, so W needs it whole.
            part = block()
            nn.utils.parametrize.register_parametrization(part[0], "weight", nn.Tanh())
            return part

        for number, name in enumerate(["1F1B", *V]):
            parts, reference = twins(2 if name in SINGLE else 4, make)
            mine = placed(name, index)
            for i in mine:
                if wrapper == "ddp":
                    options = {
                        "find_unused_parameters": number % 2,
                        "gradient_as_bucket_view": number > 1,
                    }
                    parts[i] = DistributedDataParallel(
                        parts[i], process_group=mesh.get_group("dp"), **options
                    )
                    parts[i].register_comm_hook(mesh.get_group("dp"), counted)
                else:
                    for module in (parts[i][0], parts[i]):
                        fully_shard(module, mesh=mesh["dp"]).set_all_reduce_hook(reductions.append)
            options = (
                {}
                if name in SINGLE
                else {"max_active_stages": 1 + number % 2, "defer_reduce_grad_wait": number > 1}
            )
            schedule = build(ours, name, parts, index, group=mesh.get_group("pp"), **options)
            for final in (True, False, True):
                x, y = data(2, 8)
                mse(chain(reference, x), y).backward()
                reductions.clear()
                schedule.step(x[replica], target=y[replica], finalize_gradients=final)
                assert len(reductions) == final * len(mine) * (1 if wrapper == "ddp" else 2)
                schedule.eval(x[replica])
            assert_same_gradients(parts, reference, mine)

            x, y = data(2, 8)
            mse(chain(reference, x), y).backward()
            norm = nn.utils.clip_grad_norm_(nn.ModuleList(reference).parameters(), 0.01)
            schedule.step(x[replica], target=y[replica], step_options={"max_grad_norm": 0.01})
            assert_close(schedule.last_result.grad_norm, norm)
            assert_same_gradients(parts, reference, mine)


@everywhere
def test_fsdp_sums_split_backwards_in_its_reduce_dtype(on):
    @on_ranks(1, on)
    def _(rank):
        mesh = init_device_mesh(device().type, (1,))
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float64)
        models = twins(2)
        x, y = data(8)
        rows = "0F0 0F1 1F0 1F1 1I0 1I1 0I0 0I1 1W0 1W1 0W0 0W1"
        for parts, schedule in zip(
            models, (pipeloom.Schedule([rows]), "looped-bfs:p=1,m=2,v=2"), strict=True
        ):
            for part in parts:
                fully_shard(part, mesh=mesh, mp_policy=policy)
            pipeloom.Executor(schedule, parts, mse).step(pipeloom.Batch(x, target=y))
        split, unsplit = (
            [whole(w.grad) for p in parts for w in p.parameters()] for parts in models
        )
        assert_close(split, unsplit, rtol=1e-12, atol=0)


@everywhere
def test_uneven_shards_and_a_dtensor_loss_cross(on):
    @on_ranks(4, on)
    def _(rank):
        mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("pp", "tp"))
        parts, reference = twins(4, linear)
        x, y = data(12)
        wanted = (chain(reference, x) - y).square().sum()
        wanted.backward()
        schedule = pipeloom.load("zb-v:p=2,m=4")
        mine = schedule.stages_of(rank // 2)
        executor = pipeloom.Executor(
            schedule,
            [distribute_module(parts[index], mesh["tp"]) for index in mine],
            lambda output, target: (output - target).square().sum(),
            group=mesh.get_group("pp"),
            reduction="sum",
            transport=transport(),
        )
        batches = [
            pipeloom.Batch(x, target=y)
            for x, y in zip(
                *(
                    [distribute_tensor(rows, mesh["tp"], [Shard(0)]) for rows in each.split(3)]
                    for each in (x, y)
                ),
                strict=True,
            )
        ]
        result = executor.step(batches)
        if 3 in mine:
            assert_close(whole(result.loss), wanted)
        assert_same_gradients(parts, reference, mine)


def test_compiled_stages():
    @on_ranks(1)
    def _(rank):
        parts, reference = twins(2)
        compiled = [torch.compile(part, backend="aot_eager", dynamic=False) for part in parts]
        stages = [ours.PipelineStage(part, i, 2, CPU) for i, part in enumerate(compiled)]
        for kind in (ours.ScheduleInterleaved1F1B, ours.ScheduleZBVZeroBubble):
            x, y = data(8)
            mse(chain(reference, x), y).backward()
            kind(stages, 4, mse).step(x, target=y)
        assert_same_gradients(parts, reference, range(2))


@pytest.mark.parametrize(
    "name", ["looped-bfs:p=2,m=4,v=5", "interleaved-zb:p=2,m=6,v=4", "dualpipe-v:p=2,m=6"]
)
@pytest.mark.parametrize("capacity", [1, 2, 3])
def test_no_more_stages_are_unsharded_than_asked(name, capacity):
    schedule = pipeloom.load(name)
    for lookahead in (1, 2, 5):
        rows = schedule._value.with_sharding(False, capacity, [lookahead] * 2).rows()
        pipeloom.validate(schedule.replace(rows=rows)).check()
        for row in rows:
            level = peak = 0
            for action in row:
                level += {"UNSHARD": 1, "RESHARD": -1}.get(action.kind, 0)
                peak = max(peak, level)
            assert level == 0 and peak <= max(capacity, 2 * name.startswith("dual"))


def test_live_schedules_are_validated():
    @on_ranks(2)
    def _(rank):
        for name in SEVEN:
            live = build(theirs, name, twins(2 if name in SINGLE else 4)[0], rank)
            pipeloom.validate_torch(live).check()
            assert pipeloom.from_torch(live).has_messages == (name not in SINGLE)
            assert pipeloom.from_torch(live, comms=False).stages_of(rank) == placed(name, rank)
        row = live.pipeline_order_with_comms[1]
        first, second = [i for i, a in enumerate(row) if str(a) in ("1RECV_F0", "1RECV_F1")]
        row.insert(first, row.pop(second))
        assert pipeloom.validate_torch(live).diagnostics[0].code == "message-mismatch"


def test_pytorchs_runtime_runs_our_schedules():
    costs = pipeloom.Costs(forward=[1, 2, 1, 3], backward_weight=[2, 1, 1, 2], comm=0.3)
    tuned = pipeloom.tune(2, 6, 2, costs=costs, max_memory=5, iterations=300, threads=1)
    assert tuned.value < min(each.value for each in tuned.named if each.fits)
    named = [pipeloom.generate(each.name, 2, 6) for each in pipeloom.generators()]

    @on_ranks(2)
    def _(rank):
        for schedule in [tuned.schedule, *named]:
            parts, reference = twins(schedule.num_stages)
            mine = schedule.stages_of(rank)
            stages = [theirs.PipelineStage(parts[i], i, len(parts), CPU) for i in mine]
            runtime = pipeloom.to_torch(schedule, stages, mse if schedule.has_backward else None)
            assert type(runtime) is theirs.schedules._PipelineScheduleRuntime
            x, y = data(12)
            wanted = chain(reference, x)
            output = runtime.step(*[x][0 not in mine :], target=y)
            assert_close(output, wanted if len(parts) - 1 in mine else None)
            if schedule.has_backward:
                mse(wanted, y).backward()
                assert_same_gradients(parts, reference, mine)
        stage = theirs.PipelineStage(block(), rank, 2, CPU)
        with pytest.raises(pipeloom.ScheduleError, match="wrong losses"):
            pipeloom.to_torch(pipeloom.Schedule(["0F0 0F1 0B0 0B1", "1F1 1F0 1B0 1B1"]), stage, mse)
