"""The executor, on modules and the trainer's own process groups."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, Unpack, get_args

import torch
import torch.distributed as dist

from pipeloom.costs import Costs
from pipeloom.errors import ExecutorError
from pipeloom.executor import groups, optimizers
from pipeloom.executor._native import blocking, extension
from pipeloom.executor.boundary import is_dtensor
from pipeloom.executor.closures import reachable
from pipeloom.executor.finite import check_sharded_gradients
from pipeloom.executor.frames import locate
from pipeloom.executor.generators import Generators
from pipeloom.executor.hooks import HookEvent, HookHandle, HookKind, Profiler, Tracer
from pipeloom.executor.leaves import Leaves
from pipeloom.executor.loss_checks import LossChecks
from pipeloom.executor.losses import LossFunction
from pipeloom.executor.options import (
    ExecutorOptions,
    Seconds,
    StepOptions,
    StepResult,
    check_choice,
    check_names,
    to_seconds,
)
from pipeloom.executor.settings import settings
from pipeloom.executor.sharded_norm import local_part, squared_norm
from pipeloom.executor.stage import Runner, Stage
from pipeloom.executor.stage_trial import StageUnderstudy
from pipeloom.executor.steps import Data, flatten_call, scaling, to_microbatches
from pipeloom.executor.torch_versions import context_for_autograd
from pipeloom.executor.weighing import Weighing
from pipeloom.registry import ScheduleLike, load
from pipeloom.schedule import Plan

StageLike = Stage | Callable[..., Any]
Stages = StageLike | Sequence[StageLike] | Mapping[int, StageLike]

_KINDS: tuple[HookKind, ...] = get_args(HookKind)


def _number_stages(stages: Stages, indices: list[int], rank: int) -> dict[int, Stage]:
    given: Any = stages
    if not isinstance(given, Mapping):
        many = isinstance(given, Sequence | torch.nn.ModuleList)
        listed = list(given) if many else [given]
        if len(listed) != len(indices):
            raise ValueError(
                f"the schedule places stages {indices} on rank {rank}, "
                f"which was given {len(listed)}"
            )
        given = dict(zip(indices, listed, strict=True))
    return {
        index: stage if isinstance(stage, Stage) else Stage(stage)
        for index, stage in sorted(given.items())
    }


class Executor:
    """Runs this rank's share of `schedule`. Every rank of `group` makes one.

    `stages` are those of this rank: one, a list in ascending order, or a dict by their numbers.
    `loss_fn(output, target)` is needed on the last stage's rank.

    Every rank then makes the same calls in the same order. Once one has failed, the process
    groups are closed, so that no peer is left waiting, and every later call fails too.
    """

    # Whether every stage takes sharding actions, so that its module can be replaced later.
    _replaceable_stages = False

    def __init__(
        self,
        schedule: ScheduleLike,
        stages: Stages,
        loss_fn: LossFunction | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        device: torch.device | str | int | None = None,
        **options: Unpack[ExecutorOptions],
    ) -> None:
        check_names(options, ExecutorOptions, "Executor")
        self.schedule = load(schedule)
        group = groups.pipeline_group(group, self.schedule.num_ranks)
        self.rank = 0 if group is None else dist.get_rank(group)
        numbered = _number_stages(stages, self.schedule.stages_of(self.rank), self.rank)
        self.device = groups.resolve_device(device, (each.module for each in numbered.values()))
        last = self.schedule.num_stages - 1
        self._generators = Generators(self.rank)
        self._runners = {
            i: Runner(i, stage, i == last, loss_fn, self._generators)
            for i, stage in numbered.items()
        }
        # C++ holds its callbacks weakly and these hold them strongly, so that the garbage
        # collector sees a cycle through a callback that refers to its executor.
        self._callbacks: set[object] = set()
        self._drives_fsdp = False
        self._busy = False
        self._observers: weakref.WeakSet[Tracer | Profiler] = weakref.WeakSet()
        self._trains = self.schedule.has_backward

        self._check_tied()
        weights = (weight for runner in self._runners.values() for weight in runner.parameters())
        if options.get("data_parallel") is not None and any(map(is_dtensor, weights)):
            raise NotImplementedError(
                "data_parallel cannot average DTensor weights; replicate them with FSDP2 instead"
            )
        checks_ties = options.get("check_ties", True) and self.schedule.num_ranks > 1
        self._leaves = Leaves(
            self._runners, options.get("gradient_of"), options.get("exclude", ()), checks_ties
        )
        weighing = self._weighing = Weighing(loss_fn, options)
        self._is_told_reduction = options.get("reduction") is not None
        self._check_averaging()
        self._loss_checks = None if loss_fn is None else LossChecks(loss_fn, self.schedule, options)
        if last in self._runners:
            self._runners[last].loss_checks = self._loss_checks
        self._scalers = reachable(loss_fn, torch.amp.GradScaler)
        # With our own communicators, a stage's collectives are still on the trainer's group.
        own = options.get("transport") == "nccl"
        declared = [*options.get("stage_groups", ())]
        declared += [each.group for each in options.get("shard_groups", ()) if own]
        self._stage_groups = groups.merge_stage_groups(
            [*self._groups_in_use(), *map(groups.GroupUse, declared)]
        )

        stage_fields = [self._describe(runner) for runner in self._runners.values()]
        counts, stage_groups = weighing.may_count, self._stage_groups.values()
        fields = settings(options, group, self.device, weighing.reduction, counts, stage_groups)
        fields |= self._callback_fields(options)
        self._native: extension.Executor | None = blocking(
            extension.Executor, self.schedule._value, stage_fields, fields
        )
        if fields["check_updates"] and self.schedule.num_ranks > 1:
            optimizers.watch()

    def step(self, data: Data = None, /, **options: Unpack[StepOptions]) -> StepResult:
        """Runs every forward and backward, and adds to the weights' gradients.

        `data` is a Batch to split, a list with one for each microbatch, or nothing on a rank
        that needs none.
        """
        return self._run(True, data, options)

    def evaluate(
        self,
        data: Data = None,
        /,
        *,
        token_count: float | None = None,
        return_outputs: bool = False,
    ) -> StepResult:
        """Runs the forwards alone. There is a loss if the loss function has what it needs."""
        return self._run(
            False, data, {"token_count": token_count, "return_outputs": return_outputs}
        )

    @property
    def step_count(self) -> int:
        """The number of the next training step."""
        return self._open().step

    @property
    def plan(self) -> Plan:
        return Plan(self._open().plan())

    @property
    def streams(self) -> Literal["one", "link"]:
        """Whether this rank's messages share one queue, or have one for each link."""
        return self._open().streams

    @property
    def measured_costs(self) -> Costs | None:
        """What `plan` was made for, in milliseconds, once costs have been measured."""
        native = self._open().measured_costs()
        return None if native is None else Costs._from_native(native)

    def measure_costs(self) -> None:
        """Times three more steps, and then switches to a Plan for them. Every rank calls it."""
        self._open().measure_costs()

    @property
    def gradient_sum_bytes(self) -> int:
        """The most memory that the latest step's float32 sums of 16-bit gradients took."""
        return self._open().gradient_sum_bytes

    def align_weights(self) -> None:
        """Copies replica 0's weights and buffers, and each tied weight's first copy, to the rest.

        Every rank calls it, as after loading a checkpoint that stores a tied weight once.
        """
        with self._failing_peers():
            self._relist()
            blocking(self._open().align_weights)

    def synchronize(self) -> None:
        """Waits until the device has done all earlier steps, and raises if they failed."""
        blocking(self._open().synchronize)

    def forget_shapes(self) -> None:
        """Makes the next step learn static shapes again. Every rank calls it."""
        self._open().forget_shapes()

    def set_timeout(self, timeout: Seconds) -> None:
        self._open().set_timeout(to_seconds("timeout", timeout))

    def abort(self, reason: str = "aborted") -> None:
        """Fails this rank and its peers. Safe from any thread."""
        self._open().abort(reason.encode(errors="replace").decode())

    def check(self) -> None:
        """Raises the error with which the executor has failed, if it has."""
        self._open().check()

    def close(self) -> None:
        """Ends the executor's threads, and leaves the process groups as they are.

        Its tracers and profilers end with it. On an accelerator it waits for the last step, and
        raises if that fails only now.
        """
        try:
            if self._native is not None:
                blocking(self._native.finish)
        finally:
            for observer in self._observers:
                observer.close()
            self._native = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def register_pre_hook(
        self, hook: Callable[[HookEvent], object], *, kinds: Iterable[HookKind] = _KINDS
    ) -> HookHandle:
        """Calls `hook` before each piece of work of those kinds. An exception fails the step."""
        return self._register(False, hook, kinds)

    def register_post_hook(
        self, hook: Callable[[HookEvent], object], *, kinds: Iterable[HookKind] = _KINDS
    ) -> HookHandle:
        """The same, after each that did not fail."""
        return self._register(True, hook, kinds)

    def register_abort_hook(self, hook: Callable[[ExecutorError], object]) -> HookHandle:
        """Calls `hook` once, on whichever thread sees a failure, before the groups are closed."""

        def call(code: str, message: str) -> None:
            hook(ExecutorError(message, code))

        return self._handle(self._open().add_abort_hook(self._lend(call)), call)

    def check_finite(self, *, allow_infinity: bool = False) -> HookHandle:
        """Fails a step at the first action that takes or gives a NaN or an infinity.

        The gradients of DTensor weights are checked once, at the end of each training step, so
        that error names the stage and the weight, and no action.
        """
        weights: dict[int, Sequence[torch.Tensor]] = {
            index: [weight for weight in runner.parameters() if not is_dtensor(weight)]
            for index, runner in self._runners.items()
        }
        plain = self._open().add_finite_check(allow_infinity, weights)
        hook = functools.partial(check_sharded_gradients, self._runners, allow_infinity)
        return HookHandle(plain, self.register_post_hook(hook, kinds=["step"]).remove)

    def trace(self, *, skip_steps: int = 0, max_steps: int = 20) -> Tracer:
        tracer = Tracer(extension.Tracer(self._open(), skip_steps, max_steps))
        self._observers.add(tracer)
        return tracer

    def profile(self, *, skip_steps: int = 1, max_steps: int = 20) -> Profiler:
        profiler = Profiler(extension.Profiler(self._open(), skip_steps, max_steps))
        self._observers.add(profiler)
        return profiler

    def _open(self) -> extension.Executor:
        if self._native is None:
            raise ExecutorError("the executor is closed", "FAILED_PRECONDITION")
        return self._native

    def _lend(self, callback: object) -> Any:
        self._callbacks.add(callback)
        return weakref.proxy(callback)

    def _handle(self, handle: extension.HookHandle, callback: Callable[..., Any]) -> HookHandle:
        return HookHandle(handle, functools.partial(self._callbacks.discard, callback))

    def _register(
        self, post: bool, hook: Callable[[HookEvent], object], kinds: Iterable[HookKind]
    ) -> HookHandle:
        names = {kinds} if isinstance(kinds, str) else set(kinds)
        mask = sum(1 << _KINDS.index(check_choice("kind", name, _KINDS)) for name in names)

        def call(kind: int, *fields: Any) -> None:
            hook(HookEvent(_KINDS[kind], *fields))

        return self._handle(self._open().add_hook(post, mask, self._lend(call)), call)

    def _groups_in_use(self) -> Iterator[groups.GroupUse]:
        for runner in self._runners.values():
            yield from runner.wrappers.process_groups()
            yield from map(groups.GroupUse, groups.groups_of_meshes(runner.parameters()))

    def _replace_module(self, index: int, module: torch.nn.Module) -> None:
        self._runners[index].use(module)
        known = self._stage_groups.values()
        unknown = {*groups.merge_stage_groups([*known, *self._groups_in_use()]).values()} - {*known}
        if unknown and self.device.type != "cpu":
            raise NotImplementedError(
                f"stage {index} now uses a process group that it did not when the executor "
                "started; wrap its module before the first step, or list the group in stage_groups"
            )

    def _check_tied(self) -> None:
        for runner in self._runners.values():
            runner.tied.check(runner.module, runner.loss_fn)

    def _relist(self) -> None:
        for runner in self._runners.values():
            if (lists := self._leaves.lists(runner)) is not None:
                self._open().set_weights(runner.index, *lists)
        self._check_tied()
        self._check_averaging()

    def _check_averaging(self) -> None:
        wrappers = (runner.wrappers for runner in self._runners.values() if runner.wrappers)
        if not self._is_told_reduction and any(each.divides_its_own_way() for each in wrappers):
            raise ValueError(
                "FSDP2 has a gradient divide factor of its own, so the whole batch's loss is "
                'unclear; set `reduction`: "sum" leaves a sum to that factor, and "mean" a mean'
            )

    def _describe(self, runner: Runner) -> dict[str, Any]:
        weights, buffers = self._leaves.lists(runner) or ([], [])
        callbacks = {
            "unshard": lambda: runner.wrappers.unshard(),
            "reshard": lambda: runner.wrappers.reshard(),
            "reduce_grad": runner.start_reduction,
            "join": runner.finish_reduction,
        }
        managed = self._replaceable_stages or runner.wrappers
        return {
            "index": runner.index,
            "forward": self._lend(runner.forward),
            "understudy": self._lend(StageUnderstudy(runner)),
            "parameters": weights,
            "buffers": buffers,
            "tied": runner.tied.tensors,
            "routes": {stage: list(outputs) for stage, outputs in runner.stage.routes.items()},
            "recompute": runner.stage.recompute,
        } | {name: self._lend(each) if managed else None for name, each in callbacks.items()}

    def _callback_fields(self, options: ExecutorOptions) -> dict[str, Any]:
        leaves = self._leaves
        last = self._runners.get(self.schedule.num_stages - 1)
        run, edit = options.get("run_overlapped"), options.get("edit_plan")
        vouch = options.get("constant_factors")
        callbacks: dict[str, Callable[..., Any] | None] = {
            "describe_leaf": leaves.describe,
            "gradient_of": leaves.gradient_of,
            "local_part": local_part,
            "locate": locate,
            "vouch_for_factor": functools.partial(vouch) if callable(vouch) else None,
            "squared_norm": functools.partial(squared_norm, self.device, leaves.gradient_of),
            "run_overlapped": run and functools.partial(run),
            "edit_plan": edit and (lambda plan: edit(Plan(plan))._value),
            "loss": None,
        }
        if last is not None and last.loss_fn is not None:
            callbacks["loss"] = functools.partial(last.loss, options.get("share_loss", False))
        return {name: each and self._lend(each) for name, each in callbacks.items()}

    @contextlib.contextmanager
    def _failing_peers(self) -> Iterator[None]:
        """For work on this rank's own data, whose failure the peers would wait out."""
        try:
            yield
        except BaseException as error:
            self.abort(f"{type(error).__name__}: {error}")
            raise

    def _drive_fsdp(self) -> None:
        runners = self._runners
        if self._drives_fsdp or not any(each.wrappers.sharded for each in runners.values()):
            return
        self._drives_fsdp = True
        fenced = self._open().fenced

        def drive(after: bool, event: HookEvent) -> None:
            action = event.action
            assert action is not None
            wrappers = runners[action.stage].wrappers
            if fenced and not after and event.stream is not None:
                wrappers.fence(after, event.stream)
            if event.training and action.is_compute:
                (wrappers.after if after else wrappers.before)(action.kind)
            if fenced and after and event.stream is not None:
                wrappers.fence(after, event.stream)

        self.register_pre_hook(functools.partial(drive, False), kinds=["compute"])
        self.register_post_hook(functools.partial(drive, True), kinds=["compute"])

    def _step_fields(self, options: StepOptions) -> dict[str, Any]:
        wrappers = [runner.wrappers for runner in self._runners.values()]
        reduces = options.get("reduce_gradients", True)
        scales = any(each.is_enabled() for each in self._scalers)
        return scaling(options, scales, self.device) | {
            "token_count": options.get("token_count"),
            "reduce_gradients": reduces,
            "stages_reduce": not any(
                each and (not reduces or each.skips_reduction()) for each in wrappers
            ),
            "max_grad_norm": options.get("max_grad_norm"),
            "return_outputs": options.get("return_outputs", False),
            "weight": options.get("weight", 1.0),
        }

    def _run(
        self,
        training: bool,
        data: Data,
        options: StepOptions,
        rows: int | None = None,
        divide_afterwards: bool = False,
        digest: int | None = None,
    ) -> StepResult:
        """`rows` are those of the batch from which the caller has split `data`.

        The ranks that give a `digest` of it must agree.
        """
        native = self._open()
        if self._busy:
            raise ExecutorError("the executor is already inside a call", "FAILED_PRECONDITION")
        with self._failing_peers(), contextlib.ExitStack() as stack:
            self._busy = True
            stack.callback(setattr, self, "_busy", False)
            check_names(options, StepOptions, "step")
            backward, size = training and self._trains, self.schedule.num_microbatches
            batches, split_rows = to_microbatches(data, size, backward)
            has_last = self.schedule.num_stages - 1 in self._runners
            counter, is_sum = self._weighing.now() if has_last else (None, False)
            call, flat = flatten_call(batches, size, backward, counter)
            fields = self._step_fields(options)
            fields |= {"is_sum": is_sum, "batch_digest": digest}
            fields |= {"batch_rows": rows or split_rows, "divide_afterwards": divide_afterwards}
            call.returns_outputs = fields["return_outputs"]
            if backward and self._loss_checks is not None:
                own = (each for runner in self._runners.values() for each in runner.reachable)
                self._loss_checks.begin_step(own, has_last)
            if backward:
                self._relist()
                self._leaves.guard_wrappers(stack)
            self._drive_fsdp()
            if self._drives_fsdp and not backward and torch.is_inference_mode_enabled():
                # FSDP keeps the tensors of its first gather, and a step must write to them.
                stack.enter_context(torch.inference_mode(False))
            stack.enter_context(self._generators.call(training, native.step))
            for runner in self._runners.values():
                runner.call = call
                stack.callback(runner.end_call)
                if runner.wrappers:
                    stack.enter_context(runner.wrappers.step())
            if self.device.type != "cpu":
                stack.enter_context(context_for_autograd())
            result = blocking(native.run, training, flat, fields)
        loss, losses, outputs, norm, metrics, count = result
        rebuilt = [call.rebuild_outputs[index](each) for index, each in enumerate(outputs)]
        return StepResult(loss, losses, rebuilt, norm, metrics, count)
