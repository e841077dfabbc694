"""A GPT with a costly output layer, profiled and tuned, beside even splits."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
from harness import BIN, PIPELOOM, PYTORCH, Case

MICROBATCHES = 8
EVEN = ("1f1b", "interleaved", "interleaved-zb", "zb-v")
# The workers' "gpt".
MODEL = "--blocks 8 --width 256 --heads 4 --context 128 --vocabulary 12288 --untied --batch 16"


def run(folder: Path, *command: object) -> str:
    words = list(map(str, command))
    result = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{result.stderr}")
    return result.stdout


def tune(folder: Path, device: str) -> float:
    """Profiles and tunes as a user would. Returns the predicted step, in milliseconds."""
    run(
        folder,
        *(sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node", 2),
        *("--master-port", harness.free_port(), BIN / "train_gpt", *MODEL.split()),
        *("--transport", "gloo" if device == "cpu" else "nccl", "--threads", 1),
        *f"--schedule zb-v:p=2,m={MICROBATCHES} --steps 5 --validate-every 0".split(),
        *("--profile", "costs.json"),
    )
    run(
        folder,
        *(BIN / "pipeloom", "tune", "--ranks", 2, "--microbatches", MICROBATCHES),
        *("--layers", "costs.per-layer.json", "--seconds", 3, "-o", "tuned.json"),
    )
    simulation = run(
        folder,
        *(BIN / "pipeloom", "simulate", "tuned.json"),
        *("--costs", "tuned.stage-costs.json", "--format", "json"),
    )
    return float(json.loads(simulation)["results"][0]["step"])


def main() -> None:
    args = harness.parser(__doc__, rounds=5).parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        predicted = tune(folder, args.device)
        costs = json.loads((folder / "costs.per-layer.json").read_text())
        stages = json.loads((folder / "tuned.ranges.json").read_text())["stages"]
        tuned = Case("gpt", f"{folder}/tuned.json", MICROBATCHES, f"{folder}/tuned.ranges.json")
        even = [Case("gpt", schedule, MICROBATCHES) for schedule in EVEN]
        cases = {PYTORCH: even, PIPELOOM: [even[-1], tuned]}
        with harness.start(args, only=cases) as runners:
            entries = [(runner, case) for runner in runners for case in cases[runner.name]]
            results = harness.take_turns(entries, args.rounds, steps=1, warm_up=1)
    rows = harness.by_schedule(results)
    harness.compare("step, ms", {Path(label).stem: row for label, row in rows.items()})

    phases = (costs[key] for key in ("forward", "backward_input", "backward_weight"))
    *_, block, output = map(sum, zip(*phases, strict=True))
    print(f"\n  the output layer costs {output / block:.1f} blocks")
    print("  tuned stages:", *(f"[{stage['begin']},{stage['end']})" for stage in stages))
    if (PIPELOOM, tuned) not in results:
        return
    ours = harness.median(results[PIPELOOM, tuned])
    if (PYTORCH, even[0]) in results:
        best = min(harness.median(results[PYTORCH, case]) for case in even)
        harness.report_target("gain over PyTorch's best", best / ours, least=1.25)
    error = abs(predicted / 1e3 / ours - 1)
    harness.report_target(f"error of the predicted {predicted:.0f} ms", error, most=0.05)


if __name__ == "__main__":
    main()
