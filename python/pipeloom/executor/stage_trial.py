"""Decides whether a stage can be tried unnoticed, and runs it for that."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch.nn import SyncBatchNorm
from torch.nn.parallel import DistributedDataParallel

from pipeloom.executor import generators
from pipeloom.executor._native import extension
from pipeloom.executor.aftermath import Aftermath, restoring
from pipeloom.executor.batch import Tensors, flatten, with_tensors
from pipeloom.executor.kept_numbers import KeptNumbers, Numbers
from pipeloom.executor.outward import staying_inside
from pipeloom.executor.stage import Runner
from pipeloom.executor.stand_ins import StandIns
from pipeloom.executor.surroundings import Surroundings
from pipeloom.executor.trial import Understudy


class StageUnderstudy(Understudy):
    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self._runner = runner
        self._stand_ins = StandIns(runner.wrappers.states)
        self._aftermath: Aftermath | None = None
        self._containers: list[Any] = []
        self._has_run = self._has_collectives = False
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
        self._states = generators.states()
        self._aftermath = Aftermath(self._surroundings(microbatch))
        self._runner.around_once = self._aftermath.writes.excusing_prints()

    def is_repeatable(self, has_collectives: bool) -> bool:
        aftermath, self._aftermath = self._aftermath, None
        if aftermath is None:
            return False
        # What a first forward sets up, only a second shows the use of.
        may_set, self._has_run = self._has_run, True
        if not aftermath.is_undoable(may_set):
            return False
        # A trial would take it for rows that act on each other.
        if has_collectives and any(isinstance(each, SyncBatchNorm) for each in aftermath.modules):
            return False
        self._has_collectives, self._containers = has_collectives, aftermath.containers
        self._modules, self._holders = aftermath.modules, aftermath.holders
        self._states = generators.moved_since(self._states)
        return True

    def _forward(self, inputs: Tensors, microbatch: int, kept: KeptNumbers) -> Tensors:
        runner = self._runner
        args = runner.call.rebuild_args[microbatch](inputs) if runner.index == 0 else inputs
        kwargs = with_tensors(runner.call.batches[microbatch].kwargs, extension.batch()[1])
        with self._stand_ins.in_place(self._modules), staying_inside(self._has_collectives):
            output = self._function()(*args, **kwargs)
        outputs = flatten(output)[0] if runner.is_last else runner.boundary.pack(output)[0]
        kept.take_graph(outputs)
        return outputs

    def run(
        self, inputs: Tensors, microbatch: int, is_second: bool
    ) -> tuple[Tensors, Numbers, bool, str] | None:
        before = self._surroundings(microbatch)
        with restoring(before, self._containers), contextlib.ExitStack() as stack:
            for generator, state in self._states.items():
                stack.callback(generator.set, generator.get())
                generator.set(state)
            return super().run(inputs, microbatch, is_second)
