"""Planning for 64 ranks and 1,024 microbatches. PyTorch's side takes minutes."""

import json
import subprocess
import time
from types import SimpleNamespace

import harness
from harness import PIPELOOM, PYTHON, PYTORCH

CLASSES = {"interleaved": "ScheduleInterleaved1F1B", "zb-v": "ScheduleZBVZeroBubble"}


def plan(name: str, ranks: int, microbatches: int, goal: str) -> dict[str, float]:
    """Plans in a new process. Returns the seconds and the peak bytes."""
    command = [harness.BIN / "bench_planning", f"{name}:p={ranks},m={microbatches},v=2", goal]
    result: dict[str, float] = json.loads(subprocess.check_output(list(map(str, command))))
    return result


def plan_in_python(name: str, ranks: int, microbatches: int) -> float:
    """Times the same work through our Python package."""
    import pipeloom

    start = time.perf_counter()
    schedule = pipeloom.generate(name, ranks, microbatches, 2)
    pipeloom.validate(schedule).check()
    schedule = schedule.with_messages()
    seconds = time.perf_counter() - start
    assert schedule.has_messages
    return seconds


def plan_in_pytorch(name: str, ranks: int, microbatches: int) -> float:
    """Times the constructor, which generates, validates and places messages for all ranks."""
    from torch import nn
    from torch.distributed import pipelining

    place = {"num_stages": 2 * ranks, "group_rank": 0, "group_size": ranks}
    stages = [
        SimpleNamespace(stage_index=index, submod=nn.ReLU(), **place)
        for index in (0, 2 * ranks - 1 if name == "zb-v" else ranks)
    ]
    start = time.perf_counter()
    schedule = getattr(pipelining, CLASSES[name])(stages, microbatches)
    seconds = time.perf_counter() - start
    assert len(schedule.pipeline_order_with_comms) == ranks
    return seconds


def main() -> None:
    parser = harness.parser(__doc__, rounds=15)
    parser.add_argument("--ranks", type=harness.positive, default=64)
    parser.add_argument("--microbatches", type=harness.positive, default=1024)
    args = parser.parse_args()
    size = (args.ranks, args.microbatches)
    rows: dict[str, dict[str, list[float]]] = {}
    for name in CLASSES:
        messages = rows[name] = {PIPELOOM: []}
        full = rows[f"{name}, full Plan"] = {PIPELOOM: []}
        for turn in range(args.rounds):
            if turn == args.rounds // 2 and PYTORCH in args.runners:
                messages[PYTORCH] = [plan_in_pytorch(name, *size) * 1e3]
            messages[PIPELOOM].append(plan(name, *size, "messages")["seconds"] * 1e3)
            full[PIPELOOM].append(plan(name, *size, "plan")["seconds"] * 1e3)
            if PYTHON in args.runners:
                messages.setdefault(PYTHON, []).append(plan_in_python(name, *size) * 1e3)
    harness.compare("planning, ms", rows)
    print()
    for name in CLASSES:
        ours = rows[name][PIPELOOM]
        lowered = rows[f"{name}, full Plan"][PIPELOOM]
        if peer := rows[name].get(PYTORCH):
            harness.report_target(f"gain on {name}", harness.ratio(peer, ours), least=100)
            gain = harness.ratio(peer, lowered)
            harness.report_target(f"gain of the full Plan on {name}", gain, least=50)
        excess = harness.ratio(lowered, ours)
        harness.report_target(f"full Plan over messages on {name}", excess, most=2)
    harness.report_least_gain(rows, PYTHON)


if __name__ == "__main__":
    main()
