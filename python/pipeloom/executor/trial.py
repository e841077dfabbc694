"""Runs a forward for the executor's trial of its rows, and takes back what that does."""

import abc
import contextlib
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence

import torch

from pipeloom.executor import generators
from pipeloom.executor.batch import Tensors
from pipeloom.executor.counts import Counts
from pipeloom.executor.in_range import InRange
from pipeloom.executor.kept_numbers import KeptNumbers, Numbers
from pipeloom.executor.replay import leaving_no_trace
from pipeloom.executor.silence import silence

# The compiler's stance and the standard streams are the whole process's.
_one_at_a_time = threading.RLock()


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Dynamo would hide the operators, or trace what watches them. It is slow to import."""
    if "torch._dynamo" not in sys.modules:
        yield
        return
    with _one_at_a_time, torch.compiler.set_stance("force_eager"):
        yield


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


class Understudy(abc.ABC):
    """See understudy.h."""

    def __init__(self, modules: Sequence[torch.nn.Module] = (), draws: bool = False) -> None:
        """`draws` says that it is known to, from the generator of Python or NumPy."""
        self._modules, self._draws = modules, draws
        # Other objects whose numbers a forward moves on.
        self._holders: Sequence[object] = ()
        # As the very first run has left them.
        self._counts: Counts | None = None

    @abc.abstractmethod
    def _forward(self, inputs: Tensors, microbatch: int, kept: KeptNumbers) -> Tensors: ...

    def run(
        self, inputs: Tensors, microbatch: int, is_second: bool
    ) -> tuple[Tensors, Numbers, bool, str] | None:
        earlier, states = Counts([*self._modules, *self._holders]), generators.states()
        kept = KeptNumbers()
        dropping = torch.autograd.graph.saved_tensors_hooks(kept.take_saved, _refuse_backward)
        undoing = leaving_no_trace(self._modules)
        with _one_at_a_time, undoing, on_other_rows(), uncompiled(), silence(), dropping:
            try:
                if is_second and self._counts is not None:
                    self._counts.put_back()
                with kept, InRange():
                    outputs = self._forward(inputs, microbatch, kept)
                self._counts = self._counts or earlier.moved().now()
            finally:
                earlier.moved().put_back()
            draws = self._draws or bool(generators.moved_since(states))
            return outputs, kept.numbers, draws, self._counts.names()
        return None
