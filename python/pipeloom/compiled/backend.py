"""A compiled region is one node of autograd's graph, which the executor cannot split.

So its matrices go in through a second node. The region's own backward computes all else, and
leaves their gradients to that one. It leads only to weights, and so runs in W, or outside a
pipeline a moment later.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch._inductor import compile_fx as inductor

from pipeloom.compiled.halves import Halves, split

# What a region's backward has left to do. It returns gradients by their weights' positions.
_Work = list[Callable[[], dict[int, torch.Tensor]]]
_share_memory = torch._C._is_alias_of  # type: ignore[attr-defined]


class WeightGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: _Work, *weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.work = work
        ctx.set_materialize_grads(False)
        return tuple(weight.detach() for weight in weights)

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        gradients = list(given)
        for position, late in ctx.work.pop()().items() if ctx.work else ():
            other = gradients[position]
            gradients[position] = late if other is None else other + late
        return None, *gradients


def _hand_work_to_region(outputs: Sequence[Any], behind: Any) -> None:
    """A region that is not found computes all of its gradients at once."""
    pending: list[Any] = [each.grad_fn for each in outputs if isinstance(each, torch.Tensor)]
    seen = {None, behind}
    while pending:
        node = pending.pop()
        if node in seen or node._sequence_nr() < behind._sequence_nr():
            continue
        seen.add(node)
        following = [each for each, _ in node.next_functions]
        if hasattr(node, "_forward_cls") and behind in following:
            node.pipeloom_work = behind.work
            return
        pending += following


class _SplitBackward:
    """Is called as Inductor's own result is, with a list that it empties."""

    def __init__(self, halves: Halves, positions: Sequence[int], options: dict[str, Any]) -> None:
        # Wrappers copy an instance's attributes, and not its class's.
        self._boxed_call = True
        self._places, self._positions = halves.places, positions
        self._carried = len(halves.weights.graph.find_nodes(op="placeholder"))
        self._inputs = self._compile(halves.inputs, options)
        # A backward may write to some of its arguments, which it knows by their places.
        others = {"is_backward": False, "static_input_idxs": []}
        self._weights = self._compile(halves.weights, options | others)

    @staticmethod
    def _compile(half: fx.GraphModule, options: dict[str, Any]) -> Any:
        examples = [each.meta.get("val") for each in half.graph.find_nodes(op="placeholder")]
        return inductor.compile_fx_inner(half, examples, **options)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        results = list(self._inputs(arguments))
        carried = results[-self._carried :]
        del results[-self._carried :]
        work = getattr(torch._C._current_autograd_node(), "pipeloom_work", None)
        # A graph that is kept may be differentiated again.
        if work is None or torch._C._autograd._get_current_graph_task_keep_graph():
            for place, gradient in zip(self._places, self._weights(carried), strict=True):
                results[place] = gradient
            return results
        tensors = [each for each in carried if isinstance(each, torch.Tensor)]
        # Whatever gets a gradient next may write to it.
        for place, each in enumerate(results):
            if isinstance(each, torch.Tensor) and any(_share_memory(each, t) for t in tensors):
                results[place] = each.clone()
        versions = [(each, each._version) for each in tensors]
        work[:] = [functools.partial(self._finish, carried, versions)]
        return results

    def _finish(
        self, carried: list[Any], versions: list[tuple[torch.Tensor, int]]
    ) -> dict[int, torch.Tensor]:
        if any(each._version != version for each, version in versions):
            raise RuntimeError(
                "a tensor that a compiled region needs for its weights' gradients has been "
                "modified by an inplace operation since its inputs' were computed"
            )
        versions.clear()
        return dict(zip(self._positions, self._weights(carried), strict=True))


def _compile_graph(
    matrices: Sequence[int], graph: fx.GraphModule, examples: Any, **options: Any
) -> Any:
    """`matrices` are places among the region's arguments."""
    if options.get("is_backward"):
        owners = [
            getattr(e, "grad_of", None) for e in graph.graph.output_node().meta.get("desc", ())
        ]
        positions = {
            place: matrices.index(owner.idx)  # type: ignore[union-attr]
            for place, owner in enumerate(owners)
            if type(owner).__name__ == "PlainAOTInput" and owner.idx in matrices  # type: ignore[union-attr]
        }
        if (halves := split(graph, positions)) is not None:
            return _SplitBackward(halves, [positions[each] for each in halves.places], options)
    return inductor.compile_fx_inner(graph, examples, **options)


def backend(
    graph: fx.GraphModule,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Takes Inductor's `mode` and `options`."""
    patches = dict(torch._inductor.list_mode_options(mode) if mode else {}) | dict(options or {})
    if patches.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs):
        raise NotImplementedError(
            "a CUDA graph overwrites what W still needs; use a mode without them, such as "
            '"max-autotune-no-cudagraphs"'
        )
    trained = [(i, e) for i, e in enumerate(examples) if getattr(e, "requires_grad", False)]
    # The gradients of vectors cost less than it would to keep what they are made of.
    matrices = [i for i, each in trained if type(each) is nn.Parameter and each.dim() > 1]
    if not matrices or all(isinstance(each, nn.Parameter) for _, each in trained):
        return inductor.compile_fx(graph, examples, config_patches=patches)  # type: ignore[return-value]
    # That cache holds Inductor's whole backwards. The halves go to the cache of graphs.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        inner = functools.partial(_compile_graph, matrices)
        region: Any = inductor.compile_fx(graph, examples, inner, config_patches=patches)

    def run(*given: Any) -> Any:
        arguments = list(given)
        aliases = WeightGradients.apply([], *(given[place] for place in matrices))
        if aliases[0].grad_fn is None:
            return region(*given)
        for place, alias in zip(matrices, aliases, strict=True):
            arguments[place] = alias
        outputs = region(*arguments)
        _hand_work_to_region(outputs, aliases[0].grad_fn)
        return outputs

    return run
