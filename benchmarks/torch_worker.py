"""One rank of a runner that has the interface of torch.distributed.pipelining.

Usage: torch_worker.py MODULE DEVICE. harness.py describes what it reads and writes.
PIPELOOM_BENCH_SHAPES=dynamic measures pipeloom.pipelining with its default shapes.
"""

import gc
import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

import torch
import torch.distributed as dist
from torch.distributed.pipelining import _backward
from torch_models import MODELS, Model

CLASSES = {
    "1f1b": "Schedule1F1B",
    "interleaved": "ScheduleInterleaved1F1B",
    "interleaved-zb": "ScheduleInterleavedZeroBubble",
    "zb-v": "ScheduleZBVZeroBubble",
}


@dataclass
class Work:
    weights: list[torch.nn.Parameter]
    step: Callable[[], object]
    # Runs before each step, and is not timed.
    prepare: Callable[[], None] | None = None


def pipeline(
    api: ModuleType, model: Model, name: str, microbatches: int, device: torch.device
) -> Work:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    indices = [rank]
    if name != "1f1b":
        indices.append(2 * ranks - 1 - rank if name == "zb-v" else ranks + rank)
    count = ranks * len(indices)
    modules = [model.stage(index, count).to(device) for index in indices]
    stages = [
        api.PipelineStage(module, index, count, device)
        for module, index in zip(modules, indices, strict=True)
    ]
    # PyTorch's shapes are always static.
    shapes = os.environ.get("PIPELOOM_BENCH_SHAPES") or "static"
    options = {"shapes": shapes} if api.__name__ == "pipeloom.pipelining" else {}
    schedule = getattr(api, CLASSES[name])(
        stages[0] if name == "1f1b" else stages, microbatches, loss_fn=model.loss, **options
    )
    inputs, targets = model.batch(microbatches, device)
    args = [inputs] if 0 in indices else []
    target = targets if count - 1 in indices else None
    return Work(
        [weight for module in modules for weight in module.parameters()],
        lambda: schedule.step(*args, target=target, return_outputs=False),
    )


def backward(model: Model, split: bool, device: torch.device) -> Work:
    layer = model.layer(0).to(device)
    data, gradient = model.batch(1, device)
    weights = list(layer.parameters())
    pending: list[tuple[torch.Tensor, torch.Tensor]] = []

    def forward() -> None:
        x = data.detach().requires_grad_()
        pending.append((x, layer(x)))

    def step() -> None:
        x, y = pending.pop()
        if split:
            _, groups = _backward.stage_backward_input([y], [gradient], [x], iter(weights))
            _backward.stage_backward_weight(iter(weights), groups)
        else:
            _backward.stage_backward(y, gradient, [x])

    return Work(weights, step, forward)


def measure(work: Work, steps: int, device: torch.device) -> dict[str, float]:
    gpu = device.type != "cpu"
    host_clock = time.perf_counter if gpu else time.thread_time

    def now() -> float:
        if gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    if gpu:
        torch.cuda.reset_peak_memory_stats()
    host = untimed = 0.0
    start = now()
    for _ in range(steps):
        for weight in work.weights:
            weight.grad = None
        if work.prepare:
            untimed -= now()
            work.prepare()
            untimed += now()
        host -= host_clock()
        work.step()
        host += host_clock()
    return {
        "seconds": (now() - start - untimed) / max(steps, 1),
        "host_seconds": host / max(steps, 1),
        "device_bytes": torch.cuda.max_memory_allocated() if gpu else 0,
        "forward_bytes": 0,
        "input_bytes": 0,
        "gradients": sum(float(w.grad.square().sum()) for w in work.weights if w.grad is not None),
    }


def main() -> None:
    api = importlib.import_module(sys.argv[1])
    device = torch.device("cpu")
    if sys.argv[2] == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if device.index >= torch.cuda.device_count():
            sys.exit(f"PyTorch finds no {device}")
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl")
    cases: dict[tuple[str, ...], Work] = {}
    for line in sys.stdin:
        verb, *fields = line.rstrip("\n").split("\t")
        if verb == "clear":
            cases.clear()
            gc.collect()
            print("{}", flush=True)
            continue
        key = tuple(fields[1:])
        if key not in cases:
            model, schedule, microbatches, _ = key
            if schedule in CLASSES:
                cases[key] = pipeline(api, MODELS[model], schedule, int(microbatches), device)
            else:
                cases[key] = backward(MODELS[model], {"B": False, "I+W": True}[schedule], device)
        print(json.dumps(measure(cases[key], int(fields[0]), device)), flush=True)


if __name__ == "__main__":
    main()
