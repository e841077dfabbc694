from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from pipeloom._core import Costs, Plan, Schedule

_Tensors = list[torch.Tensor | None]

MAX_BLOCKS: int

def stop_gloo_preempting() -> int: ...

class Transport:
    @staticmethod
    def c10d(
        backend: object,
        store: object,
        device: torch.device,
        world_ranks: list[int],
        new_backend: Callable[[Any, int, list[int]], object] | None,
        timeout: float,
        /,
    ) -> Transport: ...
    @staticmethod
    def nccl(
        store: object,
        rank: int,
        size: int,
        members: list[int],
        device: torch.device,
        timeout: float,
        /,
    ) -> Transport: ...

class HookHandle:
    def remove(self) -> None: ...

class Executor:
    def __init__(
        self,
        schedule: Schedule,
        stages: list[dict[str, Any]],
        options: dict[str, Any],
        interruptible: bool,
        /,
    ) -> None: ...
    def run(
        self,
        training: bool,
        inputs: list[_Tensors],
        targets: list[_Tensors],
        token_count: float | None,
        loss_scale: float,
        reduce_gradients: bool,
        max_grad_norm: float | None,
        return_outputs: bool,
        interruptible: bool,
        /,
    ) -> tuple[torch.Tensor | None, list[torch.Tensor], list[_Tensors], torch.Tensor | None]: ...
    def synchronize(self, interruptible: bool, /) -> None: ...
    def forget_shapes(self) -> None: ...
    def measure_costs(self) -> None: ...
    def measured_costs(self) -> Costs | None: ...
    @property
    def streams(self) -> Literal["one", "link"]: ...
    @property
    def fenced(self) -> bool: ...
    def set_timeout(self, seconds: float, /) -> None: ...
    def abort(self, reason: str, /) -> None: ...
    def check(self) -> None: ...
    def plan(self) -> Plan: ...
    @property
    def step(self) -> int: ...
    def add_hook(self, post: bool, kinds: int, hook: Callable[..., object], /) -> HookHandle: ...
    def add_abort_hook(self, hook: Callable[[str, str], object], /) -> HookHandle: ...
    def add_finite_check(
        self, allow_infinity: bool, parameters: dict[int, Sequence[torch.Tensor]], /
    ) -> HookHandle: ...

class Tracer:
    def __init__(self, executor: Executor, skip_steps: int, max_steps: int, /) -> None: ...
    def gather(self, interruptible: bool, /) -> str: ...
    def write(self, path: bytes, interruptible: bool, /) -> None: ...

class Profiler:
    def __init__(self, executor: Executor, skip_steps: int, max_steps: int, /) -> None: ...
    def gather(self, interruptible: bool, /) -> Costs: ...
    def write(self, path: bytes, interruptible: bool, /) -> None: ...
