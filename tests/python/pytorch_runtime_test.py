"""What we accept for PyTorch's own runtime trains rightly there. $PIPELOOM_SEEDS sets how much."""

import os
import random

import pipeloom
import pipeloom.bridge
import pytest
import torch
import torch.distributed as dist
from ranks import assert_same_gradients, block, chain, data, mse, on_ranks, twins
from torch.distributed import pipelining as theirs
from torch.distributed._composable.replicate import replicate
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from trainers import Way

CPU = torch.device("cpu")
SEEDS = max(12, int(os.environ.get("PIPELOOM_SEEDS", 0)))
SHARDING = ("UNSHARD", "RESHARD", "REDUCE_GRAD")


def random_compute(draw):
    """On two ranks, with the last stage's forwards in order."""
    placement = [0, 1, *draw.choices((0, 1), k=draw.randrange(4))]
    draw.shuffle(placement)
    last, count = len(placement) - 1, draw.randint(1, 3)
    ready, rows, losses = [(0, "F", m) for m in range(count)], [[], []], 0
    while ready:
        stage, kind, m = draw.choice([e for e in ready if e[:2] != (last, "F") or e[2] == losses])
        ready.remove((stage, kind, m))
        if kind == "F":
            losses += stage == last
            ready.append((stage, "B", m) if stage == last else (stage + 1, "F", m))
        elif kind == "B":
            kind = draw.choice("BI")
            ready += [(stage, "W", m)] * (kind == "I") + [(stage - 1, "B", m)] * (stage > 0)
        rows[placement[stage]].append(f"{stage}{kind}{m}")
    return pipeloom.Schedule(rows)


def accepted(schedule):
    return pipeloom.validate(schedule, runtime="pytorch").valid


def random_file(seed):
    """Pure compute, or what we write for PyTorch after random edits that it is said to take."""
    draw = random.Random(seed)
    schedule = random_compute(draw)
    if seed % 4 == 0:
        return schedule, "compute_only"
    schedule = schedule.for_pytorch()
    for _ in range(60 * (seed % 4 - 1)):
        rows = [list(row) for row in schedule.rows]
        row = draw.choice(rows)
        action = draw.choice([each for each in row if not each.is_compute])
        edit = draw.randrange(4)
        if edit < 3:
            row.remove(action)
        added = [
            [],
            [action],
            [action],
            [f"{action.stage}{k}" for k in draw.sample(SHARDING[:2], 2)],
        ]
        for each in added[edit]:
            row.insert(draw.randint(0, len(row)), each)
        if accepted(edited := schedule.replace(rows=rows)):
            schedule = edited
    return schedule, "compute_comms"


@pytest.mark.parametrize("fsdp", [False, True])
def test_accepted_files_train_to_the_reference(tmp_path, fsdp):
    @on_ranks(4 if fsdp else 2)
    def _(rank):
        way = Way("1f1b", "executor")
        mesh = way.mesh() if fsdp else None
        for seed in range(SEEDS):
            schedule, format = random_file(seed)
            assert accepted(schedule)
            schedule.save(file := tmp_path / f"{rank}.csv")
            parts, reference = twins(schedule.num_stages)
            mine = schedule.stages_of(way.rank)
            for index in mine * fsdp:
                fully_shard(parts[index], mesh=mesh)
            stages = [
                theirs.PipelineStage(parts[i], i, len(parts), CPU, group=way.group) for i in mine
            ]
            runtime = theirs.schedules._PipelineScheduleRuntime(
                stages, schedule.num_microbatches, mse
            )
            try:
                runtime._load_csv(str(file), format)
                for _ in range(2):
                    torch.nn.ModuleList([*parts, *reference]).zero_grad()
                    x, y = data(1 + fsdp, 6)
                    mse(chain(reference, x), y).backward()
                    runtime.step(*[x[way.replica]][0 not in mine :], target=y[way.replica])
                    assert_same_gradients(parts, reference, mine)
            except Exception as error:
                error.add_note(f"seed {seed}:\n{file.read_text()}")
                raise


@pytest.mark.parametrize("wrapper", ["DistributedDataParallel", "compiled"])
def test_a_split_backward_is_refused_where_pytorch_gets_it_wrong(wrapper):
    @on_ranks(2)
    def _(rank):
        own = [dist.new_group([each]) for each in range(2)][rank]

        def stage(index):
            if wrapper == "compiled":
                return theirs.PipelineStage(torch.compile(block()), index, 4, CPU)
            module = DistributedDataParallel(block(), process_group=own)
            return theirs.PipelineStage(module, index, 4, CPU)

        with pytest.raises(pipeloom.ScheduleError, match=wrapper):
            pipeloom.to_torch("zb-v:p=2,m=4", [stage(rank), stage(3 - rank)], mse)
        if wrapper != "compiled":  # PyTorch's own class refuses that.
            live = theirs.ScheduleZBVZeroBubble([stage(rank), stage(3 - rank)], 4, mse)
            report = pipeloom.validate_torch(live)
            assert not report and wrapper in report.diagnostics[0].message
        whole = pipeloom.to_torch("interleaved:p=2,m=4", [stage(rank), stage(2 + rank)], mse)
        assert pipeloom.validate_torch(whole)


def test_what_hides_from_pytorch_inside_a_stage_is_refused():
    @on_ranks(1)
    def _(rank):
        compiled = block()
        compiled.forward = torch.compile(compiled.forward)
        for name, module, message in (
            ("1f1b", replicate(block()), "replicate"),
            ("1f1b", torch.nn.Sequential(DistributedDataParallel(block())), "inside"),
            ("zb-h1", compiled, "compiled"),
        ):
            with pytest.raises(pipeloom.ScheduleError, match=message):
                pipeloom.to_torch(f"{name}:p=1,m=2", theirs.PipelineStage(module, 0, 1, CPU), mse)


def test_ranks_with_different_schedules_are_refused():
    @on_ranks(2)
    def _(rank):
        stage = theirs.PipelineStage(block(), rank, 2, CPU)
        with pytest.raises(pipeloom.ScheduleError, match="ranks 0 and 1 were given different"):
            pipeloom.to_torch(["1f1b:p=2,m=4", "gpipe:p=2,m=4"][rank], stage, mse)


def test_no_more_stages_are_gathered_than_pytorch_keeps():
    for row in pipeloom.generate("interleaved", 2, 4, 8).for_pytorch().rows:
        held = [0]
        for action in row:
            held.append(held[-1] + (action.kind == "UNSHARD") - (action.kind == "RESHARD"))
        assert (max(held), held[-1]) == (3, 0)


def test_a_schedule_is_read_as_pytorch_logs_it():
    schedule = pipeloom.generate("dualpipe-v", 4, 12).for_pytorch()
    order = pipeloom.bridge.torch_order(schedule)
    for rank, row in order.items():
        row[rank:rank] = [None] * rank
    assert pipeloom.Schedule.parse(theirs.schedules._format_pipeline_order(order, 3)) == schedule
