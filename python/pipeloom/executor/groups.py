"""From the trainer's process groups to transports."""

import contextlib
import datetime
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from pipeloom.executor._native import blocking, extension
from pipeloom.executor.boundary import is_dtensor


class GroupUse(NamedTuple):
    """A group on which a stage calls collectives."""

    group: dist.ProcessGroup
    # It does nothing there but reduce its gradients.
    only_reduces: bool = False
    # The members train on different data, and average their gradients.
    replicas: bool = False


StageGroups = dict[dist.ProcessGroup, GroupUse]
_NewBackend = Callable[[dist.Store, int, list[int]], object]

_DEFAULT_TIMEOUT = 300.0
# A backend counts its timeout in milliseconds of 32 bits.
_LONGEST_TIMEOUT = 2e6
# A ProcessGroupNCCL reads these when it is made. Without them it answers a peer's failure by
# sleeping for a minute and then ending the process, and a kernel's by ending it at once.
_ERRORS_LEFT_TO_US = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}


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
    """The group's own, where its backend tells.

    On an accelerator it is a tenth less, so that it passes before that of a collective which the
    trainer has enqueued behind a stuck step.
    """
    backend = None if group is None else group._get_backend(device)
    timeout = getattr(getattr(backend, "options", None), "_timeout", None)
    if timeout is None:
        return _DEFAULT_TIMEOUT
    return float(timeout.total_seconds()) * (1 if device.type == "cpu" else 0.9)


def groups_of_meshes(tensors: Iterable[torch.Tensor]) -> Iterator[dist.ProcessGroup]:
    for mesh in dict.fromkeys(each.device_mesh for each in tensors if is_dtensor(each)):
        yield from mesh.get_all_groups()


def merge_stage_groups(uses: Iterable[GroupUse]) -> StageGroups:
    """Leaves out the groups in which nobody can be kept waiting."""
    merged: StageGroups = {}
    for use in uses:
        if use.group.size() > 1 and dist.get_backend(use.group) != "fake":
            group, only_reduces, replicas = merged.get(use.group, use)
            merged[group] = GroupUse(
                group, only_reduces and use.only_reduces, replicas or use.replicas
            )
    return merged


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _backend_maker(backend: Any, timeout: float) -> _NewBackend | None:
    """How to make another backend like `backend`, for a pipeline's messages alone."""
    patience = datetime.timedelta(seconds=min(timeout, _LONGEST_TIMEOUT))

    def nccl(store: dist.Store, rank: int, members: list[int]) -> object:
        options: Any = type(backend).Options(is_high_priority_stream=True)
        options.config.max_ctas = extension.MAX_BLOCKS
        options.global_ranks_in_group = members
        options.group_name = f"pipeloom {members}"
        options._timeout = patience
        with _environment(_ERRORS_LEFT_TO_US):
            return type(backend)(store, rank, len(members), options)

    if type(backend) is getattr(dist, "ProcessGroupNCCL", None):
        return nccl
    plugin = dist.Backend._plugins.get(backend.name().upper())
    if plugin is None or plugin.extended_api:
        return None
    return lambda store, rank, members: plugin.creator_fn(store, rank, len(members), patience)


def device_of_collectives(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    """Gloo takes an accelerator's tensors through the host."""
    backends = (
        group._get_backend(each).name() for each in group._device_types if each.type == device.type
    )
    return device if any(name != "gloo" for name in backends) else torch.device("cpu")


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
        return blocking(extension.Transport.nccl, store, rank, size, ranks, device, timeout)
    if dist.get_backend(group) == "fake":
        raise NotImplementedError("the fake process group cannot carry a pipeline's messages")
    backend = group._get_backend(device)
    own = carries_messages and device.type != "cpu" and group.size() > 1
    maker = _backend_maker(backend, timeout) if own else None
    return blocking(extension.Transport.c10d, backend, store, device, ranks, maker, timeout)
