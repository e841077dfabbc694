"""Measures a model's layers one at a time, and the memory of a real run."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch

from pipeloom.costs import LayerCosts
from pipeloom.errors import ExecutorError
from pipeloom.executor import groups
from pipeloom.executor._native import extension
from pipeloom.executor.batch import Batch, Tensors, flatten
from pipeloom.executor.generators import Generators
from pipeloom.executor.losses import LossFunction
from pipeloom.executor.stage import Call, Runner, Stage


def describe_layer(runner: Runner) -> dict[str, Any]:
    if runner.wrappers:
        raise ExecutorError(
            f"layer {runner.index} is under DDP or FSDP; profile it before it is wrapped",
            "INVALID_ARGUMENT",
        )
    return {
        "index": runner.index,
        "forward": runner.forward,
        "parameters": runner.parameters(),
        "buffers": runner.buffers(),
        "tied": runner.tied.tensors,
        "routes": {},
        "recompute": False,
    } | dict.fromkeys(["unshard", "reshard", "reduce_grad", "join"])


def stepping(
    optimizer: Callable[[list[torch.Tensor]], torch.optim.Optimizer],
) -> Callable[[list[torch.Tensor]], Callable[[], object]]:
    """What C++ takes for an optimiser: a function from weights to their step."""
    return lambda weights: optimizer(weights).step


def profile_layers(
    layers: Iterable[Callable[..., Any]],
    example: Batch,
    loss_fn: LossFunction,
    *,
    optimizer: Callable[[list[torch.Tensor]], torch.optim.Optimizer] | None = None,
    device: torch.device | str | int | None = None,
    sum_in_float32: bool = True,
    repeats: int = 5,
) -> LayerCosts:
    """The time and memory of each layer, on the microbatch `example`, in one process.

    The layers are called in turn, as stages are. `optimizer` is a class or a function of the
    weights, and is tried on copies. Weights, gradients, buffers and PyTorch's generators stay as
    they were.
    """
    modules = list(layers)
    if not modules or not isinstance(example, Batch):
        raise TypeError("profile_layers() takes one layer or more, and a Batch as its example")
    last = len(modules) - 1
    runners = [
        Runner(i, Stage(each), i == last, loss_fn, Generators(0)) for i, each in enumerate(modules)
    ]
    inputs, rebuild = flatten(example.args)
    for runner in runners:
        runner.call = Call(batches=[example], rebuild_args=[rebuild])

    def loss(outputs: Tensors) -> torch.Tensor:
        return runners[-1].loss(True, outputs, 0, False)

    native = extension.profile_layers(
        [describe_layer(runner) for runner in runners],
        inputs,
        loss,
        groups.resolve_device(device, modules),
        optimizer and stepping(optimizer),
        sum_in_float32,
        repeats,
    )
    return LayerCosts._from_native(native)


class MemoryMeter:
    """Counts the bytes of the tensors that this thread makes on `device` in a `with` block."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self._device = torch.device(device)
        self._native: extension.MemoryMeter | None = None
        self._peak = 0

    @property
    def peak(self) -> int:
        return self._peak if self._native is None else self._native.peak()

    def reset_peak(self) -> None:
        if self._native is not None:
            self._native.reset_peak()

    def __enter__(self) -> Self:
        self._native = extension.MemoryMeter(self._device)
        return self

    def __exit__(self, *exception: object) -> None:
        self._peak, self._native = self.peak, None
