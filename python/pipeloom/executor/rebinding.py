"""Notices `weight.data = values` under FSDP2, which PyTorch takes and does nothing for.

It gives a DTensor another empty storage, and leaves its shard as it was.
"""

from collections.abc import Iterable
from typing import Any

from pipeloom.errors import ExecutorError

# A weak reference would keep a module from swapping its tensors.
_MARK = "_pipeloom_memory"


def _memory_of(tensor: Any) -> tuple[int, int]:
    return tensor.untyped_storage()._cdata, id(tensor._local_tensor)


def remember(weights: Iterable[Any]) -> None:
    """They are DTensors, and so are their gradients."""
    for weight in weights:
        for each in (weight,) if weight.grad is None else (weight, weight.grad):
            vars(each)[_MARK] = _memory_of(each)


def refuse_rebound(tensors: Iterable[Any]) -> None:
    for each in tensors:
        if (before := getattr(each, _MARK, None)) is None:
            continue
        storage, shard = _memory_of(each)
        # Where `.data` is no alias, `weight.data -= step` would look the same.
        if storage != before[0] and shard == before[1] and _memory_of(each.data)[0] == storage:
            raise ExecutorError(
                f"`.data` of a sharded weight or gradient of the shape {list(each.shape)} has been "
                "assigned to, which has no effect under FSDP2; write into it with `.data.copy_()`",
                "FAILED_PRECONDITION",
            )
