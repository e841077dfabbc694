"""Replaces a model's output layer, and any embedding that is tied to it, with pieces."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from pipeloom.pipeline.logits import Labelling, Logits, StandIn, cannot_piece
from pipeloom.pipeline.store import Held, list_held

# The list in which a tied embedding holds them.
_PIECES = "weight_pieces"


class Rows(NamedTuple):
    """What a piece's weight is of the model's own."""

    whole: Held
    rows: slice


class Matrix(StandIn):
    """A weight that is in pieces. It tells its shape, and an embedding can look it up."""

    _what = "weights"

    def __init__(self, whole: torch.Tensor, owner: nn.Module, head: "Head") -> None:
        self.shape, self.dtype, self.device = whole.shape, whole.dtype, head.device
        self.requires_grad = whole.requires_grad
        self._owner, self._vocabulary = owner, head.labelling.vocabulary

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.embedding:
            call = inspect.signature(function).bind(*args, **(kwargs or {}))
            tokens, weight, *_ = call.arguments.values()
            special = (
                call.arguments.get(each) for each in ("max_norm", "scale_grad_by_freq", "sparse")
            )
            if hasattr(weight._owner, _PIECES) and not any(special):
                padding = call.arguments.get("padding_idx")
                return weight._vocabulary.embed(
                    tokens,
                    list(getattr(weight._owner, _PIECES)),
                    -1 if padding is None else padding % weight.shape[0],
                )
        raise cannot_piece(f"its weights go to a call of {function.__name__} that needs them whole")


class OutputPiece(nn.Module):
    def __init__(self, labelling: Labelling, number: int, weight: Any, bias: Any = None) -> None:
        super().__init__()
        self._vocabulary, self._number = labelling.vocabulary, number
        self.weight, self.bias = weight, bias

    def forward(
        self, hidden: torch.Tensor, labels: torch.Tensor, scores: torch.Tensor | None
    ) -> torch.Tensor:
        return self._vocabulary.score(self._number, hidden, self.weight, self.bias, labels, scores)


class OutputPieces(nn.ModuleList):
    """A list, so that each piece is a block before which the model may be cut."""

    def __init__(self, pieces: Sequence[OutputPiece], linear: nn.Linear, head: "Head") -> None:
        super().__init__(pieces)
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self.weight = Matrix(linear.weight, self, head)
        self._labelling, self._device = head.labelling, head.device
        self.train(linear.training)

    def forward(self, hidden: torch.Tensor) -> Logits:
        labels, trial = self._labelling.begin(hidden, self._device)
        scores: Any = None
        for piece in self:
            scores = piece(hidden, labels, scores)
        return Logits(
            scores, labels.unsqueeze(-1).expand(*labels.shape, 2), (self._labelling, trial, -1)
        )


def _output_layer(model: nn.Module) -> nn.Linear:
    find: Any = getattr(model, "get_output_embeddings", lambda: None)
    linears = [each for each in model.modules() if isinstance(each, nn.Linear)]
    found = find() or (linears[-1] if linears else None)
    if (
        type(found) is not nn.Linear
        or found is model
        or found._forward_hooks
        or found._forward_pre_hooks
    ):
        raise cannot_piece(f"it is a {type(found).__name__}, and no plain nn.Linear without hooks")
    return found


class Head:
    """Changes `model`, until `undo`."""

    def __init__(self, model: nn.Module, count: int, device: torch.device) -> None:
        self.device = device
        self._linear = linear = _output_layer(model)
        self.labelling = Labelling(linear.out_features, count)
        everything = list_held(model)
        own = (each for each in (linear.weight, linear.bias) if each is not None)
        # The tensors that the model had.
        self._wholes = {next(h for h in everything if h.tensor is each): each for each in own}
        begin = self.labelling.vocabulary.begin
        ranges = [slice(begin(number), begin(number + 1)) for number in range(count)]
        self._parts = {
            whole: [whole.like(tensor.detach()[rows].clone()) for rows in ranges]
            for whole, tensor in self._wholes.items()
        }
        each_piece = enumerate(zip(*self._parts.values(), strict=True))
        self.pieces = OutputPieces(
            [OutputPiece(self.labelling, number, *weights) for number, weights in each_piece],
            linear,
            self,
        )
        self._parents = [
            (parent, key)
            for parent in model.modules()
            for key, child in parent._modules.items()
            if child is linear
        ]
        # By an embedding.
        self._lists: dict[nn.Module, nn.ParameterList] = {}
        self._apply()
        rows_of = {
            id(part): Rows(whole, rows)
            for whole, parts in self._parts.items()
            for part, rows in zip(parts, ranges, strict=True)
        }
        self._parts = {}
        # By the name of a piece's weight.
        self.rows = {
            h.name: rows_of[id(h.tensor)] for h in list_held(model) if id(h.tensor) in rows_of
        }

    def _apply(self) -> None:
        for whole, tensor in self._wholes.items():
            for module, key in whole.places:
                if module is self._linear:
                    continue
                del module._parameters[key]
                setattr(module, key, Matrix(tensor, module, self))
                if isinstance(module, nn.Embedding):
                    if module not in self._lists:
                        self._lists[module] = nn.ParameterList(self._parts[whole])
                    module.add_module(_PIECES, self._lists[module])
        for parent, key in self._parents:
            parent._modules[key] = self.pieces

    def undo(self) -> None:
        for whole, tensor in self._wholes.items():
            for module, key in whole.places:
                vars(module).pop(key, None)
                module._modules.pop(_PIECES, None)
            whole.put(tensor)
        for parent, key in self._parents:
            parent._modules[key] = self._linear

    def drop_wholes(self) -> None:
        """From now on they would be stale."""
        self.undo()
        self._wholes = {
            h: h.like(torch.empty_like(t, device="meta")) for h, t in self._wholes.items()
        }
        self.undo()
        self._apply()

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        self.undo()
        try:
            yield
        finally:
            self._apply()
