"""Weights that this rank does not train, and the uses of them that are refused."""

import copy
from collections.abc import Iterable
from typing import Any

import torch

from pipeloom.executor._native import extension
from pipeloom.pipeline.store import Held, Store
from pipeloom.pipeline.watch import describes, edited_by, name_of

_REMEDY = (
    "this rank has only its own stages' weights, and this uses another rank's; go over "
    "`pipeline.named_parameters()` by name, and keep a teacher or an average outside the model"
)
_IN_A_STEP = (
    "this uses a weight that another rank has, and that it did not use for the example; have a "
    "penalty on weights run when the pipeline is built, if only with a factor of 0"
)


def _loses_a_write(edited: Any, operands: list[Any]) -> bool:
    """PyTorch skips a write that takes a meta tensor."""
    if isinstance(edited, list | tuple):
        lists = [each for each in operands if isinstance(each, list | tuple)]
        pairs = zip(edited, *lists, strict=False)
        return any(_loses_a_write(first, others) for first, *others in pairs)
    is_real = isinstance(edited, torch.Tensor) and not edited.is_meta
    return is_real and any(isinstance(each, Absent) for each in operands)


class Replaced(torch.nn.Parameter):
    """What a weight becomes once the model has another in its place."""

    def __getattribute__(self, name: str) -> Any:
        if name == "grad":
            raise RuntimeError(
                "the pipeline has replaced this weight, so it gets no gradient; make the optimiser "
                "afterwards, from `pipeline.parameters()`"
            )
        return super().__getattribute__(name)


class Stale(torch.nn.Parameter):
    """What another rank's weight becomes, for a trainer that has kept it in a list."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = name_of(function)
        if not (describes(function, name) or name in ("grad", "requires_grad_", "__set__")):
            raise RuntimeError(_IN_A_STEP if extension.in_stage() else _REMEDY)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


class Absent(torch.Tensor):
    """A meta tensor. So is what is computed from it, which no stage or loss may do."""

    @classmethod
    def like(cls, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(tensor, device="meta").as_subclass(cls)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = name_of(function)
        with torch._C.DisableTorchFunctionSubclass():
            if describes(function, name):
                return function(*args, **kwargs)
            if extension.in_stage():
                raise RuntimeError(_IN_A_STEP)
            if _loses_a_write(edited_by(name, args, kwargs), [*args, *kwargs.values()]):
                raise RuntimeError(_REMEDY)
        try:
            return super().__torch_function__(function, (), args, kwargs)  # type: ignore[no-untyped-call]
        except RuntimeError as error:
            error.add_note(_REMEDY)
            raise

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        twin = self.like(self).requires_grad_(self.requires_grad)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise RuntimeError(
            "this rank has only its own stages' weights, so the file would lack the others; use "
            "the pipeline's `save` or `save_pretrained`"
        )


def release(store: Store, others: Iterable[Held]) -> None:
    """Drops other ranks' weights and buffers from the model."""
    for held in others:
        old = held.tensor
        store.replace(held, Absent.like(old))
        # A frozen one stays right, for whatever else shares it.
        if type(old) is torch.nn.Parameter and old.requires_grad:
            old.__class__ = Stale


def mark_replaced(model: torch.nn.Module, originals: Iterable[torch.nn.Parameter | None]) -> None:
    """An optimiser that was made of them would silently leave them out."""
    present = set(map(id, model.parameters()))
    for each in originals:
        if type(each) is torch.nn.Parameter and each.requires_grad and id(each) not in present:
            each.__class__ = Replaced
