"""The names, the tracer, the orders and the other ways of PyTorch's that trainers rely on."""

import copy
import importlib
import inspect
import itertools
import os
import pkgutil
import subprocess
from types import SimpleNamespace

import pipeloom
import pipeloom.pipelining as ours
import pytest
import torch
import torch.distributed as dist
import torch.distributed.pipelining as theirs
from pipelining_test import CPU, SEVEN, SINGLE, V, build, placed, tensor_parallel
from pipeloom.pipelining import _withdrawal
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
    twins,
    whole,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    distribute_module,
    distribute_tensor,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore

from docs import manual

MODULES = ["", *(f".{each.name}" for each in pkgutil.iter_modules(theirs.__path__))]
BASES = ["_PipelineSchedule", "PipelineScheduleSingle", "PipelineScheduleMulti"]
BASES += ["_PipelineScheduleRuntime"]


def assert_takes_the_same(mine, wanted, name):
    """We may take more, at the end or by keyword."""
    actual, expected = (inspect.signature(each).parameters for each in (mine, wanted))
    by_position = [
        [p.name for p in each.values() if p.kind == p.POSITIONAL_OR_KEYWORD]
        for each in (actual, expected)
    ]
    if torch.__version__ >= "2.14":
        assert by_position[0][: len(by_position[1])] == by_position[1], name
    for parameter in expected.values():
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            assert actual[parameter.name].default == parameter.default, (name, parameter.name)


@pytest.mark.parametrize("module", MODULES)
def test_no_public_name_or_argument_is_missing(module):
    mine, wanted = (importlib.import_module(each.__name__ + module) for each in (ours, theirs))
    assert set(getattr(wanted, "__all__", ())) <= set(getattr(mine, "__all__", ()))
    names = [name for name in vars(wanted) if not name.startswith("_")]
    assert names
    for name in [*names, *(name for name in BASES[::3] if hasattr(wanted, name))]:
        actual, expected = getattr(mine, name), getattr(wanted, name)
        if actual is expected or inspect.ismodule(expected):
            continue
        assert actual.__module__.startswith("pipeloom.pipelining"), name
        if not inspect.isabstract(expected) or not name.startswith("_"):
            assert_takes_the_same(actual, expected, name)
        for member in dir(expected) if inspect.isclass(expected) else ():
            if not member.startswith("_"):
                method = getattr(actual, member)
                if callable(method):
                    assert_takes_the_same(method, getattr(expected, member), f"{name}.{member}")


def test_only_stages_and_schedules_are_ours():
    for name in "Pipe", "SplitPoint", "pipe_split", "pipeline", "microbatch", "_utils", "_backward":
        assert getattr(ours, name) is getattr(theirs, name)
    for name in [*SEVEN, *BASES[1:3]]:
        mine, wanted = (each.schedules.get_schedule_class(name.upper()) for each in (ours, theirs))
        assert mine is getattr(ours.schedules, wanted.__name__) and mine is not wanted
        for base in BASES:
            derives = issubclass(wanted, getattr(theirs.schedules, base))
            assert issubclass(mine, getattr(ours.schedules, base)) == derives
    assert ours.schedules._PipelineStageBase is ours.stage._PipelineStageBase is ours.PipelineStage
    with pytest.raises(ValueError, match="DualPipeV"):
        ours.schedules.get_schedule_class("zb-v")
    with pytest.raises(ImportError, match="novelty"):
        from pipeloom.pipelining.stage import novelty  # noqa: F401
    pictures = ours._schedule_visualizer
    assert pictures.get_schedule_ops(ours.ScheduleGPipe, 2, 4) == pictures.get_schedule_ops(
        "GPipe", 2, 4
    )
    with pytest.raises(NotImplementedError, match="ScheduleCustom"):
        pictures.get_schedule_ops(ours.ScheduleCustom, 2, 4)


@pytest.mark.parametrize("name", ["PipelineStageInfo", "analyze_pipeline_activation_liveness"])
def test_a_name_of_a_newer_pytorch_says_so(name):
    if hasattr(theirs, name):
        assert getattr(ours, name) is getattr(theirs, name)
    else:
        with pytest.raises(NotImplementedError, match=f"{name} needs PyTorch 2.15"):
            getattr(ours, name)(1, microbatch_index=0)


class Skipping(nn.Module):
    """Stage 2 takes outputs of both earlier stages, in another order than they arrive in."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third, self.aside = block(), block(), block(), linear()

    def forward(self, x, scale):
        aside, x = self.aside(x), self.first(x) * scale
        return aside.sin() * self.third(self.second(x))


def tutorial(library, rank, traced, kind="ScheduleGPipe"):
    """The one script. Returns its losses, output and gradients."""
    torch.manual_seed(1)
    model, (x, y), scale = Skipping(), data(8), torch.rand(8, 1)
    if traced:
        spec = dict.fromkeys(["second", "third"], library.SplitPoint.BEGINNING)
        pipe = library.pipeline(model, (x[:2],), {"scale": scale[:2]}, split_spec=spec)
        stage = pipe.build_stage(rank, CPU)
        if traced == "function":
            stage = library.build_stage(pipe.get_stage_module(rank), rank, pipe.info(), CPU)
    else:
        stage = library.PipelineStage([model.first, model.second, model.third][rank], rank, 3, CPU)
    schedule = getattr(library, kind)(stage, n_microbatches=4, loss_fn=mse)
    losses, inputs = [], {"scale": scale} if traced else {}
    output = schedule.step(x, **inputs) if rank == 0 else schedule.step(target=y, losses=losses)
    return losses, output, {name: w.grad for name, w in stage.submod.named_parameters()}


def test_one_script_with_a_traced_and_a_manual_split():
    @on_ranks(3)
    def _(rank):
        for traced in (False, "method", "function"):
            wanted = tutorial(theirs, rank, traced)
            assert wanted[2] and all(each is not None for each in wanted[2].values())
            assert_close(tutorial(ours, rank, traced), wanted, rtol=1e-12, atol=1e-14)
        assert_close(tutorial(ours, rank, traced, "Schedule1F1B"), wanted, rtol=1e-12, atol=1e-14)


class Fanning(Skipping):
    """One output goes to two stages, and the model's input to a later one. PyTorch has neither."""

    def forward(self, x, scale):
        x = self.first(x)
        return self.aside(self.third(self.second(x) * scale) + x) * x


def test_a_traced_model_under_a_schedule_with_several_stages_on_a_rank():
    @on_ranks(2)
    def _(rank):
        model, (x, y), scale = Fanning(), data(8), torch.rand(8, 1)
        reference = copy.deepcopy(model)
        mse(reference(x, scale), y).backward()
        spec = dict.fromkeys(["second", "third", "aside"], ours.SplitPoint.BEGINNING)
        pipe = ours.pipeline(model, (x[:2],), {"scale": scale[:2]}, split_spec=spec)
        stages = [pipe.build_stage(index, CPU) for index in placed(V[0], rank)]
        stages[0].recompute = True
        schedule = ours.ScheduleZBVZeroBubble(stages, 4, mse)
        assert schedule.schedule.skips == ((0, 2), (0, 3))
        schedule.step(x, scale=scale, target=y)
        for name, weight in itertools.chain(*(each.submod.named_parameters() for each in stages)):
            assert_close(weight.grad, reference.get_parameter(name).grad)

        stages[0].forward_one_chunk = print
        with pytest.raises(NotImplementedError, match=r"forward_one_chunk.*build_stage"):
            schedule.step(x, scale=scale, target=y)
        del stages[0].forward_one_chunk
        with pytest.raises(Exception, match="stage 1 takes the model's input 'scale'"):
            schedule.step(x, target=y)


def test_traced_stages_that_do_not_feed_the_next():
    class Towers(Skipping):
        def forward(self, x, other):
            left = self.first(x)
            ours.pipe_split()
            right = self.second(other)
            ours.pipe_split()
            return self.third(left - right), left.argmax(-1)

    @on_ranks(3)
    def _(rank):
        model, (x, y), other = Towers(), data(8), data(8)[0]
        reference = copy.deepcopy(model)
        wanted = reference(x, other)
        mse(wanted[0], y).backward()
        stage = ours.pipeline(model, (x[:2],), {"other": other[:2]}).build_stage(rank, CPU)
        schedule = ours.Schedule1F1B(stage, 4, lambda output, target: mse(output[0], target))
        assert_close(schedule.step(x, other=other, target=y), wanted if rank == 2 else None)
        weights = dict(stage.submod.named_parameters())
        assert len(weights) >= 4
        for name, weight in weights.items():
            assert_close(weight.grad, reference.get_parameter(name).grad)


@pytest.mark.parametrize("shares", [False, True])
def test_a_traced_gpt2_on_four_ranks(shares):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 4, "n_embd": 16, "n_head": 2, "vocab_size": 32, "n_positions": 8}
    sizes["tie_word_embeddings"] = shares
    config = transformers.GPT2Config(**sizes, use_cache=False, bos_token_id=0, eos_token_id=0)
    kind = transformers.GPT2LMHeadModel

    def loss(output, target):
        logits = output if torch.is_tensor(output) else output[0]
        return nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten())

    @on_ranks(4)
    def _(rank):
        model, tokens = kind(config).eval(), torch.randint(32, (8, 8))
        reference, mask = copy.deepcopy(model), torch.ones_like(tokens)
        mask[::2, -2:] = 0
        loss(reference(tokens, attention_mask=mask), tokens).backward()
        spec = {f"transformer.h.{i}": ours.SplitPoint.BEGINNING for i in (1, 2, 3)}
        pipe = ours.pipeline(model, (tokens[:2],), {"attention_mask": mask[:2]}, split_spec=spec)

        def train(library, tied=None, **options):
            stage = pipe.build_stage(rank, CPU)
            stage.tied = tied or {}
            stage.submod.zero_grad()
            schedule, losses = library.ScheduleGPipe(stage, 4, loss, **options), []
            if rank == 0:
                schedule.step(tokens, attention_mask=mask)
            else:
                schedule.step(target=tokens, losses=losses, return_outputs=False)
            assert library is theirs or schedule.schedule.skips
            return losses, {name: w.grad for name, w in stage.submod.named_parameters()}

        options = {"check_ties": False} if shares else {}
        assert_close(train(ours, **options), train(theirs), rtol=1e-12, atol=1e-14)
        if not shares:
            return

        # Tied, the embedding gets the unsplit model's gradient, which it does not under PyTorch.
        names = {0: "transformer.wte.weight", 3: "lm_head.weight"}
        gradients = train(ours, tied={"tokens": names[rank]} if rank in names else {})[1]
        if rank == 0:
            # The tracer has left a copy here that nothing reads.
            assert gradients.pop(names[3], None) is None
        assert_close(gradients, {name: reference.get_parameter(name).grad for name in gradients})
        with pytest.raises(pipeloom.ExecutorError, match=r"wte\.weight.*lm_head\.weight"):
            train(ours)


def test_the_manuals_traced_split():
    @on_ranks(2)
    def _(rank):
        model, (x, y) = nn.Sequential(block(), block()), data(8)
        reference = copy.deepcopy(model)
        mse(reference(x), y).backward()
        names = {"model": model, "x": x, "y": y, "rank": rank, "device": CPU, "loss_fn": mse}
        exec(manual.sample("traced"), names)
        assert_same_gradients({rank: names["stage"].submod}, reference, [rank])


def test_the_manuals_command_redirects_imports(tmp_path):
    line = "from torch.distributed.pipelining.schedules import Schedule1F1B\n"
    files = [tmp_path / "a b.py", tmp_path / "_torch_compat" / "a.py"]
    for path in files:
        path.parent.mkdir(exist_ok=True)
        path.write_text(line)
    variables = os.environ | {"PACKAGE": str(tmp_path)}
    subprocess.run(["bash", "-ec", manual.sample("redirect")], env=variables, check=True)
    wanted = [line.replace("torch.distributed", "pipeloom"), line]
    assert [path.read_text() for path in files] == wanted


@pytest.fixture
def fake_group():
    def start(rank, size):
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)

    yield start
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize("name", SEVEN[2:])
def test_the_orders_are_pytorchs_or_differ_as_the_manual_says(fake_group, name):
    compared = 0
    for ranks, microbatches in itertools.product((2, 3, 4), (1, 2, 4, 6, 8, 12)):
        fake_group(0, ranks)
        place = {"num_stages": 2 * ranks, "group_size": ranks, "group_rank": 0, "stage_index": 0}
        try:
            stages = [SimpleNamespace(submod=None, **place)] * 2
            live = theirs.schedules.get_schedule_class(name)(stages, microbatches)
        except ValueError:
            continue
        wanted = pipeloom.Schedule(live.pipeline_order[rank] for rank in range(ranks))
        stages = [ours.PipelineStage(None, i, 2 * ranks, CPU) for i in wanted.stages_of(0)]
        actual = ours.schedules.get_schedule_class(name)(stages, microbatches).schedule
        compared += 1
        if name != "ZBVZeroBubble":
            assert actual.rows == wanted.rows
            continue
        mine, other = actual.simulate(), wanted.simulate()
        assert mine.step <= other.step and max(mine.peak_memory) <= max(other.peak_memory)
        if microbatches >= 2 * ranks - 1:
            assert mine.step == other.step
            for rows in zip(actual.rows, wanted.rows, strict=True):
                first, second = ([a.kind if a.kind == "W" else a for a in row] for row in rows)
                assert first == second
    assert compared >= 9


def compute_order(schedule):
    seen = []
    schedule.executor.register_pre_hook(lambda event: seen.append(event.action), kinds=["compute"])
    return lambda: " ".join(str(action) for action in seen if action.is_compute)


def test_schedules_of_ones_own():
    def order(*rows):
        parse = ours.schedules._Action.from_str
        return {rank: list(map(parse, row.split())) for rank, row in enumerate(rows)}

    class Uneven(ours.schedules.PipelineScheduleMulti):
        def __init__(self, stages):
            super().__init__(stages, n_microbatches=1, loss_fn=mse)
            self.pipeline_order = order("0F0 1F0 1B0 0B0", "2F0 2B0")
            self._validate_and_set_stage_mapping(self.pipeline_order)
            assert stages[0].stage_index_to_group_rank == {0: 0, 1: 0, 2: 1}

    class WithMessages(ours.schedules._PipelineScheduleRuntime):
        def __init__(self, stages):
            super().__init__(stages, n_microbatches=2, loss_fn=mse)
            self.pipeline_order_with_comms = order(
                "0F0 0SEND_F0 0F1 0SEND_F1 0RECV_B1 0RECV_B0 0B1 0B0",
                "1RECV_F0 1RECV_F1 1F0 1F1 1B0 1B1 1SEND_B1 1SEND_B0",
            )

    def edited(stages):
        schedule = ours.ScheduleGPipe(stages[0], 2, mse)
        for row in schedule.pipeline_order.values():
            row[2:] = row[:1:-1]
        return schedule

    @on_ranks(2)
    def _(rank):
        for make, placement, first_row in (
            (Uneven, [0, 0, 1], "0F0 1F0 1B0 0B0"),
            (WithMessages, [0, 1], "0F0 0F1 0B1 0B0"),
            (edited, [0, 1], "0F0 0F1 0B1 0B0"),
        ):
            (parts, reference), (x, y) = twins(len(placement)), data(4)
            mine = [index for index, owner in enumerate(placement) if owner == rank]
            schedule = make([ours.PipelineStage(parts[i], i, len(parts), CPU) for i in mine])
            ran = compute_order(schedule)
            mse(chain(reference, x), y).backward()
            schedule.step(x, target=y)
            assert_same_gradients(parts, reference, mine)
            assert rank == 1 or ran() == first_row
        schedule.pipeline_order[0].reverse()
        with pytest.raises(RuntimeError, match="pipeline_order cannot be changed"):
            schedule.step(x, target=y)
        stages = [ours.PipelineStage(block(), rank, 2, CPU)]
        with pytest.raises(pipeloom.ScheduleError, match="0B0"):
            ours.schedules.PipelineScheduleMulti(stages, 1, mse)._validate_and_set_stage_mapping(
                order("0B0 0F0", "1F0 1B0")
            )


@pytest.mark.parametrize("rank", [0, 1])
def test_a_dry_run_on_the_fake_group(rank):
    def check(name, mesh):
        parts, reference = twins(2 if name in SINGLE else 4)
        mine, (x, y) = placed(name, rank), data(8)
        example = torch.empty(2, WIDTH, device="meta", requires_grad=True)

        def start(*examples):
            group = mesh.get_group("pp")
            stages = [
                ours.PipelineStage(parts[i], i, len(parts), CPU, *examples, group=group)
                for i in mine
            ]
            kind = ours.schedules.get_schedule_class(name)
            return kind(stages[0] if name in SINGLE else stages, 4, mse)

        if mine != [0]:
            with pytest.raises(RuntimeError, match="needs input_args under the fake"):
                start().step(x, target=y)
        schedule, losses = start(example, example), []
        ran = compute_order(schedule)
        has_last = len(parts) - 1 in mine
        output = schedule.step(*[x][0 not in mine :], target=y, losses=losses)
        own = [each for each in ran().split() if pipeloom.Action(each).stage in mine]
        assert own == [str(p) for action in schedule.schedule.rows[rank] for p in action.parts]
        assert (output is not None) == has_last and len(losses) == 4 * has_last
        if has_last:
            mse(reference[-1](torch.zeros_like(x)), y).backward()
            assert_same_gradients(parts, reference, [-1])
        for index in set(mine) - {len(parts) - 1}:
            assert all(not weight.grad.any() for weight in parts[index].parameters())
        assert_close(schedule.eval(x), output)

        for index in mine:
            parts[index].zero_grad()
            fully_shard(parts[index], mesh=mesh["dp"])
        start(example, example).step(x, target=y)
        assert all(w.grad.shape == w.shape for i in mine for w in parts[i].parameters())

    @on_ranks(1)
    def _(_):
        dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=4)
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
        for name in SEVEN:
            check(name, mesh)

        part, (x, y) = block(), data(8)
        tensor_parallel(part, mesh["dp"], Replicate(), rank == 0, rank == 1)
        example = DTensor.from_local(torch.empty(2, WIDTH, device="meta"), mesh["dp"])
        examples = [example.requires_grad_()][:rank]
        stage = ours.PipelineStage(part, rank, 2, CPU, *examples, group=mesh.get_group("pp"))
        ours.Schedule1F1B(stage, 4, mse).step(x, target=y)
        assert all(weight.grad is not None for weight in part.parameters())

        model = nn.Sequential(block(), block())
        pipe = ours.pipeline(model, (x[:2],), split_spec={"1": ours.SplitPoint.BEGINNING})
        stage = pipe.build_stage(rank, CPU, mesh.get_group("pp"))
        output = ours.Schedule1F1B(stage, 4, mse).step(x, target=y)
        assert_close(output, model[1](torch.zeros_like(x)) if rank == 1 else None)


@pytest.mark.parametrize(("on", "shapes"), [("cpu", "static"), ("sim-nccl", "dynamic")])
def test_a_partial_gradient_stays_partial(on, shapes):
    def parallel(count, mesh, reference):
        """Each stage ends in a replicated layer, and the next begins with a sharded one."""
        parts = copy.deepcopy(reference)
        for index, part in enumerate(parts):
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel(use_local_output=False)}
            parallelize_module(part[0], mesh, plan)
            distribute_module(part[1], mesh)
            if index == count - 1:
                part.register_forward_hook(lambda _, __, output: output.to_local())
        return parts

    @on_ranks(4, on)
    def _(rank):
        mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("pp", "tp"))
        for name, count in ("1F1B", 2), ("ZBVZeroBubble", 4):
            reference = [nn.Sequential(block(), linear()) for _ in range(count)]
            parts, unsplit = (parallel(count, mesh["tp"], reference) for _ in range(2))
            mine = placed(name, rank // 2)
            group = mesh.get_group("pp")
            schedule = build(ours, name, parts, rank // 2, group=group, shapes=shapes)
            for _ in range(2):
                x, y = data(8)
                replicated = distribute_tensor(x, mesh["tp"], [Replicate()])
                mse(chain(reference, x), y).backward()
                mse(chain(unsplit, replicated), y).backward()
                schedule.step(replicated, target=y)
            assert unsplit[0][1].weight.grad.placements == (Partial(),)
            for index in mine:
                pairs = zip(parts[index].parameters(), unsplit[index].parameters(), strict=True)
                assert all(a.grad.placements == b.grad.placements for a, b in pairs)
            assert_same_gradients(parts, reference, mine)

            norm = nn.utils.clip_grad_norm_(nn.ModuleList(reference).parameters(), 1e9)
            zero = {"max_grad_norm": 1e9, "weight": 1e-30}
            schedule.step(replicated, target=y, step_options=zero)
            assert_close(whole(schedule.last_result.grad_norm), norm)


@everywhere
def test_a_schedule_survives_a_bad_argument_on_every_rank(on):
    @on_ranks(2, on)
    def _(rank):
        (parts, reference), (x, y) = twins(2), data(8)
        schedule = build(ours, "1F1B", parts, rank, timeout=30, first_step_timeout=30)
        for call in (schedule.step, schedule.eval):
            with pytest.raises(ValueError, match="too few"):
                schedule.step(x[:3], target=y[:3])
            with pytest.raises((TypeError, ValueError), match="arg_mbs"):
                call(arg_mbs=[[()], 0][rank])
            with torch.no_grad(), pytest.raises(RuntimeError, match="requires gradients"):
                schedule.step(x, target=y)
            mse(chain(reference, x), y).backward()
            schedule.step(x, target=y)
        assert_same_gradients(parts, reference, [rank])


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_bad_argument_of_one_ranks_evaluation_fails_both(culprit):
    @on_ranks(2)
    def _(rank):
        schedule = build(ours, "1F1B", twins(2)[0], rank, timeout=30, first_step_timeout=30)
        with pytest.raises(Exception, match="losses must be a list"):
            for _ in range(2):
                schedule.eval(data(8)[0], losses=() if rank == culprit else [])
        with pytest.raises(pipeloom.ExecutorError):
            schedule.eval(data(8)[0])


def test_a_bad_argument_must_reach_every_replica_to_be_survived(monkeypatch):
    @on_ranks(4)
    def _(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
        (replica, index), (parts, reference), (x, y) = divmod(rank, 2), twins(2), data(2, 8)
        parts[index] = DistributedDataParallel(parts[index], process_group=mesh.get_group("dp"))
        schedule = build(ours, "1F1B", parts, index, group=mesh.get_group("pp"), timeout=30)
        with pytest.raises(TypeError, match="losses"):
            schedule.step(x[replica], target=y[replica], losses=())
        mse(chain(reference, x), y).backward()
        schedule.step(x[replica], target=y[replica])
        assert_same_gradients(parts, reference, [index])
        monkeypatch.setattr(_withdrawal, "_PATIENCE", 0.2)
        with pytest.raises(Exception, match=r"losses must be a list|closed by peer|reset by peer"):
            schedule.step(x[replica], target=y[replica], losses=[] if replica else ())


@everywhere
def test_stages_are_initialised_ahead_and_a_capture_is_refused(on):
    @on_ranks(2, on)
    def _(rank):
        for name, method in ("1F1B", "_initialize_stage"), (V[0], "_initialize_stages"):
            (parts, reference), (x, y) = twins(2 if name in SINGLE else 4), data(8)
            schedule = build(ours, name, parts, rank)
            getattr(schedule, method)((x[:2],), {}, y[:2], loss_kwargs={})
            assert schedule._executor is not None and schedule.executor.step_count == 0
            mse(chain(reference, x), y).backward()
            schedule.step(x, target=y)
            assert_same_gradients(parts, reference, placed(name, rank))
        schedule.executor.is_capturing = lambda: True
        with pytest.raises(NotImplementedError, match="cannot be captured in a CUDA graph"):
            schedule.step(x, target=y)
