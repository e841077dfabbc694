"""Runs a forward for the executor's trial of its rows, and takes back what that does."""

import abc
import contextlib
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence

import torch

from pipeloom.executor import generators
from pipeloom.executor._native import extension
from pipeloom.executor.batch import Tensors
from pipeloom.executor.counters import Counters, Outcome
from pipeloom.executor.counts import Counts
from pipeloom.executor.in_range import InRange
from pipeloom.executor.kept_numbers import KeptNumbers, Numbers
from pipeloom.executor.replay import leaving_no_trace
from pipeloom.executor.silence import silence

# The compiler's stance and the standard streams are the whole process's.
one_at_a_time = threading.RLock()


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Dynamo would hide the operators, or trace what watches them. It is slow to import."""
    if "torch._dynamo" not in sys.modules:
        yield
        return
    with one_at_a_time, torch.compiler.set_stance("force_eager"):
        yield


def uncompiled_if_widened() -> contextlib.AbstractContextManager[None]:
    """A loss's trials in float32 would use up its recompilations. Threads must not take turns."""
    is_alone = extension.is_widened() and threading.current_thread() is threading.main_thread()
    return uncompiled() if is_alone else contextlib.nullcontext()


def _refuse_backward(_: object) -> torch.Tensor:
    raise RuntimeError("a forward that is only tried has no backward")


@contextlib.contextmanager
def on_other_rows() -> Iterator[None]:
    """What takes no other number of rows has no whole batch to differ from."""
    try:
        yield
    except torch.OutOfMemoryError:
        warnings.warn(
            "there is no memory to try a forward on two microbatches at once, so only its "
            "operators show whether its rows act on each other",
            stacklevel=1,
        )
    except Exception:
        return


@contextlib.contextmanager
def unnoticed(
    modules: Sequence[torch.nn.Module], holders: Sequence[object]
) -> Iterator[KeptNumbers]:
    """For a call that is only tried. `holders` are other objects whose numbers it moves on."""
    earlier, kept = Counts([*modules, *holders]), KeptNumbers()
    dropping = torch.autograd.graph.saved_tensors_hooks(kept.take_saved, _refuse_backward)
    with one_at_a_time, leaving_no_trace(modules), uncompiled(), silence(), dropping:
        try:
            yield kept
        finally:
            earlier.moved().put_back()


class Understudy(abc.ABC):
    """See understudy.h."""

    def __init__(self, modules: Sequence[torch.nn.Module] = (), draws: bool = False) -> None:
        """`draws` says that it is known to, from the generator of Python or NumPy."""
        self._modules, self._draws = modules, draws
        self._holders: Sequence[object] = ()

    @abc.abstractmethod
    def _forward(self, inputs: Tensors, microbatch: int, kept: KeptNumbers) -> Tensors: ...

    def run(
        self, inputs: Tensors, microbatch: int, is_second: bool
    ) -> tuple[Tensors, Numbers, bool, str] | None:
        states, outputs = generators.states(), None
        with on_other_rows(), unnoticed(self._modules, self._holders) as kept:
            counters = extension.unseen(lambda: Counters(self._modules, self._holders))
            with kept, InRange():
                outputs = self._forward(inputs, microbatch, kept)
            extension.unseen(counters.see_call)
        if outputs is None:
            return None
        draws = self._draws or bool(generators.moved_since(states))

        def repeat(calls: int) -> Outcome:
            copies = [None if each is None else each.clone() for each in inputs]
            with unnoticed(self._modules, self._holders) as own, generators.replaying(outputs):
                counters.leap(calls)
                with own, InRange():
                    again = self._forward(copies, microbatch, own)
            return Outcome(again, (own.nodes, own.numbers))

        names = extension.unseen(lambda: counters.that_matter(repeat)) if is_second else ""
        return outputs, kept.numbers, draws, names
