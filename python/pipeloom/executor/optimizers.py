"""Has every optimiser checked before it updates a rank's part of a model."""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pipeloom.errors import ExecutorError
from pipeloom.executor._native import extension
from pipeloom.executor.optimizer_trial import couples_weights, is_running, needs_trial
from pipeloom.executor.rebinding import refuse_rebound
from pipeloom.executor.sharded_norm import local_part

_passed: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def _check(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if is_running():
        return
    gradients = [each.grad for group in optimizer.param_groups for each in group["params"]]
    refuse_rebound(gradients)
    are_ours = extension.before_update([local_part(each) for each in gradients if each is not None])
    takes_closure = any(map(callable, (*args[1:], *kwargs.values())))
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    if not (needs_trial(optimizer) or takes_closure or has_hooks):
        extension.trust_update(True)
    if not are_ours or optimizer in _passed:
        return
    if couples_weights(optimizer, takes_closure=takes_closure):
        raise ExecutorError(
            f"{type(optimizer).__name__} moves a weight by other weights' gradients, as through "
            "their norm or a common step size, and has only this rank's. If it clips, turn that "
            "off and give `max_grad_norm` to the step; otherwise have it reduce what it shares "
            "over the pipeline's group, or turn `check_updates` off",
            "FAILED_PRECONDITION",
        )
    _passed.add(optimizer)


# Unlike torch.compiler.disable, this imports the compiler only when it is called.
_check_uncompiled = torch._disable_dynamo(_check)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    # The executor's next call will do for one that needs no trial, and its graph stays whole.
    if not torch.compiler.is_compiling() or needs_trial(optimizer):
        _check_uncompiled(optimizer, args, kwargs)


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        extension.trust_update(False)


@functools.cache
def watch() -> None:
    """From now on, for the whole process."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
