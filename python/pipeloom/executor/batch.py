"""The data of one step, and the passage between Python's values and flat lists of tensors."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from torch.utils import _pytree as pytree

from pipeloom.executor.splitting import is_block_mask, keep_whole, split_batch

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

        Sizes differ by at most one row. Scalars, inputs of one row, what is wrapped in `Whole`
        and all that is no tensor go to every microbatch as they are.
        """
        return self._split(count, at_most=False)[0]

    def _split(self, count: int, at_most: bool) -> tuple[list["Batch"], int | None]:
        parts, rows = split_batch(self.args, self.kwargs, self.target, count, at_most)
        for_loss = keep_whole(self.loss_kwargs, rows, count)
        return [self._of(*part, for_loss) for part in parts], rows


def nested(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    plain = torch.Tensor | int | float | str | None
    return ((name, value) for name, value in values.items() if not isinstance(value, plain))


def named_tensors(values: Mapping[str, Any], prefix: str = "") -> dict[str, torch.Tensor]:
    """All the tensors among keyword arguments, however deep."""
    named = {prefix + name: each for name, each in values.items() if isinstance(each, torch.Tensor)}
    for name, value in nested(values):
        for position, tensor in enumerate(flatten(value)[0]):
            assert tensor is not None
            named[f"{prefix}{name}[{position}]"] = tensor
    return named


def with_tensors(
    values: Mapping[str, Any], named: Mapping[str, torch.Tensor], prefix: str = ""
) -> dict[str, Any]:
    """The reverse of `named_tensors`, with those that `named` has in place of the old ones."""
    rebuilt = {name: named.get(prefix + name, value) for name, value in values.items()}
    for name, value in nested(values):
        old, rebuild = flatten(value)
        if old:
            rebuilt[name] = rebuild(
                [named.get(f"{prefix}{name}[{i}]", t) for i, t in enumerate(old)]
            )
    return rebuilt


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
    leaves, spec = pytree.tree_flatten(value, is_leaf=is_block_mask)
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
