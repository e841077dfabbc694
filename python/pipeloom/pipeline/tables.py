"""Gives all ranks the same tensors that no checkpoint holds, such as random features."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from pipeloom.pipeline.changes import digest_of
from pipeloom.pipeline.company import Company
from pipeloom.pipeline.journal import parts_of


class Table(NamedTuple):
    module: nn.Module
    tensor: torch.Tensor


def _is_table(value: Any) -> bool:
    is_dense = type(value) is torch.Tensor and value.layout == torch.strided
    return is_dense and not value.is_meta and value.grad_fn is None


def tables_of(model: nn.Module) -> dict[str, Table]:
    """Its attributes and its buffers that are not persistent, before a run has left any."""
    common = vars(nn.Module())
    tables: dict[str, Table] = {}
    for path, module in model.named_modules():
        fields = {key: each for key, each in vars(module).items() if key not in common}
        fields |= {key: module._buffers.get(key) for key in module._non_persistent_buffers_set}
        for key, value in fields.items():
            name = f"{path}.{key}".lstrip(".")
            parts = ((f"{name}[{place}]", each) for place, each in (parts_of(value) or {}).items())
            tables |= {
                k: Table(module, each) for k, each in ((name, value), *parts) if _is_table(each)
            }
    return tables


def align(
    tables: Mapping[str, Table], users: Mapping[nn.Module, list[int]], company: Company
) -> None:
    """Each gets the values of its earliest stage on replica 0, as a tied weight does.

    `users` has the ranks that run each module, in the order of their stages.
    """
    own = {name: each.tensor for name, each in tables.items() if company.rank in users[each.module]}
    digests: dict[str, set[int]] = {}
    for theirs in company.together(lambda: {name: digest_of(each) for name, each in own.items()}):
        for name, digest in theirs.items():
            digests.setdefault(name, set()).add(digest)
    differing = {name for name, found in digests.items() if len(found) > 1}
    if not differing:
        return

    def give() -> dict[str, torch.Tensor]:
        given = (name for name in differing & own.keys() if company.replica == 0)
        first = (name for name in given if users[tables[name].module][0] == company.rank)
        return {name: own[name].detach().to("cpu", copy=True) for name in first}

    values = {name: each for theirs in company.together(give) for name, each in theirs.items()}

    def take() -> None:
        for name in values.keys() & own.keys():
            if values[name].shape != own[name].shape:
                raise ValueError(
                    f"{name} has the shape {list(own[name].shape)} here and "
                    f"{list(values[name].shape)} on another rank; build the same model on all"
                )
            own[name].data = values[name].to(own[name])

    company.together(take)
