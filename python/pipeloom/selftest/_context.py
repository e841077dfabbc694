"""What a check knows of its rank, and where it notes what it finds."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from pipeloom.executor import ExecutorOptions


class Context:
    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size, self.device = rank, size, device
        self._deadline = 0.0
        self._faults: list[str] = []

    @functools.cached_property
    def mesh(self) -> DeviceMesh:
        """Two pipelines side by side, or one if the number of ranks is odd."""
        replicas = 2 - self.size % 2
        shape = self.size // replicas, replicas
        return init_device_mesh(self.device.type, shape, mesh_dim_names=("pp", "dp"))

    @property
    def gpu(self) -> str | None:
        """The same on all ranks that share one."""
        is_gpu = self.device.type == "cuda"
        return str(torch.cuda.get_device_properties(self.device).uuid) if is_gpu else None

    def timeouts(self) -> ExecutorOptions:
        """Shorter than the check's deadline, since the executor can say where it is stuck."""
        return {"timeout": 0.7 * self._deadline, "first_step_timeout": 0.7 * self._deadline}

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def expect(self, condition: bool, fault: str) -> None:
        """Does not raise, so the peers can finish and the ranks need no restart."""
        if not condition:
            self._faults.append(f"rank {self.rank}: {fault}")

    def expect_close(
        self, what: str, actual: torch.Tensor | None, wanted: torch.Tensor, tolerance: float
    ) -> None:
        """`tolerance` is a fraction of the norm of `wanted`."""
        if actual is None or actual.shape != wanted.shape:
            self.expect(False, f"{what} is missing, or has another shape")
            return
        actual, wanted = (each.detach().cpu().double() for each in (actual, wanted))
        error = float((actual - wanted).norm() / wanted.norm())
        self.expect(error <= tolerance, f"{what} is off by {error:.2g} of its norm")

    def run(self, check: Callable[["Context"], str | None], deadline: float) -> dict[str, Any]:
        self._deadline, self._faults = deadline, []
        note = check(self)
        # A kernel that never ends belongs to this check, and not to the next.
        self.synchronize()
        return {"note": note or "", "faults": self._faults, "gpu": self.gpu}
