"""Holds a cut model against its own forward, before anything is trained."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pipeloom.errors import ExecutorError
from pipeloom.executor.batch import Batch
from pipeloom.pipeline.cut import Call, Cut, cannot_cut
from pipeloom.pipeline.draws import keeping_generators
from pipeloom.pipeline.journal import map_tensors, tensors_in
from pipeloom.pipeline.passage import Passage

_SAMPLE = 1024


def _sample(result: Any) -> list[torch.Tensor]:
    flat = (each.detach().flatten() for each in tensors_in(result))
    return [each[:: 1 + len(each) // _SAMPLE].to("cpu", copy=True) for each in flat]


def coarsest_rounding(cut: Cut, results: Sequence[torch.Tensor] = ()) -> float:
    types = {each.dtype for each in (*results, *(held.tensor for held in cut.store.all))}
    if torch.is_autocast_enabled(cut.store.device.type):
        types.add(torch.get_autocast_dtype(cut.store.device.type))
    return max((torch.finfo(each).eps for each in types if each.is_floating_point), default=0)


def _agree(cut: Cut, ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> bool:
    """The same kernels have run, but an accelerator's may add in another order."""
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        return False
    coarsest = coarsest_rounding(cut, theirs)
    for a, b in zip(ours, theirs, strict=True):
        tolerance = 0.0
        if b.is_floating_point() and len(b):
            eps = torch.finfo(b.dtype).eps if cut.store.device.type == "cpu" else coarsest
            tolerance = 8 * eps * float(b.nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(a, b.to(a.dtype), 0, tolerance, equal_nan=True):
            return False
    return True


def run_layers(
    cut: Cut,
    layers: range,
    received: Any,
    case: Batch,
    on_call: Callable[[Call, Any], object] | None = None,
) -> Any:
    derived = [held for held in cut.store.all if held.is_derived]
    with cut.store.lending(derived), contextlib.ExitStack() as loan:

        def lend(layer: int) -> None:
            loan.close()
            loan.enter_context(cut.store.lending(cut.layers[layer].held))

        return Passage(cut, layers, None, lend, on_call).through(received, case.args, case.kwargs)


def _run_in_pieces(cut: Cut, edges: Sequence[int], cases: Sequence[Batch]) -> list[torch.Tensor]:
    """Returns samples of every unit's arguments, since a head of zeros hides all from the result.

    Another microbatch follows through each piece, so that nothing left behind can help.
    """
    samples: list[torch.Tensor] = []
    ours: Any = ()
    other: Any = ()
    with keeping_generators(cut.store.device):
        for layers in itertools.starmap(range, itertools.pairwise(edges)):
            ours = run_layers(
                cut, layers, ours, cases[0], lambda _, given: samples.extend(_sample(given))
            )
            if layers.stop == len(cut.layers):
                break
            with keeping_generators(cut.store.device):
                other = run_layers(cut, layers, other, cases[-1])
            ours, other = map_tensors(torch.clone, (ours, other))
    return samples + _sample(ours)


def find_fault(cut: Cut, cases: Sequence[Batch], name_it: bool) -> Exception | None:
    count = len(cut.layers)
    whole = _run_in_pieces(cut, [0, count], cases)

    def trouble(edges: Sequence[int]) -> str | None:
        try:
            same = _agree(cut, _run_in_pieces(cut, edges, cases), whole)
        except Exception as error:
            if isinstance(error, ExecutorError | torch.OutOfMemoryError) and name_it:
                raise
            return f"fails with {type(error).__name__}: {error}"
        return None if same else "computes something else"

    if (anywhere := trouble(range(count + 1))) is None:
        return None
    if name_it and trouble([0, count]) is not None:
        return cannot_cut(
            f"two runs of {type(cut.model).__name__} from one seed give different results"
        )
    for edge in range(1, count) if name_it else ():
        if (there := trouble([0, edge, count])) is not None:
            return cannot_cut(f"cut before {cut.layers[edge].name}, it {there}")
    return cannot_cut(f"cut between all the blocks of {type(cut.model).__name__}, it {anywhere}")
