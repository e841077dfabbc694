"""The settings of an executor and of one step. docs/python.md describes each."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypedDict

import torch
import torch.distributed as dist

from pipeloom._core import Action
from pipeloom.costs import CostsLike, Path, memory_limit, native_costs
from pipeloom.executor.batch import Batch
from pipeloom.schedule import Plan

# In the order of the C++ enumeration.
Reduction = Literal["mean", "sum", "per_token", "microbatch_mean", "token_mean", "total"]
# What a microbatch's mean is taken over.
Count = Callable[[Batch], torch.Tensor | float]
Seconds = float | timedelta


@dataclasses.dataclass(frozen=True)
class ShardGroup:
    """Further ranks over which plain tensors are sharded by hand, for the gradient norm."""

    group: dist.ProcessGroup
    # Weights of which every member holds all.
    replicated: Sequence[torch.Tensor] = ()


class ExecutorOptions(TypedDict, total=False):
    reduction: Reduction | None
    count: Count | None
    # Pipeline's is a callable too, which is asked about each factor from inside its operator.
    constant_factors: bool | Callable[[], bool]
    shapes: Literal["static", "dynamic"]
    costs: CostsLike
    measure_costs: bool | None
    max_message_buffers: int | None
    max_host_memory: str | None
    streams: Literal["one", "link"] | None
    share_loss: bool
    share_over_wrappers: bool
    seed: int | None
    first_step: int
    data_parallel: dist.ProcessGroup | None
    shard_groups: Sequence[ShardGroup]
    stage_groups: Sequence[dist.ProcessGroup]
    transport: Literal["c10d", "nccl"]
    timeout: Seconds | None
    first_step_timeout: Seconds
    flight_record: Path | None
    run_overlapped: Callable[[Action, Callable[[], None], Callable[[], None]], object] | None
    edit_plan: Callable[[Plan], Plan] | None
    gradient_of: str | Callable[[torch.Tensor], torch.Tensor | None] | None
    exclude: Sequence[torch.Tensor]
    sum_in_float32: bool
    check_ties: bool
    check_rows: bool
    check_updates: bool


class StepOptions(TypedDict, total=False):
    token_count: float | None
    loss_scale: float
    reduce_gradients: bool
    max_grad_norm: float | None
    return_outputs: bool
    weight: float
    scaler: torch.amp.GradScaler | None


@dataclasses.dataclass(frozen=True)
class StepResult:
    """All but `grad_norm` is on the last stage's rank alone. None of it holds a graph."""

    # With `share_loss`, on every rank.
    loss: torch.Tensor | None
    microbatch_losses: list[torch.Tensor]
    # With `return_outputs`: that of each microbatch.
    outputs: list[Any]
    # With `max_grad_norm`: the norm before clipping.
    grad_norm: torch.Tensor | None
    # What the stages and the loss have reported. With `share_loss`, on every rank.
    metrics: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    # With `share_loss`: the rows or labels that the loss is a mean over, or NaN for a total.
    count: torch.Tensor | None = None


def check_names(given: Mapping[str, object], options: type, owner: str) -> None:
    known = options.__annotations__
    if unknown := sorted(given.keys() - known.keys()):
        raise TypeError(
            f"{owner} does not support {', '.join(unknown)}; its options are {', '.join(known)}"
        )


def check_choice(name: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")
    return value


def to_seconds(name: str, value: Seconds) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
    if not seconds > 0:
        raise ValueError(f"{name} must be positive, and is {value}")
    # About 30 years, which stands in for infinity.
    return min(seconds, 1e9)


def to_bytes(name: str, size: str | None) -> int | None:
    if size is not None and not isinstance(size, str):
        raise TypeError(f'{name} is a size with its unit, such as "70GB", and not {size!r}')
    limit = memory_limit(size, native_costs({"units": "ms, bytes"}))
    if limit is not None and not 0 <= limit < 2**62:
        raise ValueError(f"{name} must be a size from 0 on, and is {size!r}")
    return None if limit is None else int(limit)
