"""The command line."""

import argparse
import os
import re
import signal
import sys
import time

from pipeloom import _core
from pipeloom.errors import ScheduleError


def _seconds(text: str) -> float:
    if not 0 < float(text) <= 86400:
        raise argparse.ArgumentTypeError(f"{text} is not a number of seconds, of up to a day")
    return float(text)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from error


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m pipeloom.selftest",
        description="Trains small models on a pipeline and unpipelined, and compares the two. "
        "It starts its own ranks, or joins those of torchrun.",
        epilog="Exit status: 0 if every check held, and 1 if not.",
    )
    add = parser.add_argument
    add("--ranks", type=int, metavar="N", help="default: 4, or the number of GPUs if 2 or 3")
    add("--device", choices=["cpu", "cuda", "sim"], help="default: cuda if there is a GPU, or cpu")
    add("--only", type=_pattern, default="", metavar="REGEX", help="run the checks that match")
    add("--deadline", type=_seconds, default=25, metavar="S", help="for each check; default: 25")
    add("--time-limit", type=_seconds, default=280, metavar="S", help="for all; default: 280")
    add(
        "--measure-device",
        metavar="FILE",
        help="in place of the checks, write a file for `pipeloom estimate --device`",
    )
    arguments = parser.parse_args()
    if arguments.measure_device is not None and arguments.device == "sim":
        parser.error("the simulated accelerator has no speeds to measure")
    return arguments


def main() -> int:
    began = time.monotonic()
    arguments = _parse()
    # Either way the ranks are ended first.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: sys.exit("selftest: FAILED, since it was interrupted"))
    try:
        import pipeloom.executor  # noqa: F401
    except ImportError as error:
        print(f"selftest: FAILED, and nothing ran. {error}")
        return 1
    from pipeloom.selftest import _checks, _job, _leader, _processes

    end = began + arguments.time_limit
    output = arguments.measure_device
    try:
        if output is not None:
            _core.check_output(os.fsencode(output), b"")
        job = _job.make(arguments.device, arguments.ranks)
        checks = [_checks.DEVICE] if output else _checks.select(job.device, arguments.only)
        store = job.open_store(arguments.time_limit)
    except (_job.UnusableError, _checks.NoSuchCheckError, ScheduleError) as error:
        print(f"selftest: FAILED, and nothing ran: {error}")
        return 1
    with _processes.Processes(job, store, arguments.time_limit) as processes:
        if job.first != 0:
            return processes.follow(end)
        leader = _leader.Leader(job, store, processes, arguments.deadline, end)
        status = leader.run(checks)
    if output and status == 0:
        _core.write_file(os.fsencode(output), _core.device_file(leader.notes["device"]))
    return status


if __name__ == "__main__":
    sys.exit(main())
