"""First values for one tensor of a model on the meta device, whichever rank asks."""

import copy
import functools
import inspect
import types
import zlib
from typing import Any

import torch
from torch import nn

from pipeloom.errors import ExecutorError
from pipeloom.executor.surroundings import names_in
from pipeloom.pipeline.draws import keeping_generators
from pipeloom.pipeline.store import Held, list_held
from pipeloom.pipeline.watch import version_of

_RESETS = "reset_parameters", "_reset_parameters"
_REPEATED = {*_RESETS, "_init_weights", "reset_lora_parameters"}
# Their models are written to start from _init_weights() alone.
_STARTS_BY_CONVENTION = "peft.", "transformers."
_VISITS = {"apply", "children", "modules", "named_children", "named_modules"}
_ALL_WEIGHTS = {"named_parameters", "parameters"}


def _reset(module: Any, owner: Any) -> None:
    """`owner` is the nearest model around it that knows how to start its modules."""
    if hasattr(module, "reset_lora_parameters"):
        for adapter in (*module.lora_A, *module.lora_embedding_A):
            module.reset_lora_parameters(adapter, True)
        return
    for method in _RESETS:
        if hasattr(module, method):
            getattr(module, method)()
    if owner is not None:
        owner._init_weights(module)


@functools.cache
def _names_beside_data(kind: type) -> frozenset[str]:
    """What a constructor or its helpers name, if one that we do not repeat uses `.data`."""
    pending: list[Any] = [vars(each).get("__init__") for each in kind.__mro__]
    seen: dict[Any, list[str]] = {}
    while pending:
        function = inspect.unwrap(pending.pop())
        if isinstance(function, types.FunctionType) and function not in seen:
            is_read = not str(function.__module__).startswith(_STARTS_BY_CONVENTION)
            seen[function] = names_in(function) if is_read else []
            called = (name for name in seen[function] if name not in _REPEATED)
            pending += (getattr(kind, name, function.__globals__.get(name)) for name in called)
    names = frozenset(name for each in seen.values() for name in each)
    return names if "data" in names else frozenset()


def _check_adapters(model: nn.Module) -> None:
    for name, config in getattr(model, "peft_config", {}).items():
        if getattr(config, "init_lora_weights", None) is not True or config.use_dora:
            raise ExecutorError(
                f"the adapter {name!r} is no plain LoRA, so it cannot be started on the meta "
                "device; add it to a model that has its weights",
                "INVALID_ARGUMENT",
            )


class Fresh:
    """Runs the model's own initialisation on a skeleton that has only that tensor."""

    def __init__(self, model: nn.Module, seed: int, checks_constructor: bool) -> None:
        _check_adapters(model)
        self._seed = seed
        # A meta tensor has no values, but it counts the writes that it has had.
        counted = list_held(model) if checks_constructor else ()
        self._writes = {held.name: version_of(held.tensor) for held in counted}
        hollow: dict[int, Any] = {
            id(held.tensor): held.like(torch.empty_like(held.tensor, device="meta"))
            for held in list_held(model)
        }
        skeleton = copy.deepcopy(model, hollow)
        self._skeleton = {held.name: held for held in list_held(skeleton)}
        self._modules = dict(skeleton.named_modules(remove_duplicate=False))

    def __call__(self, wanted: Held) -> torch.Tensor:
        held = self._skeleton[wanted.name]
        hollow = held.tensor
        is_float = hollow.is_floating_point() or hollow.is_complex()
        results = []
        # What nothing writes to keeps its mark. No mark of an integer is safe by itself.
        for mark in [float("nan")] if is_float else [0, 1]:
            held.put(held.like(torch.full_like(hollow, mark, device="cpu")))
            try:
                self._initialise(wanted.name)
                results.append(held.tensor.detach())
            finally:
                held.put(hollow)
        if not torch.equal(results[0], results[-1]) or bool(results[0].isnan().any()):
            raise ExecutorError(
                f"{wanted.name} is on the meta device, and nothing gives it a value; give its "
                "module a reset_parameters(), or give the Pipeline its `weights`",
                "INVALID_ARGUMENT",
            )
        self._check_constructor(held)
        return results[0]

    def _may_write_data(self, name: str) -> bool:
        """A write through `.data` is not counted, so only a constructor's code shows it."""
        parts = name.split(".")
        for depth, part in enumerate(parts):
            kind: type = type(self._modules[".".join(parts[:depth])])
            names = _names_beside_data(kind)
            if names & _ALL_WEIGHTS or (parts[-1] in names and names & {part, *_VISITS}):
                return True
        return False

    def _check_constructor(self, held: Held) -> None:
        if (writes := self._writes.pop(held.name, None)) is None:
            return
        before = version_of(held.tensor)
        for name in held.names if writes else ():
            self._initialise(name)
        has_hidden_write = not held.is_buffer and any(map(self._may_write_data, held.names))
        if writes > version_of(held.tensor) - before or has_hidden_write:
            raise ExecutorError(
                f"{held.name} is on the meta device, where something other than reset_parameters() "
                "and _init_weights() may have written to it, such as a constructor, and that "
                "would be lost; move it into one of those, or give `weights=False` to do without",
                "INVALID_ARGUMENT",
            )

    def _initialise(self, name: str) -> None:
        parts = name.split(".")[:-1]
        path = [self._modules[".".join(parts[:depth])] for depth in range(len(parts), -1, -1)]
        with torch.no_grad(), keeping_generators(torch.device("cpu")):
            torch.default_generator.manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
            for depth, module in enumerate(path):
                owners = (each for each in path[depth:] if hasattr(type(each), "_init_weights"))
                _reset(module, next(owners, None))
