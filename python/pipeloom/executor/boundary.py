"""What passes from one stage to the next: tensors, None, and DTensors as their local shards."""

import functools
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from pipeloom.executor.batch import Tensors
from pipeloom.executor.torch_versions import layout_from_lists, layout_to_lists

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

# Takes a mesh's dimension names and its layout.
GetMesh = Callable[[tuple[str, ...], Any], "DeviceMesh | None"]

# Empty, or one for each tensor. A DTensor's shard has a label that describes the whole.
Labels = Sequence[str]
_PLACEMENTS = {
    "Replicate": (),
    "Shard": ("dim",),
    "_StridedShard": ("dim", "split_factor"),
    "Partial": ("reduce_op",),
}
_NOTE = "note "


class Note(str):
    """A text for the next stage, which goes from host to host with the shapes."""

    __slots__ = ()


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    # The module is slow to import, and there is no DTensor without it.
    module = sys.modules.get("torch.distributed.tensor")
    # Another thread may be halfway through importing it.
    return isinstance(value, getattr(module, "DTensor", ()))


def _key(mesh: "DeviceMesh") -> str:
    return json.dumps([mesh.mesh_dim_names or (), layout_to_lists(mesh._layout)])


def _describe(placement: Any) -> list[Any]:
    """The name of its class, and the arguments that make it again."""
    fields = _PLACEMENTS.get(name := type(placement).__name__)
    if fields is None:
        raise NotImplementedError(
            f"a DTensor with the placement {placement!r} cannot leave a stage"
        )
    return [name, {field: getattr(placement, field) for field in fields}]


@functools.lru_cache(maxsize=256)
def _write_label(mesh: "DeviceMesh", placements: tuple[Any, ...], shape: torch.Size) -> str:
    return json.dumps([_key(mesh), list(map(_describe, placements)), shape])


@functools.lru_cache(maxsize=256)
def _read_label(label: str) -> tuple[str, tuple[Any, ...], torch.Size]:
    from torch.distributed.tensor import placement_types

    mesh, placements, shape = json.loads(label)
    classes = {name: getattr(placement_types, name) for name in _PLACEMENTS}
    return mesh, tuple(classes[name](**fields) for name, fields in placements), torch.Size(shape)


class Boundary:
    """One stage's two ends."""

    def __init__(self, stage: int, get_mesh: GetMesh | None) -> None:
        self._stage = stage
        self._get_mesh = get_mesh
        self._meshes: dict[str, DeviceMesh] = {}

    def learn_meshes(self, values: Iterable[object]) -> None:
        for value in filter(is_dtensor, values):
            mesh = value.device_mesh
            self._meshes.setdefault(_key(mesh), mesh)

    def pack(self, output: Any) -> tuple[Tensors, Labels]:
        if type(output) is torch.Tensor:
            return [output], ()
        tensors: Tensors = []
        labels: list[str] = []
        for position, item in enumerate(output if isinstance(output, tuple | list) else [output]):
            if is_dtensor(item):
                labels += [""] * (position - len(labels))
                labels.append(_write_label(item.device_mesh, tuple(item.placements), item.shape))
                tensors.append(item.to_local())
            elif isinstance(item, Note):
                labels += [*[""] * (position - len(labels)), _NOTE + item]
                tensors.append(None)
            elif item is None or isinstance(item, torch.Tensor):
                tensors.append(item)
            else:
                raise TypeError(
                    f"output {position} of stage {self._stage} is a {type(item).__name__}; a stage "
                    "before the last returns a tensor, None, or a tuple or list of those"
                )
        return tensors, labels

    def unpack(self, tensors: Tensors, labels: Labels) -> list[Any]:
        if not labels:
            return tensors
        pairs = zip(tensors, labels, strict=True)
        return [self._rebuild(tensor, label) if label else tensor for tensor, label in pairs]

    def _rebuild(self, shard: torch.Tensor | None, label: str) -> torch.Tensor | Note:
        if label.startswith(_NOTE):
            return Note(label.removeprefix(_NOTE))
        from torch._prims_common import make_contiguous_strides_for
        from torch.distributed.tensor import DTensor

        assert shard is not None
        mesh, placements, shape = _read_label(label)
        return DTensor.from_local(
            shard.contiguous(),
            self._meshes.get(mesh) or self._find_mesh(mesh),
            placements,
            run_check=False,
            shape=shape,
            stride=make_contiguous_strides_for(shape),
        )

    def _find_mesh(self, key: str) -> "DeviceMesh":
        listed, layout = json.loads(key)
        names = tuple(listed)
        mesh = None if self._get_mesh is None else self._get_mesh(names, layout_from_lists(layout))
        if mesh is None:
            raise ValueError(
                f"stage {self._stage} received a DTensor on a mesh with the dimensions {names}, "
                "and has no weight on such a mesh; give it a get_mesh that returns one"
            )
        self._meshes[key] = mesh
        return mesh
