"""Gives a cut model the trial that an executor gives a stage, and cannot give a piece of it."""

from collections.abc import Sequence

import torch
from torch.utils import _pytree as pytree

from pipeloom.executor._native import extension
from pipeloom.executor.batch import Batch, Tensors, named_tensors, with_tensors
from pipeloom.executor.frames import locate
from pipeloom.executor.kept_numbers import KeptNumbers
from pipeloom.executor.splitting import is_block_mask
from pipeloom.executor.trial import Understudy
from pipeloom.pipeline.cut import Cut
from pipeloom.pipeline.journal import map_tensors, tensors_in
from pipeloom.pipeline.piece import ARGUMENTS
from pipeloom.pipeline.proof import run_layers
from pipeloom.pipeline.rows import rows_of


def _without_graph(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().requires_grad_().clone() if tensor.requires_grad else tensor


class _ModelUnderstudy(Understudy):
    def __init__(self, cut: Cut, keywords: dict[str, object]) -> None:
        super().__init__(list(cut.model.modules()), cut.draws_on_host)
        self._cut, self._keywords = cut, keywords

    def _forward(self, inputs: Tensors, microbatch: int, kept: KeptNumbers) -> Tensors:
        kwargs = with_tensors(self._keywords, extension.batch()[1])
        case, passed = Batch._of(kwargs.pop(ARGUMENTS), kwargs, None, None), ()
        for layer in range(len(self._cut.layers)):
            passed = run_layers(self._cut, range(layer, layer + 1), passed, case)
            kept.take_graph(tensors_in(passed))
            # A graph would keep every layer's weights.
            passed = map_tensors(_without_graph, passed)
        return list(tensors_in(passed))


def try_model(cut: Cut, cases: Sequence[Batch]) -> None:
    parts = [{ARGUMENTS: each.args, **each.kwargs} for each in cases]
    if not any(map(is_block_mask, pytree.tree_leaves(parts, is_leaf=is_block_mask))):
        understudy, rows = _ModelUnderstudy(cut, parts[0]), sum(map(rows_of, cases))
        with cut.store.trying():
            extension.try_model(understudy, list(map(named_tensors, parts)), rows, locate)
