"""Runs a stage for the executor's trial of its rows, and takes back what that does."""

import abc
import contextlib
import copy
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from pipeloom.executor import generators
from pipeloom.executor._native import extension
from pipeloom.executor.batch import Tensors, flatten, with_tensors
from pipeloom.executor.closures import reachable
from pipeloom.executor.replay import leaving_no_trace
from pipeloom.executor.silence import silence
from pipeloom.executor.stage import Runner
from pipeloom.executor.surroundings import Surroundings

# By the name of what has kept them for the backward.
Numbers = dict[str, list[float]]
Counts = dict[tuple[torch.nn.Module, str], float]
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


class KeptNumbers(torch.overrides.TorchFunctionMode):
    """Finds those with which a forward's hooks and custom functions will compute a backward."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers: Numbers = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.register_hook:
            self._take("a tensor's hook", args[1:])
        return function(*args, **(kwargs or {}))

    def _take(self, name: str, holder: object) -> None:
        if found := reachable(holder, float):
            self.numbers.setdefault(name, []).extend(found)

    def take_graph(self, outputs: Iterable[torch.Tensor | None]) -> None:
        """A loss has its own checks."""
        pending: list[Any] = [each.grad_fn for each in outputs if each is not None and each.dim()]
        seen = {None}
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += (each for each, _ in node.next_functions)
                self._take(node.name(), getattr(node, "__dict__", None))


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


def _numbers_of(modules: Iterable[torch.nn.Module]) -> Counts:
    named = ((module, *entry) for module in modules for entry in vars(module).items())
    return {(module, name): each for module, name, each in named if type(each) in (int, float)}


class Understudy(abc.ABC):
    """See understudy.h."""

    def __init__(self, modules: Sequence[torch.nn.Module] = (), draws: bool = False) -> None:
        """`draws` says that it is known to, from the generator of Python or NumPy."""
        self._modules, self._draws = modules, draws
        # The attributes whose containers a forward adds to.
        self._logs: Sequence[tuple[torch.nn.Module, str]] = ()
        self._counts: Counts = {}

    @abc.abstractmethod
    def _forward(self, inputs: Tensors, microbatch: int, kept: KeptNumbers) -> Tensors: ...

    def run(
        self, inputs: Tensors, microbatch: int, is_second: bool
    ) -> tuple[Tensors, Numbers, bool, str] | None:
        earlier, states = _numbers_of(self._modules), generators.states()
        dropping = torch.autograd.graph.saved_tensors_hooks(lambda _: None, _refuse_backward)
        undoing = leaving_no_trace(self._modules)
        with _one_at_a_time, undoing, on_other_rows(), uncompiled(), silence(), dropping:
            for module, name in self._logs:
                setattr(module, name, copy.copy(getattr(module, name)))
            for (module, name), count in self._counts.items() if is_second else ():
                setattr(module, name, count)
            with KeptNumbers() as kept:
                outputs = self._forward(inputs, microbatch, kept)
            now = _numbers_of(self._modules)
            moved = {key: each for key, each in now.items() if earlier.get(key, each) != each}
            self._counts = moved | self._counts
            names = ", ".join(sorted({f"{type(m).__name__}.{name}" for m, name in self._counts}))
            draws = self._draws or bool(generators.moved_since(states))
            return outputs, kept.numbers, draws, names
        return None


class StageUnderstudy(Understudy):
    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self._runner = runner
        self._before: Surroundings | None = None
        # Of the generators that the real forward has drawn from, as it found them.
        self._states: dict[generators.Generator, Any] = {}

    def _function(self) -> Callable[..., Any]:
        module = self._runner.call_module
        return module.module if isinstance(module, DistributedDataParallel) else module

    def _surroundings(self, microbatch: int) -> Surroundings:
        batch = self._runner.call.batches[microbatch]
        return Surroundings(self._function(), batch.args, batch.kwargs)

    def prepare(self, microbatch: int) -> None:
        if not self._runner.wrappers.sharded:
            self._before, self._states = self._surroundings(microbatch), generators.states()

    def is_repeatable(self) -> bool:
        before, self._before = self._before, None
        if before is None or (logs := before.changes()) is None:
            return False
        self._modules, self._logs = before.modules, logs
        self._states = generators.moved_since(self._states)
        return True

    def _forward(self, inputs: Tensors, microbatch: int, kept: KeptNumbers) -> Tensors:
        runner = self._runner
        args = runner.call.rebuild_args[microbatch](inputs) if runner.index == 0 else inputs
        kwargs = with_tensors(runner.call.batches[microbatch].kwargs, extension.batch()[1])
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
            result = super().run(inputs, microbatch, is_second)
        # What another thread has written must stay.
        if others == generators.work_of_other_threads():
            before.put_back()
        return result
