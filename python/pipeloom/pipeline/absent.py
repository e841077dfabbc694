"""Weights that this rank does not train, and the uses of them that are refused."""

import copy
from typing import Any

import torch

from pipeloom.executor._native import extension
from pipeloom.pipeline.watch import edited_by, name_of

_REMEDY = (
    "this rank has only its own stages' weights, and this uses another rank's; go over "
    "`pipeline.named_parameters()` by name, and keep a teacher or an average outside the model"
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


class Absent(torch.Tensor):
    """A meta tensor. What is computed from it outside a stage is one too."""

    @classmethod
    def like(cls, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(tensor, device="meta").as_subclass(cls)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if extension.in_stage():
                return function(*args, **kwargs)
            edited = edited_by(name_of(function), args, kwargs)
            if _loses_a_write(edited, [*args, *kwargs.values()]):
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
