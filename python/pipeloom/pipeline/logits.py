"""What a model gets in place of its logits, when its output layer is in pieces."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import torch
from torch.nn import functional
from torch.utils import _pytree as pytree

from pipeloom.errors import ExecutorError
from pipeloom.executor._native import extension

# Every stage gets the batch's target under this keyword, which the model never sees.
TARGET = "the target"


def cannot_piece(why: str) -> ExecutorError:
    return ExecutorError(
        f"the output layer cannot run in pieces: {why}. Leave out output_pieces", "INVALID_ARGUMENT"
    )


class StandIn:
    """Takes a tensor's place, and refuses by name what it was not made for."""

    # Completes "its ... go to X".
    _what: str
    shape: torch.Size

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    ndim = property(dim)

    def _refuse(self, use: str, *_: object) -> NoReturn:
        raise cannot_piece(f"its {self._what} go to {use}, which needs them whole")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse(name)

    __add__ = __radd__ = __sub__ = __rsub__ = functools.partialmethod(_refuse, "a sum")
    __mul__ = __rmul__ = __truediv__ = functools.partialmethod(_refuse, "a product")
    __matmul__ = __rmatmul__ = __mul__


def _label_of_each(given: Any, shift: int, shape: torch.Size) -> torch.Tensor | None:
    if not isinstance(given, torch.Tensor) or given.dtype != torch.int64 or given.dim() == 0:
        return None
    later = given[..., shift:]
    if later.numel() != shape.numel():
        later = functional.pad(later, (0, shift), value=-1)
    return later.reshape(shape) if later.numel() == shape.numel() else None


class Labelling:
    """The pieces need each token's label before the model's loss has said what that is.

    So a first run shows which of the batch's tensors they are, and every later one is checked.
    """

    def __init__(self, words: int, pieces: int) -> None:
        self.words = words
        self.vocabulary = extension.Vocabulary(words, pieces)
        # A position or a keyword of the batch, and by how many tokens it is shifted.
        self.source: tuple[int | str, int] | None = None
        # While the model's forward runs.
        self.batch: Mapping[int | str, Any] | None = None

    def begin(self, hidden: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, Any]:
        """Returns the labels. In the first run they number the tokens, and the batch comes too."""
        shape = hidden.shape[:-1]
        if self.batch is None:
            raise cannot_piece("it is called outside the Pipeline's forward, as by a checkpoint")
        if self.source is None:
            return torch.arange(shape.numel(), device=device).view(shape), (self.batch, shape)
        labels = _label_of_each(self.batch.get(self.source[0]), self.source[1], shape)
        return torch.full(shape, -1, device=device) if labels is None else labels, None

    def learn(self, trial: Any, tokens: torch.Tensor, target: torch.Tensor) -> None:
        batch, shape = trial
        if len(target) == 0:
            raise ExecutorError(
                "the example's first microbatch ignores all its labels, so it does not show the "
                "output layer's pieces where they are; give another",
                "INVALID_ARGUMENT",
            )
        for key in sorted(batch, key=lambda each: (each != "labels", each != TARGET)):
            # An unshifted loss counts a last label, for which a shift has none.
            for shift in 1, 0:
                labels = _label_of_each(batch[key], shift, shape)
                if labels is not None and torch.equal(labels.flatten()[tokens], target):
                    self.source = key, shift
                    return
        raise cannot_piece("its labels are no tensor of the batch, as it is or shifted by a token")


class Logits(StandIn):
    """Follows a choice of tokens and a change of shape or type, up to a cross entropy."""

    _what = "logits"

    def __init__(self, scores: torch.Tensor, labels: torch.Tensor, facts: tuple[Any, ...]) -> None:
        """Both have two entries along the vocabulary's axis."""
        self._scores, self._labels, self._facts = scores, labels, facts
        self._labelling, self._trial, self._axis = facts
        sizes = list(scores.shape)
        sizes[self._axis] = self._labelling.words
        self.shape, self.dtype, self.device = torch.Size(sizes), scores.dtype, scores.device

    def _changed(self, change: Callable[[torch.Tensor], torch.Tensor], axis: int = -1) -> Self:
        return type(self)(change(self._scores), change(self._labels), (*self._facts[:2], axis))

    def _as_it_is(self, *args: Any, **kwargs: Any) -> Self:
        return self

    float = double = to = contiguous = _as_it_is

    def _reshaped(self, name: str, *args: Any, **kwargs: Any) -> Self:
        shape = getattr(torch.empty(self.shape, device="meta"), name)(*args, **kwargs).shape
        if self._axis != -1 or shape[-1] != self.shape[-1]:
            self._refuse(name)
        return self._changed(lambda each: each.reshape(*shape[:-1], 2))

    view = reshape = functools.partialmethod(_reshaped, "reshape")
    flatten = functools.partialmethod(_reshaped, "flatten")

    def _permuted(self, name: str, *args: Any) -> Self:
        marked = [1] * self.dim()
        marked[self._axis] = 2
        axis = getattr(torch.empty(marked, device="meta"), name)(*args).shape.index(2)
        return self._changed(lambda each: getattr(each, name)(*args), axis - self.dim())

    transpose = functools.partialmethod(_permuted, "transpose")
    permute = functools.partialmethod(_permuted, "permute")
    movedim = functools.partialmethod(_permuted, "movedim")

    def __getitem__(self, index: Any) -> Self:
        parts = list(index) if isinstance(index, tuple) else [index]
        if any(each is ... for each in parts):
            reaches_words = parts[-1] is not ...
        else:
            masks = [each for each in parts if getattr(each, "dtype", None) is torch.bool]
            reaches_words = len(parts) + sum(each.dim() - 1 for each in masks) >= self.dim()
        takes_all = isinstance(parts[-1], slice) and parts[-1] == slice(None)
        if self._axis != -1 or (reaches_words and not takes_all):
            self._refuse("an index of words")
        return self._changed(lambda each: each[index])

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not functional.cross_entropy:
            if args and isinstance(args[0], cls):
                return getattr(args[0], function.__name__)(*args[1:], **(kwargs or {}))
            raise cannot_piece(f"its logits go to {function.__name__}, which needs them whole")
        call = inspect.signature(function).bind(*args, **(kwargs or {}))
        call.apply_defaults()
        return call.arguments.pop("input")._cross_entropy(**call.arguments)

    def _cross_entropy(
        self, target: torch.Tensor, ignore_index: int, reduction: str, **others: Any
    ) -> torch.Tensor:
        for name, value in others.items():
            if value is not None and not (name == "label_smoothing" and value == 0):
                self._refuse(f"a cross entropy with {name}")
        if target.is_floating_point() or self._axis != 1 - self.dim():
            self._refuse("a cross entropy with probabilities, or over another dimension")
        scores = self._scores if self.dim() == 2 else self._scores.movedim(1, -1)
        labels, ignored = self._labels.select(1, 0), target == ignore_index
        if self._trial is not None:
            self._labelling.learn(self._trial, labels[~ignored], target[~ignored])
        else:
            torch._assert_async(
                ((labels == target) | ignored).all(),
                "the output layer is in pieces, and its loss has other labels than the batch's "
                "tensor that gave them for the example; give an example of real data, or leave out "
                "output_pieces",
            )
        number = ("none", "mean", "sum").index(reduction)
        loss: torch.Tensor = self._labelling.vocabulary.cross_entropy(
            scores, target, number, ignore_index
        )
        return loss


pytree.register_pytree_node(
    Logits,
    lambda logits: ([logits._scores, logits._labels], logits._facts),
    lambda tensors, facts: Logits(*tensors, facts),  # type: ignore[call-arg]
)
