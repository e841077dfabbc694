"""Writes docs/gallery.md and its pictures."""

import argparse
import json
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SIZE = "p=4,m=8"
INTRODUCTION = """\
# Gallery of schedules

Every built-in schedule on 4 ranks with 8 microbatches, as `pipeloom print NAME:p=4,m=8 -o FILE.svg`
draws it. Time runs to the right. A cell shows its stage and kind above its microbatch, and is pale
for a rank's second stage. [The command](command.md#pictures) explains the rest.

The figures are simulated for one model in every row. A forward, an input gradient and a weight
gradient each take 1 for a rank's whole share of the model, a microbatch's activations for that
share take 1 of memory, and messages take no time. So each of a rank's v stages costs 1/v, where
`pipeloom` without `--costs` would count 1. [`simulate`](command.md#simulate) defines the figures.

`./dev exec python tools/gallery.py` writes this page and its pictures.
"""


SCHEDULES = {
    "gpipe": "All forwards, then all backwards. Every microbatch's activations are held at once.",
    "1f1b": "After a warm-up, one forward and one backward take turns. The bubble is GPipe's, but "
    "memory no longer grows with the number of microbatches.",
    "interleaved": "This is Megatron-LM's order: 1F1B over a model cut into smaller stages, "
    "which loop over the ranks v times. "
    "The bubble shrinks, at the price of more messages and memory.",
    "looped-bfs": "GPipe over the same loop: a stage runs all its microbatches before its rank "
    "turns to the next stage.",
    "zb-h1": "1F1B with each backward split. Weight gradients wait, and fill what would be idle "
    "time, at 1F1B's peak memory.",
    "zb-h2": "`zb-h1` with a longer warm-up, which takes about twice the memory and leaves no gap "
    "between a rank's first action and its last.",
    "interleaved-zb": "`zb-h1` over the loop of `interleaved`.",
    "zb-v": "Two stages a rank, placed in a V so that rank 0 holds the first and the last. Split "
    "backwards fill the gaps, at 1F1B's peak memory.",
    "v-half": "A V that gives up some time for memory, which nears half of 1F1B's on many ranks.",
    "v-min": "A V that gives up more time, for memory that nears a third of 1F1B's on many ranks.",
    "dualpipe-v": "A V that runs a forward and a backward as one overlapped action. The simulator "
    "charges a pair the sum of its halves, so any gain from the overlap is not shown.",
    "inference": "Forwards only. The simulator frees memory only in a backward, so it overstates "
    "what this schedule holds.",
}


def gallery(command: Path) -> dict[Path, str]:
    """Returns the text of each file."""

    def run(*arguments: str, costs: str = "") -> str:
        return subprocess.check_output([command, *arguments], input=costs, encoding="utf-8")

    files = {}
    table = [
        "| schedule | stages per rank | step | span | bubble | peak memory |",
        "|---|---:|---:|---:|---:|---:|",
    ]
    sections = []
    for name, summary in SCHEDULES.items():
        placement = json.loads(run("print", f"{name}:{SIZE}", "--format", "json"))["placement"]
        stages = placement.count(0)
        shares = dict.fromkeys(["forward", "backward_input", "backward_weight"], 1 / stages)
        shares |= {"memory_forward": 1 / stages}
        shares |= dict.fromkeys(["memory_input", "memory_weight"], -0.5 / stages)
        costs = json.dumps(shares)
        arguments = f"{name}:{SIZE}", "--costs", "-", "--format"
        [figures] = json.loads(run("simulate", *arguments, "json", costs=costs))["results"]
        files[ROOT / "docs" / "images" / f"{name}.svg"] = run(
            "print", *arguments, "svg", costs=costs
        )
        table.append(
            f"| [`{name}`](#{name}) | {stages} | {figures['step']:g} | {figures['span']:g} "
            f"| {figures['bubble']:.1%} | {max(figures['peak_memory']):g} |"
        )
        picture = f"![{name}'s timeline](images/{name}.svg)"
        sections.append(f"## {name}\n\n{textwrap.fill(summary, 100)}\n\n{picture}\n")
    files[ROOT / "docs" / "gallery.md"] = "\n".join([INTRODUCTION, *table, "", *sections])
    return files


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", type=Path, default=ROOT / "build" / "bin" / "pipeloom")
    parser.add_argument("--check", action="store_true", help="only name the files that are stale")
    args = parser.parse_args()
    status = 0
    for path, text in gallery(args.command).items():
        if path.is_file() and path.read_text(encoding="utf-8") == text:
            continue
        if args.check:
            print(f"{path.relative_to(ROOT)} is stale; run ./dev exec python tools/gallery.py")
            status = 1
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    return status


if __name__ == "__main__":
    sys.exit(main())
