"""What passes from one stage to the next: tensors, None, and DTensors as their local shards."""

import functools
import pickle
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeGuard

import torch

from pipeloom.executor.batch import Tensors

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

# Takes a mesh's dimension names and its layout.
GetMesh = Callable[[tuple[str, ...], Any], "DeviceMesh | None"]

# A DTensor travels as a note that describes it, and then its shard. A note is a tensor of bytes
# that has these dimensions in front, by which it is known.
_NOTE_SHAPE = (1,) * 11


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    # The module is slow to import, and there is no DTensor without it.
    module = sys.modules.get("torch.distributed.tensor")
    # Another thread may be halfway through importing it.
    return isinstance(value, getattr(module, "DTensor", ()))


def _key(mesh: "DeviceMesh") -> tuple[tuple[str, ...], Any]:
    return tuple(mesh.mesh_dim_names or ()), mesh._layout


@functools.lru_cache(maxsize=256)
def _write_note(description: tuple[Any, ...], device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        note = torch.frombuffer(bytearray(pickle.dumps(description)), dtype=torch.uint8)
        return note.to(device).view(*_NOTE_SHAPE, -1)


@functools.lru_cache(maxsize=256)
def _read_note(data: bytes) -> Any:
    return pickle.loads(data)


def _is_note(tensor: torch.Tensor | None) -> TypeGuard[torch.Tensor]:
    return tensor is not None and tensor.dtype is torch.uint8 and tensor.shape[:-1] == _NOTE_SHAPE


class Boundary:
    """One stage's two ends."""

    def __init__(self, stage: int, get_mesh: GetMesh | None, routed: bool) -> None:
        self._stage = stage
        self._get_mesh = get_mesh
        self._routed = routed
        self._meshes: dict[tuple[tuple[str, ...], Any], DeviceMesh] = {}

    def learn_meshes(self, values: Iterable[object]) -> None:
        for value in filter(is_dtensor, values):
            mesh = value.device_mesh
            self._meshes.setdefault(_key(mesh), mesh)

    def pack(self, output: Any) -> Tensors:
        if type(output) is torch.Tensor:
            return [output]
        tensors: Tensors = []
        for position, item in enumerate(output if isinstance(output, tuple | list) else [output]):
            if is_dtensor(item):
                if self._routed:
                    raise NotImplementedError("a stage with routes cannot return a DTensor")
                description = (*_key(item.device_mesh), item.placements, item.shape)
                tensors += [_write_note(description, item.device), item.to_local()]
            elif item is None or isinstance(item, torch.Tensor):
                tensors.append(item)
            else:
                raise TypeError(
                    f"output {position} of stage {self._stage} is a {type(item).__name__}; a stage "
                    "before the last returns a tensor, None, or a tuple or list of those"
                )
        return tensors

    def unpack(self, tensors: Tensors) -> Tensors:
        if len(tensors) == 1:
            return tensors
        items = iter(tensors)
        return [self._rebuild(item, next(items)) if _is_note(item) else item for item in items]

    def _rebuild(self, note: torch.Tensor, shard: torch.Tensor | None) -> torch.Tensor:
        from torch._prims_common import make_contiguous_strides_for
        from torch.distributed.tensor import DTensor

        assert shard is not None
        names, layout, placements, shape = _read_note(bytes(note.flatten().tolist()))
        return DTensor.from_local(
            shard.contiguous(),
            self._mesh(names, layout),
            placements,
            run_check=False,
            shape=shape,
            stride=make_contiguous_strides_for(shape),
        )

    def _mesh(self, names: tuple[str, ...], layout: Any) -> "DeviceMesh":
        mesh = self._meshes.get((names, layout))
        if mesh is None and self._get_mesh is not None:
            mesh = self._get_mesh(names, layout)
        if mesh is None:
            raise ValueError(
                f"stage {self._stage} received a DTensor on a mesh with the dimensions {names}, "
                "and has no weight on such a mesh; give it a get_mesh that returns one"
            )
        self._meshes[names, layout] = mesh
        return mesh
