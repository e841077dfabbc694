"""The checks of a loss function that need to see its Python."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from pipeloom.errors import ExecutorError
from pipeloom.executor import generators
from pipeloom.executor._native import extension
from pipeloom.executor.aftermath import Aftermath, restoring
from pipeloom.executor.collected_terms import refuse_loss_over_own_modules, refusing_absent_terms
from pipeloom.executor.context import muted
from pipeloom.executor.counters import Counters, Outcome
from pipeloom.executor.losses import LossFunction, refuse_pairs, take_loss
from pipeloom.executor.options import ExecutorOptions
from pipeloom.executor.outward import staying_inside
from pipeloom.executor.surroundings import Surroundings
from pipeloom.executor.trial import unnoticed
from pipeloom.executor.wrappers import Wrappers
from pipeloom.schedule import Schedule


class LossChecks:
    def __init__(self, loss_fn: LossFunction, schedule: Schedule, options: ExecutorOptions) -> None:
        self._loss_fn = loss_fn
        self._checks_terms = options.get("check_ties", True) and schedule.num_ranks > 1
        is_split = schedule.num_microbatches > 1 and options.get("check_rows", True)
        self._checks_rows = is_split and options.get("reduction") is None
        self._stages: list[nn.Module] | None = None
        self._calls, self._microbatches = 0, schedule.num_microbatches
        # It is shown each step's first loss, and the number of that call's first node.
        self.inspect: Callable[[torch.Tensor, int], None] | None = None

    def begin_step(self, stages: Iterable[nn.Module], has_last: bool) -> None:
        """`stages` are this rank's."""
        is_first, self._stages = self._stages is None, list(stages)
        if is_first and self._checks_terms and not has_last:
            refuse_loss_over_own_modules(self._loss_fn, self._stages)

    def call(self, function: LossFunction, /, *args: Any, **kwargs: Any) -> Any:
        """For training."""
        if self.inspect is None or self._calls % self._microbatches:
            return self._call(function, args, kwargs)
        first_node = torch.autograd._get_sequence_nr()
        result = self._call(function, args, kwargs)
        with muted():
            self.inspect(take_loss(result), first_node)
        return result

    def _call(self, function: LossFunction, args: Any, kwargs: Any) -> Any:
        """Checks the first call, the second, the fourth and so on."""
        self._calls += 1
        if self._calls.bit_count() > 1:
            return function(*args, **kwargs)
        if self._checks_rows:
            refuse_pairs(self._loss_fn, *args)
        # The first may set something up.
        if self._checks_rows and self._calls == 2 and not Wrappers(self._loss_fn):
            return self._call_and_check_counters(function, args, kwargs)
        # Ranks that are threads may share one model.
        if not self._checks_terms or threading.current_thread() is not threading.main_thread():
            return function(*args, **kwargs)
        with refusing_absent_terms(self._loss_fn, self._stages or ()):
            return function(*args, **kwargs)

    def _call_and_check_counters(self, function: LossFunction, args: Any, kwargs: Any) -> Any:
        before = Surroundings([self._loss_fn], ())
        aftermath = Aftermath(before)
        counters = extension.unseen(lambda: Counters(aftermath.modules, before.holders()))
        result = function(*args, **kwargs)
        if not aftermath.is_undoable(may_set=True):
            return result
        loss = pytree.tree_leaves(result)[:1]

        def repeat(calls: int) -> Outcome:
            with (
                restoring(Surroundings([self._loss_fn], ()), aftermath.containers),
                unnoticed(aftermath.modules, aftermath.holders),
                generators.replaying(each for each in loss if isinstance(each, torch.Tensor)),
                muted(recomputing=True),
                torch.no_grad(),
            ):
                copies, keywords = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
                counters.leap(calls)
                with staying_inside():
                    return Outcome([take_loss(self._loss_fn(*copies, **keywords))], None)

        extension.unseen(counters.see_call)
        if names := extension.unseen(lambda: counters.that_matter(repeat)):
            raise ExecutorError(
                f"the loss goes by {names}, now or after a warm-up, which moves on with each "
                "microbatch; use stage_context().step, or give `reduction`",
                "FAILED_PRECONDITION",
            )
        return result
