"""Where a model and its weights come from."""

import os
import warnings
from collections.abc import Callable
from typing import Literal

import torch
from torch import nn

from pipeloom.costs import Path
from pipeloom.executor.boundary import is_dtensor
from pipeloom.executor.wrappers import Wrappers
from pipeloom.pipeline import hub
from pipeloom.pipeline.fresh import Fresh
from pipeloom.pipeline.store import Held, list_held

Weights = Path | Literal[False] | None


def open_model(model: nn.Module | Path, dtype: torch.dtype | None) -> nn.Module:
    if isinstance(model, str | os.PathLike):
        return hub.hollow_model(os.fsdecode(model), dtype)
    if not isinstance(model, nn.Module) or dtype is not None:
        raise TypeError("give an nn.Module, or a Hugging Face name or folder and perhaps a dtype")
    if Wrappers(model) or any(map(is_dtensor, model.parameters())):
        raise ValueError("the model is already under DDP or FSDP; give it bare, and give a mesh")
    if hasattr(model, "_orig_mod") or model._compiled_call_impl is not None:
        raise ValueError("the whole model is compiled, so it cannot be cut; compile its blocks")
    for name, weight in model.named_parameters():
        if nn.parameter.is_lazy(weight):
            raise ValueError(f"{name} has no shape yet; run the model once first")
    if getattr(model, "_lacks_other_ranks_weights", False):
        raise ValueError(
            "this model has trained in a Pipeline, or lost its output layer to one, and has only "
            "one rank's weights; make a new one"
        )
    return model


def source_of(
    model: nn.Module, weights: Weights, seed: int, say: Callable[[str], object]
) -> Callable[[Held, slice | None], torch.Tensor]:
    """What gives values to the tensors that are on the meta device, or to some rows of one."""
    everything = list_held(model)
    is_hollow = 2 * sum(held.tensor.is_meta for held in everything) > len(everything)
    lacks = any(held.tensor.is_meta and not held.is_derived for held in everything)
    if weights and not lacks:
        raise ValueError("weights are only for a model on the meta device")
    pretrained = hub.pretrained_within(model)
    if weights is None and lacks and pretrained:
        weights = pretrained[1].name_or_path
    folder = hub.Folder(os.fsdecode(weights), model) if weights else None
    # A constructor such as torch.FloatTensor ignores the meta device.
    for held in everything if is_hollow else ():
        if folder.stored_name(held) if folder else pretrained and not held.is_buffer:
            held.put(held.like(torch.empty_like(held.tensor, device="meta")))
    hollow = [held for held in everything if held.tensor.is_meta]
    stored = [held for held in hollow if not held.is_derived]
    names = {held.name: name for held in stored if folder and (name := folder.stored_name(held))}
    if folder is not None and not names:
        raise ValueError(f"{weights} has none of this model's weights, such as {stored[0].name}")
    new = [held.name for held in stored if held.name not in names and ".lora_" not in held.name]
    if folder is not None and new:
        warnings.warn(f"{weights} lacks these, which start anew: {', '.join(new)}", stacklevel=2)
    if stored:
        say(f"The weights come from {weights}." if weights else "The weights start anew.")
    fresh = Fresh(model, seed, weights is not False) if len(names) < len(hollow) else None

    def fetch(held: Held, rows: slice | None) -> torch.Tensor:
        if folder is not None and held.name in names:
            return folder.read(held, names[held.name], rows)
        assert fresh is not None
        return fresh(held) if rows is None else fresh(held)[rows].clone()

    return fetch
