"""The ranks of all of a model's pipelines: their groups, their device, and acting together."""

import os
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from pipeloom.errors import ExecutorError
from pipeloom.executor import groups
from pipeloom.executor._native import blocking, extension

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_Result = TypeVar("_Result")


def _accelerator(group: dist.ProcessGroup | None) -> torch.device | None:
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None or (group is not None and groups.device_of_collectives(group, found) != found):
        return None
    if "LOCAL_RANK" in os.environ:
        torch.accelerator.set_device_index(
            int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count()
        )
    return found


class Company:
    """Under a launcher, it starts the process group if the trainer has not."""

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        mesh: "DeviceMesh | None",
        device: torch.device | str | int | None,
        model: object,
        transport: str,
        timeout: float,
    ) -> None:
        if device is None and isinstance(model, nn.Module):
            placed = groups.resolve_device(None, [model])
            device = None if placed.type == "cpu" else placed
        if not dist.is_initialized() and "RANK" in os.environ:
            wanted = torch.device(device if device is not None else _accelerator(None) or "cpu")
            dist.init_process_group(dist.get_default_backend_for_device(wanted))
        self.replica_mesh: DeviceMesh | None = None
        # All of them, as torch.distributed.checkpoint takes it.
        self.everyone = group or (dist.group.WORLD if dist.is_initialized() else None)
        self.group = self.everyone
        if mesh is not None:
            self._use_mesh(mesh, group)
            device = mesh.device_type if device is None else device
        self.replicas = self.replica_mesh and self.replica_mesh.get_group()
        self.device = groups.resolve_device(
            (_accelerator(self.group) or "cpu") if device is None else device, ()
        )
        self.rank, self.size = (self.group.rank(), self.group.size()) if self.group else (0, 1)
        self.replica = self.replicas.rank() if self.replicas else 0
        self.leads = self.rank == self.replica == 0
        self._native: extension.Company | None = blocking(
            extension.Company,
            groups.make_transport(
                self.group, self.device, transport, timeout, carries_messages=True
            ),
            groups.make_transport(self.replicas, self.device, transport, timeout),
            timeout,
        )

    def _use_mesh(self, mesh: "DeviceMesh", group: object) -> None:
        names = mesh.mesh_dim_names or ()
        if group is not None or "pp" not in names or len(names) > 2:
            raise ValueError(
                'give a group, or a mesh with a dimension "pp" and at most one more for the '
                f"replicas; this mesh has {names}"
            )
        if mesh.size() != dist.get_world_size():
            raise ValueError(
                f"the mesh has {mesh.size()} of the job's {dist.get_world_size()} ranks"
            )
        self.group = mesh.get_group("pp")
        for name in names:
            if name != "pp" and mesh[name].size() > 1:
                self.replica_mesh = mesh[name]

    def together(self, work: Callable[[], _Result]) -> list[_Result]:
        """Returns every rank's result, the leader's first. If it fails on one, all raise."""
        try:
            own = pickle.dumps(work())
        except Exception as error:
            text = f"{type(error).__name__}: {error}".encode(errors="replace")
            try:
                blocking(self._open().gather, text, True)
            except ExecutorError as told:
                if told.code != "ABORTED":
                    error.add_note(f"pipeloom: {told}")
            raise
        return [pickle.loads(each) for each in blocking(self._open().gather, own, False)]

    def choose(self, fields: dict[str, Any]) -> extension.Choice:
        return blocking(self._open().choose, fields)

    def close(self) -> None:
        self._native = None

    def _open(self) -> extension.Company:
        if self._native is None:
            raise ExecutorError("the pipeline is closed", "FAILED_PRECONDITION")
        return self._native
