"""Splits a traced backward graph in two."""

import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols


class Halves(NamedTuple):
    # Takes the graph's arguments. Returns its results, with None for those that are left to
    # `weights`, and then that one's arguments.
    inputs: fx.GraphModule
    weights: fx.GraphModule
    # The places among the graph's results of those of `weights`.
    places: list[int]


def _ancestors(nodes: Iterable[Any], stop: Collection[fx.Node] = ()) -> set[fx.Node]:
    found: set[fx.Node] = set()
    pending = [each for each in nodes if isinstance(each, fx.Node)]
    while pending:
        node = pending.pop()
        if node not in found and node not in stop:
            found.add(node)
            pending += node.all_input_nodes
    return found


def _separate_convolutions(graph: fx.Graph) -> None:
    """One operator gives the gradients of a convolution's input, weight and bias."""
    target = torch.ops.aten.convolution_backward.default
    for node in graph.find_nodes(op="call_function", target=target):
        *arguments, (of_input, of_weight, of_bias) = node.args
        if not (of_weight and (of_input or of_bias)):
            continue
        with graph.inserting_after(node):
            own = graph.call_function(target, (*arguments, [False, True, False]))
        first, weight, bias = node.meta["val"]
        own.meta = node.meta | {"val": (None, weight, None)}
        node.args = (*arguments, [of_input, False, of_bias])
        node.meta["val"] = first, None, bias
        for user in list(node.users):
            if user.args[1] == 1:
                user.replace_input_with(node, own)


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _module(
    root: fx.GraphModule, takes: Sequence[fx.Node], runs: set[fx.Node], gives: Sequence[Any]
) -> fx.GraphModule:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in takes:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = dict(node.meta)
    for node in root.graph.nodes:
        if node in runs and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    output = graph.output(tuple(copies[e] if isinstance(e, fx.Node) else e for e in gives))
    # Inductor keeps the strides of these.
    output.meta["user_visible_output_idxs"] = [
        place for place, each in enumerate(gives) if isinstance(each, fx.Node)
    ]
    return fx.GraphModule(root, graph)


def split(backward: fx.GraphModule, late: Collection[int]) -> Halves | None:
    """Leaves to W what only the results at the places `late` need. None if that cannot be done."""
    graph = backward.graph
    if any(map(_writes, graph.nodes)):
        return None
    _separate_convolutions(graph)
    backward.recompile()
    results = list(graph.output_node().args[0])  # type: ignore[arg-type]
    arguments = graph.find_nodes(op="placeholder")
    effects = [each for each in graph.nodes if each.op == "call_function" and each.is_impure()]
    early = _ancestors([*arguments, *effects, *(r for i, r in enumerate(results) if i not in late)])
    # Only tensors and sizes can pass from one graph to the other.
    for node in graph.nodes:
        if node.target is operator.getitem and node.args[0] in early:
            early.add(node)
    places = [i for i in late if isinstance(results[i], fx.Node) and results[i] not in early]
    shared = {each for each in early if each.op != "get_attr"}
    rest = _ancestors((results[place] for place in places), stop=shared)
    sizes = [each for each in arguments if isinstance(each.meta.get("val"), torch.SymInt)]
    needed = (each for each in graph.nodes if each in shared and not rest.isdisjoint(each.users))
    carried = list(dict.fromkeys([*sizes, *needed]))
    values = [each.meta.get("val") for each in carried]
    if (
        not places
        or not all(isinstance(each, torch.Tensor | torch.SymInt) for each in values)
        or free_unbacked_symbols(values) - free_unbacked_symbols([n.meta["val"] for n in sizes])
    ):
        return None
    now = [None if place in places else each for place, each in enumerate(results)]
    return Halves(
        _module(backward, arguments, early, [*now, *carried]),
        _module(backward, carried, rest, [results[place] for place in places]),
        places,
    )
