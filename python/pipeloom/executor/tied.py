"""Finds a stage's tied weights, and notices when its module has let go of one."""

from collections.abc import Mapping

import torch

# Under the name that all stages use: this stage's copy, or its name among the module's parameters.
Tied = Mapping[str, torch.Tensor | str]


def _parameter(module: object, path: str) -> torch.Tensor | None:
    try:
        return module.get_parameter(path) if isinstance(module, torch.nn.Module) else None
    except AttributeError:
        return None


class TiedWeights:
    def __init__(self, stage: int, given: Tied, module: object) -> None:
        self._stage = stage
        self._paths = {name: path for name, path in given.items() if isinstance(path, str)}
        self.tensors: dict[str, torch.Tensor] = {}
        for name, each in given.items():
            if not isinstance(each, torch.Tensor | str):
                raise TypeError(
                    f"tied weight {name!r} of stage {stage} must be a tensor or a parameter's "
                    f"name, not a {type(each).__name__}"
                )
            weight = _parameter(module, each) if isinstance(each, str) else each
            if weight is None:
                raise ValueError(
                    f"tied weight {name!r} of stage {stage} names {each!r}, which is not a "
                    f"parameter of its {type(module).__name__}"
                )
            self.tensors[name] = weight

    def check(self, module: object, loss_fn: object) -> None:
        """A stage that is no module shows no parameters, so its tensors are taken on trust."""
        for name, weight in self.tensors.items():
            if name in self._paths:
                held = _parameter(module, self._paths[name]) is weight
            else:
                held = not isinstance(module, torch.nn.Module) or any(
                    each is weight
                    for owner in (module, loss_fn)
                    if isinstance(owner, torch.nn.Module)
                    for each in owner.parameters()
                )
            if not held:
                raise ValueError(
                    f"tied weight {name!r} is no longer a parameter of stage {self._stage}, or "
                    "never was, so its copies would drift apart. Give the parameter's name in "
                    "`tied`, and load, materialise or replace the module before the executor starts"
                )
