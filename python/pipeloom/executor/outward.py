"""Keeps a trial from repeating what reaches beyond the process's memory."""

import contextlib
import functools
import pathlib
import re
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from pipeloom.executor.no_peers import NoPeers
from pipeloom.executor.surroundings import is_library

_OUTWARD = re.compile(
    r"_exit|dump|imwrite|kill|open|sleep|tofile|write(_bytes|_text|lines)?"
    r"|save(_file|_image|fig|txt|z|z_compressed)?"
)
_COLLECTIVE = re.compile(r"all_to_all|barrier|broadcast|gather|recv|reduce|scatter|send")
_C10D = ("torch.distributed.distributed_c10d", "torch.distributed._functional_collectives")
_INSTALLED = sysconfig.get_path("purelib")


class _Stop(BaseException):
    """No `except Exception` of the trainer's holds it up."""


def _count_writes() -> int:
    """This thread's so far, to any file, pipe or terminal and from any language."""
    with contextlib.suppress(OSError):
        counts = pathlib.Path("/proc/thread-self/io").read_bytes()
        return sum(map(int, re.findall(rb"syscw: (\d+)", counts)))
    return 0


class _Printer:
    """A standard stream that tells `writes` of its own."""

    def __init__(self, stream: TextIO, writes: "Writes") -> None:
        self.write, self.flush = writes.excusing(stream.write), writes.excusing(stream.flush)
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Writes:
    """This thread's from now on."""

    def __init__(self) -> None:
        self._count, self._thread = _count_writes(), threading.get_ident()

    def any(self) -> bool:
        return _count_writes() != self._count

    def excusing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            before, result = _count_writes(), function(*args)
            if threading.get_ident() == self._thread:
                self._count += _count_writes() - before
            return result

        return call

    @contextlib.contextmanager
    def excusing_prints(self) -> Iterator[None]:
        """A trial drops what it prints. Ranks that are threads share the streams."""
        with contextlib.ExitStack() as stack:
            is_main = threading.current_thread() is threading.main_thread()
            for stream, redirect in (
                (sys.stdout, contextlib.redirect_stdout),
                (sys.stderr, contextlib.redirect_stderr),
            ):
                if is_main and stream is not None:
                    printer: Any = _Printer(stream, self)
                    stack.enter_context(redirect(printer))
            yield


def _is_the_trainers(frame: types.FrameType | None) -> bool:
    """A package may be compiling a kernel, which must not be cut short."""
    if frame is None or frame.f_code.co_filename.startswith(_INSTALLED):
        return False
    return not is_library(frame.f_globals.get("__name__"))


def _stop_if_outward(has_peers: bool, frame: types.FrameType, event: str, native: Any) -> None:
    if event == "call":
        name, module = frame.f_code.co_name, frame.f_globals.get("__name__")
        if has_peers and module in _C10D and _COLLECTIVE.search(name):
            raise _Stop
        is_silenced = module == "pipeloom.executor.silence"
        if _OUTWARD.fullmatch(name) and not is_silenced and _is_the_trainers(frame.f_back):
            raise _Stop
    elif event == "c_call" and _OUTWARD.fullmatch(native.__name__) and _is_the_trainers(frame):
        raise _Stop


@contextlib.contextmanager
def staying_inside(answers_collectives: bool = False) -> Iterator[None]:
    """Fails before a collective, or before the trainer's code opens, saves or sleeps.

    This is for a branch that only a trial takes, since a forward that is seen to write has none.
    """
    with NoPeers() if answers_collectives else contextlib.nullcontext():  # type: ignore[no-untyped-call]
        # A profiler of C's could not be put back.
        if sys.getprofile() is not None:
            yield
            return
        sys.setprofile(functools.partial(_stop_if_outward, not answers_collectives))
        try:
            yield
        except _Stop:
            raise RuntimeError("the trial would have reached outside the process") from None
        finally:
            sys.setprofile(None)
