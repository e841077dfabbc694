"""Runs a test's body on several ranks, and holds a pipeline against the unsplit model.

Ranks are forked, which spares each the seconds that importing torch takes. A fork is only safe
before the first backward, so a test does all its work inside the ranks.
"""

import copy
import multiprocessing
import os
import signal
import tempfile
import traceback
import warnings
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from torch import nn

WIDTH = 6
PATIENCE = 600


def _main(rank, size, folder, body, report):
    try:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        signal.signal(signal.SIGINT, signal.default_int_handler)
        torch.set_num_threads(1)
        torch.set_default_dtype(torch.float64)
        torch.manual_seed(0)
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        body(rank)
        report.send(None)
    except BaseException:
        report.send(traceback.format_exc())
    # Peers may still be reading from this rank.
    report.recv()
    os._exit(0)


def on_ranks(size):
    """A decorator that runs `body(rank)` at once, and fails with the first rank's error."""

    def run(body):
        context = multiprocessing.get_context("fork")
        pipes, processes = {}, []
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This process .* is multi-threaded")
            try:
                for rank in range(size):
                    ours, theirs = context.Pipe()
                    process = context.Process(target=_main, args=(rank, size, folder, body, theirs))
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


def block():
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.Tanh(), nn.Linear(2 * WIDTH, WIDTH))


def twins(count, make=block):
    """The stages of one model, twice over."""
    parts = [make() for _ in range(count)]
    return parts, copy.deepcopy(parts)


def data(*shape):
    return torch.randn(*shape, WIDTH), torch.randn(*shape, WIDTH)


def mse(output, target):
    return (output - target).square().mean()


def chain(parts, *args, **kwargs):
    for part in parts:
        output = part(*args, **kwargs)
        args = output if isinstance(output, tuple | list) else (output,)
    return output


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_same_gradients(parts, reference, indices, **tolerance):
    for index in indices:
        pairs = zip(parts[index].parameters(), reference[index].parameters(), strict=True)
        for weight, wanted in pairs:
            torch.testing.assert_close(whole(weight.grad), wanted.grad, **tolerance)
