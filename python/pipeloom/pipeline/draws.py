"""The random generators that a model may draw from."""

import contextlib
from collections.abc import Iterator

import torch

from pipeloom.executor import generators


@contextlib.contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    others = [] if device.type == "cpu" else [device]
    with generators.keeping(), torch.random.fork_rng(others, device_type=device.type):
        yield
