"""Cuts a model into layers, and proves that they compute what it does."""

import contextlib
import itertools
import random
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from pipeloom.errors import ExecutorError
from pipeloom.executor.context import muted
from pipeloom.pipeline.cut import Cut, Layer, cannot_cut
from pipeloom.pipeline.journal import map_tensors, tensors_in
from pipeloom.pipeline.passage import Passage
from pipeloom.pipeline.store import Store
from pipeloom.pipeline.survey import Findings, Survey
from pipeloom.pipeline.units import find_units

# The positional and the keyword arguments of the model's forward.
Inputs = tuple[Sequence[Any], Mapping[str, Any]]
_SAMPLE = 4096


@contextlib.contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    numpy = sys.modules.get("numpy.random")
    states = random.getstate(), numpy and numpy.get_state()
    others = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(others, device_type=device.type):
            yield
    finally:
        random.setstate(states[0])
        if numpy is not None:
            numpy.set_state(states[1])


@contextlib.contextmanager
def in_mode(model: nn.Module, training: bool | None) -> Iterator[None]:
    """None leaves each module's mode as it is."""
    modes = {each: each.training for each in model.modules()}
    try:
        if training is not None:
            model.train(training)
        yield
    finally:
        if training is not None:
            # A model's own train() may do more than set the flags.
            model.train(modes[model])
        for each, mode in modes.items():
            each.training = mode


def _make_layers(cut: Cut, found: Findings) -> None:
    after_block = False
    for call, module, may_cut in found.visits:
        is_block = cut.units[module].is_block
        if not cut.layers or (may_cut and (is_block or after_block)):
            cut.layers.append(Layer(call[0] + (f" (call {call[1] + 1})" if call[1] else "")))
        cut.layer_of[call] = len(cut.layers) - 1
        after_block = is_block
    if not cut.layers:
        cut.layers.append(Layer(type(cut.model).__name__))


def _layers_of_visits(cut: Cut, found: Findings) -> list[int]:
    known = (cut.layer_of.get(visit.call, 0) for visit in found.visits)
    return list(itertools.accumulate(known, max)) or [0]


def _add_findings(cut: Cut, found: Findings, all_taps: bool) -> None:
    layer_at = _layers_of_visits(cut, found)
    for place, visit in enumerate(found.visits):
        cut.layers[layer_at[place]].units[visit.module] = None
    for place, held in found.weights:
        cut.layers[layer_at[place]].held[held] = None
    for made, used in sorted(found.leaks):
        if layer_at[made] != layer_at[used]:
            raise cannot_cut(
                f"{found.visits[made].call[0]} hands a tensor to {found.visits[used].call[0]}, or "
                "to the code after it, through a cache, a list or another shared object"
            )
    tapped = set(found.taps if all_taps else ())
    for name, made, used, is_argument in found.uses:
        begins = is_argument and used > 0 and layer_at[used - 1] < layer_at[used]
        last = layer_at[used] - begins
        if name in found.taps and last > layer_at[made]:
            if not (found.taps[name][2] or all_taps):
                continue
            tapped.add(name)
        for layer in cut.layers[layer_at[made] + 1 : last + 1]:
            layer.skips.add(name)
    for module, tap, _ in map(found.taps.__getitem__, sorted(tapped)):
        taps = cut.taps.setdefault(module, [])
        if all(each.label != tap.label for each in taps):
            taps.append(tap)


def _place_the_rest(cut: Cut) -> None:
    """A weight that the example leaves unused goes with the one before it."""
    order = {held: place for place, held in enumerate(cut.store.all)}
    first = {held: layer for layer in reversed(cut.layers) for held in layer.held}
    layer = cut.layers[0]
    for held in cut.store.all:
        layer = first.get(held, layer)
        if not held.is_derived:
            layer.held[held] = None
    for layer in cut.layers:
        layer.held = dict.fromkeys(sorted(layer.held, key=order.__getitem__))


def _sample(result: Any) -> list[torch.Tensor]:
    flat = (each.detach().flatten() for each in tensors_in(result))
    return [each[:: 1 + len(each) // _SAMPLE].to("cpu", copy=True) for each in flat]


def _agree(cut: Cut, ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> bool:
    """The same kernels have run, but an accelerator's may add in another order."""
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        return False
    types = {each.dtype for each in (*theirs, *(held.tensor for held in cut.store.all))}
    if torch.is_autocast_enabled(cut.store.device.type):
        types.add(torch.get_autocast_dtype(cut.store.device.type))
    coarsest = max((torch.finfo(each).eps for each in types if each.is_floating_point), default=0)
    for a, b in zip(ours, theirs, strict=True):
        tolerance = 0.0
        if b.is_floating_point() and len(b):
            eps = torch.finfo(b.dtype).eps if cut.store.device.type == "cpu" else coarsest
            tolerance = 8 * eps * float(b.nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(a, b.to(a.dtype), 0, tolerance, equal_nan=True):
            return False
    return True


def _run(cut: Cut, layers: range, received: Any, inputs: Inputs) -> Any:
    with contextlib.ExitStack() as loan:

        def lend(layer: int) -> None:
            loan.close()
            loan.enter_context(cut.store.lending(cut.layers[layer].held))

        return Passage(cut, layers, None, lend).through(received, *inputs)


def _run_in_pieces(cut: Cut, edges: Sequence[int], cases: Sequence[Inputs]) -> list[torch.Tensor]:
    """Another microbatch follows through each piece, so that nothing left behind can help."""
    ours: Any = ()
    other: Any = ()
    with keeping_generators(cut.store.device):
        for begin, end in itertools.pairwise(edges):
            ours = _run(cut, range(begin, end), ours, cases[0])
            if end == len(cut.layers):
                break
            with keeping_generators(cut.store.device):
                other = _run(cut, range(begin, end), other, cases[-1])
            ours, other = map_tensors(torch.clone, (ours, other))
    return _sample(ours)


def _fault(cut: Cut, cases: Sequence[Inputs], name_it: bool) -> Exception | None:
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


def cut_model(model: nn.Module, store: Store, cases: Sequence[Inputs]) -> Cut:
    """Tries the model on the microbatches `cases`, as it is and in its other mode."""
    cut = Cut(model, store, find_units(model))
    modes = None, not model.training
    derived = [held for held in store.all if held.is_derived]
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        muted(),
        store.lending(derived),
        keeping_generators(store.device),
    ):
        findings = []
        for mode in modes:
            with in_mode(model, mode):
                survey = Survey(cut)
                survey.through(*cases[0])
                findings.append(survey.found)
        # Training may skip blocks at random, and may put them under checkpoints.
        fixed = {v.call for found in findings for v in found.visits if not v.may_cut}
        longest = max(findings, key=lambda found: len(found.visits))
        visits = [each._replace(may_cut=each.call not in fixed) for each in longest.visits]
        _make_layers(cut, Findings(visits))
        if 2 * len(fixed) > len(visits):
            warnings.warn(
                f"{min(fixed)[0]} and most other blocks run inside a reentrant checkpoint, a "
                "checkpoint of several blocks or an autograd function, where no stage can begin; "
                "checkpoint each block with use_reentrant=False, or leave that to pipeloom",
                stacklevel=2,
            )
        # A hook that sees a block's own result is replayed only if the result depends on that.
        for all_taps in False, True:
            for found in findings:
                _add_findings(cut, found, all_taps)
            _place_the_rest(cut)
            for mode in modes:
                with in_mode(model, mode):
                    if (fault := _fault(cut, cases, name_it=all_taps)) is not None:
                        break
            if fault is None:
                break
    if fault is not None:
        raise fault
    return cut
