"""The schedule classes of `torch.distributed.pipelining.schedules`, with their arguments."""

import pathlib
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Unpack

from torch.distributed.pipelining import schedules as theirs

from pipeloom.analysis import validate
from pipeloom.costs import Path
from pipeloom.errors import ScheduleError
from pipeloom.executor import ExecutorOptions
from pipeloom.pipelining._base import LossFunction, _PipelineSchedule
from pipeloom.pipelining._driver import OVERLAP
from pipeloom.pipelining._orders import Order, schedule_of_order
from pipeloom.pipelining._overrides import hand_out
from pipeloom.pipelining.stage import PipelineStage
from pipeloom.pipelining.stage import _PipelineStageBase as _PipelineStageBase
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

    _counterpart: ClassVar[type] = theirs.PipelineScheduleSingle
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
            raise TypeError(
                f"{type(self).__name__} is abstract, and a _step_microbatches of its own cannot "
                "run the actions; derive from ScheduleGPipe or Schedule1F1B, or from "
                "PipelineScheduleMulti with a pipeline_order"
            )
        specs = args_chunk_spec, kwargs_chunk_spec, output_merge_spec
        super().__init__([stage], n_microbatches, loss_fn, *specs, scale_grads, **options)
        self._use(generate(self._generator, self.pp_group_size, n_microbatches))

    @property
    def _stage(self) -> PipelineStage:
        return self._stages[0]

    @_stage.setter
    def _stage(self, stage: PipelineStage) -> None:
        self._stages = [stage]

    def _initialize_stage(
        self, args: Any, kwargs: Any, target: Any = None, loss_kwargs: Any = None
    ) -> None:
        """Starts the executor, with every rank. There is no trial run, so no input is needed."""
        self._start()

    def _initialize(self, args: Any, kwargs: Any, target: Any, loss_kwargs: Any) -> None:
        self._initialize_stage(args, kwargs, target, loss_kwargs)


class PipelineScheduleMulti(_PipelineSchedule):
    """The base of the schedules with any number of stages on each rank.

    Under FSDP2 a rank keeps up to `max_active_stages` unsharded, and gathers the weights of
    `unshard_lookahead` at a time: "full" for as many as fit, "auto" for two more than its rank,
    or a number for each rank. `defer_reduce_grad_wait` lets a reduction run until the step's end.
    """

    _counterpart: ClassVar[type] = theirs.PipelineScheduleMulti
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
            self._use(self._generate(self._generator))

    def _generate(self, name: str) -> Schedule:
        return generate(name, self.pp_group_size, self._n_microbatches, len(self._stages))

    def _initialize_stages(
        self, args: Any, kwargs: Any, target: Any = None, loss_kwargs: Any = None
    ) -> None:
        """Starts the executor, with every rank. There is no trial run, so no input is needed."""
        self._start()

    def _initialize(self, args: Any, kwargs: Any, target: Any, loss_kwargs: Any) -> None:
        self._initialize_stages(args, kwargs, target, loss_kwargs)

    def _validate_and_set_stage_mapping(self, actions: Order) -> None:
        self._place(schedule_of_order(actions))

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
        if format == "compute_only":
            return self._compute_only()
        schedule = Schedule._wrap(self._with_sharding(self.schedule)._value.with_sharding())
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

    _counterpart: ClassVar[type] = theirs._PipelineScheduleRuntime

    @property
    def pipeline_order_with_comms(self) -> Order:
        """With messages and sharding actions. Until the first step it may be changed."""
        return self._order("pipeline_order_with_comms", lambda: self._lowered("compute_comms"))

    @pipeline_order_with_comms.setter
    def pipeline_order_with_comms(self, order: Order) -> None:
        self._check_unstarted("pipeline_order_with_comms")
        self._orders.assign("pipeline_order_with_comms", order)

    def _prepare_schedule_with_comms(
        self, actions: Order, format: CsvFormat = "compute_only"
    ) -> None:
        _check_format(format)
        self._use_as(schedule_of_order(actions), format)

    def _dump_csv(self, filename: Path, format: CsvFormat = "compute_comms") -> None:
        super()._dump_csv(filename, format)

    def register_custom_function(
        self, computation_type: Any, custom_function: Callable[[Any, Any], object]
    ) -> None:
        """`custom_function(action, context)` runs each such action, by the stage's own methods."""
        kind = getattr(computation_type, "value", computation_type)
        if kind in ("UNSHARD", "RESHARD", "REDUCE_GRAD"):
            raise NotImplementedError(
                f"register_custom_function does not support {kind}, since the executor drives "
                "FSDP2 itself; a hook of `executor` sees those actions"
            )
        if kind not in ("F", "B", "I", "W", OVERLAP):
            raise ValueError(
                f"invalid computation type {computation_type}; choose from FORWARD, "
                f"FULL_BACKWARD, BACKWARD_INPUT, BACKWARD_WEIGHT and {OVERLAP}"
            )
        if kind == OVERLAP and kind not in self._functions:
            self._check_unstarted(f"whether {OVERLAP} has a custom function")
        self._functions[kind] = custom_function

    @property
    def _comp_type_to_function_map(self) -> Mapping[str, Callable[[Any, Any], object]]:
        """To read. `register_custom_function` writes it."""
        return types.MappingProxyType(self._functions)

    def _assert_unsharded(self, stage: PipelineStage) -> None:
        """For a custom function. The executor has waited for the stage's weights by then."""
        stage._driven("_assert_unsharded")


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
    _counterpart = theirs._ScheduleForwardOnly
    _generator = "inference"


class ScheduleGPipe(PipelineScheduleSingle):
    _counterpart = theirs.ScheduleGPipe
    _generator = "gpipe"


class Schedule1F1B(PipelineScheduleSingle):
    _counterpart = theirs.Schedule1F1B
    _generator = "1f1b"


class ScheduleInterleaved1F1B(_Named):
    _counterpart = theirs.ScheduleInterleaved1F1B
    _generator = "interleaved"


class ScheduleInterleavedZeroBubble(_Named):
    _counterpart = theirs.ScheduleInterleavedZeroBubble
    _generator = "interleaved-zb"


class ScheduleZBVZeroBubble(_Named):
    _counterpart = theirs.ScheduleZBVZeroBubble
    _generator = "zb-v"


class ScheduleDualPipeV(_Named):
    _counterpart = theirs.ScheduleDualPipeV
    _generator = "dualpipe-v"


class ScheduleLoopedBFS(_PipelineScheduleRuntime):
    _counterpart = theirs.ScheduleLoopedBFS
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

    def _generate(self, name: str) -> Schedule:
        """PyTorch takes each stage's backwards from the last microbatch to the first."""
        schedule, last = super()._generate(name), self._n_microbatches - 1
        return schedule.replace(
            rows=[
                [f"{a.stage}B{last - (a.microbatch or 0)}" if a.kind == "B" else a for a in row]
                for row in schedule.rows
            ]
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
        return hand_out(theirs, __name__, name)
