"""Runs one call's actions through a stage's methods for one chunk, or through custom functions.

Such code keeps its own autograd graph, which starts at leaves and is run by `backward_one_chunk`.
The executor sees it as a single node, whose backward makes that call. So the executor still sends
the messages, drives DDP and FSDP2, and learns of every weight that is reached.
"""

import collections
import contextlib
import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.distributed.pipelining import schedules as theirs

from pipeloom._core import Action
from pipeloom.executor import HookEvent, stage_context
from pipeloom.executor.batch import flatten
from pipeloom.executor.context import refusing_added_losses
from pipeloom.executor.losses import take_loss
from pipeloom.pipelining._microbatches import Call, Lists
from pipeloom.pipelining.stage import Gradients, PipelineStage
from pipeloom.schedule import Schedule

if TYPE_CHECKING:
    from pipeloom.pipelining._base import _PipelineSchedule

OVERLAP = "OVERLAP_F_B"
_METHODS = {
    "F": "forward_one_chunk",
    "B": "backward_one_chunk",
    "I": "backward_one_chunk",
    "W": "backward_weight_one_chunk",
}


class _Meta(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool


def _metas(values: Sequence[Any]) -> tuple[_Meta | None, ...]:
    return tuple(
        _Meta(each.shape, each.dtype, each.requires_grad) if torch.is_tensor(each) else None
        for each in values
    )


def _needs_gradient(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


class _Graph(torch.autograd.Function):
    """Stands for the graph from `inputs` to `outputs`, which `run` differentiates."""

    @staticmethod
    def forward(
        ctx: Any, run: Callable[[Gradients], Gradients], outputs: list[torch.Tensor], *inputs: Any
    ) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.run = run
        # The executor takes these for fresh, and lets the next stage edit them.
        return tuple(
            each.clone() if (each if each._base is None else each._base).is_leaf else each.detach()
            for each in outputs
        )

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        return None, None, *ctx.run(gradients)


@dataclasses.dataclass
class _Chunk:
    """One microbatch on one stage."""

    stage: PipelineStage
    microbatch: int
    # The executor's, until the node is made.
    inputs: Sequence[Any]
    # For each input, whether it needs a gradient.
    wanted: list[bool]
    # On the last stage, what the loss takes.
    output: Any = None
    # The kind of its first backward action, once that has begun.
    kind: str = ""
    has_run: bool = False
    # What an overlapped pair has left for the node to return.
    gradients: Gradients | None = None


def check_pairs(schedule: Schedule) -> None:
    """Refuses the overlapped pairs whose backward half cannot run inside their forward half."""
    for row in schedule.rows:
        last = {p.stage: action for action in row for p in action.parts if p.kind in ("B", "I")}
        for pair in (action for action in row if len(action.parts) == 2):
            forward, backward = pair.parts
            if forward.microbatch == backward.microbatch or last[backward.stage] is pair:
                raise NotImplementedError(
                    f"a custom function cannot run {pair}: the halves must be of different "
                    "microbatches, and the second may not be its stage's last backward"
                )


class Driver:
    """`anchor` needs a gradient, and is no weight. It puts a stage with no input into the graph."""

    def __init__(
        self,
        schedule: "_PipelineSchedule",
        stages: Sequence[PipelineStage],
        context: Any,
        anchor: torch.Tensor,
    ) -> None:
        self._schedule = schedule
        self._stages = {stage.stage_index: stage for stage in stages}
        self._functions = schedule._functions
        self._context = context
        self._anchor = anchor
        self._training = schedule._has_backward
        self._chunks: dict[tuple[int, int], _Chunk] = {}
        self._backwards = collections.Counter[int]()
        # The methods that may be called now, with a stage and a microbatch, and the thread for it.
        self._due: set[tuple[str, int, int | None]] = set()
        self._thread = threading.current_thread()
        # The overlapped pair that has begun, with its backward half.
        self._pair: tuple[Action, Callable[[], None]] | None = None
        # That pair, from the start of its backward half until its function has run.
        self._paired: Action | None = None

    @contextlib.contextmanager
    def driving(self) -> Iterator[None]:
        executor = self._schedule.executor
        # FSDP's hooks must come first.
        executor._drive_fsdp()
        with contextlib.ExitStack() as stack:
            stack.callback(self._chunks.clear)
            for index, stage in self._stages.items():
                runner = executor._runners[index]
                runner.call_module = functools.partial(self._forward, stage)
                runner.call_loss = functools.partial(self._loss, stage)
                stage._driver = self
                stack.callback(setattr, stage, "_driver", None)
                stack.callback(stage._forget)
            stack.enter_context(executor.register_pre_hook(self._before, kinds=["compute"]))
            stack.enter_context(executor.register_post_hook(self._after, kinds=["compute"]))
            yield

    def admit(self, method: str, stage: PipelineStage, microbatch: int) -> None:
        """Refuses a call that is not the present action's."""
        call = f"{method} of stage {stage.stage_index} for microbatch {microbatch}"
        if (method, stage.stage_index, microbatch) not in self._due:
            raise NotImplementedError(f"{call} was called outside the schedule's action for it")
        # The executor learns which weights to divide only on its own threads.
        apart = self._paired is not None and method != _METHODS["F"]
        if threading.current_thread() is not self._thread and (
            not apart or self._schedule.executor.averages_losses
        ):
            raise NotImplementedError(
                f"{call} was called on another thread, as only the backward half of an overlapped "
                "pair may be, and only with scale_grads=False"
            )

    def leaves(self, values: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(
            each.detach().requires_grad_(self._training) if _needs_gradient(each) else each
            for each in values
        )

    def run_overlapped(
        self, pair: Action, forward: Callable[[], None], backward: Callable[[], None]
    ) -> None:
        """The custom function needs both halves' inputs, so one half starts inside the other."""
        self._pair = (pair, backward) if pair.parts[0].stage in self._stages else None
        forward()
        if self._pair is None:
            backward()
        self._pair = None

    def _perform(self, action: Action, plain: Callable[[], Any]) -> Any:
        schedule = self._schedule
        self._thread = threading.current_thread()
        self._due = {(_METHODS[p.kind], p.stage, p.microbatch) for p in action.parts}
        try:
            function = self._functions.get(action.kind)
            if function is None:
                return plain()
            # A function waits for its receives, which have all arrived.
            for part in action.parts:
                waits = schedule.fwd_recv_ops if part.kind == "F" else schedule.bwd_recv_ops
                waits[part.stage, part.microbatch] = []
            function(theirs._Action.from_str(str(action)), self._context)
            return None
        finally:
            self._due = set()
            schedule.fwd_recv_ops.clear()
            schedule.bwd_recv_ops.clear()

    def _forward(self, stage: PipelineStage, /, *args: Any, **kwargs: Any) -> Any:
        index, microbatch = stage.stage_index, stage_context().microbatch
        inputs = () if stage.is_first else args
        if microbatch not in stage._received:
            stage._received[microbatch] = self.leaves(inputs)
        chunk = _Chunk(stage, microbatch, inputs, list(map(_needs_gradient, inputs)))
        self._chunks[index, microbatch] = chunk
        stage._stage_meta.inputs = _metas(inputs)
        # These hold the executor's stand-ins for the batch's tensors that need a gradient.
        given = args if stage.is_first else ()
        if stage.is_first:
            self._context.arg_mbs[microbatch] = given
        self._context.kwarg_mbs[microbatch] = kwargs
        action = Action(f"{index}F{microbatch}")
        with refusing_added_losses(f"stage {index} runs its own backward"):
            if self._pair is None:
                plain = functools.partial(stage.forward_one_chunk, save_forward_output=True)
                chunk.output = self._perform(action, lambda: plain(microbatch, given, kwargs))
            else:
                self._paired, backward = self._pair
                backward()
        if microbatch not in stage.fwd_cache:
            raise RuntimeError(
                f"{action} has left nothing in the stage's fwd_cache; call PipelineStage's own "
                "forward_one_chunk, or store the outputs and the inputs there"
            )
        outputs = stage.fwd_cache[microbatch][0]
        stage._stage_meta.outputs = _metas(outputs)
        if not self._training:
            del stage.fwd_cache[microbatch], stage._received[microbatch]
        if not stage.is_last:
            return self._connect(chunk, outputs)
        shown = stage.output_chunks.pop() if stage.output_chunks else chunk.output
        if shown is None:
            shown = outputs[0] if len(outputs) == 1 else outputs
        if chunk.output is None:
            chunk.output = shown
        tensors, rebuild = flatten(shown)
        return rebuild([None if each is None else each.detach() for each in tensors])

    def _loss(self, stage: PipelineStage, _: Any, target: Any, /, **kwargs: Any) -> Any:
        microbatch = stage_context().microbatch
        chunk, losses = self._chunks[stage.stage_index, microbatch], self._schedule._losses
        output, chunk.output = chunk.output, None
        if microbatch not in losses:
            with refusing_added_losses(f"stage {stage.stage_index} runs its own backward"):
                losses[microbatch] = take_loss(self._schedule._compute_loss(output, target, kwargs))
        return self._connect(chunk, [losses[microbatch]])[0]

    def _connect(self, chunk: _Chunk, outputs: Sequence[Any]) -> list[Any]:
        """The outputs, as the results of one node on the executor's inputs."""
        inputs, chunk.inputs = chunk.inputs, ()
        places = [place for place, each in enumerate(outputs) if _needs_gradient(each)]
        connected, count = list(outputs), len(outputs)

        def run(gradients: Gradients) -> Gradients:
            spread = dict(zip(places, gradients, strict=True))
            if not chunk.has_run:
                self._backward(chunk, tuple(map(spread.get, range(count))))
            results, chunk.gradients = chunk.gradients, None
            assert results is not None
            return None, *results

        if places and self._training:
            results = _Graph.apply(run, [outputs[place] for place in places], self._anchor, *inputs)
            for place, result in zip(places, results, strict=True):
                connected[place] = result
        return connected

    def _offer(self, chunk: _Chunk, gradients: Gradients | None) -> None:
        """Puts the outputs' gradients where `backward_one_chunk` finds them."""
        stage, microbatch = chunk.stage, chunk.microbatch
        if not stage.is_last:
            none = (None,) * len(stage.fwd_cache[microbatch][0])
            stage._received_gradients.setdefault(microbatch, gradients or none)
        elif gradients and (loss := self._schedule._losses[microbatch]).requires_grad:
            # Its backward starts from 1, and the executor's from the microbatch's weight.
            loss.register_hook(lambda one: one * gradients[0])

    def _collect(self, chunk: _Chunk) -> None:
        stage, microbatch = chunk.stage, chunk.microbatch
        results = stage.bwd_cache.pop(microbatch, None)
        if results is None or (not stage.is_first and len(results) != len(chunk.wanted)):
            raise RuntimeError(
                f"{stage.stage_index}{chunk.kind}{microbatch} has not left a gradient or None for "
                "each input in the stage's bwd_cache; call PipelineStage's own backward_one_chunk"
            )
        # A weight may have adopted the same memory as its gradient.
        chunk.gradients = tuple(
            each.clone() if each is not None and wanted else None
            for each, wanted in zip(results, chunk.wanted, strict=False)
        )
        chunk.has_run = True
        self._backwards[stage.stage_index] += 1
        for cache in stage.fwd_cache, stage._received, stage._received_gradients:
            cache.pop(microbatch, None)
        if stage.is_last:
            del self._schedule._losses[microbatch]

    def _is_last(self, stage: PipelineStage) -> bool:
        """Counts a B or a W."""
        counter = self._schedule.backward_counter
        counter[stage.stage_index] += 1
        return counter[stage.stage_index] == self._schedule._n_microbatches

    def _backward(self, chunk: _Chunk, gradients: Gradients | None) -> None:
        stage, microbatch, full = chunk.stage, chunk.microbatch, chunk.kind == "B"

        def plain() -> None:
            if full:
                self._is_last(stage)
            stage.backward_one_chunk(
                microbatch,
                loss=self._schedule._maybe_get_loss(stage, microbatch),
                full_backward=full,
                last_backward=self._backwards[stage.stage_index] + 1
                == self._schedule._n_microbatches,
            )

        self._offer(chunk, gradients)
        with torch.enable_grad():
            self._perform(Action(f"{stage.stage_index}{chunk.kind}{microbatch}"), plain)
        self._collect(chunk)

    def _unpack(self, chunk: _Chunk, arrived: Sequence[torch.Tensor | None]) -> Gradients:
        """From the gradients of what a stage has sent to those of its outputs, such as DTensors."""
        if chunk.stage.is_last:
            return (arrived[0],)
        outputs = self.leaves(chunk.stage.fwd_cache[chunk.microbatch][0])
        sent, _ = self._schedule.executor._runners[chunk.stage.stage_index].boundary.pack(outputs)
        pairs = zip(sent, arrived, strict=True)
        live: list[Any] = [(a, b) for a, b in pairs if _needs_gradient(a) and b is not None]
        if not live:
            return (None,) * len(outputs)
        roots, seeds = zip(*live, strict=True)
        leaves = list(filter(_needs_gradient, outputs))
        found = iter(torch.autograd.grad(roots, leaves, seeds, allow_unused=True))
        return tuple(next(found) if _needs_gradient(each) else None for each in outputs)

    def _chunk_of(self, event: HookEvent) -> _Chunk | None:
        action = event.action
        if action is None or action.kind not in ("B", "I", "W") or action.microbatch is None:
            return None
        return self._chunks.get((action.stage, action.microbatch))

    def _before(self, event: HookEvent) -> None:
        if (chunk := self._chunk_of(event)) is None or chunk.kind:
            return
        assert event.action is not None
        chunk.kind = event.action.kind
        if self._paired is not None:
            self._offer(chunk, self._unpack(chunk, event.tensors))
            self._perform(self._paired, tuple)
            self._paired = None
            self._collect(chunk)

    def _after(self, event: HookEvent) -> None:
        if (chunk := self._chunk_of(event)) is None:
            return
        assert event.action is not None
        stage, microbatch, kind = chunk.stage, chunk.microbatch, event.action.kind
        # With no input to reach, the node runs in W. With no gradient, it never does.
        if not chunk.has_run and (kind != "I" or any(chunk.wanted)):
            self._backward(chunk, None)
        if any(each is not None for each in chunk.gradients or ()):
            raise NotImplementedError(
                f"{event.action} gave its inputs a gradient though its outputs got none, and the "
                "executor cannot send that back"
            )
        if kind == "W":
            weights = functools.partial(stage.backward_weight_one_chunk, microbatch)
            self._perform(event.action, lambda: weights(last_backward=self._is_last(stage)))
        if kind != "I":
            del self._chunks[stage.stage_index, microbatch]


def honouring(
    schedule: "_PipelineSchedule", call: Call, targets: Lists, losses: Lists
) -> contextlib.AbstractContextManager[object]:
    """Sends the executor's calls through the overrides. With none, it makes them directly."""
    is_traced = any(stage._is_traced for stage in schedule._stages)
    if not (is_traced or schedule._functions or call.overrides or any(call.of_stages)):
        return contextlib.nullcontext()
    executor, driven = schedule.executor, []
    with contextlib.ExitStack() as stack:
        stack.callback(executor.call_directly)
        for stage, overrides in zip(schedule._stages, call.of_stages, strict=True):
            runner = executor._runners[stage.stage_index]
            if schedule._functions or overrides & stage._OF_CHUNKS:
                executor.check_drivable(stage, sorted(overrides & stage._OF_CHUNKS))
                driven.append(stage)
            elif is_traced or "forward_maybe_with_nosync" in overrides:
                runner.call_module = stage.forward_maybe_with_nosync
            if stage.is_last and "_compute_loss" in call.overrides:
                executor.check_loss_is_unknown("_compute_loss")
                runner.call_loss = lambda out, y, /, **k: schedule._compute_loss(out, y, k)
        if driven:
            batches = [*call.batches, *call.batches[-1:] * schedule._n_microbatches]
            del batches[schedule._n_microbatches :]
            context = types.SimpleNamespace(
                schedule_ref=schedule,
                arg_mbs=[each.args for each in batches],
                kwarg_mbs=[each.kwargs for each in batches],
                target_mbs=targets,
                losses=losses,
            )
            schedule.backward_counter.clear()
            stack.callback(schedule._losses.clear)
            stack.callback(setattr, call, "driver", None)
            call.driver = Driver(schedule, driven, context, executor.anchor)
            stack.enter_context(call.driver.driving())
        return stack.pop_all()
