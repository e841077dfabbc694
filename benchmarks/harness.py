"""Runs the same cases in several runtimes, which take turns, and prints tables.

A runner is a set of worker processes, one per rank, that sleep between turns. A worker reads
lines of tab-separated fields and answers each with a line of JSON:

    run STEPS MODEL SCHEDULE MICROBATCHES LAYERS    sets the case up if it is new, then times it
    clear                                           drops every case
"""

import argparse
import json
import math
import os
import socket
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
BIN = Path(os.environ.get("PIPELOOM_BUILD_DIR", HERE.parent / "build")) / "bin"
SCHEDULES = ("1f1b", "interleaved", "zb-v")

PYTORCH = "pytorch"
PIPELOOM = "pipeloom"
PYTHON = "python"
# The optional peers of peers.py, and the schedules that each has.
PEERS = {"megatron": ("1f1b", "interleaved"), "deepspeed": ("1f1b",)}
TORCH_WORKER = [sys.executable, str(HERE / "torch_worker.py")]
COMMANDS = {
    PYTORCH: [*TORCH_WORKER, "torch.distributed.pipelining"],
    **{name: [*TORCH_WORKER, name] for name in PEERS},
    PYTHON: [*TORCH_WORKER, "pipeloom.pipelining"],
    PIPELOOM: [str(BIN / "bench_worker")],
}
USUAL = PYTORCH, PYTHON, PIPELOOM


@dataclass(frozen=True)
class Case:
    # linear, norm, transformer or gpt.
    model: str
    # A schedule's name or file. "alone" is a rank's compute without messages or waits; "B" and
    # "I+W" time only the backward of the model's first layer.
    schedule: str
    microbatches: int
    # A file from `pipeloom tune --layers`, or "even".
    layers: str = "even"


@dataclass(frozen=True)
class Sample:
    """One turn. Each figure is that of the rank on which it is largest."""

    # Per step.
    seconds: float
    # Per step: the calling thread's CPU time, or on a GPU its time to enqueue.
    host_seconds: float
    # The most memory in use on the GPU.
    device_bytes: float
    # For "I+W", the tensor memory in use after F and after I.
    forward_bytes: float
    input_bytes: float
    # The sum of the squares of all gradients, which shows that two runners did the same work.
    gradients: float


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def launch_again(ranks: int) -> int:
    """Runs this program under torchrun, with a thread for each rank."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.call([sys.executable, *launcher, *sys.argv], env=variables)


class Runner:
    def __init__(
        self, name: str, ranks: int, device: str, variables: Mapping[str, str], batch: bool = False
    ):
        self.name = name
        self.batch = batch
        shared = {
            **os.environ,
            **variables,
            "WORLD_SIZE": str(ranks),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "MKL_NUM_THREADS": "1",
        }
        self.processes = [
            subprocess.Popen(
                [*COMMANDS[name], device],
                env={**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in range(ranks)
        ]

    def has(self, case: Case) -> bool:
        return case.schedule in PEERS.get(self.name, [case.schedule])

    def _batch_gloo(self) -> None:
        """Does from outside what pipeloom.stop_gloo_preempting() does, for any runtime."""
        for process in self.processes:
            for task in Path(f"/proc/{process.pid}/task").iterdir():
                if (task / "comm").read_text() == "gloo_tcp_loop\n":
                    os.sched_setscheduler(int(task.name), os.SCHED_BATCH, os.sched_param(0))

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.communicate()

    def _ask(self, *fields: object) -> list[dict[str, float]]:
        for process in self.processes:
            assert process.stdin
            os.write(process.stdin.fileno(), "\t".join(map(str, fields)).encode() + b"\n")
        answers = []
        for rank, process in enumerate(self.processes):
            assert process.stdout
            # NCCL may print there too.
            line = next((line for line in process.stdout if line.startswith("{")), None)
            if line is None:
                sys.exit(f"rank {rank} of {self.name} failed at: {' '.join(map(str, fields))}")
            answers.append(json.loads(line))
        return answers

    def run(self, case: Case, steps: int) -> Sample:
        answers = self._ask("run", steps, *astuple(case))
        if self.batch:
            self._batch_gloo()
        figures = {key: max(answer[key] for answer in answers) for key in answers[0]}
        figures["gradients"] = sum(answer["gradients"] for answer in answers)
        return Sample(**figures)

    def clear(self) -> None:
        self._ask("clear")


def parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    """Returns the options that all these benchmarks take."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    result.add_argument(
        "--rounds", type=positive, default=rounds, help=f"turns for each runner (default {rounds})"
    )
    result.add_argument(
        "--runners",
        nargs="+",
        choices=COMMANDS,
        default=USUAL,
        help=f"the default is {' '.join(USUAL)}; the others need benchmarks/peers.txt",
    )
    result.add_argument(
        "--batch-gloo", action="store_true", help="put every runner's Gloo under SCHED_BATCH"
    )
    return result


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


@contextmanager
def start(
    args: argparse.Namespace,
    ranks: int = 2,
    only: Iterable[str] = USUAL,
    variables: Mapping[str, str] | None = None,
) -> Iterator[list[Runner]]:
    """Starts those of the runners `only` that `args` asks for."""
    names = [name for name in only if name in args.runners]
    with ExitStack() as stack:
        runners = []
        for name in names:
            runners.append(Runner(name, ranks, args.device, variables or {}, args.batch_gloo))
            stack.callback(runners[-1].close)
        yield runners


Results = dict[tuple[str, Case], list[Sample]]


def take_turns(
    entries: Sequence[tuple[Runner, Case]], rounds: int, steps: int, warm_up: int = 4
) -> Results:
    """Gives every entry a turn in each round, in an order that reverses, after a warm-up.

    Four steps are enough for our executor to have measured its costs.
    """
    entries = [(runner, case) for runner, case in entries if runner.has(case)]
    expected: dict[tuple[str, int], float] = {}
    for runner, case in entries:
        gradients = runner.run(case, warm_up).gradients
        if case.schedule == "alone":
            continue
        first = expected.setdefault((case.model, case.microbatches), gradients)
        if not math.isclose(gradients, first, rel_tol=1e-3):
            sys.exit(f"{runner.name} computes other gradients for {case}: {gradients} for {first}")
    results: Results = {(runner.name, case): [] for runner, case in entries}
    for turn in range(rounds):
        for runner, case in entries[:: -1 if turn % 2 else 1]:
            results[runner.name, case].append(runner.run(case, steps))
    return results


def seconds(samples: Iterable[Sample]) -> list[float]:
    return [sample.seconds for sample in samples]


def fastest(results: Results, name: str, cases: Iterable[Case]) -> list[float]:
    """Returns the times of that one of `cases` whose median is the least."""
    ran = (seconds(results[name, case]) for case in cases if (name, case) in results)
    return min(ran, key=statistics.median)


def ratio(above: Sequence[float], below: Sequence[float]) -> float:
    """Compares round by round, since a shared machine's speed drifts, and takes the median."""
    if len(above) != len(below):
        return statistics.median(above) / statistics.median(below)
    return statistics.median(a / b for a, b in zip(above, below, strict=True))


def spread(values: Sequence[float]) -> str:
    """Returns the median, and half the distance between the quartiles as a share of it."""
    middle = statistics.median(values)
    text = f"{middle:.0f}" if middle >= 100 else f"{middle:#.3g}"
    if len(values) < 2 or middle == 0:
        return text
    low, _, high = statistics.quantiles(values, method="inclusive")
    return f"{text} ±{(high - low) / 2 / middle:.0%}"


def milliseconds(sample: Sample, _: Case) -> float:
    return sample.seconds * 1e3


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for label, *cells in rows:
        right = (cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True))
        print("  " + "   ".join([label.ljust(widths[0]), *right]).rstrip(), flush=True)


def compare(title: str, rows: Mapping[str, Mapping[str, Sequence[float]]]) -> None:
    """Prints values by row and runner, and how many times smaller ours are than the peers'."""
    names = [name for name in COMMANDS if any(name in row for row in rows.values())]
    pairs = [(peer, PYTHON) for peer in (PYTORCH, *PEERS)] + [(PYTORCH, PIPELOOM)]
    pairs = [pair for pair in pairs if {*pair} <= {*names}]
    table = [[title, *names, *map("/".join, pairs)]]
    for label, row in rows.items():
        ratios = (
            f"{ratio(row[peer], row[ours]):.2f}"
            if peer in row and ours in row and all(row[ours])
            else "-"
            for peer, ours in pairs
        )
        table.append([label, *(spread(row[n]) if n in row else "-" for n in names), *ratios])
    print_table(table)


def by_schedule(
    results: Results, figure: Callable[[Sample, Case], float] = milliseconds
) -> dict[str, dict[str, list[float]]]:
    """Arranges `results` as compare() takes them."""
    rows: dict[str, dict[str, list[float]]] = {}
    for (name, case), samples in results.items():
        rows.setdefault(case.schedule, {})[name] = [figure(sample, case) for sample in samples]
    return rows


def report_least_gain(rows: Mapping[str, Mapping[str, Sequence[float]]], name: str) -> None:
    """Says whether the runner `name` beats the peer in every row that has them both."""
    gains = [ratio(row[PYTORCH], row[name]) for row in rows.values() if {PYTORCH, name} <= {*row}]
    if gains:
        report_target(f"{name}, least gain", min(gains), least=1)


def report_target(what: str, value: float, *, least: float = 0, most: float = math.inf) -> None:
    bound = f"at least {least:g}" if least else f"at most {most:g}"
    verdict = "met" if least <= value <= most else "MISSED"
    print(f"  {what}: {value:.3f} (target {bound}: {verdict})", flush=True)
