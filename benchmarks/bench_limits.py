"""Whether the command keeps to its budgets, and grows in step with its input."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import harness

PATTERN = "v = {}\nperiod = 3*v\nF = 3*s\nI = 3*(2*p*v - s) + 1\nW = I + 1\nfill = true\n"


class Run(NamedTuple):
    seconds: float
    megabytes: float


def run(line: str, cap: int = resource.RLIM_INFINITY) -> Run:
    start = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        subprocess.run(
            [harness.BIN / "pipeloom", *line.split()],
            stdout=output,
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (cap, cap)),
            check=True,
        )
        return Run(time.perf_counter() - start, output.tell() / 1e6)


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("layers.json").write_text('{"layers": 2000, "memory_checkpoint": 0.1}')
        for name, flags in {
            "p=1600": "--ranks 1600 --microbatches 128 --stages-per-rank 2 --max-memory 100",
            "2,000 layers": "--ranks 16 --microbatches 12800 --layers layers.json",
        }.items():
            for budget in 1, 10:
                took = run(f"tune {flags} --seconds {budget} --format csv").seconds
                harness.report_target(f"tune at {name}, over {budget} s", took / budget, most=2)

        small, large = (run(f"print zb-v:p={ranks},m=128") for ranks in (160, 1600))
        growth = large.megabytes / small.megabytes
        harness.report_target("text at 10 times the ranks", growth, most=15)
        for stages in 200, 2000:
            Path(f"{stages}.loom").write_text(PATTERN.format(stages))
        small, large = (run(f"validate {stages}.loom:p=3,m=128") for stages in (200, 2000))
        growth = large.seconds / small.seconds
        harness.report_target("a filled pattern at 10 times the stages", growth, most=15)

        plan = run("lower zb-v:p=16,m=12800 --format json", cap=2 << 30)
        print(f"{plan.megabytes:.0f} MB of a Plan in {plan.seconds:.1f} s, under a cap of 2 GiB")
    return 0


if __name__ == "__main__":
    sys.exit(main())
