"""Tells the account of the weights, which C++ keeps, what only Python knows of a tensor."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from pipeloom.executor._native import extension
from pipeloom.executor.boundary import is_dtensor
from pipeloom.executor.closures import reachable
from pipeloom.executor.shared_layers import shared_places
from pipeloom.executor.stage import Runner
from pipeloom.executor.wrappers import Wrappers

GradientOf = str | Callable[[torch.Tensor], torch.Tensor | None] | None


def _named(module: nn.Module, suffix: str = "") -> Iterator[tuple[int, tuple[str, str]]]:
    for path, owner in module.named_modules():
        for name, weight in owner.named_parameters(path, recurse=False):
            yield id(weight), (f"{name!r}{suffix}", type(owner).__name__)


def _undriven(weight: str) -> NotImplementedError:
    return NotImplementedError(
        f"weight {weight} belongs to a DDP or FSDP2 module that a function calls, so its reduction "
        "cannot be put off; make that module part of a stage's module, or the loss itself"
    )


class Leaves:
    def __init__(
        self,
        runners: Mapping[int, Runner],
        gradient_of: GradientOf,
        exclude: Iterable[torch.Tensor],
        checks_ties: bool,
    ) -> None:
        self._runners = runners
        self._gradient_of = gradient_of
        self._excluded = {id(each): each for each in exclude}
        # What C++ was last told of each stage.
        self._listed: dict[int, list[torch.Tensor]] = {}
        self._names: dict[int, tuple[str, str]] = {}
        self._of_stages: set[int] = set()
        self._averaged: set[int] = set()
        self._stand_ins: dict[int, Any] = {}
        self._undriven: list[Wrappers] = []
        stages = [each for runner in runners.values() for each in runner.reachable]
        self._shared = shared_places(stages) if checks_ties else {}

    def lists(self, runner: Runner) -> tuple[list[torch.Tensor], list[torch.Tensor]] | None:
        """A stage's parameters and buffers, unless they are those of the last call."""
        weights = runner.parameters()
        if isinstance(runner.loss_fn, nn.Module):
            # Beside wrappers, weights that are left to be found get averaged.
            wrapped = any(each.wrappers for each in self._runners.values())
            averaged = {id(each) for each in runner.wrappers.weights()}
            weights += (w for w in runner.loss_fn.parameters() if not wrapped or id(w) in averaged)
        weights = [each for each in weights if not nn.parameter.is_lazy(each)]
        weights += (each._unsharded_param for each in runner.wrappers.gathered())
        buffers = runner.buffers()
        now, before = [*weights, *buffers], self._listed.get(runner.index)
        if before is not None and list(map(id, now)) == list(map(id, before)):
            return None
        self._listed[runner.index] = now
        self._survey()
        return weights, buffers

    def _survey(self) -> None:
        runners = self._runners.values()
        self._averaged = {id(each) for runner in runners for each in runner.wrappers.weights()}
        self._of_stages = {id(each) for runner in runners for each in runner.parameters()}
        self._names = {}
        self._undriven = []
        for runner in runners:
            of_loss = reachable(runner.loss_fn, nn.Module)
            for module in of_loss:
                self._names.update(_named(module, " in the loss"))
            for module in runner.reachable:
                self._names.update(_named(module))
            others = (m for m in (*runner.reachable, *of_loss) if m not in runner.wrappers.roots)
            self._undriven.append(Wrappers(*others, check=False))

    def _stand_in(self, tensor: torch.Tensor) -> Any:
        if id(tensor) not in self._stand_ins and isinstance(tensor, nn.Parameter):
            self._stand_ins = {
                id(each._unsharded_param): each
                for runner in self._runners.values()
                for each in runner.wrappers.gathered()
            }
        found = self._stand_ins.get(id(tensor))
        return found if found is not None and found._unsharded_param is tensor else None

    def describe(self, tensor: torch.Tensor, leaf: extension.Leaf) -> None:
        if (stand_in := self._stand_in(tensor)) is not None:
            leaf.role = extension.Role.STAND_IN
            leaf.has_own_gradient = True
            leaf.summed_by_stage = stand_in.reduce_dtype not in (None, tensor.dtype)
            return
        if id(tensor) in self._excluded:
            leaf.role = extension.Role.DATA
        elif isinstance(tensor, nn.Parameter):
            leaf.role = extension.Role.WEIGHT
        leaf.name, leaf.kind = self._names.get(id(tensor), (leaf.name, ""))
        leaf.shared_as = self._shared.get(id(tensor), "")
        leaf.is_of_loss = id(tensor) not in self._of_stages
        leaf.averaged_by_stage = id(tensor) in self._averaged
        leaf.has_own_gradient = self._gradient_of is not None or hasattr(tensor, "main_grad")
        if is_dtensor(tensor):
            mesh = tensor.device_mesh
            leaf.sharding = f"part {mesh.get_coordinate()} of {mesh.shape} by {tensor.placements}"
        if not leaf.averaged_by_stage and any(each.holds(tensor) for each in self._undriven):
            raise _undriven(leaf.name or str(tuple(tensor.shape)))

    def guard_wrappers(self, stack: contextlib.ExitStack) -> None:
        """Refuses a wrapper that nothing drives at its forward, until `stack` closes.

        Its backward would wait in a collective for replicas that may have failed already.
        """

        def refuse(module: nn.Module, _: object) -> None:
            for name, weight in module.named_parameters() if torch.is_grad_enabled() else ():
                if weight.requires_grad and id(weight) not in self._averaged:
                    raise _undriven(self._names.get(id(weight), (repr(name),))[0])

        for wrappers in self._undriven:
            for module in wrappers.modules():
                if not any(module in each.wrappers.modules() for each in self._runners.values()):
                    stack.enter_context(module.register_forward_pre_hook(refuse, prepend=True))

    def gradient_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Where its gradient lives, if not in `grad`."""
        if (stand_in := self._stand_in(tensor)) is not None:
            return stand_in.unsharded_accumulated_grad  # type: ignore[no-any-return]
        if callable(self._gradient_of):
            return self._gradient_of(tensor)
        return getattr(tensor, self._gradient_of or "main_grad", None)
