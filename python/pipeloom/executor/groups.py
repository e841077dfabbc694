"""From the trainer's process groups to transports."""

import itertools
from collections.abc import Iterable

import torch
import torch.distributed as dist

from pipeloom.executor._native import extension

_DEFAULT_TIMEOUT = 300.0


def pipeline_group(group: dist.ProcessGroup | None, num_ranks: int) -> dist.ProcessGroup | None:
    """The default is the whole job, or no group at all for a schedule of one rank."""
    if group is None and num_ranks > 1:
        if not dist.is_initialized():
            raise RuntimeError(
                f"the schedule is for {num_ranks} ranks, and there is no process group; "
                "call torch.distributed.init_process_group first"
            )
        return dist.group.WORLD
    return group


def resolve_device(
    device: torch.device | str | int | None, modules: Iterable[object]
) -> torch.device:
    """The default is the accelerator that a weight or a buffer is on, or else the CPU."""
    if device is None:
        tensors = itertools.chain.from_iterable(
            itertools.chain(module.parameters(), module.buffers())
            for module in modules
            if isinstance(module, torch.nn.Module)
        )
        devices = (tensor.device for tensor in tensors)
        device = next((each for each in devices if each.type not in ("cpu", "meta")), "cpu")
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.index is None:
        return torch.device(device.type, torch.get_device_module(device).current_device())
    return device


def default_timeout(group: dist.ProcessGroup | None, device: torch.device) -> float:
    """The group's own, where its backend tells."""
    backend = None if group is None else group._get_backend(device)
    timeout = getattr(getattr(backend, "options", None), "_timeout", None)
    return _DEFAULT_TIMEOUT if timeout is None else float(timeout.total_seconds())


def make_transport(
    group: dist.ProcessGroup | None, device: torch.device, kind: str, timeout: float
) -> extension.Transport | None:
    if group is None:
        return None
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{group!r} is not a process group that this rank is a member of")
    store = group.get_group_store()
    ranks = dist.get_process_group_ranks(group)
    if kind == "nccl":
        rank, size = dist.get_rank(), dist.get_world_size()
        return extension.Transport.nccl(store, rank, size, ranks, device, timeout)
    if dist.get_backend(group) == "fake":
        raise NotImplementedError("the fake process group cannot carry a pipeline's messages")
    return extension.Transport.c10d(group._get_backend(device), store, device, ranks)
