"""From the trainer's process groups to transports."""

import datetime
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from pipeloom.executor._native import extension
from pipeloom.executor.boundary import is_dtensor

# For each group, whether the stages only reduce their gradients over it.
StageGroups = dict[dist.ProcessGroup, bool]
_NewBackend = Callable[[dist.Store, int, list[int]], object]

_DEFAULT_TIMEOUT = 300.0
# A backend counts its timeout in milliseconds of 32 bits.
_LONGEST_TIMEOUT = 2e6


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


def groups_of_meshes(tensors: Iterable[torch.Tensor]) -> Iterator[dist.ProcessGroup]:
    for mesh in dict.fromkeys(each.device_mesh for each in tensors if is_dtensor(each)):
        yield from mesh.get_all_groups()


def merge_stage_groups(uses: Iterable[tuple[dist.ProcessGroup, bool]]) -> StageGroups:
    """Leaves out the groups in which nobody can be kept waiting."""
    merged: StageGroups = {}
    for group, only_reduces in uses:
        if group.size() > 1 and dist.get_backend(group) != "fake":
            merged[group] = only_reduces and merged.get(group, True)
    return merged


def _backend_maker(backend: Any, timeout: float) -> _NewBackend | None:
    """How to make another backend like `backend`, for a pipeline's messages alone."""
    patience = datetime.timedelta(seconds=min(timeout, _LONGEST_TIMEOUT))

    def nccl(store: dist.Store, rank: int, members: list[int]) -> object:
        options: Any = type(backend).Options(is_high_priority_stream=True)
        options.config.max_ctas = extension.MAX_BLOCKS
        options.global_ranks_in_group = members
        options.group_name = f"pipeloom {members}"
        options._timeout = patience
        return type(backend)(store, rank, len(members), options)

    if type(backend) is getattr(dist, "ProcessGroupNCCL", None):
        return nccl
    plugin = dist.Backend._plugins.get(backend.name().upper())
    if plugin is None or plugin.extended_api:
        return None
    return lambda store, rank, members: plugin.creator_fn(store, rank, len(members), patience)


def make_transport(
    group: dist.ProcessGroup | None,
    device: torch.device,
    kind: str,
    timeout: float,
    *,
    carries_messages: bool = False,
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
    backend = group._get_backend(device)
    own = carries_messages and device.type != "cpu" and group.size() > 1
    maker = _backend_maker(backend, timeout) if own else None
    return extension.Transport.c10d(backend, store, device, ranks, maker, timeout)
