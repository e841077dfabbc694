"""Weights that take the place of a stage's own in a trial."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pipeloom.executor._native import extension
from pipeloom.executor.torch_versions import drop_fsdp_param_groups, fsdp_param_groups


def is_blank(weight: torch.Tensor | None) -> bool:
    """Until the first update, zeros hide what lies before them, and a matrix of one value which
    row of it is taken. It waits for the device."""
    if type(weight) is not torch.nn.Parameter or weight.layout != torch.strided or weight.is_meta:
        return False
    if weight.dim() > 1 and weight.numel() > 1 and weight.is_floating_point():
        return weight.requires_grad and torch.equal(*weight.detach().aminmax())
    return weight.requires_grad and not weight.any()


def _noise(shape: torch.Size, like: torch.Tensor) -> torch.Tensor:
    """The same each time, and of a size that keeps a product's."""
    places = torch.arange(shape.numel(), dtype=torch.float32, device=like.device)
    return places.mul_(2.4).cos_().mul_(max(1, shape[1:].numel()) ** -0.5 / 2).view(shape).to(like)


def noisy(blank: torch.Tensor) -> torch.Tensor:
    return _noise(blank.shape, blank).add_(blank.detach())


def _places_of(record: Any) -> Iterator[tuple[torch.nn.Module, str]]:
    info = record._module_info
    yield info.module, info.param_name
    yield from zip(info.shared_modules, info.shared_param_names, strict=True)


def _tiled(record: Any) -> torch.Tensor:
    shard: torch.Tensor = record.sharded_param._local_tensor.detach()
    shape = record._orig_size
    shard = shard.to(record.device, record.param_dtype, non_blocking=True).flatten()
    if len(shard) == 0:
        return _noise(shape, shard)
    return shard.repeat(-(-shape.numel() // len(shard)))[: shape.numel()].view(shape)


class StandIns:
    """Noise is added to blanks. This rank's shard, repeated, stands in for a weight that FSDP
    has not gathered, since replicas need not agree on when to try."""

    def __init__(self, fsdp_states: Sequence[Any]) -> None:
        self.states = fsdp_states
        groups = (group for state in fsdp_states for group in fsdp_param_groups(state))
        self._records = {each: group for group in groups for each in group.fsdp_params}
        self._blank: set[tuple[torch.nn.Module, str]] | None = None

    def are_possible(self) -> bool:
        """Not for a weight that is a DTensor or another subclass even when it is gathered."""
        return not any(
            each.is_dtensor or hasattr(each.sharded_param._local_tensor, "fsdp_pre_all_gather")
            for each in self._records
        )

    def changed_by_fsdp(self) -> list[object]:
        return [module._parameters for each in self._records for module, _ in _places_of(each)]

    def _find_blanks(self, modules: Sequence[torch.nn.Module]) -> set[tuple[torch.nn.Module, str]]:
        # With one new weight, cuDNN would move a recurrent layer's others.
        own = (each for each in modules if not isinstance(each, torch.nn.RNNBase))
        found = {(m, name) for m in own for name, w in m._parameters.items() if is_blank(w)}
        for each in self._records:
            if each.sharded_param.requires_grad and not each.sharded_param._local_tensor.any():
                found.update(_places_of(each))
        return found

    def _make(self, modules: Sequence[torch.nn.Module]) -> dict[Any, torch.Tensor]:
        if self._blank is None:
            self._blank = self._find_blanks(modules)
        made: dict[Any, torch.Tensor] = {}
        for each, group in self._records.items():
            if not group.is_unsharded:
                weight = torch.nn.Parameter(_tiled(each), each.sharded_param.requires_grad)
                made |= dict.fromkeys(_places_of(each), weight)
        for module, name in self._blank:
            if (like := made.get((module, name), module._parameters.get(name))) is not None:
                made[module, name] = torch.nn.Parameter(noisy(like))
        return made

    @contextlib.contextmanager
    def in_place(self, modules: Sequence[torch.nn.Module]) -> Iterator[None]:
        """Meanwhile FSDP's hooks have no weights to see to, and only cast."""
        with contextlib.ExitStack() as stack:
            for (module, name), weight in extension.unseen(lambda: self._make(modules)).items():
                stack.callback(module._parameters.__setitem__, name, module._parameters[name])
                module._parameters[name] = weight
            for state in self.states:
                # A trial may end anywhere.
                for holder in state, state._state_ctx:
                    stack.callback(vars(holder).update, vars(holder).copy())
                waiting = state._modules_to_run_forward
                stack.callback(waiting.update, waiting.copy())
                stack.callback(waiting.clear)
                drop_fsdp_param_groups(state)
            yield
