"""Seeds faults in real Gloo processes, and checks how they end and what `diagnose` says.

./dev build pipeloom fault_worker
./dev exec python tests/faults/campaign.py --faults 120
"""

import argparse
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import network

BUILD = Path(os.environ.get("PIPELOOM_BUILD_DIR", Path(__file__).resolve().parents[2] / "build"))
# What `diagnose` must call each fault while the victim is still there, and once it is gone.
VERDICTS = {
    "kill": ("dead", "dead"),
    "stop": ("frozen", "dead"),
    "throw": ("error", "error"),
    "hang": ("stuck", "stuck"),
    "cut": ("link", "link"),
    "outside": ("outside", "outside"),
    "slow": ("slow", "slow"),
}
# These victims never end by themselves.
LINGERING = ("stop", "hang", "outside")
SCHEDULES = ("gpipe", "1f1b", "interleaved", "zb-h1", "zb-v", "dualpipe-v")
# How long a job may take to start, or to end, before the case is given up.
PATIENCE = 120


@dataclass(frozen=True)
class Case:
    fault: str
    schedule: str = "1f1b"
    ranks: int = 3
    pipelines: int = 1
    # Whether the pipelines average their gradients, or have nothing to do with each other.
    replicated: bool = True
    victim: int = 1
    # The other end of a link that is cut.
    peer: int = 0
    from_step: int = 1
    at: int = 5
    dynamic: bool = False
    share_loss: bool = False
    torchrun: bool = False
    timeout: float = 2.0

    @property
    def world(self) -> int:
        return self.ranks * self.pipelines

    def is_affected(self, rank: int) -> bool:
        return self.replicated or rank // self.ranks == self.victim // self.ranks


def seeded_case(seed: int) -> Case:
    draw = random.Random(seed)
    fault = (*VERDICTS, "kill", "stop", "throw", "hang", "cut")[seed % 12]
    pipelines = draw.choice((1, 1, 2))
    ranks = draw.choice((2, 3, 4) if pipelines == 1 else (2, 3))
    replicated = pipelines == 1 or draw.random() < 0.7
    victim = draw.randrange(ranks * pipelines)
    peers = [victim + step for step in (-1, 1) if 0 <= victim % ranks + step < ranks]
    if pipelines == 2 and replicated:
        peers.append((victim + ranks) % (2 * ranks))
    return Case(
        fault=fault,
        schedule=draw.choice(SCHEDULES),
        ranks=ranks,
        pipelines=pipelines,
        replicated=replicated,
        victim=victim,
        peer=draw.choice(peers),
        from_step=draw.randrange(3),
        at=draw.randrange(16 if fault in ("throw", "hang", "slow") else 150),
        dynamic=draw.random() < 0.25,
        share_loss=draw.random() < 0.5,
        # torchrun starts its workers in one namespace, and ends a slow one before it is done.
        torchrun=fault not in ("cut", "slow") and draw.random() < 0.2,
    )


@dataclass
class Outcome:
    problems: list[str] = field(default_factory=list)
    # From the fault to the end of the last survivor's process, less the timeout.
    overrun: float = 0.0
    explanation: str = ""


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (OSError, IndexError):
        return False


def diagnose(folder: Path, *options: str) -> Any:
    command = [BUILD / "bin" / "pipeloom", "diagnose", folder, "--format", "json", *options]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode not in (0, 1):
        raise RuntimeError(result.stderr)
    return json.loads(result.stdout)


class Job:
    """The processes of one case, which end when `stack` closes."""

    def __init__(self, case: Case, folder: Path, stack: ExitStack, restarts: int = 0):
        self.log = folder / "log"
        self.log.touch()
        self.records = folder / "records"
        self.processes: list[subprocess.Popen[bytes]] = []
        size = f"p={case.ranks},m={2 * case.ranks}"
        flags = {
            "log": self.log,
            "schedule": f"{case.schedule}:{size}{',v=2' * (case.schedule == 'interleaved')}",
            "steps": 12,
            "timeout_ms": int(case.timeout * 1000),
            "command": f"{network.IP} link set {network.interface(case.peer)} down",
            "fault": case.fault,
            **{
                name: int(getattr(case, name))
                for name in ("victim", "from_step", "at", "dynamic", "share_loss", "replicated")
            },
        }
        worker = [str(BUILD / "tests" / "bin" / "fault_worker")]
        worker += [f"{name}={value}" for name, value in flags.items()]
        variables = {
            **os.environ,
            "PIPELOOM_FLIGHT_RECORD": str(self.records),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "WORLD_SIZE": str(case.world),
        }
        output = stack.enter_context((folder / "output").open("w"))
        prefixes = stack.enter_context(network.mesh(case.world)) if case.fault == "cut" else None
        stack.callback(self.end)

        def start(command: list[str]) -> None:
            self.processes.append(
                subprocess.Popen(command, env=variables, stdout=output, stderr=output)
            )

        if case.torchrun:
            launcher = [sys.executable, "-m", "torch.distributed.run", "--no-python"]
            launcher += ["--master-addr=127.0.0.1", f"--master-port={variables['MASTER_PORT']}"]
            launcher += [f"--nproc-per-node={case.world}", f"--max-restarts={restarts}"]
            start(launcher + worker)
            return
        for rank in range(case.world):
            variables["RANK"] = str(rank)
            if prefixes:
                variables["MASTER_ADDR"] = network.address(0)
                variables["GLOO_SOCKET_IFNAME"] = network.interface(0 if rank else 1)
            start(prefixes[rank] + worker if prefixes else worker)

    def lines(self, what: str) -> dict[int, tuple[float, str]]:
        """Returns the time and the text of each rank's latest line of that sort."""
        rows = (line.split("\t", 3) for line in self.log.read_text().split("\n")[:-1])
        return {int(row[1]): (int(row[2]) / 1e6, row[3]) for row in rows if row[0] == what}

    def pids(self) -> dict[int, int]:
        return {rank: int(text) for rank, (_, text) in self.lines("pid").items()}

    def await_ends(self, ranks: set[int]) -> dict[int, float]:
        """Returns when each of `ranks` was first seen gone, for those that go in time."""
        ends: dict[int, float] = {}
        deadline = time.time() + PATIENCE
        while ends.keys() != ranks and time.time() < deadline:
            time.sleep(0.03)
            for rank, pid in self.pids().items():
                if rank in ranks and not is_running(pid):
                    ends.setdefault(rank, time.time())
        return ends

    def end(self) -> None:
        # A launcher's workers are ours too, but are not our children.
        parents = {process.pid for process in self.processes if process.poll() is None}
        for pid in self.pids().values():
            with suppress(OSError):
                fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
                if int(fields[1]) in parents:
                    os.kill(pid, signal.SIGKILL)
                    while is_running(pid):
                        time.sleep(0.01)
        for process in self.processes:
            process.kill()
            process.wait()


def judge(case: Case, diagnosis: Any, verdict: str, place: str) -> list[str]:
    culprits = sorted({case.victim, case.peer} if case.fault == "cut" else {case.victim})
    findings = [finding for finding in diagnosis["findings"] if finding["culprits"]]
    right = diagnosis["culprits"] == culprits and [f["kind"] for f in findings] == [verdict]
    if right and case.fault in ("throw", "hang", "slow"):
        right = findings[0].get("action") == place
    if right:
        return []
    return [f"expected {verdict} of {culprits} at {place}, but got {json.dumps(diagnosis)}"]


def run_case(case: Case, folder: Path, allowed_overrun: float = 2.0) -> Outcome:
    with ExitStack() as stack:
        job = Job(case, folder, stack)
        survivors = set(range(case.world)) - ({case.victim} if case.fault in LINGERING else set())
        ends = job.await_ends(survivors)
        results = job.lines("result")
        if case.victim not in job.lines("fault"):
            return Outcome([f"the fault never struck: {results}"])
        struck, place = job.lines("fault")[case.victim]
        if ends.keys() != survivors:
            return Outcome([f"ranks {survivors - ends.keys()} hang"], overrun=PATIENCE)

        affected = set(filter(case.is_affected, survivors))
        outcome = Outcome(overrun=max(ends[rank] for rank in affected) - struck - case.timeout)
        if outcome.overrun > allowed_overrun:
            outcome.problems.append(f"a survivor outlived its timeout by {outcome.overrun:.2f} s")
        for rank in survivors - {case.victim}:
            result = results.get(rank, (0, "no result"))[1]
            # torchrun ends the others as soon as one has failed.
            if case.torchrun and (result == "no result" or rank not in affected):
                continue
            if result == "no result" or (result == "OK") == (rank in affected):
                outcome.problems.append(f"rank {rank} ended with {result}")

        live, final = VERDICTS[case.fault]
        outcome.problems += judge(case, diagnose(job.records), live, place)
        job.end()
        diagnosis = diagnose(job.records)
        outcome.problems += judge(case, diagnosis, final, place)
        outcome.explanation = diagnosis["explanation"]
        return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").splitlines()[0])
    parser.add_argument("--faults", type=int, default=120)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2, help="cases to run at once")
    parser.add_argument("--keep", type=Path, help="a new folder for the logs and records")
    args = parser.parse_args()
    cases = {
        seed: seeded_case(seed) for seed in range(args.first_seed, args.first_seed + args.faults)
    }
    if reason := network.why_unavailable():
        print(f"skipping the cut links: {reason}")
        cases = {seed: case for seed, case in cases.items() if case.fault != "cut"}

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:

        def run(seed: int) -> Outcome:
            folder = (args.keep or Path(scratch)) / str(seed)
            folder.mkdir(parents=True)
            outcome = run_case(cases[seed], folder)
            detail = [str(cases[seed]), *outcome.problems] if outcome.problems else []
            line = f"{seed:4} {cases[seed].fault:8}{outcome.overrun:+6.2f} s  {outcome.explanation}"
            print("\n  FAILED ".join([line, *detail]), flush=True)
            return outcome

        outcomes = list(pool.map(run, cases))
    failed = sum(bool(outcome.problems) for outcome in outcomes)
    print(f"{len(outcomes) - failed} of {len(outcomes)} faults were handled and diagnosed")
    print(f"by kind: {dict(Counter(case.fault for case in cases.values()))}")
    print(f"under torchrun: {sum(case.torchrun for case in cases.values())}")
    print(f"with 2 pipelines: {sum(case.pipelines == 2 for case in cases.values())}")
    print(f"longest overrun: {max((o.overrun for o in outcomes), default=0):+.2f} s")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
