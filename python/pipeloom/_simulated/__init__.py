"""The simulated accelerator, for tests and the self-test. Its ranks are threads of one process.

    machine = Machine(2, seed=7)
    machine.run(lambda rank: train(torch.device("sim")))
    machine.check()

Import this before the process's first backward. From the first Machine on, PyTorch takes "sim"
for the process's accelerator, and `torch.distributed` works only inside `Machine.run`. The ranks
still share the CPU's random generator, the default dtype and every other global.
"""

import functools
import gc
import queue
import threading
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

import pipeloom.executor  # noqa: F401  (It checks that the installed PyTorch fits.)
from pipeloom import _sim
from pipeloom._simulated import device_module, worlds

_Result = TypeVar("_Result")


@functools.cache
def _register() -> None:
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", device_module)
    dist.Backend.register_backend("sim", _sim.make_backend, devices=["sim"])
    worlds.install()
    # After a fork PyTorch rebuilds autograd's engine at its first use, with no lock. Two ranks
    # would both do that, and the second would destroy the queues of the first.
    torch.autograd._is_checkpoint_valid()


class Machine:
    """Some fresh devices. Only the machine that was made last can run.

    `seed` drives every delay, and any six in a row cover all kinds of timing.
    `implicit_launch_order` stands for NCCL_LAUNCH_ORDER_IMPLICIT=1.
    """

    def __init__(self, size: int, *, seed: int = 0, implicit_launch_order: bool = False) -> None:
        # An earlier machine's devices are taken for as long as any of its transports exists.
        gc.collect()
        self._native = _sim.Machine(size, seed, implicit_launch_order)
        self.size = size
        _register()

    def run(self, body: Callable[[int], _Result]) -> list[_Result]:
        """Calls `body(rank)` on a thread for each device, and returns the results.

        There the rank's device is the current one, and its default process group has the backend
        "sim". The first exception is raised at once, since the other ranks may never end.
        """
        store = dist.HashStore()
        results: dict[int, _Result] = {}
        outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        finished = threading.Barrier(self.size)

        def main(rank: int) -> None:
            try:
                device_module.set_device(self._native.device(rank))
                worlds.renew()
                dist.init_process_group("sim", store=store, rank=rank, world_size=self.size)
                results[rank] = body(rank)
                device_module.synchronize()
                finished.wait()
                dist.destroy_process_group()
            except BaseException as error:
                error.add_note(f"on simulated rank {rank}")
                outcomes.put(error)
            else:
                outcomes.put(None)

        threads = [
            threading.Thread(target=main, args=[rank], name=f"rank {rank}", daemon=True)
            for rank in range(self.size)
        ]
        for thread in threads:
            thread.start()
        for _ in threads:
            if (error := outcomes.get()) is not None:
                raise error
        for thread in threads:
            thread.join()
        return [results[rank] for rank in range(self.size)]

    def report(self) -> _sim.Report:
        """What has been found so far. Safe from any thread."""
        return self._native.report()

    def check(self) -> None:
        """Raises an ExecutorError that lists the races, misuses of NCCL and deadlocks, if any."""
        self._native.check()
