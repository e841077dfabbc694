"""A run of a model's layers as one module, which an executor can take for a stage."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from pipeloom.executor._native import extension
from pipeloom.executor.context import report, report_returned, stage_context
from pipeloom.pipeline.cut import Cut
from pipeloom.pipeline.own_loss import loss_in, numbers_beside_loss
from pipeloom.pipeline.passage import Passage

# Every stage runs the model's forward, so the positional arguments go to all as a keyword.
ARGUMENTS = "positional arguments"


class Piece(nn.Module):
    """Its weights have the model's own names. With `own_loss`, the last returns (loss, output)."""

    def __init__(self, cut: Cut, layers: range, own_loss: bool) -> None:
        super().__init__()
        self.cut, self.layers, self.own_loss = cut, layers, own_loss
        self.held = cut.held_by(layers.start, layers.stop)
        self.keeps_output = False
        for layer in cut.layers[layers.start : layers.stop]:
            self._modules.update((cut.units[each].name, each) for each in layer.units)
        inside = {held for each in self.children() for held in cut.store.within(each)}
        for held in self.held:
            if held not in inside:
                tensors: Any = self._buffers if held.is_buffer else self._parameters
                tensors[held.name] = held.tensor

    def tied(self) -> dict[str, torch.Tensor]:
        """The weights that other layers use too."""
        before = self.cut.held_by(0, self.layers.start)
        after = self.cut.held_by(self.layers.stop, len(self.cut.layers))
        shared = (held for held in self.held if held in before or held in after)
        return {held.name: held.tensor for held in shared if not held.is_buffer}

    def forward(self, /, *received: Any, **kwargs: Any) -> Any:
        args = kwargs.pop(ARGUMENTS, ())
        passage = Passage(self.cut, self.layers, self.held, extension.begin_layer)
        buffers = {held: held.tensor for held in self.cut.glue_buffers}
        output = passage.through(received, args, kwargs)
        for held, tensor in buffers.items() if buffers and stage_context().recomputing else ():
            held.put(tensor)
        if self.layers.stop < len(self.cut.layers):
            return output
        if isinstance(output, Mapping) and "past_key_values" in output:
            # It has only this stage's blocks.
            output = type(output)(**{k: v for k, v in output.items() if k != "past_key_values"})
        if not self.own_loss:
            return output
        for name, value in numbers_beside_loss(output):
            (report if name in self.cut.balance_losses else report_returned)(name, value)
        loss = loss_in(output)
        return loss, output if self.keeps_output else None
