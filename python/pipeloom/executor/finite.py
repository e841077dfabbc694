"""The part of `check_finite` that C++ cannot do: the gradients of DTensor weights."""

from collections.abc import Mapping

import torch

from pipeloom.errors import ExecutorError
from pipeloom.executor.boundary import is_dtensor
from pipeloom.executor.hooks import HookEvent
from pipeloom.executor.sharded_norm import local_part
from pipeloom.executor.stage import Runner


def _name(runner: Runner, weight: torch.Tensor, position: int) -> str:
    named = runner.module.named_parameters() if isinstance(runner.module, torch.nn.Module) else ()
    return next((repr(name) for name, each in named if each is weight), str(position))


def check_sharded_gradients(
    runners: Mapping[int, Runner], allow_infinity: bool, event: HookEvent
) -> None:
    """Runs after a step, since FSDP2 gives its weights no gradient before it has reduced them."""
    if not event.training:
        return
    suspects, flags = [], []
    for runner in runners.values():
        for position, weight in enumerate(runner.parameters()):
            if is_dtensor(weight) and weight.grad is not None:
                shard = local_part(weight.grad)
                suspects.append((runner, weight, position))
                flags.append((shard.isnan() if allow_infinity else ~shard.isfinite()).any())
    if not flags:
        return
    # Stacked, so that the host waits for the device once.
    found = torch.stack([flag.to(flags[0].device) for flag in flags]).tolist()
    if True in found:
        runner, weight, position = suspects[found.index(True)]
        raise ExecutorError(
            f"stage {runner.index} ended step {event.step} with "
            f"{'a NaN' if allow_infinity else 'a NaN or Inf'} in the gradient of weight "
            f"{_name(runner, weight, position)}",
            "OUT_OF_RANGE",
        )
