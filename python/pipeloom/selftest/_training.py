"""Trains the model on a pipeline and unpipelined, and compares every loss and gradient."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

import pipeloom
from pipeloom import pipelining
from pipeloom.executor import Batch, Executor, ExecutorOptions, Stage, StepOptions, StepResult
from pipeloom.executor.boundary import is_dtensor
from pipeloom.selftest import _model
from pipeloom.selftest._context import Context

Microbatches = Sequence[tuple[torch.Tensor, torch.Tensor]]

LEARNING_RATE = 0.1
MAX_NORM = 0.1
# The two models differ only in the order of their sums. A lost microbatch is off by far more.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 4e-2}


def _with_offloads(row: Sequence[pipeloom.Action]) -> list[str]:
    words = {"F": "{0}F{1} {0}OFFLOAD{1}", "B": "{0}RELOAD{1} {0}B{1}"}
    return " ".join(words[each.kind].format(each.stage, each.microbatch) for each in row).split()


@dataclasses.dataclass(frozen=True)
class Training:
    schedule: str
    options: ExecutorOptions
    steps: int = 3
    dtype: torch.dtype = torch.float32
    changing_shapes: bool = False
    # The embedding and the head are one weight, and the gradients are clipped.
    tied: bool = False
    recompute: bool = False
    offload: bool = False
    # Who averages the gradients of two pipelines.
    replicas: Literal["pipeloom", "ddp", "fsdp2"] | None = None
    # Through pipeloom.pipelining, and not Executor.
    drop_in: bool = False
    # The executor splits the batch, reads the loss and tries the stages.
    whole_batch: bool = False
    # Is shown the executor after the last step.
    inspect: Callable[[Context, Executor], None] | None = None

    def __call__(self, context: Context) -> None:
        mesh = context.mesh if self.replicas else None
        group = None if mesh is None else mesh.get_group("pp")
        replica, replicas = (0, 1) if mesh is None else (mesh.get_local_rank("dp"), mesh.size(1))
        ranks = context.size // replicas
        schedule = pipeloom.generate(self.schedule, ranks, 2 * ranks)
        if self.offload:
            schedule = schedule.replace(rows=[*map(_with_offloads, schedule.rows)])
        mine = schedule.stages_of(dist.get_rank(group))
        count, device = schedule.num_microbatches, context.device
        data = [
            [
                _model.microbatches(count, step, each, device, changing=self.changing_shapes)
                for each in range(replicas)
            ]
            for step in range(self.steps)
        ]
        wanted = self._unpipelined(schedule, mine, data, replica, device)

        model = _model.parts(schedule.num_stages, device, self.dtype)
        if self.tied:
            model[-1].head = nn.Parameter(model[0].get_parameter("embedding").detach().clone())
        modules = {index: self._wrap(context, model[index]) for index in mine}
        # A trial takes back all other notes.
        note_rows = functools.cache(lambda index, rows: None)
        for index in mine if self.whole_batch else ():
            model[index].register_forward_pre_hook(lambda _, x, i=index: note_rows(i, len(x[0])))
        executor, run = self._pipeline(context, schedule, modules, group)
        # Nothing is read until the end, so the host runs as far ahead as it can.
        actual = []
        for step in data:
            result = run(step[replica])
            record = _take_gradients(model, mine) if schedule.has_backward else {}
            record |= {
                f"the loss of microbatch {m}": x for m, x in enumerate(result.microbatch_losses)
            }
            actual.append(record | {"the gradient norm": result.grad_norm})
            _update(modules.values())
        executor.synchronize()

        tolerance = TOLERANCES[self.dtype]
        for number, (found, expected) in enumerate(zip(actual, wanted, strict=True)):
            for what, value in expected.items():
                context.expect_close(f"in step {number}, {what}", found.get(what), value, tolerance)
        if self.whole_batch:
            context.expect(
                note_rows.cache_info().currsize == 2 * len(mine), "a stage was not tried"
            )
        if self.inspect is not None:
            self.inspect(context, executor)
        executor.close()

    def _unpipelined(
        self,
        schedule: pipeloom.Schedule,
        mine: Sequence[int],
        data: Sequence[Sequence[Microbatches]],
        replica: int,
        device: torch.device,
    ) -> list[dict[str, Any]]:
        """What this rank should find in each step."""
        model = _model.parts(schedule.num_stages, device, self.dtype, tied=self.tied, lag=False)
        whole = nn.Sequential(*model)
        records = []
        for step in data:
            losses = [[_model.loss(whole(x), y) for x, y in each] for each in step]
            record = {}
            if schedule.num_stages - 1 in mine:
                for microbatch, loss in enumerate(losses[replica]):
                    record[f"the loss of microbatch {microbatch}"] = loss.detach()
            if schedule.has_backward:
                torch.stack([loss for each in losses for loss in each]).mean().backward()
                if self.tied:
                    record["the gradient norm"] = nn.utils.clip_grad_norm_(
                        whole.parameters(), MAX_NORM, foreach=False
                    )
                record |= _take_gradients(model, mine)
                _update([whole])
            records.append(record)
        return records

    def _wrap(self, context: Context, part: nn.Module) -> nn.Module:
        if self.replicas == "ddp":
            group = context.mesh.get_group("dp")
            return nn.parallel.DistributedDataParallel(part, process_group=group)
        if self.replicas == "fsdp2":
            from torch.distributed.fsdp import fully_shard

            fully_shard(part, mesh=context.mesh["dp"])
        return part

    def _pipeline(
        self,
        context: Context,
        schedule: pipeloom.Schedule,
        modules: dict[int, nn.Module],
        group: dist.ProcessGroup | None,
    ) -> tuple[Executor, Callable[[Microbatches], StepResult]]:
        options: ExecutorOptions = {**context.timeouts(), **self.options}
        if self.replicas == "pipeloom":
            options["data_parallel"] = context.mesh.get_group("dp")
        if self.changing_shapes:
            options["shapes"] = "dynamic"
        step_options: StepOptions = {"max_grad_norm": MAX_NORM} if self.tied else {}
        names = {0: "embedding", schedule.num_stages - 1: "head"} if self.tied else {}
        settings: dict[int, dict[str, Any]] = {
            i: {"tied": {"tokens": names[i]} if i in names else {}, "recompute": self.recompute}
            for i in modules
        }

        if self.drop_in:
            count, device = schedule.num_stages, context.device
            stages = [
                pipelining.PipelineStage(module, i, count, device, group=group, **settings[i])
                for i, module in modules.items()
            ]
            runtime = pipelining.ScheduleCustom(stages, schedule, _model.loss, **options)

            def run_drop_in(microbatches: Microbatches) -> StepResult:
                runtime.step(
                    arg_mbs=[(x,) for x, _ in microbatches] if 0 in modules else None,
                    target_mbs=[y for _, y in microbatches],
                    return_outputs=False,
                    step_options=step_options,
                )
                assert runtime.last_result is not None
                return runtime.last_result

            return runtime.executor, run_drop_in

        if not self.whole_batch:
            options["reduction"] = "microbatch_mean"
        numbered = {i: Stage(module, **settings[i]) for i, module in modules.items()}
        executor = Executor(schedule, numbered, _model.loss, group=group, **options)

        def run(microbatches: Microbatches) -> StepResult:
            if self.whole_batch:
                x, y = map(torch.cat, zip(*microbatches, strict=True))
                return executor.step(Batch(x, target=y), **step_options)
            batches = [Batch(x, target=y) for x, y in microbatches]
            if schedule.has_backward:
                return executor.step(batches, **step_options)
            return executor.evaluate(batches)

        return executor, run


def _take_gradients(model: Sequence[nn.Module], stages: Iterable[int]) -> dict[str, Any]:
    return {
        f"the gradient of {name!r} in stage {index}": (
            weight.grad.full_tensor() if is_dtensor(weight.grad) else weight.grad
        ).clone()
        for index in stages
        for name, weight in model[index].named_parameters()
        if weight.grad is not None
    }


def _update(modules: Iterable[nn.Module]) -> None:
    with torch.no_grad():
        for weight in (weight for module in modules for weight in module.parameters()):
            if weight.grad is not None:
                weight.add_(weight.grad, alpha=-LEARNING_RATE)
                weight.grad = None
