"""Reads how the stages of a traced model are connected, from the graph that calls them."""

import operator
from typing import Any

import torch
from torch import fx

# A stage, and the position of one of its outputs.
Source = tuple[int, int]


def _calls(graph: fx.Graph) -> list[fx.Node]:
    """By stage. The graph has stages that do not depend on each other in any order."""
    calls = (node for node in graph.nodes if node.op == "call_module")
    return sorted(calls, key=lambda node: int(node.meta["stage_idx"]))


def _source(value: Any, numbers: dict[fx.Node, int]) -> Source | str:
    """An input of the whole model goes by its name."""
    if isinstance(value, fx.Node):
        if value.op == "placeholder":
            return str(value.target)
        if value in numbers:
            return numbers[value], 0
        if value.target is operator.getitem:
            call, position = value.args
            if isinstance(call, fx.Node) and call in numbers and isinstance(position, int):
                return numbers[call], position
    raise NotImplementedError(
        f"a traced stage takes {value}, which is neither an input of the model nor a stage's output"
    )


def _arrivals(sources: list[Source | str], stage: int) -> list[Source]:
    """In the executor's order: from the stage before, and then over each skip connection."""
    sent = {each for each in sources if not isinstance(each, str)}
    return sorted(sent, key=lambda each: (each[0] != stage - 1, each))


class Wiring:
    """What one stage takes and gives."""

    def __init__(self, graph: fx.Graph, stage: int) -> None:
        calls = _calls(graph)
        numbers = {node: index for index, node in enumerate(calls)}
        sources = [[_source(each, numbers) for each in node.args] for node in calls]
        arrivals = [_arrivals(each, index) for index, each in enumerate(sources)]
        self.skips = {
            (producer, consumer)
            for consumer, taken in enumerate(arrivals)
            for producer, _ in taken
            if producer != consumer - 1
        }
        self.routes = {
            consumer: [position for producer, position in taken if producer == stage]
            for consumer, taken in enumerate(arrivals)
            if consumer == stage + 1 or (stage, consumer) in self.skips
        }
        self._stage = stage
        # For each of the module's arguments, a place among those that arrive, or a keyword.
        self._places = [
            each if isinstance(each, str) else arrivals[stage].index(each)
            for each in sources[stage]
        ]
        keywords = {each for taken in sources for each in taken if isinstance(each, str)}
        self._of_others = keywords - set(self._places)

    def examples(self, module: Any) -> list[torch.Tensor]:
        """Of what arrives, from the stage's own graph."""
        nodes = (node for node in module.graph.nodes if node.op == "placeholder")
        pairs = zip(self._places, nodes, strict=True)
        traced = {place: node.meta["val"] for place, node in pairs if isinstance(place, int)}
        return [
            torch.empty(each.shape, dtype=each.dtype, device="meta").requires_grad_(
                each.is_floating_point()
            )
            for _, each in sorted(traced.items())
        ]

    def arrange(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """From what the executor passes to what the module takes."""
        if self._stage == 0:
            return args, {k: v for k, v in kwargs.items() if k not in self._of_others}
        for place in self._places:
            if isinstance(place, str) and place not in kwargs:
                raise ValueError(
                    f"stage {self._stage} takes the model's input {place!r}; pass it to step() "
                    "by that keyword, on this stage's rank too"
                )
        return tuple(kwargs[p] if isinstance(p, str) else args[p] for p in self._places), {}
