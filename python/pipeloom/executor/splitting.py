"""The one rule by which a batch becomes microbatches."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

# A microbatch's positional inputs, keyword inputs and target.
Part = tuple[tuple[Any, ...], dict[str, Any], Any]

_REMEDY = (
    "wrap it in pipeloom.Whole if every microbatch needs all of it, or split the batch yourself"
)


@dataclasses.dataclass(frozen=True)
class Whole:
    """Marks a part of a batch that every microbatch gets whole, such as a table."""

    value: Any


def is_block_mask(value: object) -> bool:
    return type(value).__name__ == "BlockMask"


def _is_plain_list(value: object) -> bool:
    return type(value) in (list, tuple) and not any(
        isinstance(each, torch.Tensor | Whole) or is_block_mask(each)
        for each in pytree.tree_leaves(value, is_leaf=is_block_mask)
    )


def _is_leaf(value: object) -> bool:
    return is_block_mask(value) or _is_plain_list(value)


def _rows(leaf: Any) -> int | None:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape[0] if leaf.dim() > 0 else None
    return int(leaf.shape[0]) if is_block_mask(leaf) else None


def _holds_rows(leaf: Any, rows: int) -> bool:
    """Whether something that we cannot split looks like a part of the batch."""
    if isinstance(leaf, list | tuple):
        return len(leaf) == rows
    if isinstance(leaf, torch.nn.Module) or callable(leaf):
        return False
    if hasattr(leaf, "__array__"):
        return tuple(getattr(leaf, "shape", ()))[:1] == (rows,)
    fields = leaf if isinstance(leaf, Mapping) else getattr(leaf, "__dict__", {})
    return any(_rows(each) == rows for each in fields.values())


def _lists_rows(value: Any, rows: int) -> bool:
    """Whether it has a list of each row's tensors, such as a detector's boxes."""
    if isinstance(value, list) and len(value) == rows:
        tensors = (each for each in pytree.tree_leaves(value) if isinstance(each, torch.Tensor))
        if any(_rows(each) != rows for each in tensors):
            return True
    parts = value.values() if isinstance(value, Mapping) else value
    is_nested = isinstance(value, list | tuple | Mapping) and not _is_plain_list(value)
    return is_nested and any(_lists_rows(each, rows) for each in parts)


class _Value:
    """One argument, taken apart."""

    def __init__(self, name: str, value: Any, is_keyword: bool = False) -> None:
        self.name, self._value = name, value
        self.is_keyword = is_keyword
        simple = value is None or isinstance(value, torch.Tensor)
        self.spec: pytree.TreeSpec | None
        self.leaves, self.spec = (
            ([value], None) if simple else pytree.tree_flatten(value, is_leaf=_is_leaf)
        )

    def split(self, rows: int | None, count: int) -> Sequence[Any]:
        if self.spec is not None and count > 1 and rows and _lists_rows(self._value, rows):
            raise ValueError(
                f"{self.name} has a list with an entry for each of the {rows} rows, and only "
                f"tensors are split; stack or pad them into tensors, {_REMEDY}"
            )
        pieces = [self._split_leaf(leaf, rows, count) for leaf in self.leaves]
        if self.spec is None:
            return pieces[0]
        return [self.spec.unflatten([each[index] for each in pieces]) for index in range(count)]

    def _split_leaf(self, leaf: Any, rows: int | None, count: int) -> Sequence[Any]:
        if isinstance(leaf, Whole):
            return [leaf.value] * count
        own = _rows(leaf)
        if count == 1 or rows is None or own == 1:
            return [leaf] * count
        if own is None:
            if _holds_rows(leaf, rows):
                raise ValueError(
                    f"{self.name} has a {type(leaf).__name__} with an entry for each of the "
                    f"{rows} rows, and only tensors are split; make it a tensor, {_REMEDY}"
                )
            return [leaf] * count
        # An input or a target may have been flattened to several entries for each row.
        if own != rows and (self.is_keyword or own % rows != 0):
            raise ValueError(
                f"the batch has tensors of {min(own, rows)} and of {max(own, rows)} rows, and "
                f"{self.name} has {own} rows; {_REMEDY}"
            )
        if type(leaf) is torch.Tensor or isinstance(leaf, torch.nn.Parameter):
            sizes = [(rows // count + (i < rows % count)) * (own // rows) for i in range(count)]
            pieces = leaf.tensor_split(list(itertools.accumulate(sizes[:-1])))
            # Views share a version counter, so a stage that edited one microbatch in place would
            # seem to autograd to have spoilt the others.
            return pieces if leaf.requires_grad else [piece.data for piece in pieces]
        # PyTorch knows how to split a DTensor and a BlockMask.
        from torch.distributed.pipelining.microbatch import split_args_kwargs_into_chunks

        return [chunk[0] for chunk in split_args_kwargs_into_chunks((leaf,), None, count)[0]]


def _first_rows(values: Sequence[_Value]) -> int | None:
    """One row may be a whole batch, or the same for all rows of a larger one."""
    found = [rows for value in values for rows in map(_rows, value.leaves) if rows is not None]
    return next((rows for rows in found if rows != 1), 1 if found else None)


def split_batch(
    args: tuple[Any, ...], kwargs: Mapping[str, Any], target: Any, count: int, at_most: bool
) -> tuple[list[Part], int | None]:
    """Returns the microbatches, and the rows that other ranks' inputs must have too.

    With `at_most`, a batch of fewer rows than `count` gives a microbatch for each.
    """
    inputs = [_Value(f"input {index}", each) for index, each in enumerate(args)]
    keywords = [_Value(f"the keyword input {k!r}", v, is_keyword=True) for k, v in kwargs.items()]
    wanted = _Value("the target", target)
    shared = _first_rows(inputs)
    if shared is None and _first_rows(keywords) != 1:
        shared = _first_rows(keywords)
    rows = _first_rows([wanted]) if shared is None else shared
    if rows is not None and rows < count:
        if not at_most or rows == 0:
            raise ValueError(
                f"the batch has {rows} rows, too few for {count} microbatches; "
                "use a larger batch or a schedule with fewer microbatches"
            )
        count = rows
    by_input = [value.split(rows, count) for value in inputs]
    by_keyword = [value.split(rows, count) for value in keywords]
    return [
        (
            tuple(each[index] for each in by_input),
            {name: each[index] for name, each in zip(kwargs, by_keyword, strict=True)},
            piece,
        )
        for index, piece in enumerate(wanted.split(rows, count))
    ], shared


def keep_whole(loss_kwargs: Mapping[str, Any], rows: int | None, count: int) -> dict[str, Any]:
    """What every microbatch's loss gets."""
    for name, value in loss_kwargs.items():
        # In a microbatch of one row it would broadcast, and no error would follow.
        if 1 < count == rows == _rows(value):
            raise ValueError(
                f"loss_kwargs[{name!r}] has an entry for each of the {rows} rows, and would go "
                f"whole to each microbatch; make it part of the target, {_REMEDY}"
            )
    return {k: v.value if isinstance(v, Whole) else v for k, v in loss_kwargs.items()}
