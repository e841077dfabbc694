"""Starts, watches and ends the ranks' processes, as the leader orders through the store.

A rank is always a child, also under torchrun, so that it can be replaced after a hang or a crash.
The ranks that are started together are a session. The keys of the store are:

    order/N           the leader's N-th order: to start a session, to halt it, or to exit
    SESSION/task/N    the N-th check that the session's ranks are to run
    SESSION/done/N/P  what process P found in it
    SESSION/ended/P   how process P ended
    left              how many of the leader's followers have seen the order to exit
"""

import contextlib
import dataclasses
import json
import signal
import subprocess
import sys
import tempfile
import time
from typing import IO, Any, Self

import torch.distributed as dist

from pipeloom.selftest._job import Job

POLL_SECONDS = 0.02
# The longest that `halt` takes.
HALT_SECONDS = 5


def read(store: dist.Store, key: str) -> Any:
    """None, if the key is not there yet."""
    return json.loads(store.get(key)) if store.check([key]) else None


@dataclasses.dataclass(frozen=True)
class Ending:
    # As `subprocess` gives it; None for a process that outlived SIGKILL.
    status: int | None
    # Whether it was still running when the session was halted.
    halted: bool
    # What it wrote since its last check began.
    output: str


class Processes:
    def __init__(self, job: Job, store: dist.Store, time_limit: float) -> None:
        self._job, self._store, self._time_limit = job, store, time_limit
        self._orders = 0
        self._session = 0
        self._running: dict[int, tuple[subprocess.Popen[bytes], IO[bytes]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process, _ in self._running.values():
            process.kill()

    def order(self, **order: Any) -> None:
        """The leader's call, which reaches the followers too."""
        self._store.set(f"order/{self._orders}", json.dumps(order))
        self._obey(order)

    def follow(self, end: float) -> int:
        """Obeys orders until that to exit, and returns its status."""
        # The leader may have begun a little later.
        while time.monotonic() < end + 3 * HALT_SECONDS:
            self.poll()
            if (order := read(self._store, f"order/{self._orders}")) is None:
                time.sleep(POLL_SECONDS)
            elif "exit" in order:
                self._store.add("left", 1)
                return int(order["exit"])
            else:
                self._obey(order)
        print(f"selftest: FAILED, since rank {self._job.first} hears nothing from rank 0")
        return 1

    def poll(self) -> None:
        """Reports the processes that have ended."""
        for number, (process, _) in list(self._running.items()):
            if process.poll() is not None:
                self._report(number, halted=False)

    def _obey(self, order: dict[str, Any]) -> None:
        self._orders += 1
        self._halt()
        if "start" in order:
            self._session = order["start"]
            for number in self._job.own_processes:
                self._start(number, order["device"], order["ordered"])

    def _start(self, number: int, device: str, ordered: bool) -> None:
        job = self._job
        settings = {
            "host": job.host,
            "port": job.port,
            "prefix": f"{job.prefix}/{self._session}",
            "number": number,
            "local_rank": job.local_rank(number),
            "ranks": job.ranks,
            "device": device,
            "ordered": ordered,
            "lifetime": self._time_limit + 4 * HALT_SECONDS,
        }
        output = tempfile.TemporaryFile()  # noqa: SIM115
        # A new interpreter, since CUDA does not survive a fork.
        process = subprocess.Popen(
            [sys.executable, "-u", "-P", "-m", "pipeloom.selftest._rank", json.dumps(settings)],
            env=job.environment(number, ordered),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        self._running[number] = process, output

    def _halt(self) -> None:
        self.poll()
        # A rank answers the first with the stacks of its threads.
        for number, seconds in (signal.SIGTERM, 1), (signal.SIGKILL, HALT_SECONDS - 1):
            end = time.monotonic() + seconds
            for process, _ in self._running.values():
                process.send_signal(number)
            for process, _ in self._running.values():
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, end - time.monotonic()))
        for each in list(self._running):
            self._report(each, halted=True)

    def _report(self, number: int, halted: bool) -> None:
        process, output = self._running.pop(number)
        with output:
            output.seek(max(0, output.seek(0, 2) - 100_000))
            ending = Ending(process.returncode, halted, output.read().decode(errors="replace"))
        self._store.set(f"{self._session}/ended/{number}", json.dumps(dataclasses.asdict(ending)))
