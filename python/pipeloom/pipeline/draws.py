"""The random generators that a model may draw from."""

import contextlib
import random
import sys
from collections.abc import Iterator

import torch


def host_states() -> tuple[object, ...]:
    """Those of Python's and NumPy's generators, to compare."""
    numpy = sys.modules.get("numpy.random")
    _, words, place, *_ = numpy.get_state() if numpy else (0, b"", 0)
    return random.getstate(), bytes(words), place


def seed_host(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(seed % 2**32)


@contextlib.contextmanager
def keeping_host() -> Iterator[None]:
    numpy = sys.modules.get("numpy.random")
    states = random.getstate(), numpy and numpy.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        if numpy is not None:
            numpy.set_state(states[1])


@contextlib.contextmanager
def keeping_generators(device: torch.device) -> Iterator[None]:
    others = [] if device.type == "cpu" else [device]
    with keeping_host(), torch.random.fork_rng(others, device_type=device.type):
        yield
