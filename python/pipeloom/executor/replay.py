"""The Python state that a recomputation must find as its forward did, and leave as it is."""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from pipeloom.executor import generators
from pipeloom.executor._native import extension

_CONTAINERS = (collections.Counter, collections.defaultdict, collections.deque, dict, list, set)
_OF_ANY_MODULE = vars(torch.nn.Module()).keys()


def frozen(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its own weights that take no gradient, which a forward may keep state in."""
    weights = module._parameters.items()
    return {k: w for k, w in weights if type(w) is torch.nn.Parameter and not w.requires_grad}


def is_copied(buffer: torch.Tensor) -> bool:
    return buffer.numel() <= extension.MOST_COPIED


def own_attributes(module: torch.nn.Module) -> dict[str, Any]:
    return {name: each for name, each in vars(module).copy().items() if name not in _OF_ANY_MODULE}


def containers_of(module: torch.nn.Module) -> dict[str, Any]:
    """The lists, sets and dicts among those, such as logs and caches."""
    return {k: each for k, each in own_attributes(module).items() if type(each) in _CONTAINERS}


def put_back(entries: dict[str, Any], earlier: dict[str, Any]) -> None:
    for name in entries.keys() - earlier.keys():
        del entries[name]
    # A Counter's own update() would add.
    for name, each in earlier.items():
        entries[name] = each


@contextlib.contextmanager
def leaving_no_trace(roots: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Meanwhile the modules' buffers and containers are copies. Then all attributes go back."""
    with contextlib.ExitStack() as stack:
        for module in dict.fromkeys(each for root in roots for each in root.modules()):
            buffers = module._buffers
            for entries in vars(module), buffers:
                stack.callback(put_back, entries, entries.copy())
            vars(module).update({k: each.copy() for k, each in containers_of(module).items()})
            for name, each in buffers.items():
                if each is not None and is_copied(each):
                    buffers[name] = each.clone()
        yield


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
        weights = [(*each, each[1]._version) for m in self._modules for each in frozen(m).items()]
        try:
            yield
            for name, weight, version in weights:
                if weight._version != version:
                    raise RuntimeError(
                        f"the recomputation changed the frozen weight {name!r} a second time; "
                        "make it a buffer"
                    )
        finally:
            now._restore(self)
