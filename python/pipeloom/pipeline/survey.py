"""One run of the whole model, which notes what each part uses of the others."""

import dataclasses
import inspect
import re
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import nn
from torch.nn import functional

from pipeloom.executor.generators import DrawWatch
from pipeloom.pipeline.cut import Call, Cut, Labels, Name, Tap
from pipeloom.pipeline.journal import Journal, leaves_of, map_tensors, tensors_in
from pipeloom.pipeline.own_loss import loss_in, numbers_beside_loss
from pipeloom.pipeline.passage import run_with_taps
from pipeloom.pipeline.store import ByIdentity, Held
from pipeloom.pipeline.strays import Strays
from pipeloom.pipeline.watch import (
    Function,
    Watch,
    describes,
    edited_by,
    in_function,
    name_of,
    version_of,
)

_ATTENTION = re.compile("att(ention|n)", re.IGNORECASE)
_DETACH = {"data", "detach"}


class Visit(NamedTuple):
    call: Call
    module: nn.Module
    may_cut: bool


class Use(NamedTuple):
    """Both ends are places among the visits. Glue belongs to the visit before it."""

    name: Name
    made: int
    used: int
    is_argument: bool


@dataclasses.dataclass
class Findings:
    visits: list[Visit] = dataclasses.field(default_factory=list)
    weights: set[tuple[int, Held]] = dataclasses.field(default_factory=set)
    uses: set[Use] = dataclasses.field(default_factory=set)
    # Where a tensor was made and where it was used, if it took a way that we cannot follow.
    leaks: set[tuple[int, int]] = dataclasses.field(default_factory=set)
    # The places whose gradients reach each tensor that trains and is no weight of the model's.
    strays: list[tuple[torch.Tensor, set[int]]] = dataclasses.field(default_factory=list)
    # For the name of a tapped tensor: the unit, the tap, and whether it has no other way out.
    taps: dict[Name, tuple[nn.Module, Tap, bool]] = dataclasses.field(default_factory=dict)


def _checkpoint() -> types.FrameType | None:
    """The outermost call of torch.utils.checkpoint that we are in."""
    found = None
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not Watch.run.__code__:
        is_there = frame.f_globals.get("__name__") == "torch.utils.checkpoint"
        if is_there and frame.f_code.co_name in ("checkpoint", "_checkpoint_impl"):
            found = frame
        frame = frame.f_back
    return found


def _attributes(module: nn.Module) -> dict[tuple[str, str], Any]:
    return {
        (path, key): value
        for path, each in module.named_modules()
        for key, value in vars(each).items()
        if isinstance(value, torch.Tensor)
    }


def _is_dense(value: Any) -> TypeGuard[torch.Tensor]:
    return type(value) in (torch.Tensor, nn.Parameter) and torch._C._has_storage(value)


class Survey(Watch):
    def __init__(self, cut: Cut) -> None:
        super().__init__(cut)
        self.found = Findings()
        # A followed tensor's names, each with where it got it.
        self._names: ByIdentity[list[tuple[Name, int]]] = ByIdentity()
        # Where a tensor that depends on weights was made inside a unit.
        self._inner: ByIdentity[int] = ByIdentity()
        # Of the tensors that may make up the loss: "labels", "router" or "other".
        self._sources: ByIdentity[set[str]] = ByIdentity()
        self._strays = Strays()
        self._has_cross_entropy = False
        self._region: object = None
        # Since the latest unit.
        self._glue_draws = DrawWatch()
        # Of the unit that is running.
        self._arguments: set[int] = set()
        self._own: set[Held] = set()
        self._batch: dict[int | str, torch.Tensor] = {}
        self._journal = Journal(cut.classes, cut.store.device)

    def through(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        args, kwargs = map_tensors(torch.clone, (tuple(args), dict(kwargs)))
        named = dict(enumerate(args)) | dict(kwargs)
        self._batch = {k: each for k, each in named.items() if isinstance(each, torch.Tensor)}
        versions = [(each, version_of(each)) for each in tensors_in((args, kwargs))]
        buffers = {held: held.tensor for held in self.cut.glue_buffers}
        try:
            result = self.run(args, kwargs)
        finally:
            for held, tensor in buffers.items():
                held.put(tensor)
        self.cut.draws_on_host |= self._glue_draws.end()[1]
        self._use(tensors_in(result))
        self._strays.use(tensors_in(result), self._place)
        self.found.strays = self._strays.lasting(tensors_in((args, kwargs)))
        if self._has_cross_entropy and (loss := loss_in(result)) is not None:
            self.cut.has_balance_loss |= self._sources_of(loss) == {"labels", "router"}
        for name, value in numbers_beside_loss(result) if self.cut.has_balance_loss else ():
            is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
            if is_float and "router" in self._sources_of(value):
                self.cut.balance_losses.add(name)
        self.cut.edits_inputs |= any(version_of(each) != version for each, version in versions)
        return result

    def use_afterwards(self, tensors: list[torch.Tensor]) -> None:
        """For those that a loss function takes from a hook or an attribute."""
        self._use(tensors)
        for name, made in (each for tensor in tensors for each in self._names.get(tensor) or ()):
            if name in self.found.taps:
                module, tap, _ = self.found.taps[name]
                self.found.taps[name] = module, tap, True
                # A later stage has it only while the model's forward runs.
                if tap.attribute is not None:
                    self.found.leaks.add((made, self._place))

    @property
    def _place(self) -> int:
        return max(len(self.found.visits) - 1, 0)

    def _use(self, tensors: list[torch.Tensor], is_argument: bool = False) -> bool:
        """Returns whether any depends on weights."""
        depends = False
        for tensor in tensors:
            names, held = self._names.get(tensor), self.cut.store.find(tensor)
            made = self._inner.get(tensor)
            for name, place in names or ():
                self.found.uses.add(Use(name, place, self._place, is_argument))
            if held is not None:
                self.found.weights.add((self._place, held))
            if made is not None and not names:
                self.found.leaks.add((made, self._place))
            depends |= bool(names) or held is not None or made is not None
        return depends

    def _is_followed(self, tensor: torch.Tensor) -> bool:
        is_inner = self._inner.get(tensor) is not None
        return bool(is_inner or self._names.get(tensor) or self.cut.store.find(tensor))

    def _sources_of(self, tensor: torch.Tensor) -> set[str]:
        if (known := self._sources.get(tensor)) is not None:
            return known
        depends = self._names.get(tensor) or self.cut.store.find(tensor)
        return {"other"} if depends else set()

    def _name(self, source: tuple[Call, str, int], value: Any, plain: list[Any]) -> list[Name]:
        """Names its tensors as a Passage will, but for the arguments that are `plain`."""
        given: list[Name] = []

        def name(tensor: torch.Tensor) -> None:
            given.append((*source, len(given)))
            names = self._names.get(tensor) or []
            if names or not any(each is tensor for each in plain):
                self._names.put(tensor, [*names, (given[-1], self._place)])

        self._journal.encode(value, [], name)
        return given

    def _candidates(self, module: nn.Module) -> list[Tap]:
        name = self.cut.units[module].name
        return [
            Tap(path, each, None, tuple(each._forward_hooks))
            for path, each in module.named_modules(prefix=name)
            if each._forward_hooks
        ]

    def on_unit(self, module: nn.Module, forward: Function, args: Any, kwargs: Any) -> Any:
        self.cut.draws_on_host |= self._glue_draws.end()[1]
        # A backward that runs all of a region again needs all of it on one rank.
        before_it, self._region = self._region, _checkpoint()
        may_cut = not in_function() and (self._region is None or self._region is not before_it)
        self.found.visits.append(Visit(self.call, module, may_cut))
        given = tensors_in((args, kwargs))
        self._use(given, is_argument=True)
        self._strays.notice(each for each in given if not self._is_followed(each))
        self._strays.use(given, self._place)
        self.cut.loose.update(filter(None, map(self.cut.store.find, given)))
        own = self.cut.store.within(module)
        self.found.weights.update((self._place, held) for held in own)

        versions = [(each, version_of(each)) for each in given]
        taps, before = self._candidates(module), _attributes(module)
        self._arguments = {id(each) for each in given}
        self._own = set(own)
        with self.cut.store.lending(own), self:
            result, passed = run_with_taps(taps, forward, args, kwargs)
        self._glue_draws = DrawWatch()
        self.cut.collectors.learn(module, (*enumerate(args), *kwargs.items()))
        for (path, key), value in _attributes(module).items():
            depends = self._inner.get(value) is not None or self._names.get(value)
            if depends and value is not before.get((path, key)):
                passed.append((len(taps), value))
                taps.append(Tap(f"{self.call[0]}.{path}", module.get_submodule(path), key))
        plain = [each for each, version in versions if version_of(each) == version]
        self._name(self.source(self.call[0]), result, plain)
        returned = {id(each) for each in tensors_in(result)}
        for place, value in passed:
            names = self._name(self.source(taps[place].label), value, plain)
            for name, tensor in zip(names, tensors_in(value), strict=False):
                self.found.taps[name] = module, taps[place], id(tensor) not in returned
                if id(tensor) not in returned and not _ATTENTION.search(taps[place].path):
                    self._sources.put(tensor, {"router"})
        return result

    def _present(self, tensor: torch.Tensor) -> torch.Tensor:
        held = self.cut.store.find(tensor)
        if held is None or (self.is_inside and held in self._own):
            return tensor
        self.cut.loose.add(held)
        return self.cut.store.trial_value(held)

    def _draws(self) -> list[torch.Tensor]:
        device = self.cut.store.device
        others = [] if device.type == "cpu" else [torch.get_device_module(device)]
        return [torch.get_rng_state(), *(each.get_rng_state(device) for each in others)]

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name, given = name_of(function), tensors_in((args, kwargs))
        if describes(function, name):
            place = self.where_is(name) if given and self.cut.store.find(given[0]) else None
            return function(*args, **kwargs) if place is None else place
        if function in (functional.embedding, functional.embedding_bag):
            self.cut.renorms |= kwargs.get("max_norm") is not None
        self._strays.notice(each for each in given if not self._is_followed(each))
        if (self.is_inside and name not in _DETACH) or any(map(self._is_followed, given)):
            self._strays.use(given, self._place)
        if self.is_inside:
            self._notice_edit(args[0] if name == "__set__" else edited_by(name, args, kwargs))
            return self._inside(function, args, kwargs, given)
        follows = self._use(given)
        sources = set().union(*map(self._sources_of, given))
        before = [] if follows else self._draws()
        present = map_tensors(self._present, (args, kwargs))
        result = function(*present[0], **present[1])
        if not (follows or name in _DETACH):
            self._strays.follow(given, tensors_in((result, edited_by(name, args, kwargs))))
        if not follows and (
            kwargs.get("generator") is not None or not all(map(torch.equal, before, self._draws()))
        ):
            self.cut.random.add(function)
        if follows or function in self.cut.random:
            self._region = _checkpoint()
            self._name(self.source(name), (result, edited_by(name, *present)), [])
        if function is functional.cross_entropy and not self._has_cross_entropy:
            self._has_cross_entropy = True
            labels = self._find_labels(inspect.signature(function).bind(*args, **kwargs))
            self.cut.labels = self.cut.labels or labels
            sources = sources if labels is None else {"labels"}
        for each in tensors_in((result, edited_by(name, *present))) if sources else ():
            self._sources.put(each, sources)
        return result

    def _notice_edit(self, edited: object) -> None:
        """Under FSDP2 a forward that clamps its weight would edit only a gathered copy."""
        if _is_dense(edited):
            weights = (each for each in self._own if not each.is_buffer and _is_dense(each.tensor))
            memory = edited.untyped_storage()
            self.cut.loose.update(e for e in weights if e.tensor.untyped_storage() is memory)

    def _inside(self, function: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        others = [each for each in given if id(each) not in self._arguments]
        depends = self._use(others) or any(self._names.get(each) for each in given)
        if any(map(self.cut.store.find, given)):
            args, kwargs = map_tensors(self._present, (args, kwargs))
        result = function(*args, **kwargs)
        for each in leaves_of(result) if depends else ():
            if isinstance(each, torch.Tensor) and not self.cut.store.find(each):
                self._inner.put(each, self._place)
        return result

    def _find_labels(self, call: inspect.BoundArguments) -> Labels | None:
        call.apply_defaults()
        target, ignored = call.arguments["target"], call.arguments["ignore_index"]
        if call.arguments["reduction"] != "mean" or call.arguments["weight"] is not None:
            return None
        counted = target[target != ignored]
        if len(counted) == 0:
            return None
        for key, labels in sorted(self._batch.items(), key=lambda each: each[0] != "labels"):
            if labels.dtype != target.dtype:
                continue
            owns = [labels, labels[..., 1:]] if labels.dim() > 1 else [labels]
            shifts = [i for i, own in enumerate(owns) if torch.equal(own[own != ignored], counted)]
            # Both fit where every row starts with padding, and only the places tell them apart.
            if len(shifts) == 2 and target.numel() % len(labels) == 0:
                later = owns[1].flatten(1)
                rows = target.reshape(len(labels), -1)
                return Labels(key, int(torch.equal(rows[:, : later.size(1)], later)), ignored)
            if shifts:
                return Labels(key, shifts[0], ignored)
        return None
