"""Finds what a loss function uses of the model, as a fused cross entropy does the head."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pipeloom.errors import ExecutorError
from pipeloom.executor.batch import Batch
from pipeloom.executor.losses import LossFunction
from pipeloom.pipeline.journal import map_tensors, tensors_in
from pipeloom.pipeline.store import Held, Store
from pipeloom.pipeline.survey import Survey


class _Uses(TorchFunctionMode):
    def __init__(self, store: Store) -> None:
        super().__init__()
        self._store = store
        self.used: dict[Held, None] = {}
        # Those that it has got from elsewhere than their module.
        self.captured: list[Held] = []
        self.others: list[torch.Tensor] = []

    def _present(self, tensor: torch.Tensor) -> torch.Tensor:
        if (held := self._store.find(tensor)) is None:
            self.others.append(tensor)
            return tensor
        self.used[held] = None
        if tensor is not held.tensor:
            self.captured.append(held)
        return self._store.trial_value(held)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = map_tensors(self._present, (args, kwargs or {}))
        return function(*args, **kwargs)


def survey_loss(survey: Survey, loss_fn: LossFunction, output: Any, case: Batch) -> list[Held]:
    """Returns the weights that it uses, and tells `survey` of any other tensor."""
    store = survey.cut.store
    try:
        with _Uses(store) as uses:
            loss_fn(output, case.target, **case.loss_kwargs)
    except Exception as error:
        error.add_note(
            "pipeloom: loss_fn was being tried on the example, where no graph is recorded. One "
            "that takes gradients itself needs an Executor."
        )
        raise
    if uses.used:
        with store.lending(list(uses.used)), uses:
            loss_fn(output, case.target, **case.loss_kwargs)
    for held in uses.captured:
        raise ExecutorError(
            f"loss_fn keeps the tensor {held.name}, which is replaced when it comes to the device; "
            "have it look the weight up on its module in each call",
            "INVALID_ARGUMENT",
        )
    given = set(map(id, tensors_in(output)))
    survey.use_afterwards([each for each in uses.others if id(each) not in given])
    return list(uses.used)
