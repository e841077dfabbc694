"""The Python state that a recomputation must find as its forward did, and leave as it is."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from pipeloom.executor import generators


class Snapshot:
    """Which tensor each buffer is, and the generators of Python and NumPy."""

    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        self._modules = modules
        self._buffers = [dict(module._buffers) for module in modules]
        self._states = generators.states()

    def keep_what_changed(self) -> None:
        """Generators that the forward left alone may be in use on another thread."""
        self._states = generators.moved_since(self._states)

    def _restore(self, like: "Snapshot") -> None:
        for module, buffers in zip(self._modules, self._buffers, strict=True):
            module._buffers.update(buffers)
        for generator in like._states:
            generator.set(self._states[generator])

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        now = Snapshot(self._modules)
        self._restore(self)
        try:
            yield
        finally:
            now._restore(self)
