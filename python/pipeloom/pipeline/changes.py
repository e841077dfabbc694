"""Refuses a later call that the Pipeline's cut, made for the example, does not fit."""

import zlib

import torch
from torch import nn

from pipeloom.executor.batch import Batch
from pipeloom.pipeline.company import Company
from pipeloom.pipeline.journal import tensors_in
from pipeloom.pipeline.store import places_of

_SAMPLE = 1024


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
    return sum(zlib.crc32(repr(each).encode()) for each in parts)


class BatchCheck:
    """Holds each batch against the example, and against the other ranks'."""

    def __init__(self, example: Batch, model: nn.Module, company: Company) -> None:
        self._model, self._company = model, company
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

    def compare_ranks(self, batch: Batch) -> None:
        """In the first call, the second, the fourth and so on."""
        self._calls += 1
        if self._calls.bit_count() > 1:
            return
        company = self._company
        parts = batch.args, batch.kwargs, batch.target
        digests = company.together(lambda: (company.replica, digest_of(parts)))
        if len(set(digests)) > len(dict(digests)):
            raise ValueError(
                "the ranks of a pipeline were given different batches, so one's inputs would meet "
                "another's targets; give them the same, as with a sampler that goes by the "
                "replica and not by the rank, and seed every rank alike"
            )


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
