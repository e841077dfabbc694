"""`torch.sim`: what PyTorch's own Python code asks of an accelerator, named as in `torch.cuda`."""

import contextlib
from collections.abc import Iterator

import torch

from pipeloom import _sim

Device = torch.device | str | int | None

Event = torch.Event
current_device = torch.accelerator.current_device_index
current_stream = torch.accelerator.current_stream
set_device = torch.accelerator.set_device_index
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize
# Checkpointing restores a device's random state only if this is set.
_initialized = True


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return _sim.NUM_DEVICES


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def _resolve(given: Device) -> torch.device:
    index = given if given is None or isinstance(given, int) else torch.device(given).index
    return torch.device("sim", current_device() if index is None else index)


def Stream(device: Device = None, priority: int = 0) -> torch.Stream:
    """FSDP2 frees its streams' memory early, and makes them wait before they allocate again."""
    made = torch.Stream(_resolve(device), priority=priority)
    _sim.judge_frees_at_reuse(made)
    return made


@contextlib.contextmanager
def device(given: Device) -> Iterator[None]:
    previous = current_device()
    set_device(_resolve(given))
    try:
        yield
    finally:
        set_device(previous)


@contextlib.contextmanager
def stream(given: torch.Stream | None) -> Iterator[None]:
    previous = current_stream()
    set_stream(previous if given is None else given)
    try:
        yield
    finally:
        set_stream(previous)


def get_rng_state(device: Device = None) -> torch.Tensor:
    return _sim.default_generator(_resolve(device)).get_state()


def set_rng_state(state: torch.Tensor, device: Device = None) -> None:
    _sim.default_generator(_resolve(device)).set_state(state)


def manual_seed(seed: int) -> None:
    _sim.default_generator(_resolve(None)).manual_seed(seed)


# A rank stands for a process, which cannot reach the generators of its peers.
manual_seed_all = manual_seed
