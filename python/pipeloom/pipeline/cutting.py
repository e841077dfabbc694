"""Cuts a model into layers, and proves that they compute what it does."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from pipeloom.executor.batch import Batch
from pipeloom.executor.context import muted
from pipeloom.executor.losses import LossFunction
from pipeloom.executor.trial import uncompiled
from pipeloom.pipeline.cut import Cut, Layer, cannot_cut
from pipeloom.pipeline.draws import keeping_generators
from pipeloom.pipeline.factors import Constants
from pipeloom.pipeline.head import Head
from pipeloom.pipeline.logits import cannot_piece
from pipeloom.pipeline.loss_weights import survey_loss
from pipeloom.pipeline.proof import find_fault
from pipeloom.pipeline.rows import check_rows
from pipeloom.pipeline.store import Held, Store
from pipeloom.pipeline.survey import Findings, Survey
from pipeloom.pipeline.trial import try_model
from pipeloom.pipeline.units import find_units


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


@contextlib.contextmanager
def keeping_attributes(model: nn.Module) -> Iterator[None]:
    """Puts back the counters, flags and kept tensors that trial runs of `model` change."""
    plain = torch.Tensor | int | float | None
    before = [
        (vars(module), name, value)
        for module in model.modules()
        if not isinstance(module, nn.modules.lazy.LazyModuleMixin)
        for name, value in vars(module).items()
        if isinstance(value, plain)
    ]
    try:
        yield
    finally:
        for attributes, name, value in before:
            if name in attributes and isinstance(attributes[name], plain):
                attributes[name] = value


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
                "to the code after it or the loss, through an attribute, a cache, a list or "
                "another shared object"
            )
    for tensor, places in found.strays:
        if len(users := sorted({layer_at[place] for place in places})) > 1:
            raise cannot_cut(
                f"{cut.layers[users[0]].name} and {cut.layers[users[-1]].name} use a tensor of the "
                f"shape {list(tensor.shape)} that needs a gradient and is no parameter of the "
                "model, so its copies would train apart; make it an nn.Parameter, keep its module "
                "in an nn.ModuleList, or detach it"
            )
    # An attribute that nothing reads is a placeholder on later stages, and so is never stale.
    tapped = {name for name, (_, tap, _) in found.taps.items() if all_taps or tap.attribute}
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


def _check_shared_buffers(cut: Cut) -> None:
    for held in cut.store.changing:
        users = [layer.name for layer in cut.layers if held in layer.held]
        if len(users) > 1:
            raise cannot_cut(f"both {users[0]} and {users[1]} update the buffer {held.name}")


def _check_shared_memory(cut: Cut) -> None:
    """Two weights in one piece of memory get each other's updates only while it is one."""
    first: dict[int, tuple[Layer, Held]] = {}
    for layer in cut.layers:
        for held in layer.held:
            tensor = held.tensor
            if type(tensor) not in (nn.Parameter, torch.Tensor) or tensor.layout != torch.strided:
                continue
            place, other = first.setdefault(tensor.data_ptr(), (layer, held))
            trains = tensor.requires_grad or other.tensor.requires_grad
            if tensor.data_ptr() and trains and other is not held and place is not layer:
                raise cannot_cut(
                    f"{other.name} and {held.name} are two tensors in the same memory, and would "
                    "train apart; let both modules use one Parameter"
                )


def _check_pieces(cut: Cut, head: Head, found: Findings) -> None:
    if head.labelling.source is None:
        raise cannot_piece("for the example its logits go to no cross entropy")
    if found.visits[-1].module is not list(head.pieces)[-1]:
        raise cannot_piece(f"{found.visits[-1].call[0]} runs after it, or has it inside")
    # They stay whole on each replica.
    cut.loose.update(cut.store.within(head.pieces))


def cut_model(
    model: nn.Module,
    store: Store,
    cases: Sequence[Batch],
    loss_fn: LossFunction | None,
    head: Head | None,
    studies_loss: bool,
    checks_rows: bool,
) -> Cut:
    """Tries the model on the microbatches `cases`, as it is and in its other mode.

    `studies_loss` says that the executor is given no reduction, and will have to find it.
    """
    cut = Cut(model, store, find_units(model), head=head)
    inside = {each for unit in cut.units for each in unit.modules()}
    cut.glue_buffers = [h for h in store.all if h.is_buffer and h.places[0][0] not in inside]
    modes = None, not model.training
    derived = [held for held in store.all if held.is_derived]
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        muted(),
        uncompiled(),
        store.lending(derived),
        keeping_generators(store.device),
    ):
        findings, of_loss = [], []
        for mode in modes:
            with in_mode(model, mode):
                survey = Survey(cut)
                result = survey.through(cases[0].args, cases[0].kwargs)
                if mode is None and loss_fn is not None:
                    of_loss = survey_loss(survey, loss_fn, result, cases[0])
                del result
                findings.append(survey.found)
        # Training may skip blocks at random, and may put them under checkpoints.
        fixed = {v.call for found in findings for v in found.visits if not v.may_cut}
        longest = max(findings, key=lambda found: len(found.visits))
        visits = [each._replace(may_cut=each.call not in fixed) for each in longest.visits]
        _make_layers(cut, Findings(visits))
        cut.layers[-1].held.update(dict.fromkeys(of_loss))
        cut.loose.update(of_loss)
        if head is not None:
            _check_pieces(cut, head, longest)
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
                    if (fault := find_fault(cut, cases, name_it=all_taps)) is not None:
                        break
            if fault is None:
                break
        if fault is not None:
            raise fault
        needs_proof = studies_loss and loss_fn is None and not cut.has_balance_loss
        if checks_rows:
            with in_mode(model, False):
                check_rows(cut, cases, needs_proof)
            with in_mode(model, True):
                try_model(cut, cases)
        if needs_proof:
            constants = cut.constant_factors = Constants()
            for mode in modes:
                with in_mode(model, mode):
                    constants.prove(cut, cases[0])
    _check_shared_buffers(cut)
    _check_shared_memory(cut)
    return cut
