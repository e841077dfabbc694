"""The Python state that a recomputation must find as its forward did, and leave as it is."""

import contextlib
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch


class Snapshot:
    """Which tensor each buffer is, and the generators of Python and NumPy."""

    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        self._modules = modules
        self._buffers = [dict(module._buffers) for module in modules]
        self._python: Any = random.getstate()
        self._numpy = sys.modules.get("numpy.random")
        self._numpys: Any = self._numpy and self._numpy.get_state()

    def keep_what_changed(self) -> None:
        """Generators that the forward left alone may be in use on another thread."""
        if self._python == random.getstate():
            self._python = None
        if self._numpy is not None:
            now = self._numpy.get_state()
            if now[2:] == self._numpys[2:] and (now[1] == self._numpys[1]).all():
                self._numpy = None

    def _restore(self, like: "Snapshot") -> None:
        for module, buffers in zip(self._modules, self._buffers, strict=True):
            module._buffers.update(buffers)
        if like._python is not None:
            random.setstate(self._python)
        if like._numpy is not None:
            like._numpy.set_state(self._numpys)

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        now = Snapshot(self._modules)
        self._restore(self)
        try:
            yield
        finally:
            now._restore(self)
