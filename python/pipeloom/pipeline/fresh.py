"""First values for one tensor of a model on the meta device, whichever rank asks."""

import copy
import zlib
from typing import Any

import torch
from torch import nn

from pipeloom.errors import ExecutorError
from pipeloom.pipeline.draws import keeping_generators
from pipeloom.pipeline.store import Held, list_held
from pipeloom.pipeline.watch import version_of


def _reset(module: Any, owner: Any) -> None:
    """`owner` is the nearest model around it that knows how to start its modules."""
    if hasattr(module, "reset_lora_parameters"):
        for adapter in (*module.lora_A, *module.lora_embedding_A):
            module.reset_lora_parameters(adapter, True)
        return
    for method in "reset_parameters", "_reset_parameters":
        if hasattr(module, method):
            getattr(module, method)()
    if owner is not None:
        owner._init_weights(module)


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

    def _check_constructor(self, held: Held) -> None:
        if not (writes := self._writes.pop(held.name, 0)):
            return
        before = version_of(held.tensor)
        for name in held.names:
            self._initialise(name)
        if writes > version_of(held.tensor) - before:
            raise ExecutorError(
                f"{held.name} is on the meta device, where something other than reset_parameters() "
                "and _init_weights() has written to it, such as a constructor, and that would be "
                "lost; move it into one of those, or give `weights=False` to do without it",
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
