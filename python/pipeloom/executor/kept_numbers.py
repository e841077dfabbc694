"""The numbers with which a forward's hooks and custom functions will compute its backward."""

from collections.abc import Iterable
from typing import Any

import torch

from pipeloom.executor.closures import reachable

# By the name of what has kept them.
Numbers = dict[str, list[float]]


class KeptNumbers(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.numbers: Numbers = {}
        self.nodes = 0
        # By their identity: the tensors that were made of one.
        self._wrapped: dict[int, tuple[torch.Tensor, float]] = {}

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.register_hook:
            self._take("a tensor's hook", args[1:])
        result = function(*args, **(kwargs or {}))
        if function is torch.tensor and args and isinstance(args[0], float):
            self._wrapped[id(result)] = result, args[0]
        return result

    def take_saved(self, tensor: torch.Tensor) -> None:
        """As a hook for saved tensors, it keeps none."""
        if id(tensor) in self._wrapped:
            self._take("a tensor that is saved for the backward", self._wrapped[id(tensor)][1])

    def _take(self, name: str, holder: object) -> None:
        if found := reachable(holder, float):
            self.numbers.setdefault(name, []).extend(found)

    def take_graph(self, outputs: Iterable[torch.Tensor | None]) -> None:
        """A loss has its own checks."""
        pending: list[Any] = [each.grad_fn for each in outputs if each is not None and each.dim()]
        seen = {None}
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                self.nodes += 1
                pending += (each for each, _ in node.next_functions)
                self._take(node.name(), getattr(node, "__dict__", None))
