"""What every schedule class shares: `step` and `eval`, on an executor that is made at first use."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import torch
from torch.utils import _pytree as pytree

from pipeloom.analysis import validate
from pipeloom.executor import Batch, Executor, ExecutorOptions, HookEvent, StepOptions, StepResult
from pipeloom.executor.losses import LossFunction as LossFunction
from pipeloom.executor.options import check_names
from pipeloom.executor.splitting import Part, keep_whole, split_batch
from pipeloom.pipelining._overrides import refuse_overrides
from pipeloom.pipelining.stage import PipelineStage
from pipeloom.schedule import Schedule


class _Executor(Executor):
    _replaceable_stages = True


def schedule_of_order(order: dict[int, list[Any]]) -> Schedule:
    schedule = Schedule([order.get(rank, []) for rank in range(len(order))])
    validate(schedule).check()
    return schedule


def _run_deferred(builders: dict[int, Callable[[], Callable[..., None]]], event: HookEvent) -> None:
    action = event.action
    if action is not None and action.kind in ("W", "B") and action.stage in builders:
        builders[action.stage]()()


def _join(*parts: Any) -> Any:
    first = parts[0]
    if not isinstance(first, torch.Tensor):
        return first if all(each is first or each == first for each in parts) else list(parts)
    if type(first) is not torch.Tensor and first.dim() > 0:
        from torch.distributed.pipelining.microbatch import merge_chunks

        return merge_chunks(list(parts), None)
    if any(each.shape[1:] != first.shape[1:] for each in parts):
        raise ValueError(
            "the microbatches' outputs differ in shape, and cannot be joined; "
            "pass return_outputs=False"
        )
    return torch.cat(parts) if first.dim() > 0 else torch.stack(parts)


def _merge(outputs: list[Any], spec: Any) -> Any:
    """Joins tensors by their rows, stacks scalars, and lists other values that differ."""
    if spec is None:
        return pytree.tree_map(_join, *outputs)
    from torch.distributed.pipelining.microbatch import merge_chunks

    return merge_chunks(outputs, spec)


class _PipelineSchedule:
    """`options` are those of `pipeloom.Executor`, but shapes are dynamic by default."""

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
        for stage in stages:
            if not isinstance(stage, PipelineStage):
                raise TypeError(
                    f"{type(self).__name__} takes stages of pipeloom.pipelining.PipelineStage, "
                    f"not of {type(stage).__module__}.{type(stage).__name__}"
                )
        self._stages = list(stages)
        self._num_stages = stages[0].num_stages
        self.pp_group_size = stages[0].group_size
        self.rank = stages[0].group_rank
        self._n_microbatches = n_microbatches
        self._loss_fn = loss_fn
        self._has_backward = loss_fn is not None
        self._args_chunk_spec = args_chunk_spec
        self._kwargs_chunk_spec = kwargs_chunk_spec
        self._output_merge_spec = output_merge_spec
        self._scale_grads = scale_grads
        self.stage_index_to_group_rank = dict(stages[0].stage_index_to_group_rank)
        self._options = options
        self._schedule: Schedule | None = None
        self._order: dict[int, list[Any]] | None = None
        self._executor: Executor | None = None
        # The executor's own result of the latest call, for its loss and its gradient norm.
        self.last_result: StepResult | None = None

    @property
    def schedule(self) -> Schedule:
        """What is run, to print, validate or simulate."""
        if self._schedule is None and self._order:
            # A subclass has filled `pipeline_order` in.
            self._use(schedule_of_order(self._order))
        if self._schedule is None:
            raise RuntimeError(f"this {type(self).__name__} has no schedule; call _load_csv first")
        return self._schedule

    @property
    def pipeline_order(self) -> dict[int, list[Any]]:
        """Each rank's actions, in PyTorch's types."""
        if self._order is None:
            from pipeloom.bridge import torch_order

            self._order = {} if self._schedule is None else torch_order(self._schedule)
        return self._order

    @pipeline_order.setter
    def pipeline_order(self, order: dict[int, list[Any]]) -> None:
        self._check_unstarted()
        self._schedule, self._order = None, order

    @property
    def scale_grads(self) -> bool:
        return self._scale_grads

    @scale_grads.setter
    def scale_grads(self, value: bool) -> None:
        if value != self._scale_grads:
            self._check_unstarted("scale_grads")
        self._scale_grads = value

    @property
    def executor(self) -> Executor:
        """For hooks, tracing and profiling. The first use waits for every rank's."""
        if self._executor is None:
            self._executor = self._make_executor()
        return self._executor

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
        # Any of these checks may fail on this rank alone.
        with self.executor._failing_peers():
            training = self._has_backward
            if training and self._backward_requires_autograd and not torch.is_grad_enabled():
                raise RuntimeError("step() cannot train under torch.no_grad(); call eval() instead")
            if losses is not None and not isinstance(losses, list):
                raise TypeError(f"losses must be a list, not a {type(losses).__name__}")
            options: StepOptions = {"reduce_gradients": finalize_gradients, **(step_options or {})}
            check_names(options, StepOptions, "step_options")
            options.setdefault("return_outputs", return_outputs)

            rows = None
            if arg_mbs is None and kwarg_mbs is None and target_mbs is None:
                parts, rows = self._split(args, kwargs, target)
                arg_mbs, kwarg_mbs, target_mbs = zip(*parts, strict=True)
            else:
                whole = ["positional inputs"] * bool(args) + ["target"] * (target is not None)
                if whole or kwargs:
                    raise ValueError(
                        f"{', '.join([*whole, *kwargs])} cannot go with inputs that are already "
                        "split; pass all of them in arg_mbs, kwarg_mbs and target_mbs"
                    )
                arg_mbs = self._check_list("arg_mbs", arg_mbs, tuple, ())
                kwarg_mbs = self._check_list("kwarg_mbs", kwarg_mbs, dict, {})
                target_mbs = self._check_list("target_mbs", target_mbs, object, None)
            shared = keep_whole(loss_kwargs or {}, rows, self._n_microbatches)
            for_loss = self._check_list("loss_kwarg_mbs", loss_kwarg_mbs, dict, {})
            for_loss = [shared | each for each in for_loss]
            batches = list(map(Batch._of, arg_mbs, kwarg_mbs, target_mbs, for_loss))
            self._refresh_stages()

        # As in PyTorch, each backward starts from 1 and the sum is divided at the end, which is
        # right for a loss that runs a backward of its own too.
        result = self.executor._run(training, batches, options, rows, self._averages_losses)
        self.last_result = dataclasses.replace(result, outputs=[])
        if losses is not None and any(stage.is_last for stage in self._stages):
            losses[:] = result.microbatch_losses
        return _merge(result.outputs, self._output_merge_spec) if result.outputs else None

    def eval(self, *args: Any, **kwargs: Any) -> Any:
        """Takes what `step` does, and runs the forwards alone."""
        has_backward, self._has_backward = self._has_backward, False
        try:
            return self.step(*args, **kwargs)
        finally:
            self._has_backward = has_backward

    def _check_unstarted(self, what: str = "the schedule") -> None:
        if self._executor is not None:
            raise RuntimeError(f"{what} cannot be changed after the first step")

    def _use(self, schedule: Schedule) -> None:
        self._check_unstarted()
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
        self._schedule, self._order = schedule, None
        self.stage_index_to_group_rank = dict(enumerate(schedule.placement))
        for stage in self._stages:
            stage.stage_index_to_group_rank = self.stage_index_to_group_rank

    def _with_sharding(self, schedule: Schedule) -> Schedule:
        return schedule

    def _make_executor(self) -> Executor:
        if self._loss_fn is None:
            schedule = self.schedule.forward_only()
        else:
            schedule = self._with_sharding(self.schedule)
        reduction: Any = "microbatch_mean" if self.scale_grads else "sum"
        options: ExecutorOptions = {"shapes": "dynamic", "reduction": reduction, **self._options}
        self._averages_losses = options["reduction"] == "microbatch_mean"
        first = self._stages[0]
        executor = _Executor(
            schedule,
            {stage.stage_index: stage._as_stage() for stage in self._stages},
            self._loss_fn,
            group=first.group,
            device=first.device,
            **options,
        )
        for stage in self._stages:
            runner = executor._runners[stage.stage_index]
            runner.defers_reduction = self._defers_reductions
            if stage._examples:
                runner.boundary.learn_meshes(t for each in stage._examples.values() for t in each)
                runner.check_once = stage._check_first_microbatch
        self._stage_settings = [stage._settings() for stage in self._stages]
        builders = {s.stage_index: s.dw_builder for s in self._stages if s.dw_builder is not None}
        if builders:
            hook = functools.partial(_run_deferred, builders)
            executor.register_post_hook(hook, kinds=["compute"])
        return executor

    def _check_list(self, name: str, items: Any, kind: type, default: Any) -> list[Any]:
        if items is None:
            return [default] * self._n_microbatches
        if not isinstance(items, list):
            raise TypeError(f"{name} must be a list, not a {type(items).__name__}")
        if len(items) != self._n_microbatches:
            raise ValueError(
                f"{name} has {len(items)} entries, for {self._n_microbatches} microbatches"
            )
        for index, item in enumerate(items):
            if not isinstance(item, kind):
                raise TypeError(
                    f"{name}[{index}] must be a {kind.__name__}, not a {type(item).__name__}"
                )
        return items

    def _split(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any
    ) -> tuple[list[Part], int | None]:
        count = self._n_microbatches
        args_spec = self._args_chunk_spec if args else None
        kwargs_spec = self._kwargs_chunk_spec if kwargs else None
        if args_spec is None and kwargs_spec is None:
            return split_batch(args, kwargs, target, count, at_most=not self._has_backward)
        from torch.distributed.pipelining.microbatch import split_args_kwargs_into_chunks

        chunks = split_args_kwargs_into_chunks(args, kwargs, count, args_spec, kwargs_spec)
        if len(chunks[0]) < count:
            raise ValueError(
                f"an input has {len(chunks[0])} rows, too few for {count} microbatches"
            )
        targets = [part[2] for part in split_batch((), {}, target, count, at_most=False)[0]]
        return list(zip(*chunks, targets, strict=True)), None

    def _refresh_stages(self) -> None:
        refuse_overrides(self, {stage.stage_index: stage for stage in self._stages})
        for stage, settings in zip(self._stages, self._stage_settings, strict=True):
            for name, value in stage._settings().items():
                if value != settings[name]:
                    self._check_unstarted(f"{name} of stage {stage.stage_index}")
            stage.has_backward = self._has_backward
            runner = self.executor._runners[stage.stage_index]
            loss_fn = self._loss_fn if stage.is_last else None
            if (runner.loss_fn is None) != (loss_fn is None):
                self._check_unstarted("whether there is a loss_fn")
            if runner.module is not stage.submod or runner.loss_fn is not loss_fn:
                runner.loss_fn = loss_fn
                self.executor._replace_module(stage.stage_index, stage.submod)
