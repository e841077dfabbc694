"""All that differs in Python between the releases of PyTorch, 2.10 to 2.14."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch

_RELEASE = tuple(int(number) for number in torch.__version__.split(".")[:2])


@contextlib.contextmanager
def context_for_autograd() -> Iterator[None]:
    """Shows the context variables to the engine's device threads, as `Tensor.backward` does."""
    if _RELEASE < (2, 12):
        yield
        return
    torch._C._stash_obj_in_tls("context", contextvars.copy_context())
    try:
        yield
    finally:
        if _RELEASE < (2, 13):
            torch._C._stash_obj_in_tls("context", None)
        else:
            torch._C._remove_obj_from_tls("context")


def newer_pipelining_name(name: str) -> Any:
    """One that `torch.distributed.pipelining` gains in 2.15.

    Before that it can be imported and named in an annotation, and says what it needs when called.
    """
    from torch.distributed import pipelining

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            f"{name} needs PyTorch 2.15 or later, and {torch.__version__} is installed"
        )

    return getattr(pipelining, name, None) or type(name, (), {"__new__": refuse})


def fsdp_param_groups(state: Any) -> list[Any]:
    """The groups of weights that an FSDP2 module's state manages itself."""
    if _RELEASE < (2, 12):
        return [] if state._fsdp_param_group is None else [state._fsdp_param_group]
    return list(state._fsdp_param_groups)


def drop_fsdp_param_groups(state: Any) -> None:
    if _RELEASE < (2, 12):
        state._fsdp_param_group = None
    else:
        state._fsdp_param_groups = []


def layout_to_lists(layout: Any) -> list[list[list[int]]]:
    """A `DeviceMesh._layout` as `[sizes, strides]` for each of the mesh's dimensions."""
    from torch.distributed._pycute import flatten

    axes = (layout[dimension] for dimension in range(len(layout)))
    return [[list(flatten(axis.shape)), list(flatten(axis.stride))] for axis in axes]


def layout_from_lists(lists: Sequence[Sequence[Sequence[int]]]) -> Any:
    """The reverse of `layout_to_lists`.

    Before 2.13 one layout has several spellings that compare unequal, so compare the lists.
    """
    from torch.distributed import _mesh_layout

    module: Any = _mesh_layout
    axes = [(tuple(sizes), tuple(strides)) for sizes, strides in lists]
    if _RELEASE >= (2, 13):
        return module._MeshLayout([module._FlatLayout(*axis) for axis in axes])
    # A dimension in one piece has bare numbers.
    bare = [[part[0] if len(part) == 1 else part for part in axis] for axis in axes]
    return module._MeshLayout(tuple(axis[0] for axis in bare), tuple(axis[1] for axis in bare))
