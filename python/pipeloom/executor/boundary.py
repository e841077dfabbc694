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
# Of a flag, which follows its DTensor's shard; see _Leave.
_FLAG = "flag"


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


def _replicated(placements: Sequence[Any]) -> list[int]:
    return [dimension for dimension, each in enumerate(placements) if each.is_replicate()]


def _from_shard(
    shard: torch.Tensor, mesh: "DeviceMesh", placements: Sequence[Any], shape: torch.Size
) -> "DTensor":
    from torch._prims_common import make_contiguous_strides_for
    from torch.distributed.tensor import DTensor

    stride = make_contiguous_strides_for(shape)
    return DTensor.from_local(
        shard.contiguous(), mesh, placements, run_check=False, shape=shape, stride=stride
    )


def _gradient_placements(placements: Sequence[Any], partial: Sequence[bool]) -> list[Any]:
    """`partial` has an entry for each replicated dimension."""
    from torch.distributed.tensor import Partial, Replicate

    result = [Replicate() if each.is_partial() else each for each in placements]
    for dimension, is_partial in zip(_replicated(placements), partial, strict=True):
        if is_partial:
            result[dimension] = Partial()
    return result


class _Leave(torch.autograd.Function):
    """Gives a DTensor's shard, and a flag for each dimension over which it is replicated.

    A flag gets a gradient if the shard's is a partial sum over that dimension. Labels travel only
    forwards, but the hosts know which gradients exist, with no wait for the device.
    """

    @staticmethod
    def forward(ctx: Any, whole: "DTensor") -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.whole = whole.device_mesh, whole.placements, whole.shape
        shard = whole.to_local()
        flags = (torch.zeros(1, device=shard.device) for _ in _replicated(whole.placements))
        return shard.view_as(shard), *flags

    @staticmethod
    def backward(ctx: Any, shard: torch.Tensor | None, *flags: torch.Tensor | None) -> Any:
        mesh, placements, shape = ctx.whole
        placements = _gradient_placements(placements, [each is not None for each in flags])
        return None if shard is None else _from_shard(shard, mesh, placements, shape)


class _Arrive(torch.autograd.Function):
    """The other end of _Leave."""

    @staticmethod
    def forward(ctx: Any, whole: Any, shard: torch.Tensor, *flags: torch.Tensor) -> "DTensor":
        ctx.set_materialize_grads(False)
        ctx.placements = whole[1]
        ctx.flag = {"dtype": flags[0].dtype, "device": flags[0].device}
        return _from_shard(shard.detach(), *whole)

    @staticmethod
    def backward(ctx: Any, gradient: "DTensor | None") -> Any:
        from torch.distributed.tensor import Partial

        dimensions = _replicated(ctx.placements)
        if gradient is None:
            return (None,) * (2 + len(dimensions))
        partial = [gradient.placements[each] == Partial() for each in dimensions]
        placed = gradient.redistribute(placements=_gradient_placements(ctx.placements, partial))
        flags = (torch.zeros(1, **ctx.flag) if each else None for each in partial)
        return None, placed.to_local(), *flags


class Boundary:
    """One stage's two ends."""

    def __init__(self, stage: int, get_mesh: GetMesh | None) -> None:
        self._stage = stage
        self._get_mesh = get_mesh
        self._meshes: dict[str, DeviceMesh] = {}
        # Whether the gradient of a replicated output may come back as a partial sum. All the
        # outputs must then go to one stage.
        self.takes_partial_gradients = False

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
                labels += [""] * (len(tensors) - len(labels))
                labels.append(_write_label(item.device_mesh, tuple(item.placements), item.shape))
                flagged = self.takes_partial_gradients and item.requires_grad
                if flagged and _replicated(item.placements):
                    tensors += _Leave.apply(item)
                    labels += [_FLAG] * (len(tensors) - len(labels))
                else:
                    tensors.append(item.to_local())
            elif isinstance(item, Note):
                labels += [*[""] * (len(tensors) - len(labels)), _NOTE + item]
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
        items: list[tuple[str, Tensors]] = []
        for tensor, label in zip(tensors, labels, strict=True):
            if label != _FLAG:
                items.append((label, []))
            items[-1][1].append(tensor)
        return [self._rebuild(label, *parts) if label else parts[0] for label, parts in items]

    def _rebuild(
        self, label: str, shard: torch.Tensor | None, *flags: torch.Tensor | None
    ) -> torch.Tensor | Note:
        if label.startswith(_NOTE):
            return Note(label.removeprefix(_NOTE))
        assert shard is not None
        mesh, placements, shape = _read_label(label)
        whole = self._meshes.get(mesh) or self._find_mesh(mesh), placements, shape
        return _Arrive.apply(whole, shard, *flags) if flags else _from_shard(shard, *whole)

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
