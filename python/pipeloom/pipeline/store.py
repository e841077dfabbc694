"""A model's weights and buffers, which come to the device only while they are needed."""

import contextlib
import dataclasses
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from pipeloom.executor._native import extension
from pipeloom.executor.stand_ins import is_blank, noisy

_Value = TypeVar("_Value")


class ByIdentity(Generic[_Value]):
    """A map from tensors that keeps none of them alive."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[torch.Tensor], _Value]] = {}

    def get(self, tensor: torch.Tensor) -> _Value | None:
        entry = self._entries.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def put(self, tensor: torch.Tensor, value: _Value) -> None:
        self._entries[id(tensor)] = weakref.ref(tensor), value


@dataclasses.dataclass(eq=False)
class Held:
    """One weight or buffer, under all the names that the model has for it."""

    is_buffer: bool
    # A buffer that no checkpoint holds. Every rank keeps it.
    is_derived: bool
    names: list[str] = dataclasses.field(default_factory=list)
    places: list[tuple[nn.Module, str]] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def tensor(self) -> torch.Tensor:
        tensor: torch.Tensor = getattr(*self.places[0])
        return tensor

    @property
    def is_single_buffer(self) -> bool:
        return self.is_buffer and self.tensor.numel() == 1

    def put(self, tensor: torch.Tensor) -> None:
        for module, key in self.places:
            tensors: Any = module._buffers if self.is_buffer else module._parameters
            tensors[key] = tensor

    def like(self, values: torch.Tensor) -> torch.Tensor:
        """A tensor that can take its place."""
        if self.is_buffer:
            return values
        weight = nn.Parameter(values, self.tensor.requires_grad)
        vars(weight).update(vars(self.tensor))
        return weight


def list_held(model: nn.Module) -> list[Held]:
    found: dict[int, Held] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for is_buffer, tensors in enumerate((module._parameters, module._buffers)):
            for key, tensor in tensors.items():
                if tensor is None:
                    continue
                is_derived = key in module._non_persistent_buffers_set
                held = found.setdefault(id(tensor), Held(bool(is_buffer), is_derived))
                held.names.append(f"{path}.{key}" if path else key)
                held.places.append((module, key))
    return list(found.values())


def places_of(model: nn.Module) -> set[tuple[str, nn.Module, int]]:
    """For each place that has a weight: its key, its module, and how many places share it."""
    found = [
        (k, m, id(w)) for m in model.modules() for k, w in m._parameters.items() if w is not None
    ]
    sharing = Counter(each[2] for each in found)
    return {(key, module, sharing[weight]) for key, module, weight in found}


class Store:
    """`fetch` gives the values of a tensor that is on the meta device."""

    def __init__(
        self, model: nn.Module, device: torch.device, fetch: Callable[[Held], torch.Tensor]
    ) -> None:
        self.device = device
        self.all = list_held(model)
        self._fetch = fetch
        self._known: ByIdentity[Held] = ByIdentity()
        self.notice(self.all)
        # The buffers that have changed while they were lent.
        self.changing: set[Held] = set()
        self._of_module: dict[nn.Module, list[Held]] = {}
        for held in self.all:
            for module, _ in held.places:
                self._of_module.setdefault(module, []).append(held)
        # While a model is only tried, equal blocks borrow the first one's values.
        first: dict[object, Held] = {}
        self._lender = {
            held: first.setdefault(
                (re.sub(r"\d+", "", held.name, count=1), held.tensor.shape, held.tensor.dtype), held
            )
            for held in self.all
            if held.tensor.is_meta
        }
        self._borrowed: dict[Held, torch.Tensor] = {}
        self._is_trying = False

    def find(self, tensor: torch.Tensor) -> Held | None:
        held = self._known.get(tensor)
        return None if held is None or held.is_derived else held

    def within(self, module: nn.Module) -> list[Held]:
        found = (held for each in module.modules() for held in self._of_module.get(each, ()))
        return [held for held in dict.fromkeys(found) if not held.is_derived]

    def trial_value(self, held: Held) -> torch.Tensor:
        """Nothing that is done to the result changes the model."""
        tensor = held.tensor
        if tensor.is_meta:
            lender = held if held.is_derived else self._lender[held]
            if lender not in self._borrowed:
                # A trial would take the random numbers of a new weight for dropout's.
                fetched = extension.unseen(lambda: self._fetch(lender))
                self._borrowed[lender] = fetched.to(self.device)
            values = self._borrowed[lender]
            lent = held.like(values.clone() if held.is_buffer else values.detach())
        else:
            lent = held.like(tensor.detach().to(self.device, copy=True))
        if self._is_trying and extension.unseen(lambda: is_blank(lent)):
            return held.like(extension.unseen(lambda: noisy(lent)))
        return lent

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """Meanwhile it adds noise to a blank weight, and buffers of one number can count."""
        with self.lending(each for each in self.all if each.is_single_buffer):
            self._is_trying = True
            try:
                yield
            finally:
                self._is_trying = False

    @contextlib.contextmanager
    def lending(self, wanted: Iterable[Held]) -> Iterator[None]:
        before = {held: held.tensor for held in wanted}
        if lenders := {self._lender.get(held) for held in before if not held.is_derived}:
            self._borrowed = {
                k: v for k, v in self._borrowed.items() if k in lenders or k.is_derived
            }
        try:
            for held in before:
                self._put(held, self.trial_value(held))
            yield
            for held, tensor in before.items():
                if held.is_buffer:
                    after = held.tensor
                    self._put(held, tensor)
                    if not torch.equal(after, self.trial_value(held)):
                        self.changing.add(held)
                    if self._is_trying and held.is_single_buffer:
                        before[held] = after
        finally:
            for held, tensor in before.items():
                self._put(held, tensor)
            torch.clear_autocast_cache()

    def take(self, wanted: Iterable[Held]) -> None:
        """Gives them their own values for good. The rest leave the device."""
        self._borrowed.clear()
        kept = {*wanted, *(held for held in self.all if held.is_derived)}
        for held in sorted(self.all, key=kept.__contains__):
            tensor = held.tensor
            home = self.device if held in kept else torch.device("cpu")
            if tensor.device == home or (held not in kept and tensor.is_meta):
                continue
            values = (self._fetch(held) if tensor.is_meta else tensor.detach()).to(home)
            # As Module.to does, so that an optimiser which is already there has the weight.
            if held.is_buffer or not torch._has_compatible_shallow_copy_type(tensor, values):
                self._put(held, held.like(values))
            else:
                tensor.grad, tensor.data = None, values

    def replace(self, held: Held, values: torch.Tensor) -> None:
        self._put(held, held.like(values))

    def notice(self, replaced: Iterable[Held]) -> None:
        """After a wrapper or the model itself has replaced their tensors."""
        for held in replaced:
            self._known.put(held.tensor, held)

    def _put(self, held: Held, tensor: torch.Tensor) -> None:
        self._known.put(tensor, held)
        held.put(tensor)
