"""Whether the numbers that scale a model's own loss depend on the size of its batch."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pipeloom.executor.batch import Batch
from pipeloom.pipeline.cut import Cut
from pipeloom.pipeline.draws import keeping_generators
from pipeloom.pipeline.journal import map_tensors, tensors_in
from pipeloom.pipeline.proof import run_layers

_SCALING = {torch.ops.aten.mul, torch.ops.aten.mul_, torch.ops.aten.div, torch.ops.aten.div_}


class _Factors(TorchDispatchMode):
    """It also sees into PyTorch's own functions, some of which divide by their rows."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: list[float] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled meanwhile, and Dynamo is slow to import."""
        return False

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function.overloadpacket in _SCALING and result.numel() == 1:
            self.found.extend(each for each in args if isinstance(each, int | float))
        return result


def _factors(cut: Cut, case: Batch) -> list[float]:
    with keeping_generators(cut.store.device), _Factors() as factors:
        run_layers(cut, range(len(cut.layers)), (), case)
    found: list[float] = factors.found
    return found


def _with_other_rows(case: Batch) -> Batch:
    """Batch norm needs two."""
    rows = next(len(each) for each in tensors_in((case.args, case.kwargs)) if each.dim() > 0)

    def resize(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape[:1] != (rows,):
            return tensor
        return tensor[:-1] if rows > 2 else torch.cat([tensor, tensor])

    args, kwargs = map_tensors(resize, (case.args, case.kwargs))
    return Batch._of(args, kwargs, None, None)


def has_constant_factors(cut: Cut, case: Batch) -> bool | None:
    """None if it has no factors at all."""
    if not (factors := _factors(cut, case)):
        return None
    try:
        return factors == _factors(cut, _with_other_rows(case))
    except Exception:
        # It takes no other number of rows, and so they are unproven.
        return False
