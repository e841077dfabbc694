"""The command line."""

import argparse
import re
import signal
import sys
import time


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
    return parser.parse_args()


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
    try:
        job = _job.make(arguments.device, arguments.ranks)
        checks = _checks.select(job.device, arguments.only)
        store = job.open_store(arguments.time_limit)
    except (_job.UnusableError, _checks.NoSuchCheckError) as error:
        print(f"selftest: FAILED, and nothing ran: {error}")
        return 1
    with _processes.Processes(job, store, arguments.time_limit) as processes:
        if job.first != 0:
            return processes.follow(end)
        return _leader.Leader(job, store, processes, arguments.deadline, end).run(checks)


if __name__ == "__main__":
    sys.exit(main())
