"""The checks of a loss function that need to see its Python."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from pipeloom.errors import ExecutorError
from pipeloom.executor import generators
from pipeloom.executor._native import extension
from pipeloom.executor.aftermath import Aftermath, restoring
from pipeloom.executor.collected_terms import refusing_absent_terms
from pipeloom.executor.context import muted
from pipeloom.executor.counters import Counters, Outcome
from pipeloom.executor.losses import LossFunction, refuse_pairs, take_loss
from pipeloom.executor.outward import staying_inside
from pipeloom.executor.surroundings import Surroundings
from pipeloom.executor.trial import unnoticed


class LossChecks:
    def __init__(
        self, loss_fn: LossFunction, stages: Sequence[nn.Module] | None, rows: bool
    ) -> None:
        """`stages` are the rank's, if terms from others are refused. `rows` is `check_rows`."""
        self._loss_fn, self._stages, self._rows = loss_fn, stages, rows
        self._calls = 0

    def call(self, function: LossFunction, /, *args: Any, **kwargs: Any) -> Any:
        """For a training step's own calls."""
        self._calls += 1
        if self._calls.bit_count() > 1:
            return function(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            # Ranks that are threads may share one model.
            if self._stages is not None and threading.current_thread() is threading.main_thread():
                stack.enter_context(refusing_absent_terms(self._loss_fn, self._stages))
            if self._rows:
                refuse_pairs(self._loss_fn, *args)
            # The first may set something up.
            if not (self._rows and self._calls == 2):
                return function(*args, **kwargs)
        return self._call_and_check_counters(function, args, kwargs)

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
                restoring(Surroundings([self._loss_fn], ())),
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
