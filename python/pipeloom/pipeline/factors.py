"""Whether the numbers that scale a model's own loss depend on the batch's size."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from pipeloom.executor.batch import Batch
from pipeloom.executor.frames import site
from pipeloom.pipeline.cut import Cut
from pipeloom.pipeline.draws import keeping_generators
from pipeloom.pipeline.journal import map_tensors
from pipeloom.pipeline.proof import run_layers
from pipeloom.pipeline.rows import rows_of

_SCALING = {torch.ops.aten.mul, torch.ops.aten.mul_, torch.ops.aten.div, torch.ops.aten.div_}
_FILLING = {torch.ops.aten.full, torch.ops.aten.full_like, torch.ops.aten.new_full}
_WARMED_UP = 0.375


class _Factors(TorchDispatchMode):
    """It also sees into PyTorch's own functions, some of which divide by their rows."""

    def __init__(self, cut: Cut, case: Batch) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # Those of single numbers, as a loss is.
        self.of_numbers: list[float] = []
        # These, and the numbers that become tensors.
        self.by_site: dict[Hashable, list[float]] = {}
        with keeping_generators(cut.store.device), self:
            run_layers(cut, range(len(cut.layers)), (), case)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled meanwhile, and Dynamo is slow to import."""
        return False

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function.overloadpacket in _SCALING and result.numel() == 1:
            numbers = [each for each in args if isinstance(each, int | float)]
            self.of_numbers += numbers
        elif function is torch.ops.aten.lift_fresh.default and result.numel() == 1:
            numbers = [] if result.is_meta else [result.item()]
        elif function.overloadpacket in _FILLING and result.numel() == 1:
            numbers = [args[-1]]
        else:
            return result
        if numbers:
            self.by_site.setdefault(site(), []).extend(numbers)
        return result


def _with_other_rows(case: Batch) -> Batch:
    """Batch norm needs two."""
    rows = rows_of(case)

    def resize(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape[:1] != (rows,):
            return tensor
        return tensor[:-1] if rows > 2 else torch.cat([tensor, tensor])

    args, kwargs = map_tensors(resize, (case.args, case.kwargs))
    return Batch._of(args, kwargs, None, None)


@contextlib.contextmanager
def _warmed_up(model: nn.Module, case: Batch) -> Iterator[Batch | None]:
    """Meanwhile the model's and the batch's floats of 0 are larger. None if there are none."""
    own = (each for each in model.modules() if not type(each).__module__.startswith("torch."))
    kwargs = dict(case.kwargs)
    zeros = [
        (fields, name)
        for fields in (kwargs, *map(vars, own))
        for name, value in fields.items()
        if isinstance(value, float) and value == 0
    ]
    with contextlib.ExitStack() as stack:
        for fields, name in zeros:
            stack.callback(fields.__setitem__, name, fields[name])
            fields[name] = _WARMED_UP
        yield Batch._of(case.args, kwargs, None, None) if zeros else None


@dataclasses.dataclass
class Constants:
    """For the executor's `constant_factors`. Calling it asks about the running operator's site."""

    sites: set[Hashable] = dataclasses.field(default_factory=set)
    # For each mode of the model that has factors: whether all are constants.
    verdicts: list[bool] = dataclasses.field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.verdicts) and all(self.verdicts)

    def __call__(self) -> bool:
        return site() in self.sites

    def prove(self, cut: Cut, case: Batch) -> None:
        factors = _Factors(cut, case)
        if not factors.by_site:
            return
        are_all = self._compare(cut, case, factors)
        self.verdicts += [are_all] if factors.of_numbers else []
        # The model need not work so.
        with _warmed_up(cut.model, case) as later, contextlib.suppress(Exception):
            if later is not None:
                self._compare(cut, later, _Factors(cut, later))

    def _compare(self, cut: Cut, case: Batch, factors: _Factors) -> bool:
        try:
            others = _Factors(cut, _with_other_rows(case))
        except Exception:
            # It takes no other number of rows, and so they are unproven.
            return False
        for where, numbers in factors.by_site.items():
            if numbers != others.by_site.get(where):
                self.sites.discard(where)
            # A factor of 0 shows nothing.
            elif any(numbers):
                self.sites.add(where)
        return factors.of_numbers == others.of_numbers
