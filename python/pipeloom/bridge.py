"""Between pipeloom's schedules and those of `torch.distributed.pipelining`'s own runtime."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import torch
import torch.distributed as dist
from torch._dynamo import OptimizedModule
from torch.distributed._composable.replicate import DDP as Replicated
from torch.distributed.pipelining import schedules as theirs
from torch.nn.parallel import DistributedDataParallel

from pipeloom.analysis import Report, ValidateOptions, validate
from pipeloom.costs import CostsLike, native_costs
from pipeloom.errors import ScheduleError
from pipeloom.registry import ScheduleLike, generate, load
from pipeloom.schedule import Schedule

# These run a loop of their own, which their `pipeline_order` only sketches.
_LOOPS: dict[object, str] = {
    theirs.ScheduleGPipe._step_microbatches: "gpipe",
    theirs.Schedule1F1B._step_microbatches: "1f1b",
    theirs._ScheduleForwardOnly._step_microbatches: "inference",
}
_SPLIT_REMEDY = "use a schedule with whole backwards, or pipeloom.pipelining"


def from_torch(schedule: Any, *, comms: bool = True) -> Schedule:
    """What a live schedule object runs on all ranks: PyTorch's, or one of `pipeloom.pipelining`.

    With `comms` it holds the messages and sharding actions, where the object lists them.
    """
    if isinstance(ours := getattr(schedule, "schedule", None), Schedule):
        return ours
    name = type(schedule).__name__
    if not isinstance(schedule, theirs._PipelineSchedule):
        raise TypeError(f"a {name} is not a schedule of torch.distributed.pipelining")
    live: Any = schedule
    if (generator := _LOOPS.get(live._step_microbatches.__func__)) is not None:
        return generate(generator, live._num_stages, live._n_microbatches).replace(name=name)
    lowered = getattr(live, "pipeline_order_with_comms", None)
    order = lowered if comms and lowered else live.pipeline_order or lowered
    if not order:
        raise ScheduleError(f"this {name} lists no actions; load its schedule first")
    rows = [order.get(rank, []) for rank in range(max(order) + 1)]
    result = Schedule(rows, name=name, num_microbatches=live._n_microbatches)
    return result if comms else result.without_messages()


def _is_compiled(module: torch.nn.Module) -> bool:
    return (
        isinstance(module, OptimizedModule)
        or module._compiled_call_impl is not None
        or hasattr(module.forward, "_torchdynamo_orig_callable")
    )


def _stage_faults(schedule: Schedule, stages: Sequence[Any]) -> list[tuple[str, str]]:
    """What PyTorch's backward gets wrong on this rank's stages, each with its remedy."""
    parts = (part for row in schedule.rows for action in row for part in action.parts)
    split = {part.stage for part in parts if part.kind == "I"}
    faults = []
    for stage in stages:
        index, modules = stage.stage_index, list(stage.submod.modules())
        splits = f"stage {index}'s backward is split into I and W, and with its module"
        if any(
            isinstance(each, Replicated)
            or (isinstance(each, DistributedDataParallel) and each is not stage.submod)
            for each in modules
        ):
            why = f"stage {index} is under replicate(), or holds a DistributedDataParallel inside"
            remedy = "put DistributedDataParallel around the whole stage, or use fully_shard"
            faults.append((f"{why}, and PyTorch then gives wrong gradients", remedy))
        elif index in split and isinstance(stage.submod, DistributedDataParallel):
            why = "under DistributedDataParallel, PyTorch gives wrong gradients"
            faults.append((f"{splits} {why}", _SPLIT_REMEDY))
        elif index in split and any(map(_is_compiled, modules)):
            faults.append((f"{splits} compiled, PyTorch fails", _SPLIT_REMEDY))
    return faults


def _check_ranks_agree(schedule: Schedule, costs: CostsLike, stage: Any) -> None:
    if (
        stage.group_size == 1
        or not dist.is_initialized()
        or dist.get_backend(stage.group) == "fake"
    ):
        return
    facts = schedule.rows, schedule.placement, native_costs(costs).values()
    digest = int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:7])
    digests = torch.zeros(stage.group_size, dtype=torch.int64, device=stage.device)
    digests[stage.group_rank] = digest
    dist.all_reduce(digests, group=stage.group)
    first, *others = digests.tolist()
    for rank, other in enumerate(others, 1):
        if other != first:
            raise ScheduleError(
                f"ranks 0 and {rank} were given different schedules or costs; tune once and share "
                "the result, or give tune() `iterations` and no `seconds`"
            )


def validate_torch(schedule: Any, **options: Unpack[ValidateOptions]) -> Report:
    """Validates a live schedule object, with the messages that PyTorch has placed in it.

    The default model of `queues` is the one that its stages use on NCCL: "direction" with
    per-direction communicators, "rank" if the group is bound to a device, and else "pair".
    """
    converted = from_torch(schedule)
    faults: list[tuple[str, str]] = []
    if isinstance(schedule, theirs._PipelineSchedule):
        live: Any = schedule
        stages = live._stages if hasattr(live, "_stages") else [live._stage]
        stage = stages[0]
        group = stage.group or torch.distributed.group.WORLD
        if getattr(stage, "p2p_per_direction", False):
            options.setdefault("queues", "direction")
        elif getattr(group, "bound_device_id", None) is None:
            options.setdefault("queues", "pair")
        if converted.has_backward:
            options.setdefault("runtime", "pytorch")
        faults = _stage_faults(converted, stages) if live._loss_fn is not None else []
    report = validate(converted, **options)
    for fault in faults:
        report._value.refuse(*fault)
    return report


def torch_order(schedule: Schedule) -> dict[int, list[Any]]:
    """The rows, as the actions of PyTorch."""
    return {
        rank: [theirs._Action.from_str(str(action)) for action in row]
        for rank, row in enumerate(schedule.rows)
    }


def _with_backwards(schedule: Schedule) -> Schedule:
    """PyTorch wants backwards in every schedule, and skips them if there is no loss function."""
    microbatches = range(schedule.num_microbatches)
    return schedule.replace(
        rows=[
            [*row, *(f"{s}B{m}" for s in reversed(schedule.stages_of(rank)) for m in microbatches)]
            for rank, row in enumerate(schedule.without_messages().rows)
        ]
    )


def to_torch(
    schedule: ScheduleLike,
    stages: Any,
    loss_fn: Callable[..., torch.Tensor] | None = None,
    *,
    costs: CostsLike = None,
    **arguments: Any,
) -> theirs._PipelineScheduleRuntime:
    """Makes PyTorch's runtime run `schedule`, with its messages in an order that cannot hang.

    `stages` are this rank's, of PyTorch's own `PipelineStage`. `arguments`, such as
    `scale_grads`, go to the runtime. Raises ScheduleError for what PyTorch would get wrong.
    Every rank calls it, and they compare their schedules.
    """
    if arguments.get("defer_pp_recv"):
        raise TypeError("to_torch() does not support defer_pp_recv; it places the receives itself")
    schedule = load(schedule)
    listed = list(stages) if isinstance(stages, Sequence) else [stages]
    if not listed:
        raise ValueError("a rank needs at least one stage")
    listed.sort(key=lambda stage: stage.stage_index)
    first = listed[0]
    _check_ranks_agree(schedule, costs, first)
    given = [stage.stage_index for stage in listed]
    wanted = schedule.stages_of(first.group_rank)
    if (schedule.num_ranks, schedule.num_stages, wanted) != (
        first.group_size,
        first.num_stages,
        given,
    ):
        raise ScheduleError(
            f"the schedule has {schedule.num_stages} stages on {schedule.num_ranks} ranks, with "
            f"{wanted} on rank {first.group_rank}; that rank of {first.group_size} was given "
            f"stages {given} of {first.num_stages}"
        )
    validate(schedule).check()
    if not schedule.has_backward:
        if loss_fn is not None:
            raise ScheduleError("the schedule is forward-only, so it takes no loss_fn")
        schedule = _with_backwards(schedule)
    lowered = schedule.for_pytorch(costs)
    if loss_fn is not None and (faults := _stage_faults(schedule, listed)):
        raise ScheduleError("; ".join(faults[0]))

    runtime = theirs._PipelineScheduleRuntime(
        listed, n_microbatches=schedule.num_microbatches, loss_fn=loss_fn, **arguments
    )
    runtime.pipeline_order = {
        rank: [action for action in row if action.is_compute_op]
        for rank, row in torch_order(schedule).items()
    }
    runtime._prepare_schedule_with_comms(torch_order(lowered), format="compute_comms")
    return runtime
