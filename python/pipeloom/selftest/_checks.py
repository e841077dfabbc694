"""The list of checks."""

import dataclasses
import functools
import importlib
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
import torch.cuda.nccl
import torch.distributed as dist

import pipeloom
from pipeloom.executor import Batch, Executor, ExecutorOptions, stage_context
from pipeloom.selftest import _model
from pipeloom.selftest._context import Context
from pipeloom.selftest._device import measure_device
from pipeloom.selftest._timing import time_step
from pipeloom.selftest._training import Training
from pipeloom.selftest._whole_model import train_whole_model

Transport = Literal["c10d", "nccl"]


class NoSuchCheckError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    transport: str
    # Runs on every rank. What it returns on rank 0 is printed.
    run: Callable[[Context], str | None]
    # Whether its ranks have NCCL's implicit launch order, which a process cannot change.
    ordered: bool = False
    # Whether it leaves the process groups unusable.
    ends_ranks: bool = False


def _start(context: Context) -> str:
    """Pays what the first check otherwise would, and tries PyTorch's own group with no pipeline."""
    for module in "torch.distributed.fsdp", "torch.distributed.pipelining":
        importlib.import_module(module)
    device = context.device
    for dtype in torch.float32, torch.bfloat16:
        ((x, y),) = _model.microbatches(1, 0, 0, device)
        _model.loss(_model.parts(1, device, dtype)[0](x), y).backward()
    total = torch.ones(1, device=device)
    dist.all_reduce(total)
    context.expect(total.item() == context.size, f"PyTorch's own all-reduce gave {total.item()}")
    if device.type == "cuda":
        version = ".".join(map(str, torch.cuda.nccl.version()))
        return f"cuda ({torch.cuda.get_device_name(device)}, NCCL {version})"
    return "cpu (Gloo)" if device.type == "cpu" else "sim (no GPU, and a double of NCCL)"


START = Check("start", "", _start)
DEVICE = Check("device", "c10d", measure_device)


def _abort(options: ExecutorOptions, context: Context) -> None:
    """The loss fails in the second step, while the other ranks wait for its gradient."""
    reason = "a fault that the self-test has planted"

    def loss(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        if stage_context().step == 1:
            raise ArithmeticError(reason)
        return _model.loss(logits, target)

    size, device = context.size, context.device
    batches = [Batch(x, target=y) for x, y in _model.microbatches(2 * size, 0, 0, device)]
    options = {**context.timeouts(), **options}
    part = _model.parts(size, device)[context.rank]
    executor = Executor(pipeloom.generate("1f1b", size, 2 * size), part, loss, **options)
    executor.step(batches)
    executor.synchronize()
    # No rank's first step may see the failure.
    dist.all_reduce(torch.zeros(1, device=device))
    context.synchronize()
    try:
        executor.step(batches)
        executor.synchronize()
    except (ArithmeticError, pipeloom.ExecutorError) as error:
        context.expect(reason in str(error), f"the step failed for another reason: {error}")
    else:
        context.expect(False, "the step did not fail")
    executor.close()


def _has_measured(context: Context, executor: Executor) -> None:
    costs = executor.measured_costs
    context.expect(costs is not None, "the executor has measured no costs")


def _has_links(context: Context, executor: Executor) -> None:
    _has_measured(context, executor)
    context.expect(executor.streams == "link", "the links have no queues of their own")


def _of_transport(transport: Transport, accelerator: bool) -> Iterator[Check]:
    options: ExecutorOptions = {"transport": transport}

    def training(name: str, schedule: str, *, ordered: bool = False, **settings: Any) -> Check:
        run = Training(schedule, options, **settings)
        return Check(f"{transport}/{name}", transport, run, ordered and accelerator)

    for generator in pipeloom.generators():
        yield training(generator.name, generator.name)
    yield training("bf16", "interleaved", dtype=torch.bfloat16, drop_in=True)
    yield training("whole-batch", "zb-v", whole_batch=True)
    yield training("whole-batch-bf16", "1f1b", whole_batch=True, dtype=torch.bfloat16)
    for name, replicated in ("whole-model", False), ("whole-model-replicas", True):
        run = functools.partial(train_whole_model, options, replicated)
        yield Check(f"{transport}/{name}", transport, run)
    yield training("changing-shapes", "zb-v", changing_shapes=True)
    yield training("tied-weights", "zb-h1", tied=True)
    yield training("recomputation", "interleaved-zb", recompute=True)
    yield training("offloading", "interleaved", offload=True)
    yield training("replicas", "zb-v", replicas="pipeloom", tied=True)
    # The fourth step ends in another Plan.
    yield training("measured-costs", "zb-v", steps=6, inspect=_has_measured)
    yield Check(f"{transport}/timing", transport, functools.partial(time_step, options))
    ddp: dict[str, Any] = {"replicas": "ddp", "drop_in": True}
    fsdp2: dict[str, Any] = {"replicas": "fsdp2", "drop_in": True, "steps": 5}
    yield training("ddp", "1f1b", **ddp)
    yield training("fsdp2", "zb-v", **fsdp2)
    yield training("whole-batch-fsdp2", "1f1b", whole_batch=True, replicas="fsdp2")
    if accelerator:
        links: dict[str, Any] = {"ordered": True, "steps": 5, "inspect": _has_links}
        yield training("links", "interleaved-zb", **links)
        yield training("links-changing-shapes", "zb-v", changing_shapes=True, **links)
        yield training("links-replicas", "zb-v", replicas="pipeloom", tied=True, ordered=True)
        yield training("links-ddp", "1f1b", ordered=True, **ddp)
        yield training("links-fsdp2", "zb-v", ordered=True, **fsdp2)
    # Each abort is the last check of one kind of ranks, which then need no restart.
    abort = functools.partial(_abort, options)
    yield Check(f"{transport}/abort", transport, abort, transport == "nccl", ends_ranks=True)


def of_device(device: str) -> list[Check]:
    """In an order that takes the fewest starts, and tries every transport early."""
    transports: list[Transport] = ["c10d"] if device == "cpu" else ["c10d", "nccl"]
    columns = [_of_transport(each, device != "cpu") for each in transports]
    checks = [check for row in zip(*columns, strict=True) for check in row]
    return sorted(checks, key=lambda check: (check.ordered, check.ends_ranks))


def select(device: str, pattern: re.Pattern[str]) -> list[Check]:
    checks = of_device(device)
    if chosen := [check for check in checks if pattern.search(check.name)]:
        return chosen
    names = ", ".join(check.name for check in checks)
    raise NoSuchCheckError(f"no check on {device} matches {pattern.pattern!r}; there are {names}")
