"""Ends a call that this rank has refused before it began.

If every rank has refused it, nothing is under way, and the executor lives on. If any has not, that
one is waiting for us and may not go on with our next batch, so all fail.
"""

import contextlib
import time
from collections.abc import Iterable

import torch.distributed as dist

from pipeloom.errors import ExecutorError
from pipeloom.executor import Executor

# Seconds to wait for the replicas and shards, whose executors hold no meeting that would tell.
_PATIENCE = 5.0


def _key(rank: int) -> str:
    return f"pipeloom/refusal/{rank}"


def _all_refuse(group: dist.ProcessGroup, deadline: float) -> bool:
    store, size, key = group.get_group_store(), group.size(), "pipeloom/refusals"
    count = store.add(key, 1)
    # All members have refused each earlier call that was counted, or the group would be closed.
    everyone = -(-count // size) * size
    while count < everyone and time.monotonic() < deadline:
        time.sleep(0.01)
        count = store.add(key, 0)
    return count >= everyone


def withdraw(
    executor: Executor,
    pipeline: dist.ProcessGroup | None,
    others: Iterable[dist.ProcessGroup],
    error: BaseException,
) -> None:
    """`others` are the groups on which the step would have called collectives."""
    text = f"{type(error).__name__}: {error}"
    # Whatever fails in here, the caller raises `error`.
    with contextlib.suppress(Exception):
        executor.check()
        if isinstance(error, Exception):
            if pipeline is not None:
                store = pipeline.get_group_store()
                store.set(_key(executor.rank), text.encode(errors="replace").decode())
                # This is a call of no effect, which fails on all ranks unless all make it.
                with executor.trace() as tracer:
                    tracer.gather()
                store.set(_key(executor.rank), "")
            deadline = time.monotonic() + _PATIENCE
            if all(_all_refuse(group, deadline) for group in others):
                return
    with contextlib.suppress(ExecutorError):
        executor.abort(text)


def explain(error: ExecutorError, pipeline: dist.ProcessGroup | None) -> ExecutorError:
    """In place of the ranks' disagreement on the call, why one of them withdrew."""
    if pipeline is not None and "has gather" in str(error):
        with contextlib.suppress(RuntimeError):
            store = pipeline.get_group_store()
            for rank in range(pipeline.size()):
                if store.check([_key(rank)]) and (text := store.get(_key(rank)).decode()):
                    return ExecutorError(f"rank {rank} refused its call: {text}", "CANCELLED")
    return error
