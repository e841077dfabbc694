"""The program of a rank's process, or of the one process of all simulated ranks."""

import faulthandler
import itertools
import json
import math
import os
import resource
import signal
import sys
import traceback
from datetime import timedelta
from typing import Any

from pipeloom.errors import ExecutorError

# Exit statuses, other than Python's own.
RAISED, TIMED_OUT = 71, 72


def _serve(settings: dict[str, Any]) -> None:
    # Only now, so that a hang or a crash in an import shows where it is.
    import torch
    import torch.distributed as dist

    from pipeloom.selftest import _checks, _job
    from pipeloom.selftest._context import Context

    kind, number, size = settings["device"], settings["number"], settings["ranks"]
    timeout = timedelta(seconds=settings["lifetime"])

    def connect(prefix: str) -> dist.Store:
        client = dist.TCPStore(settings["host"], settings["port"], timeout=timeout)
        return dist.PrefixStore(settings["prefix"] + prefix, client)

    def run_simulated(check: _checks.Check, deadline: float, seed: int) -> list[dict[str, Any]]:
        from pipeloom._simulated import Machine

        def body(rank: int) -> dict[str, Any]:
            device = torch.device("sim", torch.accelerator.current_device_index())
            return Context(rank, size, device).run(check.run, deadline)

        machine = Machine(size, seed=seed, implicit_launch_order=settings["ordered"])
        try:
            findings = machine.run(body)
        except BaseException:
            machine.check()
            raise
        try:
            machine.check()
        except ExecutorError as error:
            findings[0]["faults"].append(str(error))
        return findings

    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("highest")
    store = connect("")
    context = None
    if kind != "sim":
        device = torch.device("cpu")
        if kind == "cuda":
            if (why := _job.why_no_gpu()) is not None:
                raise _job.UnusableError(f"rank {number} has no GPU: {why}")
            device = torch.device("cuda", settings["local_rank"] % torch.cuda.device_count())
            torch.cuda.set_device(device)
        backend = dist.get_default_backend_for_device(kind)
        dist.init_process_group(
            backend, store=connect("/world"), rank=number, world_size=size, timeout=timeout
        )
        context = Context(number, size, device)

    checks = {
        check.name: check for check in [_checks.START, *_checks.of_device(kind), _checks.DEVICE]
    }
    for index in itertools.count():
        task = json.loads(store.get(f"task/{index}"))
        if index > 0:
            # Both outputs are one file, from which a failure should show only its own part.
            os.ftruncate(sys.stderr.fileno(), os.lseek(sys.stderr.fileno(), 0, os.SEEK_SET))
        check, deadline = checks[task["name"]], task["deadline"]
        if context is None:
            findings = run_simulated(check, deadline, seed=list(checks).index(check.name))
        else:
            findings = [context.run(check.run, deadline)]
        store.set(f"done/{index}/{number}", json.dumps(findings))


def main() -> None:
    settings = json.loads(sys.argv[1])
    # A report is cut short, and other threads could crowd out the one that crashed.
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGTERM, chain=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Ends a rank whose parent was killed.
    signal.alarm(math.ceil(settings["lifetime"]))
    try:
        _serve(settings)
    except BaseException as error:
        traceback.print_exc()
        late = isinstance(error, ExecutorError) and error.code == "DEADLINE_EXCEEDED"
        # An orderly exit could wait for peers.
        os._exit(TIMED_OUT if late else RAISED)


if __name__ == "__main__":
    main()
