"""A batch is split along its first dimension, which PyTorch's own layers take for time."""

import contextlib
import functools
from collections.abc import Collection
from typing import Any

from torch import nn

from pipeloom.errors import ExecutorError
from pipeloom.executor.batch import flatten


def guard_time_first(model: nn.Module, rows: Collection[int], stack: contextlib.ExitStack) -> bool:
    """Until `stack` closes, refuses a layer that takes a microbatch's `rows` for its steps.

    Returns whether `model` has any that might.
    """

    def check(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        first = flatten((args, kwargs))[0][0]
        assert first is not None
        if first.dim() == 3 and len(first) in rows and first.size(1) not in rows:
            raise ExecutorError(
                f"{name} has batch_first=False, and takes the batch's first dimension for time; "
                "microbatches are split along that one, so put the rows first",
                "INVALID_ARGUMENT",
            )

    found = False
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention | nn.RNNBase) and not module.batch_first:
            hook = functools.partial(check, name or type(module).__name__)
            stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            found = True
    return found
