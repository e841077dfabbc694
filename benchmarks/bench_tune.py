"""The tuner beside the best of other schedulers, and on a heavy output layer.

A case file is a JSON list. Each case has "name", "ranks", "stages_per_rank",
"microbatches", "costs", "memory_limit", and "best_peer" with that peer's "span".
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PIPELOOM = ROOT / "build" / "bin" / "pipeloom"
REFERENCE_CASES = ROOT.parent / "shared" / "data" / "tune-cases.json"
MEAN_TARGET = 0.985
LAYERS_TARGET = 1.25


def pipeloom(*args: object) -> str:
    run = subprocess.run([PIPELOOM, *map(str, args)], capture_output=True, text=True, check=False)
    if run.returncode != 0:
        sys.exit(f"pipeloom {args[0]} failed:\n{run.stdout}{run.stderr}")
    return run.stdout


def tune(folder: Path, costs: Path, *args: object) -> dict[str, Any]:
    """Returns the tuner's report, with the simulator's own figures for the file it wrote."""
    schedule, report = folder / "tuned.csv", folder / "report.json"
    start = time.monotonic()
    pipeloom("tune", *args, "-o", schedule, "--report", report)
    seconds = time.monotonic() - start
    pipeloom("validate", schedule)
    simulated = json.loads(pipeloom("simulate", schedule, "--costs", costs, "--format", "json"))
    return {**json.loads(report.read_text()), **simulated["results"][0], "seconds": seconds}


def against_peers(cases: list[dict[str, Any]], budget: list[str], folder: Path) -> bool:
    print(f"{'case':<38}{'span':>10}{'/ peer':>9}{'/ bound':>9}{'memory':>8}{'seconds':>9}  stop")
    costs = folder / "costs.json"
    ratios, over_bound, failures = [], [], 0
    for case in cases:
        costs.write_text(json.dumps(case["costs"]))
        result = tune(
            folder,
            costs,
            f"--ranks={case['ranks']}",
            f"--microbatches={case['microbatches']}",
            f"--stages-per-rank={case['stages_per_rank']}",
            f"--costs={costs}",
            f"--max-memory={case['memory_limit']}",
            "--objective=span",
            *budget,
        )
        ratios.append(result["span"] / case["best_peer"]["span"])
        over_bound.append(result["span"] / result["lower_bound"])
        memory = max(result["peak_memory"]) / case["memory_limit"]
        faults = ["LONGER THAN THE PEER"] * (ratios[-1] > 1) + ["OVER THE LIMIT"] * (memory > 1)
        failures += bool(faults)
        print(
            f"{case['name']:<38}{result['span']:>10.0f}{ratios[-1]:>9.4f}{over_bound[-1]:>9.4f}"
            f"{memory:>8.0%}{result['seconds']:>9.1f} ",
            result["stop"],
            *faults,
            flush=True,
        )
    mean = statistics.geometric_mean(ratios)
    print(f"{'geometric mean':<48}{mean:>9.4f}{statistics.geometric_mean(over_bound):>9.4f}")
    met = failures == 0 and mean <= MEAN_TARGET
    print(
        f"{'MET' if met else 'MISSED'}: {failures} of {len(cases)} cases are longer than the peer "
        f"or over the limit (target 0); the mean is {mean:.4f} (target {MEAN_TARGET} or less)\n"
    )
    return met


def heavy_output_layer(budget: list[str], folder: Path) -> bool:
    print("32 layers and an output layer three times as costly, p=8, m=32, at 1F1B's memory")
    times = [1] * 32 + [3]
    layers = folder / "layers.json"
    layers.write_text(
        json.dumps({"forward": times, "backward_input": times, "backward_weight": times})
    )
    result = tune(
        folder,
        folder / "tuned.stage-costs.json",
        "--ranks=8",
        "--microbatches=32",
        f"--layers={layers}",
        "--max-memory=40",
        *budget,
    )
    rival = next(named for named in result["named"] if named["fits"])
    gain = rival["value"] / result["step"]
    met = gain >= LAYERS_TARGET and max(result["peak_memory"]) <= 40
    print(
        f"{'MET' if met else 'MISSED'}: a step of {result['step']:g} (bound "
        f"{result['lower_bound']:g}) against {rival['value']:g} for {rival['name']} on an even "
        f"split, {gain:.3f} times as fast (target {LAYERS_TARGET})"
    )
    return bool(met)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev bench tune", description=__doc__)
    parser.add_argument("--cases", type=Path, help="the default is the reference set, if present")
    parser.add_argument("--only", default="", help="run the cases whose names hold this")
    parser.add_argument("--seconds", default="10", help="for each case")
    parser.add_argument("--iterations", help="a repeatable budget, in place of --seconds")
    parser.add_argument("--seed", default="0")
    args = parser.parse_args()
    budget = [f"--iterations={args.iterations}" if args.iterations else f"--seconds={args.seconds}"]
    budget.append(f"--seed={args.seed}")
    met = True
    with tempfile.TemporaryDirectory() as folder:
        if args.cases or REFERENCE_CASES.exists():
            cases = json.loads((args.cases or REFERENCE_CASES).read_text())
            cases = [case for case in cases if args.only in case["name"]]
            if cases:
                met = against_peers(cases, budget, Path(folder))
        else:
            print("skipped the comparison with other schedulers: give --cases FILE\n")
        if args.only in "layers":
            met = heavy_output_layer(budget, Path(folder)) and met
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
