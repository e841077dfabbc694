"""PipelineStage, with the arguments of PyTorch's."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist

from pipeloom.executor import Stage
from pipeloom.executor.boundary import GetMesh
from pipeloom.executor.tied import Tied

Examples = torch.Tensor | Sequence[torch.Tensor | None] | None


def _as_tuple(name: str, examples: Examples) -> tuple[torch.Tensor | None, ...] | None:
    if examples is None:
        return None
    items = tuple(examples) if isinstance(examples, Sequence) else (examples,)
    if not all(item is None or isinstance(item, torch.Tensor) for item in items):
        raise TypeError(f"{name} must be a tensor or a tuple of tensors")
    return items


class PipelineStage:
    """One stage of a model that was split by hand.

    Shapes are learnt as tensors pass, with no trial run. Examples are optional: they are checked
    against the first microbatch, and the meshes of those that are DTensors are remembered.

    `tied`, `routes` and `recompute` are pipeloom's own; see `pipeloom.Stage`. They and
    `dw_builder` are read when a schedule's executor starts, and a later change is refused.
    """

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
        self.has_backward = False
        self.group_rank = dist.get_rank(group)
        self.group_size = dist.get_world_size(group)
        if self.group_rank < 0:
            raise ValueError("this rank is not a member of the stage's group")
        if self.group_size > num_stages:
            raise RuntimeError(f"{num_stages} stages are too few for {self.group_size} ranks")
        self.stage_index_to_group_rank = {i: i % self.group_size for i in range(num_stages)}
        self._get_mesh = get_mesh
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
    def is_first(self) -> bool:
        return self.stage_index == 0

    @property
    def is_last(self) -> bool:
        return self.stage_index == self.num_stages - 1

    def clear_runtime_states(self) -> None:
        """There is nothing to clear: no tensor outlives its step here."""

    def _as_stage(self) -> Stage:
        return Stage(
            self.submod,
            tied=dict(self.tied),
            routes=self.routes,
            recompute=self.recompute,
            get_mesh=self._get_mesh,
        )

    def _settings(self) -> dict[str, object]:
        """What an executor reads only once, in a form to compare."""
        return {
            "tied": {k: v if isinstance(v, str) else id(v) for k, v in self.tied.items()},
            "routes": {stage: list(outputs) for stage, outputs in self.routes.items()},
            "recompute": self.recompute,
            "dw_builder": self.dw_builder,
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
