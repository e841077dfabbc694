"""What every schedule class shares: `step` and `eval`, on an executor that is made at first use."""

import collections
import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Unpack

import torch
from torch.distributed.pipelining import schedules as theirs

from pipeloom.bridge import torch_order
from pipeloom.errors import ExecutorError
from pipeloom.executor import Batch, ExecutorOptions, StepOptions, StepResult
from pipeloom.executor.losses import LossFunction as LossFunction
from pipeloom.executor.losses import take_loss
from pipeloom.executor.options import check_names
from pipeloom.executor.splitting import keep_whole
from pipeloom.pipelining._driver import OVERLAP, check_pairs, honouring
from pipeloom.pipelining._executor import StagesExecutor
from pipeloom.pipelining._microbatches import Call, Lists, Microbatching
from pipeloom.pipelining._orders import Order, Orders, schedule_of_order
from pipeloom.pipelining._withdrawal import explain, withdraw
from pipeloom.pipelining.stage import PipelineStage, _adopt
from pipeloom.schedule import Schedule


def _run_overlapped(schedule: "weakref.ref[_PipelineSchedule]", *halves: Any) -> None:
    owner = schedule()
    if owner is None or owner._call is None or owner._call.driver is None:
        raise RuntimeError("a custom function runs only in the schedule's own step")
    owner._call.driver.run_overlapped(*halves)


class _PipelineSchedule(Microbatching):
    """`options` are those of `pipeloom.Executor`, but shapes are dynamic by default."""

    _counterpart: ClassVar[type] = theirs._PipelineSchedule
    _honoured = frozenset(
        {
            "step",
            "eval",
            "_step_microbatches",
            "_get_microbatch_inputs",
            "_split_inputs",
            "_check_inputs",
            "_compute_loss",
            "_merge_outputs",
            "_initialize_stage",
            "_initialize_stages",
            "register_custom_function",
            "_validate_and_set_stage_mapping",
            "_prepare_schedule_with_comms",
            "_load_csv",
            "_dump_csv",
        }
    )
    _without_effect = frozenset({"_warmup_p2p"})
    _backward_requires_autograd = True
    _defers_reductions = False

    def __init__(
        self,
        stages: Sequence[PipelineStage],
        n_microbatches: int,
        loss_fn: LossFunction | None = None,
        args_chunk_spec: Any = None,
        kwargs_chunk_spec: Any = None,
        output_merge_spec: Any = None,
        scale_grads: bool = True,
        **options: Unpack[ExecutorOptions],
    ) -> None:
        check_names(options, ExecutorOptions, type(self).__name__)
        if not stages:
            raise ValueError("a rank needs at least one stage")
        self._stages = list(stages)
        first = self._adopt_stages()[0]
        self._num_stages = first.num_stages
        self.pp_group_size = first.group_size
        self.rank = first.group_rank
        self._n_microbatches = n_microbatches
        self._loss_fn = loss_fn
        self._has_backward = loss_fn is not None
        self._args_chunk_spec = args_chunk_spec
        self._kwargs_chunk_spec = kwargs_chunk_spec
        self._output_merge_spec = output_merge_spec
        self._scale_grads = scale_grads
        self.stage_index_to_group_rank = dict(first.stage_index_to_group_rank)
        self._options = options
        self._schedule: Schedule | None = None
        self._orders = Orders()
        self._executor: StagesExecutor | None = None
        self._call: Call | None = None
        # Custom functions by the letters of their kind, and what such functions read and write.
        self._functions: dict[str, Callable[[Any, Any], object]] = {}
        self._losses: dict[int, torch.Tensor] = {}
        self.backward_counter = collections.Counter[int]()
        self.fwd_recv_ops: dict[tuple[int, int | None], list[Any]] = {}
        self.bwd_recv_ops: dict[tuple[int, int | None], list[Any]] = {}
        # The executor's own result of the latest call, for its loss and its gradient norm.
        self.last_result: StepResult | None = None

    @property
    def schedule(self) -> Schedule:
        """What is run, to print, validate or simulate."""
        if (schedule := self._schedule_so_far()) is None:
            raise RuntimeError(f"this {type(self).__name__} has no schedule; call _load_csv first")
        return schedule

    @property
    def pipeline_order(self) -> Order:
        """Each rank's compute, in PyTorch's types. Until the first step it may be changed."""
        return self._order("pipeline_order", self._compute_only)

    @pipeline_order.setter
    def pipeline_order(self, order: Order) -> None:
        self._check_unstarted("pipeline_order")
        self._orders.assign("pipeline_order", order)

    @property
    def scale_grads(self) -> bool:
        return self._scale_grads

    @scale_grads.setter
    def scale_grads(self, value: bool) -> None:
        if value != self._scale_grads:
            self._check_unstarted("scale_grads")
        self._scale_grads = value

    @property
    def executor(self) -> StagesExecutor:
        """For hooks, tracing and profiling. The first use waits for every rank's."""
        return self._executor or self._start()

    def step(
        self,
        *args: Any,
        target: Any = None,
        losses: list[torch.Tensor] | None = None,
        return_outputs: bool = True,
        loss_kwargs: dict[str, Any] | None = None,
        arg_mbs: Any = None,
        kwarg_mbs: Any = None,
        target_mbs: Any = None,
        loss_kwarg_mbs: Any = None,
        finalize_gradients: bool = True,
        step_options: StepOptions | None = None,
        **kwargs: Any,
    ) -> Any:
        """Runs one batch, or the microbatches of the `_mbs` arguments, and adds to the gradients.

        `args` go to the first stage and `kwargs` to every stage. On the last stage's rank it fills
        `losses` and returns the joined outputs. `step_options` are those of `Executor.step`.
        """
        with self._calling() as call:
            call.options = {"reduce_gradients": finalize_gradients, **(step_options or {})}
            check_names(call.options, StepOptions, "step_options")
            call.loss_kwarg_mbs = loss_kwarg_mbs
            for stage in self._stages:
                stage.clear_runtime_states()
            lists = self._get_microbatch_inputs(
                args, kwargs, target, arg_mbs, kwarg_mbs, target_mbs
            )
            self._step_microbatches(*lists, losses, return_outputs, loss_kwargs=loss_kwargs)
            if not call.has_begun:
                raise NotImplementedError(
                    f"{type(self).__name__} overrides _step_microbatches, and must call the "
                    "original, since only pipeloom's executor can run the actions"
                )
        for stage in self._stages:
            if stage.is_last and stage.output_chunks:
                outputs, stage.output_chunks = stage.output_chunks, []
                return self._merge_outputs(outputs)
        return None

    def eval(
        self,
        *args: Any,
        target: Any = None,
        losses: list[torch.Tensor] | None = None,
        arg_mbs: Any = None,
        kwarg_mbs: Any = None,
        target_mbs: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Takes what `step` does, and runs the forwards alone."""
        split = {"arg_mbs": arg_mbs, "kwarg_mbs": kwarg_mbs, "target_mbs": target_mbs}
        kwargs |= {name: lists for name, lists in split.items() if lists is not None}
        has_backward, self._has_backward = self._has_backward, False
        try:
            return self.step(*args, target=target, losses=losses, **kwargs)
        finally:
            self._has_backward = has_backward

    def _step_microbatches(
        self,
        arg_mbs: Lists = None,
        kwarg_mbs: Lists = None,
        target_mbs: Lists = None,
        losses: Lists = None,
        return_outputs: bool = True,
        loss_kwargs: dict[str, Any] | None = None,
    ) -> None:
        """Leaves the outputs in the last stage's `output_chunks`."""
        with self._calling() if self._call is None else contextlib.nullcontext(self._call) as call:
            training, executor, call.has_begun = self._has_backward, self.executor, False
            if training and self._backward_requires_autograd and not torch.is_grad_enabled():
                raise RuntimeError(
                    "step() requires gradients to be enabled for backward computation; under "
                    "torch.no_grad(), call eval() instead"
                )
            arg_mbs, kwarg_mbs = self._check_inputs(arg_mbs, kwarg_mbs, target_mbs, losses)
            targets = target_mbs or [None] * len(arg_mbs)
            shared = keep_whole(loss_kwargs or {}, call.rows, self._n_microbatches)
            for_loss = self._check_list("loss_kwarg_mbs", call.loss_kwarg_mbs, dict, {})
            for_loss = [shared | each for each in for_loss]
            call.batches = list(map(Batch._of, arg_mbs, kwarg_mbs, targets, for_loss))
            if executor.is_capturing():
                raise NotImplementedError(
                    "a step of pipeloom.pipelining cannot be captured in a CUDA graph, since its "
                    "hosts agree on each call; turn the trainer's CUDA graphs off"
                )
            self._initialize(arg_mbs[0], kwarg_mbs[0], targets[0], loss_kwargs)
            options: StepOptions = {"return_outputs": return_outputs}
            options.update(call.options)
            with honouring(self, call, target_mbs, losses):
                call.has_begun = True
                try:
                    result = executor.run(training, call.batches, options, call.rows)
                except ExecutorError as error:
                    raise explain(error, executor.group) from error.__cause__
        self.last_result = dataclasses.replace(result, outputs=[]) if result.outputs else result
        for stage in self._stages:
            if stage.is_last:
                stage.output_chunks = list(result.outputs)
                if losses is not None:
                    losses[:] = result.microbatch_losses

    def _initialize(self, args: Any, kwargs: Any, target: Any, loss_kwargs: Any) -> None:
        """Calls the method that PyTorch has for this in each kind of schedule."""
        raise NotImplementedError

    def _compute_loss(self, output: Any, target: Any, loss_kwargs: Any = None) -> Any:
        assert self._loss_fn is not None
        return self._loss_fn(output, target, **(loss_kwargs or {}))

    def _maybe_compute_loss(
        self,
        stage: PipelineStage,
        output: Any,
        target_mbs: Lists,
        mb_index: int,
        loss_kwargs: Any = None,
    ) -> None:
        """For a custom function. The loss gets the step's `loss_kwargs` in any case."""
        stage._driven("_maybe_compute_loss")
        assert self._call is not None
        batches = self._call.batches
        if stage.is_last and self._loss_fn is not None and target_mbs and mb_index < len(batches):
            kwargs = {**batches[mb_index].loss_kwargs, **(loss_kwargs or {})}
            loss = self._compute_loss(output, target_mbs[mb_index], kwargs)
            self._losses[mb_index] = take_loss(loss)

    def _maybe_get_loss(self, stage: PipelineStage, mb_index: int) -> torch.Tensor | None:
        return self._losses.get(mb_index) if stage.is_last else None

    @contextlib.contextmanager
    def _calling(self) -> Iterator[Call]:
        """Any check before the executor runs may fail on this rank alone."""
        executor = self.executor
        if self._call is not None:
            raise ExecutorError("the schedule is already inside a call", "FAILED_PRECONDITION")
        call = self._call = Call()
        try:
            self._refresh(call)
            yield call
        except BaseException as error:
            if not call.has_begun:
                withdraw(executor, executor.group, executor.other_groups, error)
            raise
        finally:
            self._call = None

    def _refresh(self, call: Call) -> None:
        """Takes up or refuses all that the trainer has replaced since the last call."""
        stages, executor = self._adopt_stages(), self.executor
        call.overrides = self._overrides(type(self).__name__)
        call.of_stages = [each._overrides(f"stage {each.stage_index}") for each in stages]
        self._schedule_so_far()
        settings = self._settings()
        if settings != self._started_with:
            for (owner, now), (_, then) in zip(settings, self._started_with, strict=False):
                for name in (name for name in now if now[name] != then[name]):
                    self._check_unstarted(name + owner)
        if self._has_backward and self._loss_fn is None:
            raise RuntimeError("_has_backward is set, and there is no loss_fn to start from")
        for stage in stages:
            stage.has_backward = self._has_backward
        executor.refresh(stages, self._loss_fn)

    def _settings(self) -> list[tuple[str, dict[str, object]]]:
        """What an executor reads only once, each with the words for its owner."""
        own = {
            "the number of _stages": len(self._stages),
            "_n_microbatches": self._n_microbatches,
            "stage_index_to_group_rank": dict(self.stage_index_to_group_rank),
            "whether there is a loss_fn": self._loss_fn is None,
            "rank": self.rank,
            "pp_group_size": self.pp_group_size,
            "_num_stages": self._num_stages,
        }
        return [("", own), *((f" of stage {s.stage_index}", s._settings()) for s in self._stages)]

    def _adopt_stages(self) -> list[PipelineStage]:
        self._stages = [_adopt(stage, type(self).__name__) for stage in self._stages]
        return self._stages

    def _check_unstarted(self, what: str = "the schedule") -> None:
        if self._executor is not None:
            raise RuntimeError(f"{what} cannot be changed after the first step")

    def _order(self, name: str, lower: Callable[[], Schedule]) -> Order:
        return self._orders.get(
            name, lambda: {} if self._schedule_so_far() is None else torch_order(lower())
        )

    def _schedule_so_far(self) -> Schedule | None:
        if (edited := self._orders.edited()) is not None:
            self._check_unstarted(edited[0])
            self._use(schedule_of_order(edited[1]))
            self._orders.agree(*edited)
        return self._schedule

    def _compute_only(self) -> Schedule:
        rows = self.schedule.rows
        return self.schedule.replace(rows=[[a for a in row if a.is_compute] for row in rows])

    def _check_fit(self, schedule: Schedule) -> None:
        name = schedule.name or "the schedule"
        for what, has, wanted in (
            ("ranks", schedule.num_ranks, self.pp_group_size),
            ("stages", schedule.num_stages, self._num_stages),
            ("microbatches", schedule.num_microbatches, self._n_microbatches),
        ):
            if has != wanted:
                raise ValueError(f"{name} has {has} {what}, and this pipeline has {wanted}")
        given = sorted(stage.stage_index for stage in self._stages)
        if given != schedule.stages_of(self.rank):
            raise ValueError(
                f"{name} places stages {schedule.stages_of(self.rank)} on rank {self.rank}, "
                f"which was given stages {given}"
            )
        if self._loss_fn is not None and not schedule.has_backward:
            raise ValueError(f"{name} is forward-only, so it takes no loss_fn")

    def _place(self, schedule: Schedule) -> None:
        self._check_unstarted()
        self._check_fit(schedule)
        self.stage_index_to_group_rank = dict(enumerate(schedule.placement))
        for stage in self._stages:
            stage.stage_index_to_group_rank = self.stage_index_to_group_rank

    def _use(self, schedule: Schedule) -> None:
        self._place(schedule)
        if skips := self._stages[0]._skips() - set(schedule.skips):
            schedule = schedule.without_messages().replace(skips=sorted({*skips, *schedule.skips}))
        self._schedule = schedule
        self._orders.clear()

    def _with_sharding(self, schedule: Schedule) -> Schedule:
        return schedule

    def _start(self) -> StagesExecutor:
        if self._executor is None:
            self._executor = self._make_executor()
            self._started_with = self._settings()
        return self._executor

    def _make_executor(self) -> StagesExecutor:
        stages, schedule = self._adopt_stages(), self.schedule
        self._check_fit(schedule)
        for ranks in self.stage_index_to_group_rank, *(s.stage_index_to_group_rank for s in stages):
            if ranks != dict(enumerate(schedule.placement)):
                raise ValueError(
                    f"stage_index_to_group_rank is {ranks}, and the schedule's actions place the "
                    f"stages on the ranks {list(schedule.placement)}"
                )
        schedule = (
            schedule.forward_only() if self._loss_fn is None else self._with_sharding(schedule)
        )
        reduction: Any = "microbatch_mean" if self.scale_grads else "sum"
        options: ExecutorOptions = {"shapes": "dynamic", "reduction": reduction, **self._options}
        if OVERLAP in self._functions:
            if options.get("run_overlapped") is not None:
                raise ValueError(f"run_overlapped cannot go with a custom function for {OVERLAP}")
            check_pairs(schedule)
            options["run_overlapped"] = functools.partial(_run_overlapped, weakref.ref(self))
        return StagesExecutor(schedule, stages, self._loss_fn, options, self._defers_reductions)
