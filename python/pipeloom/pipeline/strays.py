"""Tensors that train and are no parameters of the model, such as DARTS's `alphas`.

Nothing ties their copies, so each rank's would get only its own layers' share of the gradient.
"""

import weakref
from collections.abc import Iterable, Sequence

import torch

from pipeloom.pipeline.store import ByIdentity


class Strays:
    """Follows them through a run without gradients, until they meet the model's own work."""

    def __init__(self) -> None:
        self._found: list[tuple[weakref.ref[torch.Tensor], set[int]]] = []
        # Places in that list.
        self._sources: ByIdentity[set[int]] = ByIdentity()

    def notice(self, tensors: Iterable[torch.Tensor]) -> None:
        """None of them depends on the model's weights."""
        for each in tensors:
            if each.requires_grad and each._base is None and self._sources.get(each) is None:
                self._sources.put(each, {len(self._found)})
                self._found.append((weakref.ref(each), set()))

    def _sources_of(self, tensors: Sequence[torch.Tensor]) -> set[int]:
        return {source for each in tensors for source in self._sources.get(each) or ()}

    def follow(self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
        if sources := self._sources_of(operands):
            for each in results:
                if each.is_floating_point() or each.is_complex():
                    self._sources.put(each, sources)

    def use(self, tensors: Sequence[torch.Tensor], place: int) -> None:
        for source in self._sources_of(tensors):
            self._found[source][1].add(place)

    def lasting(self, batch: Sequence[torch.Tensor]) -> list[tuple[torch.Tensor, set[int]]]:
        """Those that have outlived the run, each with the places that used it."""
        alive = ((each(), places) for each, places in self._found)
        return [
            (each, places)
            for each, places in alive
            if each is not None and not any(each is given for given in batch)
        ]
