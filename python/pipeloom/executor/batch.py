"""The data of one step, and the passage between Python's values and flat lists of tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch.utils import _pytree as pytree

Tensors = list[torch.Tensor | None]
# Puts a value together again, from the tensors that `flatten` gave or from others like them.
Rebuild = Callable[[Tensors], Any]


class Batch:
    """A whole batch, or one microbatch. A rank need only fill in what its own stages use.

    `args` go to the first stage, `kwargs` to every stage, and `target` and `loss_kwargs` to the
    loss. Any of them may be nested, and may hold other things than tensors.
    """

    __slots__ = ("args", "kwargs", "loss_kwargs", "target")

    def __init__(
        self,
        *args: Any,
        target: Any = None,
        loss_kwargs: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.args = args
        self.kwargs = kwargs
        self.target = target
        self.loss_kwargs = loss_kwargs or {}

    @classmethod
    def _of(
        cls,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        target: Any,
        loss_kwargs: Mapping[str, Any] | None,
    ) -> Self:
        """For `kwargs` that may have any names."""
        batch = cls(*args, target=target, loss_kwargs=loss_kwargs)
        batch.kwargs = kwargs
        return batch

    def split(self, count: int) -> list["Batch"]:
        """Splits each tensor, but for those of `loss_kwargs`, along its first dimension.

        Sizes differ by at most one row. Scalars and all else go to every microbatch as they are.
        """
        tensors = flatten((*self.args, *self.kwargs.values(), self.target))[0]
        rows = sorted({len(each) for each in tensors if each is not None and each.dim() > 0})
        if len(rows) > 1:
            raise ValueError(
                f"the batch has tensors of {rows[0]} and of {rows[-1]} rows; pass such data "
                "already split, as a list with a Batch for each microbatch"
            )
        parts = zip(
            split(self.args, count, "an input"),
            split(self.kwargs, count, "a keyword input"),
            split(self.target, count, "the target"),
            strict=True,
        )
        return [self._of(args, kwargs, target, self.loss_kwargs) for args, kwargs, target in parts]


def _is_block_mask(value: object) -> bool:
    return type(value).__name__ == "BlockMask"


def _split_leaf(leaf: Any, count: int, what: str) -> Sequence[Any]:
    is_tensor = isinstance(leaf, torch.Tensor) and leaf.dim() > 0
    if is_tensor and len(leaf) < count:
        raise ValueError(
            f"{what} has {len(leaf)} rows, too few for {count} microbatches; "
            "use a larger batch or a schedule with fewer microbatches"
        )
    if is_tensor and type(leaf) is torch.Tensor:
        pieces = leaf.tensor_split(count)
        # Views share a version counter, so a stage that edited one microbatch in place would
        # seem to autograd to have spoilt the others.
        return pieces if leaf.requires_grad else [piece.data for piece in pieces]
    if is_tensor or _is_block_mask(leaf):
        # PyTorch knows how to split a DTensor and a BlockMask.
        from torch.distributed.pipelining.microbatch import split_args_kwargs_into_chunks

        chunks = split_args_kwargs_into_chunks((leaf,), None, count)[0]
        if len(chunks) < count:
            raise ValueError(f"{what} has {len(chunks)} rows, too few for {count} microbatches")
        return [chunk[0] for chunk in chunks]
    return [leaf] * count


def split(value: Any, count: int, what: str) -> Sequence[Any]:
    if value is None or isinstance(value, torch.Tensor):
        return _split_leaf(value, count, what)
    if type(value) in (tuple, dict) and not value:
        return [value] * count
    if type(value) is tuple:
        return list(zip(*(split(item, count, what) for item in value), strict=True))
    leaves, spec = pytree.tree_flatten(value, is_leaf=_is_block_mask)
    pieces = [_split_leaf(leaf, count, what) for leaf in leaves]
    return [spec.unflatten([each[index] for each in pieces]) for index in range(count)]


def _only(tensors: Tensors) -> Any:
    return tensors[0]


def flatten(value: Any) -> tuple[Tensors, Rebuild]:
    if isinstance(value, torch.Tensor):
        return [value], _only
    if type(value) is tuple:
        for item in value:
            if not isinstance(item, torch.Tensor):
                break
        else:
            return list(value), tuple
    leaves, spec = pytree.tree_flatten(value, is_leaf=_is_block_mask)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    tensors = [leaves[place] for place in places]
    for place in places:
        leaves[place] = None

    def rebuild(tensors: Tensors) -> Any:
        filled = leaves.copy()
        for place, tensor in zip(places, tensors, strict=True):
            filled[place] = tensor
        return spec.unflatten(filled)

    return tensors, rebuild
