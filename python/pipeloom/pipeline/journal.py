"""What earlier stages' work has returned, without the tensors' values.

An entry is JSON. A number stands for a new tensor, of the shape and type with that number in
`kinds`. A list starts with a letter that says what it stands for.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch


def parts_of(value: object) -> dict[Any, Any] | None:
    """What a container holds, by position or by name."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    fields = getattr(type(value), "__dataclass_fields__", None)
    return None if fields is None else {name: getattr(value, name, None) for name in fields}


def leaves_of(value: object) -> Iterator[Any]:
    parts = None if isinstance(value, torch.Tensor) else parts_of(value)
    if parts is None:
        yield value
    for each in parts.values() if parts else ():
        yield from leaves_of(each)


def tensors_in(value: object) -> list[torch.Tensor]:
    return [each for each in leaves_of(value) if isinstance(each, torch.Tensor)]


def is_small(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 0 and tensor.is_cpu and not (tensor.requires_grad or tensor.is_complex())


def _rebuild(kind: Any, keys: Sequence[Any], values: Sequence[Any]) -> Any:
    if issubclass(kind, tuple | list):
        return kind(*values) if hasattr(kind, "_make") else kind(values)
    named = dict(zip(keys, values, strict=True))
    return kind(**named) if hasattr(kind, "__dataclass_fields__") else kind(named)


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """A container in which nothing changes is returned itself."""
    if isinstance(value, torch.Tensor):
        return change(value)
    parts = parts_of(value) or {}
    changed = [map_tensors(change, each) for each in parts.values()]
    if all(new is old for new, old in zip(changed, parts.values(), strict=True)):
        return value
    return _rebuild(type(value), list(parts), changed)


class Journal:
    def __init__(self, classes: dict[str, type], device: torch.device, text: str = "") -> None:
        self._classes = classes
        self._device = device
        self.entries: list[Any]
        # Those tensors that are sent too, by their numbers.
        self.carried: list[int]
        self._kinds: list[list[Any]]
        # Single numbers on the host, such as decisions, which travel as text.
        self._small: list[tuple[int, str, Any]]
        # `seed` is for Python's and NumPy's generators.
        parts = json.loads(text or "[[],[],[],[],0,0]")
        self.entries, self.carried, self._kinds, self._small, self.digest, self.seed = parts

    def text(self) -> str:
        parts = self.entries, self.carried, self._kinds, self._small, self.digest, self.seed
        return json.dumps(parts, separators=(",", ":"))

    def small(self) -> dict[int, torch.Tensor]:
        return {
            number: torch.tensor(value, dtype=getattr(torch, dtype), device="cpu")
            for number, dtype, value in self._small
        }

    def set_small(self, tensors: dict[int, torch.Tensor]) -> None:
        self._small = [(n, str(each.dtype)[6:], each.item()) for n, each in tensors.items()]

    def kind_of(self, tensor: torch.Tensor) -> int:
        kind = [str(tensor.dtype)[6:], tensor.requires_grad, *tensor.shape]
        if kind not in self._kinds:
            self._kinds.append(kind)
        return self._kinds.index(kind)

    def placeholder(self, kind: int) -> torch.Tensor:
        dtype, needs_gradient, *shape = self._kinds[kind]
        return torch.empty(
            shape, dtype=getattr(torch, dtype), device="meta", requires_grad=needs_gradient
        )

    def encode(self, value: Any, given: list[Any], tensor: Callable[[torch.Tensor], Any]) -> Any:
        """`given` are the leaves of the call's arguments."""
        if isinstance(value, torch.Tensor):
            return tensor(value)
        if value is None:
            return None
        if isinstance(value, int | float | str):
            return ["v", value]
        if isinstance(value, torch.dtype):
            return ["t", str(value)[6:]]
        if isinstance(value, torch.device):
            return ["d"]
        place = next((i for i, each in enumerate(given) if each is value), None)
        if place is not None:
            return ["o", place]
        if (parts := parts_of(value)) is None:
            return None
        inner = [self.encode(each, given, tensor) for each in parts.values()]
        if type(value) is tuple:
            return ["(", *inner]
        name = f"{type(value).__module__}.{type(value).__qualname__}"
        self._classes.setdefault(name, type(value))
        return ["c", name, list(parts), *inner]

    def decode(self, entry: Any, given: list[Any], tensor: Callable[[Any], torch.Tensor]) -> Any:
        match entry:
            case None:
                return None
            case ["v", value]:
                return value
            case ["t", name]:
                return getattr(torch, name)
            case ["d"]:
                return self._device
            case ["o", place]:
                return given[place]
            case ["(", *inner]:
                return tuple(self.decode(each, given, tensor) for each in inner)
            case ["c", name, keys, *inner]:
                values = [self.decode(each, given, tensor) for each in inner]
                return _rebuild(self._classes[name], keys, values)
        return tensor(entry)
