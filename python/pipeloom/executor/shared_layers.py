"""Finds the layers that a model has handed to several blocks, on this rank or not.

Values cannot show that for one that starts as constants, as a PReLU or a norm does.
"""

import gc
from collections.abc import Iterable

from torch import nn


def _parts(module: nn.Module) -> dict[str, object]:
    """Another thread may still be building it."""
    return {**vars(module).get("_modules", {}), **vars(module).get("_parameters", {})}


def shared_places(stages: Iterable[nn.Module]) -> dict[int, str]:
    """By a weight's identity: the class and the attribute under which several blocks hold it."""
    own = dict.fromkeys(each for stage in stages for each in stage.modules())
    parents = [each for each in own if _parts(each)]
    kinds = set(map(type, parents))
    holders: dict[tuple[type, str, int], list[nn.Module]] = {}
    # An instance refers to its class.
    for block in (each for each in gc.get_referrers(*kinds) if type(each) in kinds):
        for name, part in _parts(block).items():
            holders.setdefault((type(block), name, id(part)), []).append(block)
    places = {}
    for parent in parents:
        for name, part in _parts(parent).items():
            blocks = holders.get((type(parent), name, id(part)), [])
            # Two wrappers of the same layers share nothing.
            if len(blocks) < 2 or len({frozenset(map(id, b.parameters())) for b in blocks}) < 2:
                continue
            weights = (
                part.named_parameters(recurse=False)
                if isinstance(part, nn.Module)
                else [("", part)]
            )
            for key, weight in weights:
                places[id(weight)] = f"{type(parent).__name__}.{name}.{key}"
    return places
