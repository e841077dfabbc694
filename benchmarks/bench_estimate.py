"""Estimated steps and peaks over those that others measured on A100s, and the 70B question's time.

The file of runs has "vocabulary" and "zero_bubble", each with "runs"; docs/planning.md names
their sources and settings.
"""

import argparse
import dataclasses
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pipeloom
from pipeloom import Costs, LayerCosts, Schedule

ROOT = Path(__file__).resolve().parent.parent
PIPELOOM = ROOT / "build" / "bin" / "pipeloom"
RUNS = ROOT.parent / "shared" / "data" / "gpu-runs.json"
STEP_TARGET, TIMED_STEP_TARGET, PEAK_TARGET, SECONDS_TARGET = 0.15, 0.07, 0.10, 15
PASSES = "forward", "backward_input", "backward_weight"
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}


class Row(NamedTuple):
    setting: str
    schedule: str
    measured: float
    # From the shape alone, and with the measured times of the passes.
    step: float
    timed_step: float
    # Over the measured one.
    peak: float


def gpt(blocks: int, width: int, heads: int, words: int, sequence: int) -> dict[str, Any]:
    sizes = {"n_layer": blocks, "n_embd": width, "n_head": heads, "n_positions": sequence}
    return {"model_type": "gpt2", "vocab_size": words, "tie_word_embeddings": False, **sizes}


def vocabulary_rows(run: dict[str, Any]) -> Iterator[Row]:
    layers = pipeloom.estimate(gpt(32, 3072, 24, run["vocab"], run["seq"]), run["seq"]).layers
    # What the last stage gives up goes to those just before it, a block each.
    last = run["blocks_on_last_stage"]
    blocks = [4] * (3 + last) + [5] * (4 - last) + [last]
    schedule = "1f1b:p=8,m=128"
    layout = "E" + "|".join("t" * count for count in blocks) + "L"
    costs = pipeloom.stage_costs(schedule, layers=layers, layout=layout)
    timed = dataclasses.replace(
        costs, forward=run["forward_ms"], backward_input=0, backward_weight=run["backward_ms"]
    )
    own = pipeloom.simulate(schedule, costs)
    peak = max(own.peak_memory) / 2**20 / run["peak_allocated_mib"]
    yield Row(
        run["name"], "1f1b", run["step_ms"], own.step, pipeloom.simulate(schedule, timed).step, peak
    )


def with_measured_passes(layers: LayerCosts, run: dict[str, Any]) -> LayerCosts:
    """Each layer stands for a block, since the end ranks have one fewer."""
    assert layers.layers is not None
    share = run["ranks"] / layers.layers
    times: dict[str, Any] = {key: run["per_rank_ms"][key] * share for key in PASSES}
    return dataclasses.replace(layers, **times)


def zero_bubble_case(
    name: str, layers: LayerCosts, run: dict[str, Any], args: argparse.Namespace
) -> tuple[Schedule, Costs]:
    ranks, microbatches = run["ranks"], run["microbatches"]
    searched = {"zb-1p": 1, "zb-2p": 2}.get(name)
    stages = run["interleaved_v"] if name == "interleaved" else None
    schedule = pipeloom.generate("1f1b" if searched else name, ranks, microbatches, stages)
    costs = pipeloom.stage_costs(schedule, layers=layers)
    if not searched:
        return schedule, costs
    if args.orders:
        return pipeloom.load(args.orders / f"{name}-p{ranks}-m{microbatches}.csv"), costs
    # The authors' search gives all stages a middle one's times, and room for p or 2p microbatches.
    middle: dict[str, Any] = {key: getattr(costs, key)[1] for key in PASSES}
    assert isinstance(costs.memory_forward, list)
    parts = schedule.simulate(costs).memory_parts[1]
    limit = sum(parts.values()) - parts["activations"] + searched * ranks * costs.memory_forward[1]
    tuned = pipeloom.tune(
        ranks,
        microbatches,
        costs=dataclasses.replace(costs, units=None, **middle),
        max_memory=1.01 * limit,
        objective="span",
        iterations=args.iterations,
    )
    return tuned.schedule, costs


def zero_bubble_rows(run: dict[str, Any], args: argparse.Namespace) -> Iterator[Row]:
    config = gpt(run["layers"], run["hidden"], run["heads"], 50304, run["seq"])
    rows = run["microbatch_size"]
    layers = pipeloom.estimate(config, run["seq"], rows=rows, attention="eager").layers
    setting = f"{run['model']} p={run['ranks']} m={run['microbatches']}"
    for name, rate in run["measured_samples_per_gpu_s"].items():
        own, timed = (
            pipeloom.simulate(*zero_bubble_case(name, each, run, args))
            for each in (layers, with_measured_passes(layers, run))
        )
        # The zero-bubble runs do not meet at the optimiser's step.
        steps = [each.span if name.startswith("zb") else each.step for each in (own, timed)]
        measured = 1e3 * run["microbatches"] * rows / run["ranks"] / rate
        peak = max(own.peak_memory) / 2**30 / run["measured_peak_gb"][name]
        yield Row(setting, name, measured, steps[0], steps[1], peak)


def against_runs(runs: dict[str, Any], args: argparse.Namespace) -> bool:
    rows = [row for run in runs["vocabulary"]["runs"] for row in vocabulary_rows(run)]
    for run in runs["zero_bubble"]["runs"]:
        rows += zero_bubble_rows(run, args)
    print(f"{'setting':<34}{'schedule':<13}{'measured ms':>12}{'step':>8}{'timed':>8}{'peak':>8}")
    ratios = [(row.step / row.measured, row.timed_step / row.measured, row.peak) for row in rows]
    for row, own in zip(rows, ratios, strict=True):
        figures = "".join(f"{each:>8.3f}" for each in own)
        print(f"{row.setting:<34}{row.schedule:<13}{row.measured:>12.0f}{figures}")
    met = True
    targets = {"step": STEP_TARGET, "timed": TIMED_STEP_TARGET, "peak": PEAK_TARGET}
    for (name, target), column in zip(targets.items(), zip(*ratios, strict=True), strict=True):
        print(f"{name}: {min(column):.3f} to {max(column):.3f} (target: within {target:.0%})")
        met &= all(abs(each - 1) <= target for each in column)
    pairs = [
        (a, b)
        for a, b in itertools.permutations(rows, 2)
        if a.setting == b.setting and a.measured < b.measured
    ]
    swapped = [(a, b) for a, b in pairs if a.step >= b.step]
    print(
        f"{len(pairs) - len(swapped)} of {len(pairs)} pairs of schedules are in the measured order"
    )
    for a, b in swapped:
        print(f"  {a.setting}: {a.schedule} over {b.schedule} is {a.step / b.step:.3f}, ", end="")
        print(f"and was {a.measured / b.measured:.3f}")
    return met and not swapped


def time_the_question() -> bool:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        start = time.monotonic()
        for line in (
            "estimate . --sequence 4096 --device h100 --tensor-parallel 2 -o layers.json",
            "tune --ranks 16 --microbatches 64 --layers layers.json --max-memory 80GB -o t.json",
        ):
            subprocess.run([PIPELOOM, *line.split()], cwd=folder, check=True, capture_output=True)
        seconds = time.monotonic() - start
    print(f"Llama 70B, from its config to a split: {seconds:.1f} s (target: {SECONDS_TARGET})")
    return seconds < SECONDS_TARGET


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench estimate", description=__doc__)
    parser.add_argument("--runs", type=Path, default=RUNS, help="the file of measured runs")
    parser.add_argument("--iterations", type=int, default=1000, help="for each searched order")
    parser.add_argument(
        "--orders",
        type=Path,
        help="a folder with the searched orders that ran, such as zb-1p-p8-m24.csv; "
        "by default the tuner's stand in",
    )
    args = parser.parse_args()
    met = time_the_question()
    if args.runs.exists():
        met &= against_runs(json.loads(args.runs.read_text()), args)
    else:
        print("skipped the measured runs, since there is no such file")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
