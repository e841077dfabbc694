"""The schedule classes of `torch.distributed.pipelining.schedules`, with their arguments."""

import pathlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NoReturn, Unpack

from pipeloom.analysis import validate
from pipeloom.costs import Path
from pipeloom.errors import ScheduleError
from pipeloom.executor import ExecutorOptions
from pipeloom.pipelining._base import LossFunction, _PipelineSchedule, schedule_of_order
from pipeloom.pipelining.stage import PipelineStage
from pipeloom.registry import ScheduleLike, generate, load
from pipeloom.schedule import Schedule

__all__ = [
    "PipelineScheduleMulti",
    "PipelineScheduleSingle",
    "Schedule1F1B",
    "ScheduleCustom",
    "ScheduleDualPipeV",
    "ScheduleGPipe",
    "ScheduleInterleaved1F1B",
    "ScheduleInterleavedZeroBubble",
    "ScheduleLoopedBFS",
    "ScheduleZBVZeroBubble",
    "_PipelineSchedule",
    "_PipelineScheduleRuntime",
    "get_schedule_class",
]

CsvFormat = Literal["compute_only", "compute_comms"]


def _holds_only_compute(schedule: Schedule) -> bool:
    return all(action.is_compute for row in schedule.rows for action in row)


def _check_format(format: str) -> None:
    if format not in ("compute_only", "compute_comms"):
        raise ValueError(f"unknown format {format!r}; choose from compute_only, compute_comms")


class PipelineScheduleSingle(_PipelineSchedule):
    """The base of the schedules with one stage on each rank."""

    _generator: ClassVar[str | None] = None

    def __init__(
        self,
        stage: PipelineStage,
        n_microbatches: int,
        loss_fn: LossFunction | None = None,
        args_chunk_spec: Any = None,
        kwargs_chunk_spec: Any = None,
        output_merge_spec: Any = None,
        scale_grads: bool = True,
        **options: Unpack[ExecutorOptions],
    ) -> None:
        if self._generator is None:
            raise TypeError(f"{type(self).__name__} is abstract; use ScheduleGPipe or Schedule1F1B")
        specs = args_chunk_spec, kwargs_chunk_spec, output_merge_spec
        super().__init__([stage], n_microbatches, loss_fn, *specs, scale_grads, **options)
        self._stage = stage
        self._use(generate(self._generator, self.pp_group_size, n_microbatches))


class PipelineScheduleMulti(_PipelineSchedule):
    """The base of the schedules with any number of stages on each rank.

    Under FSDP2 a rank keeps up to `max_active_stages` unsharded, and gathers the weights of
    `unshard_lookahead` at a time: "full" for as many as fit, "auto" for two more than its rank,
    or a number for each rank. `defer_reduce_grad_wait` lets a reduction run until the step's end.
    """

    _generator: ClassVar[str | None] = None

    def __init__(
        self,
        stages: Sequence[PipelineStage],
        n_microbatches: int,
        loss_fn: LossFunction | None = None,
        args_chunk_spec: Any = None,
        kwargs_chunk_spec: Any = None,
        output_merge_spec: Any = None,
        use_full_backward: bool | None = None,
        scale_grads: bool = True,
        backward_requires_autograd: bool = True,
        *,
        defer_pp_recv: bool = False,
        max_active_stages: int = 3,
        unshard_lookahead: Literal["auto", "full"] | Sequence[int] = "full",
        defer_reduce_grad_wait: bool = False,
        max_outstanding_sends: int | None = None,
        **options: Unpack[ExecutorOptions],
    ) -> None:
        for name, used, reason in (
            ("use_full_backward", use_full_backward is not None, "the schedule's actions decide"),
            ("defer_pp_recv", defer_pp_recv, "the Plan places each receive"),
            ("max_outstanding_sends", max_outstanding_sends is not None, "the Plan bounds them"),
        ):
            if used:
                raise TypeError(f"{type(self).__name__} does not support {name}: {reason}")
        specs = args_chunk_spec, kwargs_chunk_spec, output_merge_spec
        super().__init__(stages, n_microbatches, loss_fn, *specs, scale_grads, **options)
        self._backward_requires_autograd = backward_requires_autograd
        self._defers_reductions = defer_reduce_grad_wait
        ranks = range(self.pp_group_size)
        if unshard_lookahead in ("auto", "full"):
            full = unshard_lookahead == "full"
            unshard_lookahead = [max_active_stages if full else rank + 2 for rank in ranks]
        if max_active_stages < 1:
            raise ValueError(f"max_active_stages must be positive, and is {max_active_stages}")
        if (
            isinstance(unshard_lookahead, str)
            or len(unshard_lookahead) != len(ranks)
            or min(unshard_lookahead) < 1
        ):
            raise ValueError(
                'unshard_lookahead must be "auto", "full", or a positive number for each rank'
            )
        self._max_active_stages = max_active_stages
        self._unshard_lookahead = unshard_lookahead
        if self._generator is not None:
            self._use(generate(self._generator, len(ranks), n_microbatches, len(stages)))

    def _load_csv(self, filename: Path, format: CsvFormat = "compute_only") -> None:
        """Takes any of pipeloom's formats. A schedule that could hang is refused."""
        _check_format(format)
        path = pathlib.Path(filename)
        schedule = load(path)
        validate(path).check()
        self._use_as(schedule, format)

    def _dump_csv(self, filename: Path, format: CsvFormat = "compute_only") -> None:
        _check_format(format)
        self._lowered(format).save(filename, format="csv")

    def _lowered(self, format: CsvFormat) -> Schedule:
        schedule = self.schedule
        if format == "compute_only":
            return schedule.replace(
                rows=[[action for action in row if action.is_compute] for row in schedule.rows]
            )
        schedule = Schedule._wrap(self._with_sharding(schedule)._value.with_sharding())
        if schedule.has_messages:
            return schedule
        return schedule.with_messages(self._options.get("costs"))

    def _use_as(self, schedule: Schedule, format: CsvFormat) -> None:
        if format == "compute_only" and not _holds_only_compute(schedule):
            raise ScheduleError(
                'the schedule holds messages or sharding actions; pass format="compute_comms"'
            )
        self._use(schedule)

    def _with_sharding(self, schedule: Schedule) -> Schedule:
        if not _holds_only_compute(schedule):
            return schedule
        limits = self._max_active_stages, self._unshard_lookahead
        return Schedule._wrap(schedule._value.with_sharding(False, *limits))


class _PipelineScheduleRuntime(PipelineScheduleMulti):
    """Built empty, to be followed by `_load_csv`."""

    @property
    def pipeline_order_with_comms(self) -> dict[int, list[Any]]:
        from pipeloom.bridge import torch_order

        return torch_order(self._lowered("compute_comms"))

    def _prepare_schedule_with_comms(
        self, actions: dict[int, list[Any]], format: CsvFormat = "compute_only"
    ) -> None:
        _check_format(format)
        self._use_as(schedule_of_order(actions), format)

    def _dump_csv(self, filename: Path, format: CsvFormat = "compute_comms") -> None:
        super()._dump_csv(filename, format)

    def register_custom_function(self, computation_type: Any, custom_function: Any) -> NoReturn:
        raise NotImplementedError(
            "pipeloom.pipelining does not support register_custom_function; use the hooks of "
            "`executor`, or the option run_overlapped"
        )


class _Named(_PipelineScheduleRuntime):
    """PyTorch's named schedules take `scale_grads` one place earlier than their base does."""

    def __init__(
        self,
        stages: Sequence[PipelineStage],
        n_microbatches: int,
        loss_fn: LossFunction | None = None,
        args_chunk_spec: Any = None,
        kwargs_chunk_spec: Any = None,
        output_merge_spec: Any = None,
        scale_grads: bool = True,
        backward_requires_autograd: bool = True,
        defer_pp_recv: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            stages,
            n_microbatches,
            loss_fn,
            args_chunk_spec,
            kwargs_chunk_spec,
            output_merge_spec,
            scale_grads=scale_grads,
            backward_requires_autograd=backward_requires_autograd,
            defer_pp_recv=defer_pp_recv,
            **options,
        )


class _ScheduleForwardOnly(PipelineScheduleSingle):
    _generator = "inference"


class ScheduleGPipe(PipelineScheduleSingle):
    _generator = "gpipe"


class Schedule1F1B(PipelineScheduleSingle):
    _generator = "1f1b"


class ScheduleInterleaved1F1B(_Named):
    _generator = "interleaved"


class ScheduleInterleavedZeroBubble(_Named):
    _generator = "interleaved-zb"


class ScheduleZBVZeroBubble(_Named):
    _generator = "zb-v"


class ScheduleDualPipeV(_Named):
    _generator = "dualpipe-v"


class ScheduleLoopedBFS(_PipelineScheduleRuntime):
    _generator = "looped-bfs"

    def __init__(
        self,
        stages: Sequence[PipelineStage],
        n_microbatches: int,
        loss_fn: LossFunction | None = None,
        output_merge_spec: Any = None,
        scale_grads: bool = True,
        backward_requires_autograd: bool = True,
        defer_pp_recv: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            stages,
            n_microbatches,
            loss_fn,
            output_merge_spec=output_merge_spec,
            scale_grads=scale_grads,
            backward_requires_autograd=backward_requires_autograd,
            defer_pp_recv=defer_pp_recv,
            **options,
        )


class ScheduleCustom(_PipelineScheduleRuntime):
    """Runs any of pipeloom's schedules: a tuned one, a file, or a name such as "zb-h1:p=4,m=8"."""

    def __init__(
        self,
        stages: PipelineStage | Sequence[PipelineStage],
        schedule: ScheduleLike,
        loss_fn: LossFunction | None = None,
        **arguments: Any,
    ) -> None:
        schedule = load(schedule)
        validate(schedule).check()
        listed = stages if isinstance(stages, Sequence) else [stages]
        super().__init__(listed, schedule.num_microbatches, loss_fn, **arguments)
        self._use(schedule)


def get_schedule_class(schedule_name: str) -> type[_PipelineSchedule]:
    """Takes PyTorch's names, in any letter case."""
    classes: dict[str, type[_PipelineSchedule]] = {
        "GPipe": ScheduleGPipe,
        "1F1B": Schedule1F1B,
        "Interleaved1F1B": ScheduleInterleaved1F1B,
        "LoopedBFS": ScheduleLoopedBFS,
        "InterleavedZeroBubble": ScheduleInterleavedZeroBubble,
        "ZBVZeroBubble": ScheduleZBVZeroBubble,
        "DualPipeV": ScheduleDualPipeV,
        "PipelineScheduleSingle": PipelineScheduleSingle,
        "PipelineScheduleMulti": PipelineScheduleMulti,
    }
    for name, found in classes.items():
        if name.lower() == schedule_name.lower():
            return found
    raise ValueError(f"unknown schedule {schedule_name!r}; choose from {', '.join(classes)}")


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """The types of `pipeline_order` are PyTorch's own, and slow to import."""
        kinds = "FORWARD BACKWARD_INPUT BACKWARD_WEIGHT FULL_BACKWARD OVERLAP_F_B F I W B"
        others = "SEND_F RECV_F SEND_B RECV_B UNSHARD RESHARD REDUCE_GRAD _Action _ComputationType"
        if name not in f"{kinds} {others}".split():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from torch.distributed.pipelining import schedules

        return getattr(schedules, name)
