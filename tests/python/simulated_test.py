"""The simulated accelerator from Python: that it finds faults, and its process group."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from pipeloom import ExecutorError
from ranks import on_ranks
from torch.testing import assert_close


def in_a_new_process(body):
    """The accelerator stays for the life of its process."""

    @on_ranks(1)
    def _(rank):
        from pipeloom._simulated import Machine

        dist.destroy_process_group()
        body(Machine)


def test_collectives_under_every_timing():
    def body(rank):
        def on_device(*values):
            return torch.tensor(values, dtype=torch.float64, device="sim")

        for op, wanted in {"SUM": 6, "AVG": 2, "MAX": 3, "MIN": 1}.items():
            dist.all_reduce(mine := on_device(rank + 1), getattr(dist.ReduceOp, op))
            assert mine.item() == wanted
        dist.broadcast(mine := on_device(rank), src=2)
        assert mine.item() == 2
        dist.scatter(mine, list(on_device(7, 8, 9).split(1)) if rank == 1 else None, src=1)
        dist.all_gather(pieces := list(on_device(0, 0, 0).split(1)), mine)
        assert_close(torch.cat(pieces), on_device(7, 8, 9))
        dist.all_gather_into_tensor(whole := on_device(0, 0, 0), mine)
        dist.reduce_scatter_tensor(mine, whole)
        dist.barrier()
        return mine.item()

    @in_a_new_process
    def _(Machine):
        # More devices than a process has, so each machine must give its own back.
        for seed in range(12):
            machine = Machine(3, seed=seed)
            assert machine.run(body) == [21, 24, 27]
            machine.check()
            assert machine.report().open_communicators == 0


def test_two_ranks_can_open_a_backend_of_their_own():
    store = dist.HashStore()

    def body(rank):
        if rank == 0:
            return None
        create = dist.Backend._plugins["SIM"].creator_fn
        backend = create(store, rank - 1, 2, timedelta(seconds=77))
        message = torch.full([2], rank, device="sim")
        (backend.send if rank == 1 else backend.recv)([message], 2 - rank, 0).wait()
        return message.tolist()

    @in_a_new_process
    def _(Machine):
        machine = Machine(3)
        assert machine.run(body) == [None, [1, 1], [1, 1]]
        machine.check()


@pytest.mark.parametrize("waits", [False, True])
def test_a_stream_must_wait_before_it_reuses_memory(waits):
    def body(rank):
        side = torch.sim.Stream()
        with torch.sim.stream(side):
            shared = torch.ones(4, device="sim")
        torch.sim.current_stream().wait_stream(side)
        shared.sum()
        del shared
        if waits:
            side.wait_stream(torch.sim.current_stream())
        with torch.sim.stream(side):
            torch.ones(4, device="sim")

    @in_a_new_process
    def _(Machine):
        machine = Machine(1)
        machine.run(body)
        assert [race.count("freed for reuse") for race in machine.report().races] == [1][waits:]


def test_the_report_has_host_waits_misuse_and_deadlocks():
    def two_groups(rank):
        groups = [dist.new_group() for _ in range(2)]
        for work in [
            dist.all_reduce(torch.ones(1, device="sim"), group=group, async_op=True)
            for group in groups
        ]:
            work.wait()

    def both_receive(rank):
        dist.recv(torch.ones(1, device="sim"), 1 - rank)

    @in_a_new_process
    def _(Machine):
        machine = Machine(1)

        def read_five_times(rank):
            for _ in range(5):
                torch.ones(1, device="sim").item()
            return machine.report().host_waits

        assert machine.run(read_five_times) == [5]

        machine = Machine(2, implicit_launch_order=True)
        machine.run(two_groups)
        machine.check()
        for body, finding in (two_groups, "unordered operations"), (both_receive, "deadlock"):
            machine = Machine(2)
            with pytest.raises((RuntimeError, ExecutorError), match=finding):
                machine.run(body)
                machine.check()
            report = machine.report()
            assert report.deadlocks if finding == "deadlock" else report.violations
