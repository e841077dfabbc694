"""Hands out the checks one at a time, gives each its verdict, and restarts the ranks if need be."""

import collections
import dataclasses
import json
import signal
import textwrap
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist

import pipeloom
from pipeloom.selftest import _rank
from pipeloom.selftest._checks import START, Check
from pipeloom.selftest._job import Job
from pipeloom.selftest._processes import HALT_SECONDS, POLL_SECONDS, Ending, Processes, read

# A start may have to read PyTorch and CUDA from a cold network disk.
_START_SECONDS = 100
# After one rank has ended, the others get this long to say what they saw.
_GRACE_SECONDS = 1
_MOST_LINES = 60


@dataclasses.dataclass(frozen=True)
class Verdict:
    word: Literal["ok", "WRONG", "ERROR", "HUNG", "CRASHED", "NOT RUN"]
    note: str = ""
    details: str = ""


def _shorten(text: str) -> str:
    lines = text.strip("\n").splitlines()
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES // 3 : -2 * _MOST_LINES // 3] = ["..."]
    return "\n".join(lines)


def _describe(status: int | None) -> str:
    if status is not None and status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exited with {status}"


class Leader:
    def __init__(
        self, job: Job, store: dist.Store, processes: Processes, deadline: float, end: float
    ) -> None:
        self._job, self._store, self._processes = job, store, processes
        self._deadline, self._end = deadline, end
        self._session = 0
        self._tasks = 0
        # Whether the running ranks have the implicit launch order. None if there are none.
        self._ordered: bool | None = None
        self._verdicts: list[Verdict] = []
        # What the ranks said that they run on, and the transports that got through a check.
        self._where = ""
        self._transports: dict[str, None] = {}
        # What each check that held returned on rank 0.
        self.notes: dict[str, str] = {}

    def run(self, checks: Sequence[Check]) -> int:
        job = self._job
        print(
            f"pipeloom {pipeloom.__version__} with PyTorch {torch.__version__}: {len(checks)} "
            f"checks on {job.ranks} ranks. {job.remark}".rstrip(),
            flush=True,
        )
        pending = list(checks)
        restarts: collections.Counter[tuple[str, bool]] = collections.Counter()
        unstartable: set[bool] = set()
        while pending:
            # A restart is slow, so a transport that keeps causing them must not use up the time.
            check = min(pending, key=lambda each: restarts[each.transport, each.ordered] // 2)
            pending.remove(check)
            in_time = time.monotonic() < self._end
            wanted = in_time and self._ordered != check.ordered and check.ordered not in unstartable
            if wanted and not self._start(check.ordered):
                unstartable.add(check.ordered)
            if time.monotonic() >= self._end:
                self._print(check, Verdict("NOT RUN", "the time limit has passed"), 0)
            elif check.ordered in unstartable:
                self._print(check, Verdict("NOT RUN", "the ranks do not start"), 0)
            elif self._attempt(check, self._deadline).word in ("ok", "WRONG"):
                self._transports[check.transport] = None
                if check.ends_ranks:
                    self._halt()
            else:
                restarts[check.transport, check.ordered] += 1
        self._halt()
        status = self._conclude(len(checks))
        self._processes.order(exit=status)
        # This process may be the one that serves the store.
        followers = job.ranks - 1 if job.torchrun else 0
        self._await(lambda: self._store.add("left", 0) >= followers, 2)
        return status

    def _start(self, ordered: bool) -> bool:
        self._session += 1
        self._tasks = 0
        self._ordered = ordered
        self._processes.order(start=self._session, device=self._job.device, ordered=ordered)
        return self._attempt(START, max(_START_SECONDS, self._deadline)).word == "ok"

    def _halt(self) -> None:
        self._ordered = None
        self._processes.order(halt=True)

    def _await(self, ready: Callable[[], object], seconds: float) -> None:
        end = time.monotonic() + seconds
        while not ready() and time.monotonic() < end:
            time.sleep(POLL_SECONDS)
            self._processes.poll()

    def _gather(self, key: str) -> dict[int, Any]:
        numbers = range(self._job.num_processes)
        found = {each: read(self._store, f"{self._session}/{key}/{each}") for each in numbers}
        return {number: value for number, value in found.items() if value is not None}

    def _attempt(self, check: Check, deadline: float) -> Verdict:
        began = time.monotonic()
        seconds = min(deadline, self._end - began)
        task = {"name": check.name, "deadline": deadline}
        self._store.set(f"{self._session}/task/{self._tasks}", json.dumps(task))
        key, count = f"done/{self._tasks}", self._job.num_processes
        self._tasks += 1
        self._await(lambda: len(self._gather(key)) == count or self._gather("ended"), seconds)
        elapsed = time.monotonic() - began
        if len(done := self._gather(key)) == count:
            verdict = self._judge(check, [each for process in done.values() for each in process])
        else:
            verdict = self._explain(deadline, cut_short=seconds < deadline)
        self._print(check, verdict, elapsed)
        return verdict

    def _judge(self, check: Check, findings: list[dict[str, Any]]) -> Verdict:
        faults = [fault for each in findings for fault in each["faults"]]
        if faults:
            if check is START:
                self._halt()
            return Verdict("WRONG", faults[0].splitlines()[0], _shorten("\n".join(faults)))
        if check is START:
            self._where = findings[0]["note"]
            if gpus := len({each["gpu"] for each in findings} - {None}):
                shared = "sharing" if gpus < self._job.ranks else "on"
                self._where += (
                    f", {self._job.ranks} processes {shared} {gpus} GPU{'s' * (gpus > 1)}"
                )
            ordered = ", implicit launch order" if self._ordered else ""
            return Verdict("ok", self._where + ordered)
        self.notes[check.name] = findings[0]["note"]
        return Verdict("ok", findings[0]["note"])

    def _explain(self, deadline: float, cut_short: bool) -> Verdict:
        """Ends a session that did not finish its check, and says why it did not."""
        count = self._job.num_processes
        if self._gather("ended"):
            self._await(lambda: len(self._gather("ended")) == count, _GRACE_SECONDS)
        self._halt()
        self._await(lambda: len(self._gather("ended")) == count, HALT_SECONDS)
        endings = {number: Ending(**each) for number, each in self._gather("ended").items()}
        statuses = {number: each.status for number, each in endings.items() if not each.halted}
        crashed = [n for n, s in statuses.items() if s not in (_rank.RAISED, _rank.TIMED_OUT)]

        def who(number: int) -> str:
            return "the ranks' process" if count == 1 else f"rank {number}"

        def outputs(numbers: Sequence[int]) -> str:
            return "\n".join(
                f"{who(number)}:\n{textwrap.indent(_shorten(endings[number].output), '  ')}"
                for number in numbers
                if endings[number].output.strip()
            )

        if crashed:
            note = f"{who(crashed[0])} {_describe(statuses[crashed[0]])}"
            return Verdict("CRASHED", note, outputs(crashed))
        if _rank.TIMED_OUT in statuses.values():
            return Verdict("HUNG", "the executor timed out", outputs(list(endings)))
        if statuses:
            note = f"{', '.join(map(who, statuses))} raised an exception"
            return Verdict("ERROR", note, outputs(list(statuses)))
        if cut_short:
            return Verdict("NOT RUN", "the time limit ended it", outputs(list(endings)))
        return Verdict("HUNG", f"it did not end within {deadline:g} s", outputs(list(endings)))

    def _print(self, check: Check, verdict: Verdict, seconds: float) -> None:
        if check is not START or verdict.word != "ok":
            self._verdicts.append(verdict)
        print(f"{verdict.word:8}{check.name:28}{seconds:5.1f} s  {verdict.note}".rstrip())
        print(
            textwrap.indent(verdict.details, " " * 8), end="\n" * bool(verdict.details), flush=True
        )

    def _conclude(self, count: int) -> int:
        words = collections.Counter(each.word for each in self._verdicts)
        held = words.pop("ok", 0)
        if words:
            failures = ", ".join(f"{number} {word.lower()}" for word, number in words.items())
            outcome = f"FAILED ({failures}); {held} of {count} checks held"
        else:
            outcome = f"passed; {held} of {count} checks held"
        if self._transports:
            ran = f"on {self._where}, through {' and '.join(self._transports)}"
        else:
            ran = "and no transport got through one"
        print(f"selftest: {outcome} {ran}", flush=True)
        return int(bool(words))
