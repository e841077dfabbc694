"""A GPT with a costly output layer, profiled and tuned, beside even splits."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
from harness import BIN, PIPELOOM, PYTHON, PYTORCH, Case

MICROBATCHES = 8
# Half as much again as zb-v's activations. With no limit the tuner takes four times as much for
# one per cent, and on a CPU the page faults cost more than that.
MEBIBYTES = 66
PROFILED = f"zb-v:p=2,m={MICROBATCHES}"
EVEN = ("1f1b", "interleaved", "interleaved-zb", "zb-v")
# The workers' "gpt".
MODEL = "--blocks 8 --width 256 --heads 4 --context 128 --vocabulary 12288 --untied --batch 16"


def run(folder: Path, *command: object) -> str:
    words = list(map(str, command))
    result = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{result.stderr}")
    return result.stdout


def predict(folder: Path, schedule: str, costs: str) -> float:
    """Returns the simulated step, in seconds."""
    report = run(
        folder, BIN / "pipeloom", "simulate", schedule, "--costs", costs, "--format", "json"
    )
    return float(json.loads(report)["results"][0]["step"]) / 1e3


def tune(folder: Path, device: str) -> None:
    """Profiles and tunes as a user would."""
    run(
        folder,
        *(sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node", 2),
        *("--master-port", harness.free_port(), BIN / "train_gpt", *MODEL.split()),
        *("--transport", "gloo" if device == "cpu" else "nccl", "--threads", 1),
        *f"--schedule {PROFILED} --steps 9 --validate-every 0".split(),
        *("--profile", "costs.json"),
    )
    run(
        folder,
        *(BIN / "pipeloom", "tune", "--ranks", 2, "--microbatches", MICROBATCHES),
        *("--layers", "costs.per-layer.json", "--seconds", 3, "-o", "tuned.json"),
        *("--max-memory", MEBIBYTES),
    )


def main() -> None:
    args = harness.parser(__doc__, rounds=9).parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tune(folder, args.device)
        predicted = predict(folder, "tuned.json", "tuned.stage-costs.json")
        profiled = predict(folder, PROFILED, "costs.json")
        costs = json.loads((folder / "costs.per-layer.json").read_text())
        stages = json.loads((folder / "tuned.ranges.json").read_text())["stages"]
        tuned = Case("gpt", f"{folder}/tuned.json", MICROBATCHES, f"{folder}/tuned.ranges.json")
        even = [Case("gpt", schedule, MICROBATCHES) for schedule in EVEN]
        cases = {PYTORCH: even, PIPELOOM: [even[-1], tuned], PYTHON: [tuned]}
        with harness.start(args, only=cases) as runners:
            entries = [(runner, case) for runner in runners for case in cases[runner.name]]
            results = harness.take_turns(entries, args.rounds, steps=1)
    rows = harness.by_schedule(results)
    harness.compare("step, ms", {Path(label).stem: row for label, row in rows.items()})

    phases = (costs[key] for key in ("forward", "backward_input", "backward_weight"))
    *_, block, output = map(sum, zip(*phases, strict=True))
    print(f"\n  the output layer costs {output / block:.1f} blocks")
    print("  tuned stages:", *(f"[{stage['begin']},{stage['end']})" for stage in stages))
    for name, least in ((PIPELOOM, 1.25), (PYTHON, 1)):
        if (name, tuned) in results and (PYTORCH, even[0]) in results:
            best = harness.fastest(results, PYTORCH, even)
            gain = harness.ratio(best, harness.seconds(results[name, tuned]))
            harness.report_target(f"{name}, gain over PyTorch's best", gain, least=least)
    if (PIPELOOM, tuned) in results:
        ours = harness.seconds(results[PIPELOOM, tuned])
        error = abs(harness.ratio([predicted], ours) - 1)
        harness.report_target(f"error of the predicted {predicted * 1e3:.0f} ms", error, most=0.05)
        # The schedule that was profiled has run in the same rounds, and shows the machine's drift.
        share = harness.ratio(ours, harness.seconds(results[PIPELOOM, even[-1]]))
        print(f"  error of its ratio to zb-v: {abs(predicted / profiled / share - 1):.3f}")


if __name__ == "__main__":
    main()
