"""Runs a test's body on several ranks, and holds a pipeline against the unsplit model.

Ranks are forked, which spares each the seconds that importing torch takes. A fork is only safe
before the first backward, so a test does all its work inside the ranks. On the simulated
accelerator one process is forked, whose threads are the ranks.
"""

import copy
import multiprocessing
import os
import signal
import tempfile
import traceback
import warnings
import zlib
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from torch import nn

WIDTH = 6
PATIENCE = 600


# For a test that passes its argument `on` to on_ranks.
everywhere = pytest.mark.parametrize("on", ["cpu", "sim-c10d", "sim-nccl"])

_on = "cpu"
_machines = []


def device():
    return torch.device("cpu" if _on == "cpu" else f"sim:{torch.sim.current_device()}")


def transport():
    return "nccl" if _on == "sim-nccl" else "c10d"


def report():
    """What the simulated machine has found so far."""
    return _machines[0].report()


def seed(number):
    """Simulated ranks share the CPU's generator, so all that is random is drawn on device()."""
    (torch if _on == "cpu" else torch.sim).manual_seed(number)


def _simulate(size, body, ordered):
    from pipeloom._simulated import Machine

    def seeded(rank):
        seed(0)
        body(rank)

    # Each test has its own timing, and about half have the implicit launch order.
    first = zlib.crc32(os.environ["PYTEST_CURRENT_TEST"].rpartition("::")[2].encode()) % 12
    for number in range(first, first + min(12, int(os.environ.get("PIPELOOM_SEEDS", 1)))):
        implicit = number % 12 > 5 if ordered is None else ordered
        _machines[:] = [machine := Machine(size, seed=number, implicit_launch_order=implicit)]
        try:
            machine.run(seeded)
        finally:
            machine.check()


def _main(rank, size, folder, body, pipe, on, ordered):
    global _on
    _on = on
    try:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        signal.signal(signal.SIGINT, signal.default_int_handler)
        torch.set_num_threads(1)
        torch.set_default_dtype(torch.float64)
        if on == "cpu":
            seed(0)
            dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
            body(rank)
        else:
            _simulate(size, body, ordered)
        pipe.send(None)
    except BaseException:
        pipe.send(traceback.format_exc())
    # Peers may still be reading from this rank.
    pipe.recv()
    os._exit(0)


def on_ranks(size, on="cpu", ordered=None):
    """A decorator that runs `body(rank)` at once, and fails with the first rank's error.

    On the simulated accelerator a race, a misuse of NCCL or a deadlock fails it too. There
    `ordered` turns the implicit launch order on or off, which is otherwise left to the seed.
    """

    def run(body):
        context = multiprocessing.get_context("fork")
        pipes, processes = {}, []
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This process .* is multi-threaded")
            try:
                for rank in range(size if on == "cpu" else 1):
                    ours, theirs = context.Pipe()
                    arguments = rank, size, folder, body, theirs, on, ordered
                    process = context.Process(target=_main, args=arguments)
                    process.start()
                    theirs.close()
                    processes.append(process)
                    pipes[ours] = rank
                waiting = list(pipes)
                while waiting:
                    ready = wait(waiting, PATIENCE)
                    assert ready, f"ranks {[pipes[pipe] for pipe in waiting]} hang"
                    for pipe in ready:
                        waiting.remove(pipe)
                        error = pipe.recv()
                        assert error is None, f"rank {pipes[pipe]} failed:\n{error}"
            finally:
                for process in processes:
                    process.kill()
                    process.join()

    return run


def linear(kind=nn.Linear, inputs=WIDTH, outputs=WIDTH):
    return kind(inputs, outputs, device=device())


def block():
    return nn.Sequential(linear(outputs=2 * WIDTH), nn.Tanh(), linear(inputs=2 * WIDTH))


def twins(count, make=block):
    """The stages of one model, twice over."""
    parts = [make() for _ in range(count)]
    return parts, copy.deepcopy(parts)


def data(*shape):
    return tuple(torch.randn(*shape, WIDTH, device=device()) for _ in range(2))


def mse(output, target):
    return (output - target).square().mean()


class Opaque(torch.autograd.Function):
    """Hides from the graph what came before it, as a fused function does."""

    @staticmethod
    def forward(ctx, loss):
        return loss.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def chain(parts, *args, **kwargs):
    for part in parts:
        output = part(*args, **kwargs)
        args = output if isinstance(output, tuple | list) else (output,)
    return output


def untried(stage):
    """Nothing shows whether an iterator has moved, so the watch alone judges this stage."""
    unseen = iter(())
    return lambda *args, **kwargs: unseen and stage(*args, **kwargs)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_same_gradients(parts, reference, indices, **tolerance):
    for index in indices:
        pairs = zip(parts[index].parameters(), reference[index].parameters(), strict=True)
        for weight, wanted in pairs:
            torch.testing.assert_close(whole(weight.grad), wanted.grad, **tolerance)


def assert_close_gradients(pipeline, reference, **tolerance):
    for name, weight in pipeline.named_parameters():
        held, rows = pipeline._rows_of(next(h for h in pipeline._held if h.name == name))
        ours, wanted = whole(weight.grad), reference.get_parameter(held.name).grad
        wanted = wanted if rows is None or wanted is None else wanted[rows]
        assert (ours is None) == (wanted is None), name
        torch.testing.assert_close({name: ours}, {name: wanted}, **tolerance)
