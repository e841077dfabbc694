"""Runs a test's body on several ranks, and holds a pipeline against the unsplit model.

Ranks are forked, which spares each the seconds that importing torch takes. A fork is only safe
before the first backward, so a test does all its work inside the ranks. On the simulated
accelerator one process is forked, whose threads are the ranks. On GPUs the ranks share what there
is, as the self-test's do.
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

# Or each fork would import it, which takes longer than most tests' work.
import torch.distributed.tensor
from pipeloom.selftest._job import Job
from torch import nn

WIDTH = 6
PATIENCE = 600

# Or asking whether there is a GPU would start CUDA, which no fork survives.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
GPUS = torch.cuda.device_count()
ACCELERATORS = ["sim-c10d", "sim-nccl", *(["cuda-c10d", "cuda-nccl"] if GPUS else [])]
# For a test that passes its argument `on` to on_ranks.
everywhere = pytest.mark.parametrize("on", ["cpu", *ACCELERATORS])

_on = "cpu"
_machines = []


def device():
    if _on == "cpu":
        return torch.device("cpu")
    kind = _on.partition("-")[0]
    return torch.device(kind, torch.get_device_module(kind).current_device())


def transport():
    return "nccl" if _on.endswith("-nccl") else "c10d"


def report():
    """What the simulated machine has found so far."""
    return _machines[0].report()


def seed(number):
    """Simulated ranks share the CPU's generator, so all that is random is drawn on device()."""
    (torch.sim if _on.startswith("sim") else torch).manual_seed(number)


def _timing():
    """Each test has its own. Those above 5, which are half, have the implicit launch order."""
    return zlib.crc32(os.environ["PYTEST_CURRENT_TEST"].rpartition("::")[2].encode()) % 12


def _simulate(size, body, ordered):
    from pipeloom._simulated import Machine

    def seeded(rank):
        seed(0)
        body(rank)

    first = _timing()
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
        if on.startswith("cuda"):
            implicit = _timing() > 5 if ordered is None else ordered
            os.environ |= Job("cuda", size, GPUS).environment(rank, implicit)
            del os.environ["NVIDIA_TF32_OVERRIDE"]
            torch.cuda.set_device(rank % GPUS)
        if on.startswith("sim"):
            _simulate(size, body, ordered)
        else:
            seed(0)
            backend = "gloo" if on == "cpu" else "nccl"
            dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
            body(rank)
        pipe.send(None)
    except BaseException:
        pipe.send(traceback.format_exc())
    # Peers may still be reading from this rank.
    pipe.recv()
    os._exit(0)


def on_ranks(size, on="cpu", ordered=None):
    """A decorator that runs `body(rank)` at once, and fails with the first rank's error.

    On the simulated accelerator a race, a misuse of NCCL or a deadlock fails it too. There and
    on GPUs `ordered` turns the implicit launch order on or off, which is otherwise left to chance.
    """

    def run(body):
        context = multiprocessing.get_context("fork")
        pipes, processes = {}, []
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This process .* is multi-threaded")
            try:
                for rank in range(1 if on.startswith("sim") else size):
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


class Own(nn.Module):
    """A model that computes its own loss."""

    def __init__(self, loss):
        super().__init__()
        self.blocks, self.loss = nn.Sequential(linear(), linear()), loss

    def forward(self, x, y):
        return self.loss(self.blocks(x), y)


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
