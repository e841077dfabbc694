"""The executor, set up for the stages of `pipeloom.pipelining`."""

import functools
from collections.abc import Sequence
from typing import NoReturn

import torch
import torch.distributed as dist

from pipeloom.executor import Batch, Executor, ExecutorOptions, HookEvent, StepOptions, StepResult
from pipeloom.executor.closures import reachable
from pipeloom.executor.groups import resolve_device
from pipeloom.executor.losses import LossFunction
from pipeloom.executor.weighing import known_reduction
from pipeloom.pipelining import _dry_run
from pipeloom.pipelining.stage import PipelineStage
from pipeloom.schedule import Schedule


def _run_deferred(stages: dict[int, PipelineStage], event: HookEvent) -> None:
    action = event.action
    if action is not None and action.kind in ("W", "B"):
        stage = stages.get(action.stage)
        if stage is not None and stage.dw_builder is not None and stage._driver is None:
            stage.dw_builder()()


class StagesExecutor(Executor):
    _replaceable_stages = True

    def __init__(
        self,
        schedule: Schedule,
        stages: Sequence[PipelineStage],
        loss_fn: LossFunction | None,
        options: ExecutorOptions,
        defers_reductions: bool,
    ) -> None:
        first = stages[0]
        device = resolve_device(first.device, ())
        self.averages_losses = options["reduction"] == "microbatch_mean"
        self._infers_reduction = options["reduction"] is None
        # A leaf that is no weight, for a graph that must not be empty.
        self.anchor = torch.zeros((), device="cpu", requires_grad=True)
        options = {**options, "exclude": [*options.get("exclude", ()), self.anchor]}
        self.group: dist.ProcessGroup | None = None
        is_dry = dist.get_backend(first.group) == "fake"
        if is_dry:
            schedule = _dry_run.on_one_rank(schedule)
            numbered = _dry_run.all_stages(stages, self.anchor, device)
            if loss_fn is not None and not any(stage.is_last for stage in stages):
                loss_fn, options = _dry_run.stand_in_loss, {**options, "count": None}
                options["reduction"] = "microbatch_mean" if self.averages_losses else "sum"
        else:
            self.group = first.group or dist.group.WORLD
            numbered = {stage.stage_index: stage._as_stage() for stage in stages}
        super().__init__(
            schedule,
            numbered,
            loss_fn,
            group=self.group and first.group,
            device=device,
            **options,
        )
        if schedule.num_ranks == 1:
            self.group = None
        declared = [
            options.get("data_parallel"),
            *(g.group for g in options.get("shard_groups", ())),
        ]
        # Those on which a step calls collectives, other than the pipeline's.
        self.other_groups = list(dict.fromkeys([*self._stage_groups, *filter(None, declared)]))
        self.is_capturing = getattr(
            torch.get_device_module(device), "is_current_stream_capturing", bool
        )
        for index in numbered.keys() - {stage.stage_index for stage in stages}:
            self._runners[index].boundary = _dry_run.StandInBoundary(index, None)
        for stage in stages:
            runner = self._runners[stage.stage_index]
            runner.defers_reduction = defers_reductions
            # A tie adds the shards of gradients as they are, and so does a skip connection.
            feeds_several = any(source == stage.stage_index for source, _ in schedule.skips)
            runner.boundary.takes_partial_gradients = not (
                stage.tied or stage.routes or feeds_several or is_dry
            )
            if stage._examples:
                runner.boundary.learn_meshes(t for each in stage._examples.values() for t in each)
                runner.check_once = stage._check_first_microbatch
        self._building = {s.stage_index: s for s in stages if s.dw_builder is not None}
        if self._building:
            hook = functools.partial(_run_deferred, self._building)
            self.register_post_hook(hook, kinds=["compute"])

    def step(self, *_: object, **__: object) -> NoReturn:
        raise NotImplementedError(
            "a schedule's executor would miss its overrides and a traced stage's inputs; "
            "call step() or eval() of the schedule itself"
        )

    evaluate = step

    def refresh(self, stages: Sequence[PipelineStage], loss_fn: LossFunction | None) -> None:
        """Takes up a stage, a module or a loss function that has been replaced."""
        for stage in stages:
            index = stage.stage_index
            runner = self._runners[index]
            if stage.dw_builder is not None:
                self._building[index] = stage
            has_new_loss = stage.is_last and runner.loss_fn is not loss_fn
            if has_new_loss:
                self.check_loss_is_unknown("_loss_fn")
                runner.loss_fn = loss_fn
                self._scalers = reachable(loss_fn, torch.amp.GradScaler)
            if has_new_loss or runner.module is not stage.submod:
                with self._failing_peers():
                    self._replace_module(index, stage.submod)

    def run(
        self, training: bool, batches: Sequence[Batch], options: StepOptions, rows: int | None
    ) -> StepResult:
        # As in PyTorch, each backward starts from 1 and the sum is divided at the end, which is
        # right for a loss that runs a backward of its own too.
        return self._run(training, batches, options, rows, self.averages_losses)

    def call_directly(self) -> None:
        for runner in self._runners.values():
            runner.call_module, runner.call_loss = runner.module, runner.loss_fn

    def check_loss_is_unknown(self, name: str) -> None:
        """Refuses another loss, if how to weigh microbatches was read off the present one."""
        last = self._runners[self.schedule.num_stages - 1]
        if self._infers_reduction and known_reduction(last.loss_fn) is not None:
            raise NotImplementedError(
                f"{name} cannot take the place of a {type(last.loss_fn).__name__} under "
                "reduction=None, which has weighed the microbatches by it; set `reduction`"
            )

    def check_drivable(self, stage: PipelineStage, overrides: Sequence[str]) -> None:
        """Refuses what needs to see a graph that the stage keeps to itself."""
        for name, used in (
            ("recompute=True", stage.recompute),
            ("reduction=None", self._infers_reduction and stage.is_last),
        ):
            if used:
                cause = (
                    f"an override of {', '.join(overrides)}" if overrides else "a custom function"
                )
                raise NotImplementedError(
                    f"{name} cannot go with {cause} on stage {stage.stage_index}, which keeps its "
                    "autograd graph from the executor"
                )
