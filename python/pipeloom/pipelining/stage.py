"""PipelineStage, with the arguments of PyTorch's."""

import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.pipelining import stage as theirs
from torch.distributed.pipelining._backward import stage_backward

from pipeloom.executor import Stage
from pipeloom.executor.boundary import GetMesh
from pipeloom.executor.tied import Tied
from pipeloom.pipelining._graphs import Wiring
from pipeloom.pipelining._overrides import Overridable, hand_out, refuse, replaced_in

if TYPE_CHECKING:
    from pipeloom.pipelining._driver import Driver

__all__ = ["PipelineStage", "build_stage"]

Gradients = tuple[torch.Tensor | None, ...]
Examples = torch.Tensor | Sequence[torch.Tensor | None] | None


def _as_tuple(name: str, examples: Examples) -> tuple[torch.Tensor | None, ...] | None:
    if examples is None:
        return None
    items = tuple(examples) if isinstance(examples, Sequence) else (examples,)
    if not all(item is None or isinstance(item, torch.Tensor) for item in items):
        raise TypeError(f"{name} must be a tensor or a tuple of tensors")
    return items


def _outputs(output: Any) -> tuple[Any, ...]:
    return tuple(output) if type(output) in (tuple, list) else (output,)


def _refuse_messages(name: str) -> NoReturn:
    raise NotImplementedError(
        f"pipeloom.pipelining does not support {name}: its executor sends every message itself, "
        "so give the order of actions as `pipeline_order` in place of a loop of your own"
    )


class PipelineStage(Overridable):
    """One stage of a model that was split by hand.

    Shapes are learnt as tensors pass, with no trial run. Examples are optional: they are checked
    against the first microbatch, and the meshes of those that are DTensors are remembered.

    `tied`, `routes` and `recompute` are pipeloom's own; see `pipeloom.Stage`. They and
    `dw_builder` are read when a schedule's executor starts, and a later change is refused.

    The executor runs the module by itself. The methods for one chunk are called only on a stage
    that overrides one of them, or under a schedule with custom functions.
    """

    _counterpart: ClassVar[type] = theirs.PipelineStage
    _is_traced = False
    # The executor's calls go through these on a stage that overrides any of them.
    _OF_CHUNKS = frozenset(
        {
            "forward_one_chunk",
            "backward_one_chunk",
            "backward_weight_one_chunk",
            "backward_maybe_with_nosync",
            "_retrieve_recv_activations",
            "_retrieve_recv_grads",
        }
    )
    _honoured = _OF_CHUNKS | {"forward_maybe_with_nosync", "clear_runtime_states"}
    _without_effect = frozenset(
        {
            "_compute_outputs",
            "_compute_input_grads",
            "_shape_inference",
            "_pre_metadata_inference_backup",
            "_post_metadata_inference_cleanup",
        }
    )

    def __init__(
        self,
        submodule: torch.nn.Module,
        stage_index: int,
        num_stages: int,
        device: torch.device | str | int,
        input_args: Examples = None,
        output_args: Examples = None,
        output_grads: Examples = None,
        input_grads: Examples = None,
        group: dist.ProcessGroup | None = None,
        dw_builder: Callable[[], Callable[..., None]] | None = None,
        get_mesh: GetMesh | None = None,
        *,
        tied: Tied | None = None,
        routes: Mapping[int, Sequence[int]] | None = None,
        recompute: bool = False,
    ) -> None:
        if not 0 <= stage_index < num_stages:
            raise ValueError(f"stage {stage_index} is not one of {num_stages} stages")
        self.submod = submodule
        self.stage_index = stage_index
        self.num_stages = num_stages
        self.device = device
        self.group = group
        self.dw_builder = dw_builder
        self.tied = dict(tied or {})
        self.routes = dict(routes or {})
        self.recompute = recompute
        self._has_backward = False
        self.group_rank = dist.get_rank(group)
        self.group_size = dist.get_world_size(group)
        if self.group_rank < 0:
            raise ValueError("this rank is not a member of the stage's group")
        if self.group_size > num_stages:
            raise RuntimeError(f"{num_stages} stages are too few for {self.group_size} ranks")
        self.stage_index_to_group_rank = {i: i % self.group_size for i in range(num_stages)}
        # What follows has PyTorch's names and forms, since overrides read and write it.
        self._mesh_cache = types.SimpleNamespace(_get_mesh_cb=get_mesh)
        # The shape, dtype and requires_grad of what the latest chunk took and gave.
        self._stage_meta = types.SimpleNamespace(inputs=None, outputs=None)
        self.output_chunks: list[Any] = []
        # By microbatch: the outputs and the inputs, and then the inputs' gradients.
        self.fwd_cache: dict[int, tuple[tuple[Any, ...], list[Any]]] = {}
        self.bwd_cache: dict[int, Gradients] = {}
        self._received: dict[int, tuple[Any, ...]] = {}
        self._received_gradients: dict[int, Gradients] = {}
        # Set during a step whose calls go through the methods for one chunk.
        self._driver: Driver | None = None
        given = {
            "input_args": input_args,
            "output_args": output_args,
            "output_grads": output_grads,
            "input_grads": input_grads,
        }
        self._examples = {
            name: items for name in given if (items := _as_tuple(name, given[name])) is not None
        }
        for side in ("input", "output"):
            if f"{side}_args" in self._examples:
                self._check_examples(f"{side}_grads", self._examples[f"{side}_args"])

    @property
    def has_backward(self) -> bool:
        """Whether the present step trains. The schedule sets it."""
        return self._has_backward

    @has_backward.setter
    def has_backward(self, has_backward: bool) -> None:
        self._has_backward = has_backward

    @property
    def is_first(self) -> bool:
        return self.stage_index == 0

    @property
    def is_last(self) -> bool:
        return self.stage_index == self.num_stages - 1

    def clear_runtime_states(self) -> None:
        """Called at the start of each step."""
        self._forget()

    def forward_maybe_with_nosync(self, *args: Any, **kwargs: Any) -> Any:
        """The executor has already put off the reductions of DDP and FSDP2."""
        return self.submod(*args, **kwargs)

    def forward_one_chunk(
        self,
        fwd_chunk_id: int,
        args: tuple[Any, ...],
        kwargs: dict[str, Any] | None = None,
        save_forward_output: bool = True,
    ) -> Any:
        """What it leaves in `fwd_cache` goes to the next stage."""
        self._driven("forward_one_chunk").admit("forward_one_chunk", self, fwd_chunk_id)
        received = () if self.is_first else self._retrieve_recv_activations(fwd_chunk_id)
        inputs = args if self.is_first else received
        output = self.forward_maybe_with_nosync(*inputs, **(kwargs or {}))
        if save_forward_output and self.is_last:
            self.output_chunks.append(output)
        self.fwd_cache[fwd_chunk_id] = _outputs(output), list(received)
        return output

    def backward_maybe_with_nosync(
        self, backward_type: str, bwd_kwargs: dict[str, Any], last_backward: bool = False
    ) -> tuple[Gradients, None]:
        if backward_type != "full":
            raise NotImplementedError(
                f'backward_maybe_with_nosync runs only a "full" backward, not {backward_type!r}'
            )
        names = "stage_output", "output_grads", "input_values"
        return stage_backward(*(bwd_kwargs[name] for name in names)), None

    def backward_one_chunk(
        self,
        bwd_chunk_id: int,
        loss: torch.Tensor | None = None,
        full_backward: bool = True,
        last_backward: bool = False,
    ) -> None:
        """What it leaves in `bwd_cache` goes back. Only `dw_builder`'s work can wait for W."""
        self._driven("backward_one_chunk").admit("backward_one_chunk", self, bwd_chunk_id)
        outputs, inputs = self.fwd_cache.pop(bwd_chunk_id)
        roots: dict[str, Any] = {"stage_output": loss, "output_grads": None}
        if not self.is_last:
            pairs = zip(outputs, self._retrieve_recv_grads(bwd_chunk_id), strict=True)
            live = [pair for pair in pairs if pair[1] is not None]
            roots["stage_output"] = tuple(output for output, _ in live)
            roots["output_grads"] = tuple(gradient for _, gradient in live)
        elif loss is None:
            raise ValueError(f"backward_one_chunk of stage {self.stage_index} needs the loss")
        gradients, _ = self.backward_maybe_with_nosync(
            "full", roots | {"input_values": inputs}, last_backward=last_backward
        )
        self.bwd_cache[bwd_chunk_id] = tuple(gradients[: len(self._received[bwd_chunk_id])])
        if full_backward and self.dw_builder is not None:
            self.dw_builder()()

    def backward_weight_one_chunk(self, bwd_chunk_id: int, last_backward: bool = False) -> None:
        name = "backward_weight_one_chunk"
        self._driven(name).admit(name, self, bwd_chunk_id)
        if self.dw_builder is not None:
            self.dw_builder()()

    def set_local_fwd_input(self, prev_stage_outputs: Any, mb_index: int) -> None:
        """Takes the place of what the executor hands over."""
        driver = self._driven("set_local_fwd_input")
        self._received[mb_index] = driver.leaves(_outputs(prev_stage_outputs))

    def get_local_bwd_output(self, mb_index: int) -> Gradients:
        self._driven("get_local_bwd_output")
        return self.bwd_cache[mb_index]

    def set_local_bwd_input(self, next_stage_bwd_outputs: Gradients, mb_index: int) -> None:
        """Takes the place of what the executor hands over."""
        self._driven("set_local_bwd_input")
        self._received_gradients[mb_index] = tuple(next_stage_bwd_outputs)

    def scale_grads(self, grad_scale_factor: int) -> None:
        """Divides the module's gradients."""
        if grad_scale_factor == 1:
            return
        if self._driver is not None:
            raise NotImplementedError(
                "scale_grads cannot be called inside a step, which divides the gradients itself"
            )
        for weight in self.submod.parameters():
            if weight.grad is not None:
                weight.grad.div_(grad_scale_factor)

    def perform_reduce_grad(self, grad_scale_factor: int) -> NoReturn:
        raise NotImplementedError(
            "pipeloom.pipelining does not support perform_reduce_grad: a step reduces the "
            "gradients itself, unless it is given finalize_gradients=False"
        )

    def get_fwd_recv_ops(self, fwd_chunk_id: int) -> NoReturn:
        _refuse_messages("get_fwd_recv_ops")

    def get_fwd_send_ops(self, fwd_chunk_id: int) -> NoReturn:
        _refuse_messages("get_fwd_send_ops")

    def get_bwd_recv_ops(self, bwd_chunk_id: int) -> NoReturn:
        _refuse_messages("get_bwd_recv_ops")

    def get_bwd_send_ops(self, bwd_chunk_id: int) -> NoReturn:
        _refuse_messages("get_bwd_send_ops")

    def _retrieve_recv_activations(self, fwd_chunk_id: int) -> tuple[Any, ...]:
        return self._received[fwd_chunk_id]

    def _retrieve_recv_grads(self, bwd_chunk_id: int) -> Gradients:
        return self._received_gradients[bwd_chunk_id]

    @property
    def _forward_chunk_states(self) -> dict[int, Any]:
        """With the next method, how torchtitan 0.4 fills `fwd_cache`."""
        return self.fwd_cache

    def _make_forward_chunk_state(self, outputs: tuple[Any, ...], inputs: list[Any]) -> Any:
        return outputs, inputs

    def _driven(self, name: str) -> "Driver":
        if self._driver is None:
            raise NotImplementedError(
                f"{name} of stage {self.stage_index} works only inside a step, from an override of "
                "that stage's methods or from a custom function; a loop of your own cannot call it"
            )
        return self._driver

    def _forget(self) -> None:
        self.output_chunks = []
        for cache in self.fwd_cache, self.bwd_cache, self._received, self._received_gradients:
            cache.clear()

    def _skips(self) -> set[tuple[int, int]]:
        """The whole pipeline's skip connections, if this stage knows them."""
        return set()

    def _input_examples(self) -> Sequence[torch.Tensor | None] | None:
        return self._examples.get("input_args")

    def _as_stage(self) -> Stage:
        return Stage(
            self.submod,
            tied=dict(self.tied),
            routes=self.routes,
            recompute=self.recompute,
            get_mesh=self._mesh_cache._get_mesh_cb,
        )

    def _settings(self) -> dict[str, object]:
        """What an executor reads only once, in a form to compare."""
        return {
            "tied": {k: v if isinstance(v, str) else id(v) for k, v in self.tied.items()},
            "routes": {stage: list(outputs) for stage, outputs in self.routes.items()},
            "recompute": self.recompute,
            "dw_builder": self.dw_builder,
            "get_mesh": self._mesh_cache._get_mesh_cb,
            "stage_index": self.stage_index,
            "num_stages": self.num_stages,
            "device": self.device,
            "group": self.group,
            "group_rank": self.group_rank,
            "group_size": self.group_size,
            "stage_index_to_group_rank": dict(self.stage_index_to_group_rank),
        }

    def _check_examples(self, name: str, actual: Sequence[torch.Tensor | None]) -> None:
        """A gradient's example is held against the tensor whose gradient it is."""
        examples = self._examples.get(name)
        if examples is None:
            return
        if len(examples) != len(actual):
            raise ValueError(
                f"{name} of stage {self.stage_index} has {len(examples)} tensors, "
                f"and should have {len(actual)}"
            )
        for position, (example, tensor) in enumerate(zip(examples, actual, strict=True)):
            if example is None or tensor is None:
                continue
            if (example.shape, example.dtype) != (tensor.shape, tensor.dtype):
                raise ValueError(
                    f"{name}[{position}] of stage {self.stage_index} is {example.dtype} "
                    f"{list(example.shape)}, and should be {tensor.dtype} {list(tensor.shape)}"
                )

    def _check_first_microbatch(
        self, inputs: Sequence[torch.Tensor | None], outputs: Sequence[torch.Tensor | None]
    ) -> None:
        for side, actual in (("input", inputs), ("output", outputs)):
            self._check_examples(f"{side}_args", actual)
            self._check_examples(f"{side}_grads", actual)
        self._examples = {}


_PipelineStageBase = PipelineStage


class _PipelineStage(PipelineStage):
    """One stage of a model that PyTorch's tracer has split. Its routes follow from the graph."""

    _counterpart = theirs._PipelineStage
    _is_traced = True

    def __init__(
        self,
        stage_module: torch.nn.Module,
        stage_index: int,
        pipe_info: Any,
        device: torch.device | str | int,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__(stage_module, stage_index, pipe_info.num_stages, device, group=group)
        self.pipe_info = pipe_info
        self._wiring = Wiring(pipe_info.graph, stage_index)
        self.routes = dict(self._wiring.routes)
        if not any(weight.is_meta for weight in stage_module.parameters()):
            stage_module.to(device)

    def forward_maybe_with_nosync(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._wiring.arrange(args, kwargs)
        return self.submod(*args, **kwargs)

    def _skips(self) -> set[tuple[int, int]]:
        return self._wiring.skips

    def _input_examples(self) -> Sequence[torch.Tensor | None] | None:
        return self._wiring.examples(self.submod)


class _Adopted(_PipelineStage):
    """Stands for a stage of PyTorch's own class, which is what `Pipe.build_stage` gives.

    The trainer holds the other object, so that one's attributes count.
    """

    _SHARED = (
        "submod",
        "dw_builder",
        "tied",
        "recompute",
        "device",
        "group",
        "stage_index_to_group_rank",
    )

    def __init__(self, original: theirs._PipelineStage) -> None:
        given = original.submod, original.stage_index, original.pipe_info
        super().__init__(*given, original.device, original.group)
        self._original = original
        self._followed: dict[str, object] = {}

    def _follow(self) -> None:
        for name in vars(self._original).keys() & self._SHARED:
            value = getattr(self._original, name)
            if value is not self._followed.get(name, self):
                self._followed[name] = value
                setattr(self, name, value)

    def _overrides(self, owner: str) -> set[str]:
        remedy = "make the stage with pipeloom.pipelining.build_stage, whose methods it can call"
        refuse(owner, replaced_in(self._original), remedy)
        return super()._overrides(owner)


def _adopt(stage: object, schedule: str) -> PipelineStage:
    """The stage as it now stands, for the schedule of that name."""
    if type(stage) is PipelineStage:
        return stage
    if isinstance(stage, theirs._PipelineStage):
        stage = _Adopted(stage)
    if not isinstance(stage, PipelineStage):
        raise TypeError(
            f"{schedule} takes stages of pipeloom.pipelining.PipelineStage, "
            f"not of {type(stage).__module__}.{type(stage).__name__}"
        )
    if isinstance(stage, _Adopted):
        stage._follow()
    return stage


def build_stage(
    stage_module: torch.nn.Module,
    stage_index: int,
    pipe_info: Any,
    device: torch.device | str | int,
    group: dist.ProcessGroup | None = None,
) -> _PipelineStage:
    """Takes `pipe.get_stage_module(stage_index)` and `pipe.info()`."""
    return _PipelineStage(stage_module, stage_index, pipe_info, device, group)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        return hand_out(theirs, __name__, name)
