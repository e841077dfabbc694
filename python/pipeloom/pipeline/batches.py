"""From what a trainer gives a Pipeline to what its executor takes."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from pipeloom.executor.batch import Batch
from pipeloom.pipeline.cut import Labels
from pipeloom.pipeline.journal import map_tensors, tensors_in
from pipeloom.pipeline.logits import TARGET
from pipeloom.pipeline.piece import ARGUMENTS

BatchLike = Mapping[str, Any] | Batch


def _takes_labels(model: torch.nn.Module) -> bool:
    listed = inspect.signature(model.forward).parameters.values()
    return any(each.name == "labels" or each.kind == each.VAR_KEYWORD for each in listed)


def as_batch(
    given: BatchLike,
    model: torch.nn.Module,
    device: torch.device,
    own_loss: bool,
    in_pieces: bool,
) -> Batch:
    """A loss function's target is a dict's "labels"."""
    if isinstance(given, Mapping):
        given = Batch._of((), dict(given), None if own_loss else given.get("labels"), None)
        if given.target is not None and not _takes_labels(model):
            del given.kwargs["labels"]
    if not isinstance(given, Batch):
        raise TypeError(
            "a batch is a dict of the keyword arguments of the model's forward, or a "
            f"pipeloom.Batch, as in Batch(x, target=y), and not a {type(given).__name__}"
        )
    if own_loss and given.target is not None:
        raise ValueError(
            "the batch has a target, and there is no loss_fn; give one, or pass the labels as an "
            "argument of the model's forward"
        )
    shown = {TARGET: given.target} if in_pieces and torch.is_tensor(given.target) else {}
    parts = given.args, given.kwargs | shown, given.target, dict(given.loss_kwargs)
    return Batch._of(*map_tensors(lambda tensor: tensor.to(device), parts))


def bytes_of(batch: Batch) -> int:
    return sum(each.nbytes for each in tensors_in((batch.args, batch.kwargs, batch.target)))


def for_executor(batch: Batch, labels: Labels | None) -> Batch:
    """The executor counts rows in the inputs, and in the target what the model's loss counts."""
    first = [each.detach() for each in tensors_in((batch.args, batch.kwargs)) if each.dim() > 0]
    leading = [each for each in first if len(each) != 1][:1] or first[:1]
    kwargs = batch.kwargs | ({ARGUMENTS: batch.args} if batch.args else {})
    target = batch.target
    if labels is not None:
        target = (dict(enumerate(batch.args)) | batch.kwargs).get(labels.key)
    return Batch._of(tuple(leading), kwargs, target, batch.loss_kwargs)


def count_labels(labels: Labels, batch: Batch) -> torch.Tensor | float:
    if batch.target is None:
        return 1
    counted: torch.Tensor = batch.target[..., labels.shift :] != labels.ignored
    return counted.sum()
