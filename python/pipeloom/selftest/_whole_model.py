"""Hands a whole model to Pipeline, which cuts, measures and trains it, and compares every step."""

import copy
from typing import Any

import torch
from torch import nn

from pipeloom.executor import Batch, ExecutorOptions
from pipeloom.pipeline import Pipeline
from pipeloom.selftest import _model
from pipeloom.selftest._context import Context
from pipeloom.selftest._training import LEARNING_RATE, MAX_NORM, TOLERANCES

_STEPS = 3
_NO_LABEL = -100


def _loss(logits: torch.Tensor, target: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"loss": _model.loss(logits, target), "labels": (target != _NO_LABEL).sum()}


def _padded(context: Context, step: int, replica: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The microbatches have unequal numbers of labels."""
    data = _model.microbatches(2 * context.size, step, replica, context.device)
    tokens, targets = map(torch.cat, zip(*data, strict=True))
    for row, labels in enumerate(targets):
        labels[1 + (row + step + replica) % _model.LENGTH :] = _NO_LABEL
    return tokens, targets


def train_whole_model(options: ExecutorOptions, replicated: bool, context: Context) -> None:
    mesh = context.mesh if replicated else None
    replica, replicas = (0, 1) if mesh is None else (mesh.get_local_rank("dp"), mesh.size(1))
    model = nn.Sequential(*_model.parts(2 * context.size, context.device, tied=True))
    reference = copy.deepcopy(model)
    data = [[_padded(context, step, each) for each in range(replicas)] for step in range(_STEPS)]
    batches = [Batch(tokens, target=targets) for tokens, targets in (x[replica] for x in data)]
    settings: dict[str, Any] = {"microbatches": 2 * context.size, "seconds": 0.2, "progress": None}
    settings |= {**context.timeouts(), **options}

    def expect(what: str, actual: torch.Tensor | None, wanted: torch.Tensor | None) -> None:
        assert wanted is not None
        context.expect_close(what, actual, wanted, TOLERANCES[torch.float32])

    with Pipeline(model, batches[0], loss_fn=_loss, mesh=mesh, **settings) as pipeline:
        weights = [*pipeline.parameters(), *reference.parameters()]
        optimizer = torch.optim.SGD(weights, LEARNING_RATE)
        for step, (batch, of_all) in enumerate(zip(batches, data, strict=True)):
            tokens, targets = map(torch.cat, zip(*of_all, strict=True))
            wanted = _loss(reference(tokens), targets)
            wanted["loss"].backward()
            norm = nn.utils.clip_grad_norm_(reference.parameters(), MAX_NORM, foreach=False)
            expect(f"in step {step}, the evaluation", pipeline.evaluate(batch).loss, wanted["loss"])
            result = pipeline.step(batch, max_grad_norm=MAX_NORM)
            expect(f"in step {step}, the loss", result.loss, wanted["loss"])
            expect(f"in step {step}, the labels", result.metrics.get("labels"), wanted["labels"])
            expect(f"in step {step}, the gradient norm", result.grad_norm, norm)
            for name, weight in pipeline.named_parameters():
                what = f"in step {step}, the gradient of {name!r}"
                expect(what, weight.grad, reference.get_parameter(name).grad)
            optimizer.step()
            optimizer.zero_grad()
