"""Times a step of 1F1B under pipeloom and under PyTorch's runtime, on the same stages."""

import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

from pipeloom import pipelining as ours
from pipeloom.executor import ExecutorOptions
from pipeloom.selftest import _model
from pipeloom.selftest._context import Context
from pipeloom.selftest._training import TOLERANCES

# Enough for the executor to have measured its costs and changed its Plan.
_WARM_UP_STEPS = 5
_TIMED_STEPS = 7


class _Runner:
    def __init__(
        self, context: Context, library: Any, group: Any, options: ExecutorOptions
    ) -> None:
        self._context = context
        rank, size, device = context.rank, context.size, context.device
        self.microbatches = 2 * size
        self.part = _model.parts(size, device, lag=False)[rank]
        data = _model.microbatches(self.microbatches, 0, 0, device)
        tokens, targets = (torch.cat(each) for each in zip(*data, strict=True))
        self._args = [tokens] if rank == 0 else []
        self._target = targets if rank == size - 1 else None
        # Without examples PyTorch would send the shapes as pickles, for which it needs NumPy.
        hidden = _model.ROWS, _model.LENGTH, _model.WIDTH
        given = data[0][0] if rank == 0 else torch.zeros(hidden, device=device, requires_grad=True)
        stage = library.PipelineStage(
            self.part, rank, size, device, (given,), (self.part(given),), group=group
        )
        self.schedule = library.Schedule1F1B(stage, self.microbatches, _model.loss, **options)
        # For each step: until the call returned, and until the device had finished.
        self._host: list[float] = []
        self._whole: list[float] = []

    def step(self) -> None:
        self.part.zero_grad()
        # All ranks begin together.
        dist.all_reduce(torch.zeros(1, device=self._context.device))
        self._context.synchronize()
        began = time.perf_counter()
        self.schedule.step(*self._args, target=self._target, return_outputs=False)
        self._host.append(time.perf_counter() - began)
        self._context.synchronize()
        self._whole.append(time.perf_counter() - began)

    def milliseconds_a_step(self) -> float:
        return 1e3 * statistics.median(self._whole[_WARM_UP_STEPS:])

    def host_microseconds_an_action(self) -> float:
        """That of the last rank, whose host waits for the shapes of its inputs alone."""
        context = self._context
        own = 1e6 * statistics.median(self._host[_WARM_UP_STEPS:]) / (2 * self.microbatches)
        last = torch.full([1], own * (context.rank == context.size - 1), device=context.device)
        dist.all_reduce(last)
        return last.item()


def time_step(options: ExecutorOptions, context: Context) -> str:
    """The times are only shown. The check is that the two runtimes give the same gradients."""
    from torch.distributed import pipelining as theirs

    mine = _Runner(context, ours, None, {**context.timeouts(), **options})
    other = _Runner(context, theirs, dist.new_group(), {})
    for _ in range(_WARM_UP_STEPS + _TIMED_STEPS):
        mine.step()
        other.step()
    mine.schedule.executor.close()
    for name, weight in other.part.named_parameters():
        assert weight.grad is not None
        what, actual = f"the gradient of {name!r}", mine.part.get_parameter(name).grad
        context.expect_close(what, actual, weight.grad, TOLERANCES[torch.float32])
    return (
        f"a step {mine.milliseconds_a_step():.1f} ms (PyTorch {other.milliseconds_a_step():.1f}); "
        f"the host, for each action, {mine.host_microseconds_an_action():.0f} us "
        f"(PyTorch {other.host_microseconds_an_action():.0f})"
    )
