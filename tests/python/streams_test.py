"""Measured costs, queues and host waits, from Python."""

import os
import threading
import types

import pipeloom
import pytest
import torch
from pipeloom import Batch, Executor
from pipeloom.executor import groups
from ranks import (
    assert_same_gradients,
    chain,
    data,
    device,
    everywhere,
    linear,
    mse,
    on_ranks,
    report,
    transport,
    twins,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_module, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

simulated = pytest.mark.parametrize("on", ["sim-c10d", "sim-nccl"])


@everywhere
def test_costs_are_measured_unless_given_or_turned_off(on):
    @on_ranks(2, on)
    def _(rank):
        for options, first in ({}, 3), ({"costs": {}}, 7), ({"measure_costs": False}, 7):
            parts, reference = twins(2)
            executor = Executor("1f1b:p=2,m=4", parts[rank], mse, transport=transport(), **options)
            for step in range(9):
                x, y = data(8)
                mse(chain(reference, x), y).backward()
                executor.step(Batch(x, target=y))
                assert (executor.measured_costs is not None) == (step >= first)
                if step == 4:
                    executor.measure_costs()
            assert min(executor.measured_costs.forward) > 0
            assert_same_gradients(parts, reference, [rank])
            executor.close()


@simulated
@pytest.mark.parametrize("ordered", [False, True])
def test_links_have_queues_under_the_implicit_launch_order(on, ordered):
    @on_ranks(2, on, ordered)
    def _(rank):
        part = twins(2)[0][rank]
        with Executor("1f1b:p=2,m=2", part, mse, transport=transport()) as executor:
            assert executor.streams == ("link" if ordered else "one")
            assert ("queue 1 (to rank 1)" in str(executor.plan)) == ordered
        with Executor("1f1b:p=2,m=2", part, mse, transport=transport(), streams="one") as executor:
            assert executor.streams == "one"
        with pytest.raises(ValueError, match=r"streams.*'many'"):
            Executor("1f1b:p=2,m=2", part, mse, streams="many")


def test_a_schedule_lowers_to_either_kind_of_streams():
    schedule = pipeloom.load("1f1b:p=2,m=2")
    linked = schedule.lower(streams="link")
    assert linked.digest != schedule.lower().digest
    assert pipeloom.Plan.parse(linked.format("json")).digest == linked.digest
    assert "queue 2 (from rank 1)" in linked.format("dot")
    with pytest.raises(pipeloom.ScheduleError, match="choose one or link"):
        schedule.lower(streams="many")


@simulated
@pytest.mark.parametrize("shapes", ["static", "dynamic"])
def test_a_dtensor_crosses_with_no_host_wait(on, shapes):
    counts = []
    meeting = threading.Barrier(4, lambda: counts.append(report().host_waits))

    @on_ranks(4, on, ordered=True)
    def _(rank):
        mesh = init_device_mesh("sim", (2, 2), mesh_dim_names=("pp", "tp"))
        parts, reference = twins(2, linear)
        executor = Executor(
            "1f1b:p=2,m=2",
            distribute_module(parts[rank // 2], mesh["tp"]),
            lambda output, target: (output - target).square().sum(),
            group=mesh.get_group("pp"),
            reduction="sum",
            shapes=shapes,
            transport=transport(),
        )
        for step in range(6):
            pairs = [data(2 * (1 + (step + i) * (shapes == "dynamic"))) for i in range(2)]
            sum((chain(reference, x) - y).square().sum() for x, y in pairs).backward()
            split = [[distribute_tensor(t, mesh["tp"], [Shard(0)]) for t in pair] for pair in pairs]
            meeting.wait()
            executor.step([Batch(x, target=y) for x, y in split])
            meeting.wait()
        waits = [after - before for before, after in zip(counts[::2], counts[1::2], strict=True)]
        assert waits[1:3] + waits[4:] == [0] * 4
        assert waits[3] > 0 and executor.measured_costs is not None
        assert_same_gradients(parts, reference, [rank // 2])


@simulated
def test_a_failure_aborts_the_groups_of_fsdp(on):
    @on_ranks(2, on)
    def _(rank):
        def loss(output, target):
            if rank == 0:
                raise ArithmeticError("out of coffee")
            return mse(output, target)

        mesh = init_device_mesh(device().type, (1, 2), mesh_dim_names=("pp", "dp"))
        part = fully_shard(twins(1)[0][0], mesh=mesh["dp"])
        executor = Executor("gpipe:p=1,m=2", part, loss, transport=transport())
        x, y = data(4)
        with pytest.raises(Exception, match=r"out of coffee|abort"):
            executor.step(Batch(x, target=y))
            executor.synchronize()
        torch.sim.synchronize()


@simulated
@pytest.mark.parametrize("ordered", [False, True])
def test_ddp_replicas_switch_to_one_plan(on, ordered):
    plans = {}
    meeting = threading.Barrier(4)

    @on_ranks(4, on, ordered)
    def _(rank):
        mesh = init_device_mesh("sim", (2, 2), mesh_dim_names=("pp", "dp"))
        parts, reference = twins(4)
        mine = [rank // 2, rank // 2 + 2]
        stages = [
            DistributedDataParallel(parts[i], process_group=mesh.get_group("dp")) for i in mine
        ]
        executor = Executor(
            "interleaved:p=2,m=4",
            stages,
            mse,
            group=mesh.get_group("pp"),
            transport=transport(),
        )
        for _ in range(5):
            x, y = data(16)
            mse(chain(reference, x), y).backward()
            executor.step(Batch(x.chunk(2)[rank % 2], target=y.chunk(2)[rank % 2]))
            # No forward is left to rebuild them.
            assert all(stage._has_rebuilt_buckets for stage in stages)
        plans[rank] = executor.plan.digest, executor.measured_costs
        assert_same_gradients(parts, reference, mine)
        meeting.wait()
        assert plans[0][1] is not None and list(plans.values()) == [plans[0]] * 4


def test_a_group_on_gloo_has_its_collectives_on_the_host():
    @on_ranks(2)
    def _(rank):
        found = groups.device_of_collectives(torch.distributed.group.WORLD, torch.device("cuda:0"))
        assert found == torch.device("cpu")


def test_our_nccl_backends_leave_errors_to_the_executor(monkeypatch):
    class Backend:
        @staticmethod
        def Options(**given):
            return types.SimpleNamespace(config=types.SimpleNamespace(), **given)

        def __init__(self, *_):
            self.handling = os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"]

    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", Backend, raising=False)
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    before = dict(os.environ)
    assert groups._backend_maker(Backend(), 60)(None, 0, [0, 1]).handling == "0"
    assert os.environ == before
