"""Notices a stage that leaves tensors in a keyword input, such as a cache or a shared dict."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pipeloom.executor.batch import Batch, nested
from pipeloom.executor.closures import reachable

Kept = dict[str, dict[int, torch.Tensor]]


def kept_in(kwargs: Mapping[str, Any]) -> Kept:
    """The tensors in each that is an object of some kind, by their identity."""
    return {
        name: {id(each): each for each in reachable(value, torch.Tensor)}
        for name, value in nested(kwargs)
    }


def refuse_new_tensors(
    before: Kept, batches: Sequence[Batch], microbatch: int, is_last: bool
) -> None:
    for name, now in kept_in(batches[microbatch].kwargs).items():
        if not (new := now.keys() - before[name].keys()):
            continue
        other = kept_in(batches[microbatch - 1].kwargs) if len(batches) > 1 else {}
        if new & other.get(name, {}).keys():
            raise RuntimeError(
                f"the stage has left a tensor in the keyword input {name!r}, where the other "
                "microbatches would find it; leave it out, or give each microbatch its own"
            )
        if not is_last and any(now[each].requires_grad for each in new):
            raise RuntimeError(
                f"the stage has left a tensor in the keyword input {name!r}, where later stages "
                "cannot get it; return it, or give it to pipeloom.add_loss"
            )
