"""Refuses a later call that the Pipeline's cut, made for the example, does not fit."""

import marshal
import zlib

import torch
from torch import nn

from pipeloom.executor.batch import Batch
from pipeloom.pipeline.batches import BatchLike
from pipeloom.pipeline.journal import tensors_in
from pipeloom.pipeline.store import places_of

_SAMPLE = 1024
_PERIOD = 16


def _numbers_in(batch: Batch) -> set[str]:
    """The keywords that are one number, by which a model may divide its loss."""
    return {
        name
        for name, value in batch.kwargs.items()
        if type(value) in (int, float) or (torch.is_tensor(value) and value.numel() == 1)
    }


def _switches_of(batch: Batch, model: nn.Module) -> set[str]:
    """Those that may have the blocks hand out more than their results."""
    settings = getattr(getattr(model, "config", None), "__dict__", {}) | batch.kwargs
    named = ((name.lstrip("_"), value) for name, value in settings.items())
    return {name for name, value in named if name.startswith("output_") and value is True}


def digest_of(value: object) -> int:
    """Of its tensors' shapes and some of their values. It waits for the device."""
    parts = []
    for tensor in tensors_in(value):
        flat = tensor.detach().flatten() if tensor.layout == torch.strided else torch.empty(0)
        parts.append((tuple(tensor.shape), flat[:: len(flat) // _SAMPLE | 1].tolist()))
    # Later versions of the format depend on which objects are shared.
    return sum(zlib.crc32(marshal.dumps(each, 2)) for each in parts)


class BatchCheck:
    """Holds each batch against the example, and against the other ranks'."""

    def __init__(self, example: Batch, model: nn.Module) -> None:
        self._model = model
        self._names = {name for name, value in example.kwargs.items() if value is not None}
        self._switches = _switches_of(example, model)
        self.has_numbers = bool(_numbers_in(example))
        self._calls = 0

    def check_switches(self, batch: Batch) -> None:
        if more := _switches_of(batch, self._model) - self._switches:
            raise ValueError(
                f"the batch or the config sets {', '.join(more)}, and did not for the example"
            )

    def check_numbers(self, batch: Batch) -> None:
        if more := _numbers_in(batch) - self._names:
            raise ValueError(
                f"the batch has {', '.join(more)}, which the example lacked, so the model's loss "
                "may no longer be a mean beside a balance loss; leave it out, and give the step "
                "its share of an accumulation as `weight`"
            )

    def digest(self, given: BatchLike) -> int | None:
        """For the ranks to compare. On an accelerator that is a wait, which most calls spare."""
        self._calls += 1
        parts = (given.args, given.kwargs, given.target) if isinstance(given, Batch) else {**given}
        is_due = self._calls.bit_count() == 1 or self._calls % _PERIOD == 0
        tensors = tensors_in(parts)
        return digest_of(tensors) if is_due or all(each.is_cpu for each in tensors) else None


class WeightCheck:
    """Holds the model's weights against those that it had when this was made."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._places = model, places_of(model)

    def __call__(self) -> None:
        if changed := self._places ^ places_of(self._model):
            names = {module: name for name, module in self._model.named_modules()}
            name = max(f"{names.get(module, '')}.{key}" for key, module, _ in changed)
            raise ValueError(
                f"the weight {name.lstrip('.')} was added, replaced, tied or removed "
                "after the pipeline was built, and would train wrongly; change the model first"
            )
