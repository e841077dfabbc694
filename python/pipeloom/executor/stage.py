"""A trainer's piece of the model, and the callbacks through which the executor runs it."""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from pipeloom.executor.batch import Batch, Rebuild, Tensors, flatten
from pipeloom.executor.boundary import Boundary, GetMesh, Labels, is_dtensor
from pipeloom.executor.tied import Tied, TiedWeights
from pipeloom.executor.wrappers import Wrappers


@dataclasses.dataclass(frozen=True)
class Stage:
    """A module, or any callable, with the settings that a bare one leaves at their defaults.

    It is called with the previous stage's outputs, then those of each skip connection, and the
    batch's keyword inputs.
    """

    module: Callable[..., Any]
    _: dataclasses.KW_ONLY
    # The weights to clip and to average over replicas. The default is the module's.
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


class StageContext(NamedTuple):
    stage: int
    microbatch: int
    step: int
    training: bool
    recomputing: bool
    # On the last stage: the factor by which the backward multiplies this microbatch's loss.
    loss_weight: float


_running = threading.local()


def stage_context() -> StageContext:
    """Tells the stage or the loss that calls it what it is being run for."""
    fields = getattr(_running, "fields", None)
    if fields is None:
        raise RuntimeError("stage_context() works only inside a stage's forward or a loss")
    return StageContext(*fields)


@dataclasses.dataclass
class Call:
    """One step's data. Only its tensors pass through C++."""

    step: int = 0
    training: bool = True
    batches: Sequence[Batch] = ()
    rebuild_args: Sequence[Rebuild] = ()
    returns_outputs: bool = False
    # By microbatch, where they are needed.
    rebuild_outputs: dict[int, Rebuild] = dataclasses.field(default_factory=dict)


class Runner:
    def __init__(self, index: int, stage: Stage, is_last: bool) -> None:
        self.index = index
        self.stage = stage
        self.is_last = is_last
        self.call = Call()
        self.boundary = Boundary(index, stage.get_mesh)
        # The last stage's output, from its forward until its loss.
        self._output: Any = None
        # Whether FSDP's reduction is waited for at the step's end, or at once.
        self.defers_reduction = True
        # Is shown the tensors that the next forward takes and gives.
        self.check_once: Callable[[Tensors, Tensors], None] | None = None
        self.use(stage.module)
        self.tied = TiedWeights(index, stage.tied, stage.module)

    def use(self, module: Callable[..., Any]) -> None:
        self.module = module
        self.wrappers = Wrappers(module)
        self.boundary.learn_meshes(self.parameters())

    def parameters(self) -> list[torch.Tensor]:
        if self.stage.parameters is not None:
            return list(self.stage.parameters)
        if not isinstance(self.module, torch.nn.Module):
            return []
        # An unsharded module shows temporary copies in place of its weights.
        self.wrappers.reshard()
        return list(self.module.parameters())

    def start_reduction(self) -> None:
        self.wrappers.start_reduction()
        if not self.defers_reduction:
            self.wrappers.finish_reduction()

    def finish_reduction(self) -> None:
        if self.defers_reduction:
            self.wrappers.finish_reduction()

    def end_call(self) -> None:
        self.call = Call()
        self._output = None

    def forward(
        self,
        inputs: Tensors,
        labels: Labels,
        microbatch: int,
        recomputing: bool,
        loss_weight: float,
    ) -> tuple[Tensors, Labels]:
        call = self.call
        if self.index == 0:
            args = call.rebuild_args[microbatch](inputs)
        else:
            args = self.boundary.unpack(inputs, labels)
        _running.fields = self.index, microbatch, call.step, call.training, recomputing, loss_weight
        try:
            output = self.module(*args, **call.batches[microbatch].kwargs)
        finally:
            _running.fields = None
        if self.check_once is not None:
            self.check_once(flatten(tuple(args))[0], flatten(output)[0])
            self.check_once = None
        if not self.is_last:
            return self.boundary.pack(output)
        tensors, rebuild = flatten(output)
        if call.returns_outputs or self.stage.recompute:
            call.rebuild_outputs[microbatch] = rebuild
        if self.stage.recompute:
            self._check_transparent(output)
        else:
            self._output = output
        return tensors, ()

    def _check_transparent(self, output: Any) -> None:
        """A tensor hidden in another object would tie the loss to the graph that is dropped."""
        for leaf in pytree.tree_leaves(output):
            if not isinstance(leaf, torch.Tensor | int | float | str | None):
                raise TypeError(
                    f"stage {self.index} is recomputed, so its output may hold only tensors, "
                    f"numbers and strings, in tuples, lists and dicts; not a {type(leaf).__name__}"
                )

    def loss(
        self,
        loss_fn: Callable[..., torch.Tensor],
        plain: bool,
        outputs: Tensors,
        microbatch: int,
        loss_weight: float,
    ) -> torch.Tensor:
        call = self.call
        output, self._output = self._output, None
        if self.stage.recompute:
            output = call.rebuild_outputs[microbatch](outputs)
        batch = call.batches[microbatch]
        _running.fields = self.index, microbatch, call.step, call.training, False, loss_weight
        try:
            loss: object = loss_fn(output, batch.target, **batch.loss_kwargs)
        finally:
            _running.fields = None
        if not isinstance(loss, torch.Tensor):
            raise TypeError(f"the loss function must return a tensor, not a {type(loss).__name__}")
        return loss.full_tensor() if plain and is_dtensor(loss) else loss
