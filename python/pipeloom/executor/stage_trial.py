"""Decides whether a stage can be tried unnoticed, and runs it for that."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from pipeloom.executor import generators
from pipeloom.executor._native import extension
from pipeloom.executor.batch import Tensors, flatten, with_tensors
from pipeloom.executor.counts import Counts
from pipeloom.executor.kept_numbers import KeptNumbers, Numbers
from pipeloom.executor.outward import count_writes, staying_inside
from pipeloom.executor.stage import Runner
from pipeloom.executor.stand_ins import StandIns
from pipeloom.executor.surroundings import Surroundings
from pipeloom.executor.trial import Understudy

_MOST_KEPT = 4096


def _write_back(tensor: torch.Tensor, values: torch.Tensor, version: int) -> None:
    if tensor._version != version and tensor.shape == values.shape:
        tensor.data.copy_(values)


class StageUnderstudy(Understudy):
    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self._runner = runner
        self._stand_ins = StandIns(runner.wrappers.states)
        self._before: tuple[Surroundings, Counts, object, object] | None = None
        self._has_run = False
        # Of the generators that the real forward has drawn from, as it found them.
        self._states: dict[generators.Generator, Any] = {}

    def _function(self) -> Callable[..., Any]:
        module = self._runner.call_module
        return module.module if isinstance(module, DistributedDataParallel) else module

    def _surroundings(self, microbatch: int) -> Surroundings:
        batch = self._runner.call.batches[microbatch]
        return Surroundings(
            (self._function(), batch.args, batch.kwargs), self._stand_ins.changed_by_fsdp()
        )

    def prepare(self, microbatch: int) -> None:
        if self._stand_ins.states is not self._runner.wrappers.states:
            self._stand_ins = StandIns(self._runner.wrappers.states)
        if not self._stand_ins.are_possible():
            return
        before, self._states = self._surroundings(microbatch), generators.states()
        others = generators.work_of_other_threads()
        self._before = before, Counts(before.holders()), others, count_writes()

    def is_repeatable(self) -> bool:
        if self._before is None:
            return False
        (before, counts, others, writes), self._before = self._before, None
        has_written = count_writes() != writes
        # A loader's thread may have moved them, or a rank that is one.
        is_main = threading.current_thread() is threading.main_thread()
        is_alone = is_main and others == generators.work_of_other_threads()
        moved = counts.moved() if is_alone else Counts(())
        now = moved.now()
        moved.put_back()
        # What a first forward sets up, only a second shows the use of.
        is_unchanged = before.is_unchanged(may_set=self._has_run)
        now.put_back()
        self._has_run, self._holders = True, moved.holders()
        if has_written or not is_unchanged:
            return False
        self._modules = before.of_kind(torch.nn.Module)
        self._states = generators.moved_since(self._states)
        return True

    def _forward(self, inputs: Tensors, microbatch: int, kept: KeptNumbers) -> Tensors:
        runner = self._runner
        args = runner.call.rebuild_args[microbatch](inputs) if runner.index == 0 else inputs
        kwargs = with_tensors(runner.call.batches[microbatch].kwargs, extension.batch()[1])
        with self._stand_ins.in_place(self._modules), staying_inside():
            output = self._function()(*args, **kwargs)
        outputs = flatten(output)[0] if runner.is_last else runner.boundary.pack(output)[0]
        kept.take_graph(outputs)
        return outputs

    def run(
        self, inputs: Tensors, microbatch: int, is_second: bool
    ) -> tuple[Tensors, Numbers, bool, str] | None:
        others, before = generators.work_of_other_threads(), self._surroundings(microbatch)
        with contextlib.ExitStack() as stack:
            for generator, state in self._states.items():
                stack.callback(generator.set, generator.get())
                generator.set(state)
            for own in before.of_kind(torch.Generator):
                stack.callback(own.set_state, own.get_state())
            # An accumulator may be written to only now and then.
            for tensor in before.of_kind(torch.Tensor):
                is_small = type(tensor) is torch.Tensor and tensor.numel() <= _MOST_KEPT
                if is_small and not tensor.is_inference():
                    stack.callback(_write_back, tensor, tensor.detach().clone(), tensor._version)
            result = super().run(inputs, microbatch, is_second)
        # What another thread has written must stay.
        if others == generators.work_of_other_threads():
            before.put_back()
        return result
