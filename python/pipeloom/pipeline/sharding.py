"""Puts a rank's stages under FSDP2."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pipeloom.executor import rebinding
from pipeloom.executor.boundary import is_dtensor
from pipeloom.pipeline.cut import Cut
from pipeloom.pipeline.piece import Piece
from pipeloom.pipeline.store import Held

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def shardable(cut: Cut) -> set[nn.Module]:
    """The units that are called once, and whose weights nothing else uses."""
    users = Counter(held for module in cut.units for held in cut.store.within(module))
    calls = Counter(name for name, _ in cut.layer_of)
    return {
        module
        for module, unit in cut.units.items()
        if calls[unit.name] == 1
        and all(users[held] == 1 and held not in cut.loose for held in cut.store.within(module))
    }


def sharded_layers(cut: Cut) -> list[bool]:
    units = shardable(cut)
    covered = {held for module in units for held in cut.store.within(module)}
    return [covered.issuperset(layer.held) for layer in cut.layers]


def _averager_of(
    weights: list[torch.Tensor], mesh: "DeviceMesh", device: torch.device
) -> nn.Module:
    """Frozen weights need one too, since they may thaw. So does a stage with none, for its loss."""
    listed, spare = nn.ParameterList(weights), nn.Parameter(torch.zeros(1, device=device))
    # DDP refuses a module with nothing to train.
    if not any(each.requires_grad for each in weights):
        listed.append(spare)
    averager = DistributedDataParallel(listed, process_group=mesh.get_group())
    spare.requires_grad_(False)
    return averager


def _lend_hooks(shards: dict[Held, torch.Tensor], *_: object) -> None:
    """Before a forward, whose backward reaches the gathered weights and never their shards."""
    for held, own in shards.items():
        if own._backward_hooks and held.tensor._backward_hooks is not own._backward_hooks:
            held.tensor._backward_hooks = own._backward_hooks


def _shard_unit(module: nn.Module, weights: Sequence[Held], mesh: "DeviceMesh") -> None:
    """The new weights keep the attributes and the hooks of the old."""
    from torch.distributed.fsdp import fully_shard

    before = {held: held.tensor for held in weights}
    fully_shard(module, mesh=mesh, reshard_after_forward=False)
    for held, old in before.items():
        vars(held.tensor).update(vars(old))
        if old._backward_hooks:
            held.tensor._backward_hooks = old._backward_hooks
        for hook in (old._post_accumulate_grad_hooks or {}).values():
            held.tensor.register_post_accumulate_grad_hook(hook)
    shards = {held: held.tensor for held in weights}
    rebinding.remember(shards.values())
    module.register_forward_pre_hook(functools.partial(_lend_hooks, shards))


def shard(cut: Cut, pieces: Sequence[Piece], mesh: "DeviceMesh") -> None:
    """The other weights stay whole, and a DDP module that is never called averages them."""
    from torch.distributed.fsdp import fully_shard

    units = shardable(cut)
    for piece in pieces:
        own = [each for each in piece.children() if each in units]
        covered = {held for module in own for held in cut.store.within(module)}
        whole = [held.tensor for held in piece.held if held not in covered and not held.is_buffer]
        for module in own:
            _shard_unit(module, [e for e in cut.store.within(module) if not e.is_buffer], mesh)
        if own:
            fully_shard(piece, mesh=mesh, ignored_params=set(nn.ParameterList(whole)))
        if whole or not own:
            piece.add_module("replicated", _averager_of(whole, mesh, cut.store.device))
    cut.store.notice(cut.store.all)


def mixing(weights: Iterable[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Lets one kernel of an optimiser take both the sharded weights and the whole ones."""
    from torch.distributed.tensor.experimental import implicit_replication

    is_mixed = len({is_dtensor(each) for each in weights if each.requires_grad}) > 1
    return implicit_replication() if is_mixed else contextlib.nullcontext()
