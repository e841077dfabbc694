"""One stage's run of the model's own forward.

It starts from the top. Work that depends on weights and belongs to earlier stages is not done: its
results come from the journal that they have sent, as placeholders but for the tensors that are
still needed. Masks, position tables and the like are computed as ever. The run ends at the first
call of a later stage's unit.
"""

import contextlib
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from pipeloom.executor import generators
from pipeloom.executor.boundary import Note
from pipeloom.executor.context import muted
from pipeloom.pipeline.cut import Call, Cut, Name, Tap, cannot_cut
from pipeloom.pipeline.journal import Journal, is_small, leaves_of, map_tensors, tensors_in
from pipeloom.pipeline.late_weights import check_use
from pipeloom.pipeline.store import ByIdentity, Held
from pipeloom.pipeline.watch import (
    Function,
    Watch,
    describes,
    edited_by,
    in_function,
    name_of,
    version_of,
)

_Source = tuple[Call, str, int]
# Each entry has a few digits of the digest, so that the model is handed no other call's result.
_CHECKS = 1000


class _Stop(BaseException):
    """No `except Exception` of the model's catches it."""


def run_with_taps(
    taps: Sequence[Tap], forward: Function, args: Any, kwargs: Any
) -> tuple[Any, list[tuple[int, Any]]]:
    """Returns the result, and what has passed each tap with that tap's place."""
    passed: list[tuple[int, Any]] = []
    with contextlib.ExitStack() as stack:
        for place, tap in enumerate(taps):
            if tap.attribute is None:

                def note(_: object, __: object, output: Any, place: int = place) -> None:
                    passed.append((place, output))

                stack.enter_context(tap.module.register_forward_hook(note, prepend=True))
        result = forward(*args, **kwargs)
    for place, tap in enumerate(taps):
        if tap.attribute is not None:
            passed.append((place, getattr(tap.module, tap.attribute, None)))
    return result, passed


class Passage(Watch):
    """Runs the layers from `begin` up to `end`, which may use `held`."""

    def __init__(
        self,
        cut: Cut,
        layers: range,
        held: Collection[Held] | None,
        on_layer: Callable[[int], object],
        on_call: Callable[[Call, Any], object] | None = None,
    ) -> None:
        """`on_call` is shown each call of a unit that runs, and its arguments."""
        super().__init__(cut)
        self._layers, self._held, self._on_layer = layers, held, on_layer
        self._on_call = on_call
        self._is_last = layers.stop == len(cut.layers)
        self._wanted = set() if self._is_last else cut.layers[layers.stop].skips
        self._layer = -1
        self._journal = Journal(cut.classes, cut.store.device)
        # The next entry to read, and a digest of what has been called so far.
        self._cursor = self._digest = 0
        # Each tensor that depends on weights has a number.
        self._numbers: ByIdentity[int] = ByIdentity()
        self._count = 0
        # By number: what the model has been given for earlier stages' tensors, which of those
        # have arrived, and what must go on.
        self._replayed: list[torch.Tensor] = []
        self._received: dict[int, torch.Tensor] = {}
        self._kept: dict[int, torch.Tensor] = {}
        self._muting = contextlib.ExitStack()
        self._undoing = contextlib.ExitStack()
        # Of the glue that earlier stages have run too.
        self._draws: generators.DrawWatch | None = None

    def through(self, received: Sequence[Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Returns the model's result on the last stage, and otherwise the next one's `received`."""
        if self.cut.edits_inputs:
            args, kwargs = map_tensors(torch.clone, (args, kwargs))
        with self._muting, self._undoing:
            if self._layers.start > 0:
                *tensors, note = received
                self._journal = Journal(self.cut.classes, self.cut.store.device, note)
                self._received = dict(zip(self._journal.carried, tensors, strict=True))
                self._kept = self._journal.small()
                self._received |= self._kept
                self._muting.enter_context(muted())
                self._draws = None if self.cut.draws_on_host else generators.DrawWatch()
            else:
                self._begin(0)
            self._prepare_glue()
            try:
                result = self.run(args, kwargs)
            except _Stop:
                return self._hand_on()
        if not (self._is_last and self._is_live):
            missed = self._layers.stop if self._is_live else self._layers.start
            raise cannot_cut(f"this forward never came to {self.cut.layers[missed].name}")
        return map_tensors(self._real, result)

    def _hand_on(self) -> tuple[Any, ...]:
        sent = {number: each for number, each in self._kept.items() if not is_small(each)}
        self._journal.set_small({n: each for n, each in self._kept.items() if n not in sent})
        self._journal.carried, self._journal.digest = list(sent), self._digest
        return *sent.values(), Note(self._journal.text())

    def _prepare_glue(self) -> None:
        self.cut.store.notice(self.cut.glue_buffers)
        for held in self.cut.glue_buffers:
            self._undoing.callback(self._undo_replay, held, held.tensor)
        if self.cut.draws_on_host:
            self._undoing.enter_context(generators.keeping())
            if self._is_live:
                self._journal.seed = int(torch.randint(2**31, (), device="cpu"))
            generators.seed_all(self._journal.seed)

    def _undo_replay(self, held: Held, before: torch.Tensor) -> None:
        if any(held.tensor is each for each in self._replayed):
            held.put(before)

    @property
    def _is_live(self) -> bool:
        return self._layer >= 0

    def _begin(self, layer: int) -> None:
        if self._draws is not None and self._draws.end()[1]:
            raise cannot_cut(
                f"before {self.cut.layers[layer].name} it draws from the generator of Python or "
                "NumPy, which it was not seen to do for the example, so each stage would draw "
                "other numbers; draw from PyTorch's, or give an example that draws"
            )
        self._layer, self._draws = layer, None
        self._muting.close()
        self._on_layer(layer)

    def _diverged(self) -> Exception:
        return cannot_cut(
            f"on its way to {self.cut.layers[self._layers.start].name} its forward has taken "
            "another path than on the stage before"
        )

    @staticmethod
    def _is_placeholder(value: object) -> bool:
        return type(value) is torch.Tensor and value.is_meta

    def _real(self, tensor: torch.Tensor) -> torch.Tensor:
        number = self._numbers.get(tensor)
        if number is None:
            self._check_held(self.cut.store.find(tensor))
        elif number < len(self._replayed):
            if number not in self._received:
                raise cannot_cut(
                    f"near {self.call[0]} it uses a tensor of an earlier stage that it did not "
                    "use for the example; give an example with the same inputs"
                )
            return self._received[number]
        return tensor

    def _check_held(self, held: Held | None) -> None:
        if held is not None and self._held is not None and held not in self._held:
            raise cannot_cut(
                f"near {self.call[0]} it uses {held.name}, which it did not use there for the "
                "example; give an example with the same inputs"
            )

    def _write(self, source: _Source, value: Any, given: list[Any], edited: list[Any]) -> None:
        """Numbers the tensors in `value`. Of those `given`, only the `edited` are new."""
        if self._is_last:
            return
        place = 0

        def encode(tensor: torch.Tensor) -> Any:
            nonlocal place
            name: Name = (*source, place)
            place += 1
            number = self._numbers.get(tensor)
            entry: Any = ["n", number]
            if number is None:
                at = next((i for i, each in enumerate(given) if each is tensor), None)
                if at is not None and not any(each is tensor for each in edited):
                    return ["a", at]
                number, self._count = self._count, self._count + 1
                self._numbers.put(tensor, number)
                entry = self._journal.kind_of(tensor) if at is None else ["e", at]
            if name in self._wanted or is_small(tensor):
                self._kept[number] = tensor
            return entry

        entry = self._journal.encode(value, given, encode)
        self._journal.entries.append([self._digest % _CHECKS, entry])

    def _read(self, source: _Source, given: list[Any]) -> Any:
        entries = self._journal.entries
        if self._cursor == len(entries) or entries[self._cursor][0] != self._digest % _CHECKS:
            raise self._diverged()
        self._cursor += 1
        place = 0

        def decode(entry: Any) -> torch.Tensor:
            nonlocal place
            name: Name = (*source, place)
            place += 1
            if isinstance(entry, list) and entry[0] == "a":
                plain: torch.Tensor = given[entry[1]]
                return plain
            if isinstance(entry, list) and entry[0] == "n":
                number = entry[1]
            else:
                number, self._count = self._count, self._count + 1
                if isinstance(entry, list):
                    tensor = given[entry[1]]
                elif number in self._received:
                    tensor = self._received[number]
                else:
                    tensor = self._journal.placeholder(entry)
                self._replayed.append(tensor)
                self._numbers.put(tensor, number)
                if number in self._received:
                    self._numbers.put(self._received[number], number)
            if name in self._wanted and number in self._received:
                self._kept[number] = self._received[number]
            # A function would put its own backward behind the tensor that it returns.
            if in_function() and self._replayed[number] is self._received.get(number):
                hollow = torch.empty_like(self._received[number], device="meta")
                self._numbers.put(hollow, number)
                return hollow
            return self._replayed[number]

        return self._journal.decode(entries[self._cursor - 1][1], given, decode)

    def _note(self, what: str) -> _Source:
        self._digest = zlib.crc32(what.encode(), self._digest)
        return self.source(what)

    def on_unit(self, module: nn.Module, forward: Function, args: Any, kwargs: Any) -> Any:
        result = self._pass_unit(module, forward, args, kwargs)
        # Every stage's glue draws the same, whatever the units have drawn.
        if self.cut.draws_on_host:
            generators.seed_all(zlib.crc32(f"{self._journal.seed} {self.call}".encode()))
        return result

    def _pass_unit(self, module: nn.Module, forward: Function, args: Any, kwargs: Any) -> Any:
        layer = self.cut.layer_of.get(self.call, -1)
        if not self._is_live and layer >= self._layers.start:
            if (self._cursor, self._digest) != (len(self._journal.entries), self._journal.digest):
                raise self._diverged()
            self._begin(min(layer, self._layers.stop - 1))
        if layer >= self._layers.stop:
            for tensor in tensors_in((args, kwargs)):
                if (number := self._numbers.get(tensor)) is not None:
                    self._kept[number] = self._real(tensor)
            raise _Stop
        source = self._note(self.call[0])
        taps = self.cut.taps.get(module, ())
        if not self._is_live:
            given = list(leaves_of((args, kwargs)))
            result = self._read(source, given)
            for place in self._read(source, []) if taps else ():
                value = self._read(self.source(taps[place].label), given)
                self._replay(taps[place], value, args if taps[place].module is module else ())
            return result
        if layer > self._layer:
            self._begin(layer)
        if layer < self._layers.start:
            for held in self.cut.store.within(module):
                self._check_held(held)
        args, kwargs = map_tensors(self._real, (args, kwargs))
        given = list(leaves_of((args, kwargs)))
        versions = [(each, version_of(each)) for each in tensors_in(given)]
        if self._on_call is not None:
            self._on_call(self.call, given)
        result, passed = run_with_taps(taps, forward, args, kwargs)
        if not self._is_last:
            self._check_attributes(module, taps)
            self._check_collectors(module, args, kwargs)
        edited = [each for each, version in versions if version_of(each) != version]
        self._write(source, result, given, edited)
        if taps:
            self._write(source, tuple(place for place, _ in passed), [], [])
        for place, value in passed:
            self._write(self.source(taps[place].label), value, given, edited)
        return result

    def _check_attributes(self, module: nn.Module, taps: Sequence[Tap]) -> None:
        for each in module.modules():
            for key, value in vars(each).items():
                has_graph = isinstance(value, torch.Tensor) and value.grad_fn is not None
                if has_graph and not any(t.module is each and t.attribute == key for t in taps):
                    raise cannot_cut(
                        f"{self.call[0]} keeps a tensor in the attribute {key!r}, which later "
                        "stages cannot see, since it did not when it was tried without gradients"
                    )

    def _check_collectors(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if place := self.cut.collectors.find_new(module, (*enumerate(args), *kwargs.items())):
            raise cannot_cut(
                f"{self.call[0]} has left a tensor in {place}, which later stages cannot see, "
                "since it did not for the example; have it do so when the pipeline is built, or "
                "detach it if it is only for a log"
            )

    def _replay(self, tap: Tap, value: Any, args: Any) -> None:
        if tap.attribute is not None:
            attributes = vars(tap.module)
            self._undoing.callback(
                attributes.update, {tap.attribute: attributes.get(tap.attribute)}
            )
            attributes[tap.attribute] = value
        for number in tap.hooks:
            if (hook := tap.module._forward_hooks.get(number)) is not None:
                keywords: Any = [{}] if number in tap.module._forward_hooks_with_kwargs else []
                hook(tap.module, args, *keywords, value)

    def _weight_edited_alone(self, name: str, args: Any, kwargs: Any) -> Held | None:
        """As when a temperature is clamped. Each stage that has it does that to its own copy."""
        edited = edited_by(name, args, kwargs)
        held = self.cut.store.find(edited) if isinstance(edited, torch.Tensor) else None
        is_alone = all(each is edited for each in tensors_in((args, kwargs)))
        return held if held is not None and not held.is_buffer and is_alone else None

    def _edit_own_copy(self, function: Any, name: str, args: Any, kwargs: Any) -> None:
        if self._weight_edited_alone(name, args, kwargs) in (self._held or ()):
            # Earlier microbatches' graphs have saved it.
            args, kwargs = map_tensors(lambda each: each.data, (args, kwargs))
            function(*args, **kwargs)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_inside:
            return function(*args, **kwargs)
        given = list(leaves_of((args, kwargs)))
        follows = function in self.cut.random or any(
            isinstance(each, torch.Tensor)
            and (self._numbers.get(each) is not None or self.cut.store.find(each) is not None)
            for each in given
        )
        if not follows:
            # Another run's placeholder, which the model has cached.
            if not self._is_live and any(map(self._is_placeholder, given)):
                raise self._diverged()
            return function(*args, **kwargs)
        name = name_of(function)
        if describes(function, name):
            place = self.where_is(name) if args[0].is_meta or self.cut.store.find(args[0]) else None
            return function(*args, **kwargs) if place is None else place
        source = self._note(name)
        if not self._is_live:
            self._edit_own_copy(function, name, args, kwargs)
            return self._read(source, given)[0]
        args, kwargs = map_tensors(self._real, (args, kwargs))
        result = function(*args, **kwargs)
        given = list(leaves_of((args, kwargs)))
        is_a_part = self._is_last and self._layers.start > 0 and self._held is not None
        if is_a_part and any(each.grad_fn for each in tensors_in(result)):
            for tensor in tensors_in(given):
                check_use(self.cut, self.cut.store.find(tensor))
        edited = [] if self._weight_edited_alone(name, args, kwargs) else given
        self._write(source, (result, edited_by(name, args, kwargs)), given, edited)
        return result
