"""A trainer's piece of the model, and the callbacks through which the executor runs it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from pipeloom.executor._native import extension
from pipeloom.executor.batch import Batch, Rebuild, Tensors, flatten, with_tensors
from pipeloom.executor.boundary import Boundary, GetMesh, Labels, is_dtensor
from pipeloom.executor.closures import reachable
from pipeloom.executor.generators import Generators
from pipeloom.executor.keywords import kept_in, refuse_new_tensors
from pipeloom.executor.logs import unlogged
from pipeloom.executor.loss_checks import LossChecks
from pipeloom.executor.losses import LossFunction, take_loss
from pipeloom.executor.replay import Snapshot, frozen, leaving_no_trace
from pipeloom.executor.tied import Tied, TiedWeights
from pipeloom.executor.trial import uncompiled_if_widened
from pipeloom.executor.wrappers import Wrappers

# Sets the tensors of `loss_kwargs` apart from the keyword inputs.
FOR_LOSS = "loss_kwargs."


@dataclasses.dataclass(frozen=True)
class Stage:
    """A module, or any callable, with the settings that a bare one leaves at their defaults.

    It is called with the previous stage's outputs, then those of each skip connection, and the
    batch's keyword inputs.
    """

    module: Callable[..., Any]
    _: dataclasses.KW_ONLY
    # The weights that start from replica 0's. The default is the module's. Any other that a
    # backward reaches is clipped and averaged too.
    parameters: Sequence[torch.Tensor] | None = None
    # Copies of weights that other stages hold too, under a name that they all use. Each is a
    # tensor, or a parameter's name, which is looked up when the executor starts.
    tied: Tied = dataclasses.field(default_factory=dict)
    # For a stage that this one feeds, the positions of the outputs that go there.
    routes: Mapping[int, Sequence[int]] = dataclasses.field(default_factory=dict)
    # Keep only each forward's inputs, and repeat it for the backward.
    recompute: bool = False
    # Finds the mesh of a DTensor input, if none of the stage's weights is on it.
    get_mesh: GetMesh | None = None


_NOTHING = contextlib.nullcontext()


@dataclasses.dataclass
class Call:
    """One step's data. Only its tensors pass through C++."""

    training: bool = True
    batches: Sequence[Batch] = ()
    rebuild_args: Sequence[Rebuild] = ()
    returns_outputs: bool = False
    # Whether C++ has stand-ins for keyword inputs or targets that need a gradient.
    has_stand_ins: bool = False
    # By microbatch, where they are needed.
    rebuild_outputs: dict[int, Rebuild] = dataclasses.field(default_factory=dict)


class Runner:
    def __init__(
        self,
        index: int,
        stage: Stage,
        is_last: bool,
        loss_fn: LossFunction | None,
        generators: Generators,
    ) -> None:
        self._generators = generators
        self.index = index
        self.stage = stage
        self.is_last = is_last
        self.loss_fn = loss_fn if is_last else None
        self.call = Call()
        self.boundary = Boundary(index, stage.get_mesh)
        # The last stage's output, from its forward until its loss.
        self._output: Any = None
        self._rebuild_output: Rebuild = tuple
        # By microbatch, for a stage that is recomputed.
        self._snapshots: dict[int, Snapshot] = {}
        # Whether FSDP's reduction is waited for at the step's end, or at once.
        self.defers_reduction = True
        # Is shown the tensors that the next forward takes and gives.
        self.check_once: Callable[[Tensors, Tensors], None] | None = None
        # The next forward runs inside it.
        self.around_once: contextlib.AbstractContextManager[None] = _NOTHING
        self.loss_checks: LossChecks | None = None
        self.use(stage.module)
        self.tied = TiedWeights(index, stage.tied, stage.module)

    def use(self, module: Callable[..., Any]) -> None:
        self.module = module
        # What a forward and a loss call. pipeloom.pipelining puts a trainer's overrides here.
        self.call_module, self.call_loss = module, self.loss_fn
        self.wrappers = Wrappers(module, self.loss_fn)
        # The module itself, or those that a function may call.
        self.reachable = reachable(module, torch.nn.Module)
        self._submodules: list[torch.nn.Module] | None = None
        self.boundary.learn_meshes(self.parameters())

    def parameters(self) -> list[torch.Tensor]:
        # An unsharded module shows temporary copies in place of its weights.
        self.wrappers.reshard()
        if self.stage.parameters is not None:
            return list(self.stage.parameters)
        return list(self.module.parameters()) if isinstance(self.module, torch.nn.Module) else []

    def buffers(self) -> list[torch.Tensor]:
        found = {id(each): each for module in self.reachable for each in module.buffers()}
        return [
            each
            for each in found.values()
            if not (each.is_meta or torch.nn.parameter.is_lazy(each) or is_dtensor(each))
        ]

    def start_reduction(self) -> None:
        self.wrappers.start_reduction()
        if not self.defers_reduction:
            self.wrappers.finish_reduction()

    def finish_reduction(self) -> None:
        if self.defers_reduction:
            self.wrappers.finish_reduction()

    def end_call(self) -> None:
        self.call = Call()
        self._output = self._submodules = None
        self._snapshots.clear()

    def _call_module(self, args: Any, microbatch: int, recomputing: bool) -> Any:
        call = self.call
        kwargs = call.batches[microbatch].kwargs
        if call.has_stand_ins:
            kwargs = with_tensors(kwargs, extension.batch()[1])
        if recomputing:
            with self._snapshots.pop(microbatch).replayed():
                return self.call_module(*args, **kwargs)
        if not (call.training and self.stage.recompute):
            return self.call_module(*args, **kwargs)
        if self._submodules is None:
            below = (each for module in self.reachable for each in module.modules())
            self._submodules = [each for each in below if each._buffers or frozen(each)]
        snapshot = self._snapshots[microbatch] = Snapshot(self._submodules)
        output = self.call_module(*args, **kwargs)
        snapshot.keep_what_changed()
        return output

    def forward(
        self, inputs: Tensors, labels: Labels, microbatch: int, recomputing: bool
    ) -> tuple[Tensors, Labels]:
        call = self.call
        if self.index == 0:
            args = call.rebuild_args[microbatch](inputs)
        else:
            args = self.boundary.unpack(inputs, labels)
        before = kept_in(call.batches[microbatch].kwargs)
        around, self.around_once = self.around_once, _NOTHING
        with self._generators.watching(None if recomputing else self.index), around:
            output = self._call_module(args, microbatch, recomputing)
        if before:
            refuse_new_tensors(before, call.batches, microbatch, self.is_last)
        if self.check_once is not None:
            self.check_once(flatten(tuple(args))[0], flatten(output)[0])
            self.check_once = None
        if not self.is_last:
            return self.boundary.pack(output)
        tensors, rebuild = flatten(output)
        if not recomputing:
            if call.returns_outputs:
                call.rebuild_outputs[microbatch] = rebuild
            self._output = None if self.stage.recompute else output
            self._rebuild_output = rebuild
        return tensors, ()

    def loss(self, plain: bool, outputs: Tensors, microbatch: int, trial: bool) -> torch.Tensor:
        assert self.call_loss is not None
        output, self._output = self._output, None
        # A recomputed stage's loss gets the outputs without their graph, and a trial other rows.
        if output is None or trial:
            output = self._rebuild_output(outputs)
        batch = self.call.batches[microbatch]
        target, kwargs = batch.target, batch.loss_kwargs
        if self.call.has_stand_ins or trial:
            targets, side = extension.batch()
            old, rebuild = flatten(target)
            target, kwargs = rebuild(targets[: len(old)]), with_tensors(kwargs, side, FOR_LOSS)
        modules = reachable(self.loss_fn, torch.nn.Module) if trial else None
        state = leaving_no_trace(modules) if modules else contextlib.nullcontext()
        logs = unlogged(self.loss_fn) if trial else contextlib.nullcontext()
        call_loss = self.call_loss
        if self.loss_checks is not None and self.call.training and not trial:
            call_loss = functools.partial(self.loss_checks.call, call_loss)
        with self._generators.watching(self.index + 1), logs, state, uncompiled_if_widened():
            loss = take_loss(call_loss(output, target, **kwargs))
        return loss.full_tensor() if plain and is_dtensor(loss) else loss
