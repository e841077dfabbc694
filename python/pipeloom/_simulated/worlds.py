"""Gives each simulated rank its own copy of what `torch.distributed` keeps once in a process.

A rank is known by the current device, and not by its thread: autograd runs its backwards, and so
the hooks of DDP and FSDP2, on another thread, which has the same current device.
"""

import itertools
import types
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from pipeloom._simulated.device_module import current_device

_worlds: dict[int, types.SimpleNamespace] = {}
_numbers = itertools.count()


def renew() -> None:
    """Gives the current device a world with no groups."""
    _worlds[current_device()] = types.SimpleNamespace(
        number=next(_numbers),
        default_pg=None,
        group_count=0,
        comms=[],
        pg_backend_config={},
        pg_coalesce_state={},
        pg_group_ranks={},
        pg_map={},
        pg_names={},
        pg_to_tag={},
        tags_to_pg={},
    )


def _world() -> types.SimpleNamespace:
    if current_device() not in _worlds:
        renew()
    return _worlds[current_device()]


class _CurrentWorld:
    def __getattr__(self, name: str) -> Any:
        return getattr(_world(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_world(), name, value)


class _NoCache(dict[Any, Any]):
    def __setitem__(self, key: Any, value: Any) -> None:
        pass


def install() -> None:
    distributed_c10d._world = _CurrentWorld()  # type: ignore[assignment]
    # For the groups that DTensor looks up by name. A backward sees those of its forward's thread.
    torch._C._distributed_c10d._set_thread_isolation_mode(True)  # type: ignore[attr-defined]
    # DTensor caches by mesh, and this field keeps the meshes of two ranks from being equal.
    DeviceMesh._thread_id = property(  # type: ignore[assignment]
        lambda mesh: mesh._world_number,
        lambda mesh, _: setattr(mesh, "_world_number", _world().number),
    )
    # It would give DTensor a fake tensor on the device of whichever rank had asked first.
    FakeTensorMode.cache = _NoCache()
    # With CUDA and no GPU, the first thread to enter this mode lends the process a device guard
    # that dies with the thread. That must not be a rank.
    with FakeTensorMode():
        pass
