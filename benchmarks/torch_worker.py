"""One rank of a runner in Python.

Usage: torch_worker.py RUNTIME DEVICE. RUNTIME is one of peers.py, or a module with the interface of
torch.distributed.pipelining. harness.py describes what the worker reads and writes.
PIPELOOM_BENCH_SHAPES=static passes that option to pipeloom.pipelining.
"""

import functools
import gc
import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import peers
import torch
import torch.distributed as dist
from torch.distributed.pipelining import _backward
from torch_models import MODELS, Model

OURS = "pipeloom.pipelining"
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
    # The seconds that steps have spent on other work than that to be measured.
    untimed: float = 0.0


def now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - start


def pipeline(
    api: ModuleType, model: Model, name: str, microbatches: int, layers: str, device: torch.device
) -> Work:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if name in CLASSES:
        indices = [rank]
        if name != "1f1b":
            indices.append(2 * ranks - 1 - rank if name == "zb-v" else ranks + rank)
        count = ranks * len(indices)
        modules = [model.stage(index, count) for index in indices]
    else:
        import pipeloom

        tuned = pipeloom.load(name)
        indices, count = tuned.stages_of(rank), tuned.num_stages
        ranges = json.loads(Path(layers).read_text())["stages"]
        modules = [model.segment(ranges[i]["begin"], ranges[i]["end"]) for i in indices]
    stages = [
        api.PipelineStage(module.to(device), index, count, device)
        for module, index in zip(modules, indices, strict=True)
    ]
    options: dict[str, object] = {"loss_fn": model.loss}
    if api.__name__ == OURS and (shapes := os.environ.get("PIPELOOM_BENCH_SHAPES")):
        options["shapes"] = shapes
    if name in CLASSES:
        given = stages[0] if name == "1f1b" else stages
        schedule = getattr(api, CLASSES[name])(given, microbatches, **options)
    else:
        for stage in stages:
            stage.recompute = ranges[stage.stage_index]["recompute"]
        schedule = api.ScheduleCustom(stages, tuned, **options)
    inputs, targets = model.batch(microbatches, device)
    args = [inputs] if 0 in indices else []
    target = targets if count - 1 in indices else None
    return Work(
        [weight for module in modules for weight in module.parameters()],
        lambda: schedule.step(*args, target=target, return_outputs=False),
    )


def our_backward(model: Model, split: bool, device: torch.device) -> Work:
    """The layer is the middle stage of three on one rank, and hooks time its backward alone."""
    import pipeloom

    layer = model.layer(0).to(device)
    data, gradient = model.batch(1, device)
    data.requires_grad_()
    row = f"0F0 1F0 2F0 2B0 {'1I0 1W0' if split else '1B0'} 0B0"
    executor = pipeloom.Executor(
        pipeloom.Schedule([row]),
        [torch.clone, layer, torch.clone],
        lambda output, target: (output * target).sum(),
        device=device,
    )

    def clock(sign: int, event: pipeloom.HookEvent) -> None:
        if event.action is not None and event.action.stage == 1 and event.action.kind != "F":
            work.untimed -= sign * now(device)

    def step() -> None:
        data.grad = None
        work.untimed -= now(device)
        executor.step(pipeloom.Batch(data, target=gradient))
        work.untimed += now(device)

    executor.register_pre_hook(functools.partial(clock, -1), kinds=["compute"])
    executor.register_post_hook(functools.partial(clock, 1), kinds=["compute"])
    work = Work(list(layer.parameters()), step)
    return work


def pytorchs_backward(model: Model, split: bool, device: torch.device) -> Work:
    layer = model.layer(0).to(device)
    data, gradient = model.batch(1, device)
    weights = list(layer.parameters())

    def step() -> None:
        work.untimed -= now(device)
        x = data.detach().requires_grad_()
        y = layer(x)
        work.untimed += now(device)
        if split:
            _, groups = _backward.stage_backward_input([y], [gradient], [x], iter(weights))
            _backward.stage_backward_weight(iter(weights), groups)
        else:
            _backward.stage_backward(y, gradient, [x])

    work = Work(weights, step)
    return work


def measure(work: Work, steps: int, device: torch.device) -> dict[str, float]:
    gpu = device.type != "cpu"
    host_clock = time.perf_counter if gpu else time.thread_time
    if gpu:
        torch.cuda.reset_peak_memory_stats()
    host = work.untimed = 0.0
    start = now(device)
    for _ in range(steps):
        for weight in work.weights:
            weight.grad = None
        host -= host_clock()
        work.step()
        host += host_clock()
    return {
        "seconds": (now(device) - start - work.untimed) / max(steps, 1),
        "host_seconds": host / max(steps, 1),
        "device_bytes": torch.cuda.max_memory_allocated() if gpu else 0,
        "forward_bytes": 0,
        "input_bytes": 0,
        "gradients": sum(float(w.grad.square().sum()) for w in work.weights if w.grad is not None),
    }


def main() -> None:
    runtime = sys.argv[1]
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
            model, schedule, count, layers = key
            if runtime in peers.RUNTIMES:
                cases[key] = Work(*peers.RUNTIMES[runtime](MODELS[model], schedule, int(count)))
            elif schedule in ("B", "I+W"):
                backward = our_backward if runtime == OURS else pytorchs_backward
                cases[key] = backward(MODELS[model], schedule == "I+W", device)
            else:
                api = importlib.import_module(runtime)
                cases[key] = pipeline(api, MODELS[model], schedule, int(count), layers, device)
        print(json.dumps(measure(cases[key], int(fields[0]), device)), flush=True)


if __name__ == "__main__":
    main()
