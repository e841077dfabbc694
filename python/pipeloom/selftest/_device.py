"""Measures the speeds that `pipeloom estimate --device` takes."""

import json
import socket
import statistics
import time
import zlib
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.nn import functional

from pipeloom import _core
from pipeloom.selftest._context import Context

_REPEATS = 7


def _seconds(context: Context, work: Callable[[], object], count: int) -> float:
    """Of one of `count` calls in a row."""
    times = []
    for _ in range(_REPEATS):
        context.synchronize()
        began = time.perf_counter()
        for _ in range(count):
            work()
        context.synchronize()
        times.append((time.perf_counter() - began) / count)
    return statistics.median(times[1:])


def _compute(context: Context, size: int, dtype: torch.dtype, count: int) -> dict[str, float]:
    matrix = torch.randn(size, size, dtype=dtype, device=context.device)
    heads, length, width = size // 256, size // 2, 128
    queries = torch.randn(1, heads, length, width, dtype=dtype, device=context.device)
    large = torch.zeros(4 * size * size, dtype=dtype, device=context.device)

    def attend() -> torch.Tensor:
        return functional.scaled_dot_product_attention(queries, queries, queries, is_causal=True)

    flops = 2 * heads * length * length * width
    return {
        "matmul_tflops": 2 * size**3 / _seconds(context, lambda: matrix @ matrix, count) / 1e12,
        "attention_tflops": flops / _seconds(context, attend, count) / 1e12,
        "memory_gb_per_s": 2 * large.nbytes / _seconds(context, large.neg_, count) / 1e9,
    }


def _link(context: Context, peer: int, size: int, prefix: str) -> dict[str, float]:
    """From round trips between rank 0 and `peer`, of one byte and of `size`."""

    def one_way(count: int) -> float:
        message = torch.zeros(count, dtype=torch.uint8, device=context.device)

        def trip() -> None:
            for sender, receiver in (0, peer), (peer, 0):
                if context.rank == sender:
                    dist.send(message, receiver)
                if context.rank == receiver:
                    dist.recv(message, sender)

        return _seconds(context, trip, 4) / 2

    latency, whole = one_way(1), one_way(size)
    speed = size / max(whole - latency, whole / 10)
    return {f"{prefix}_latency_ms": 1e3 * latency, f"{prefix}_gb_per_s": speed / 1e9}


def _of_each_rank(context: Context, name: str) -> list[int]:
    digests = torch.zeros(context.size, dtype=torch.int64, device=context.device)
    digests[context.rank] = zlib.crc32(name.encode())
    dist.all_reduce(digests)
    return digests.tolist()


def measure_device(context: Context) -> str:
    """A device file, on one line. What the ranks cannot show keeps the A100's value."""
    is_gpu = context.device.type == "cuda"
    size, dtype = (8192, torch.bfloat16) if is_gpu else (512, torch.float32)
    speeds = json.loads(_core.load_device("a100"))
    speeds["name"] = torch.cuda.get_device_name(context.device) if is_gpu else context.device.type
    speeds["devices_per_node"] = torch.cuda.device_count() if is_gpu else context.size
    hosts = _of_each_rank(context, socket.gethostname())
    # Ranks that share a GPU talk through sockets, and take turns.
    devices = _of_each_rank(context, context.gpu or str(context.rank))
    apart = [rank for rank in range(context.size) if devices[rank] != devices[0]]
    near = [rank for rank in apart if hosts[rank] == hosts[0]]
    far = [rank for rank in apart if hosts[rank] != hosts[0]]
    for peers, prefix in (near, "node"), (far, "network"):
        if peers and context.rank in (0, peers[0]):
            speeds |= _link(context, peers[0], size * size, prefix)
    # Last, since a peer that waited for rank 0 on the same GPU would take half of it.
    if context.rank == 0:
        speeds |= _compute(context, size, dtype, 20 if is_gpu else 2)
    return json.dumps({k: float(f"{v:.3g}") if type(v) is float else v for k, v in speeds.items()})
