"""Keeps a trial's indices inside tables that are sized for one microbatch.

On a GPU an index out of range ends the process. One that wraps around gives the second microbatch
what it gets alone.
"""

from typing import Any

import torch

_ITEMS = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
# They take a tensor, a dimension and an index.
_ALONG = {"gather", "index_add", "index_copy", "index_select", "scatter", "scatter_add"}


def _wrapped(index: Any, size: int) -> Any:
    is_index = isinstance(index, torch.Tensor) and index.dtype in (torch.int32, torch.int64)
    return index % size if is_index and size > 0 else index


def _dimensions_taken(index: Any) -> int:
    if isinstance(index, torch.Tensor) and index.dtype == torch.bool:
        return index.dim()
    return 0 if index is None or index is ... or isinstance(index, bool) else 1


def _wrapped_items(tensor: torch.Tensor, items: tuple[Any, ...]) -> tuple[Any, ...]:
    wrapped, dim = [], 0
    for index in items:
        wrapped.append(_wrapped(index, tensor.size(dim)) if dim < tensor.dim() else index)
        unnamed = tensor.dim() - sum(map(_dimensions_taken, items))
        dim += unnamed if index is ... else _dimensions_taken(index)
    return tuple(wrapped)


class InRange(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if function in _ITEMS and isinstance(args[1], tuple | torch.Tensor):
            items = args[1] if isinstance(args[1], tuple) else (args[1],)
            args[1] = _wrapped_items(args[0], items)
        elif function is torch.nn.functional.embedding:
            args[0] = _wrapped(args[0], len(args[1]))
        elif getattr(function, "__name__", "").rstrip("_") in _ALONG and args and args[0].dim():
            size = args[0].size(args[1] if len(args) > 1 else kwargs["dim"])
            if len(args) > 2:
                args[2] = _wrapped(args[2], size)
            else:
                kwargs["index"] = _wrapped(kwargs["index"], size)
        return function(*args, **kwargs)
