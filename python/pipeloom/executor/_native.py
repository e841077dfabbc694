"""Loads the extension module, once the installed PyTorch is known to fit it, and calls it."""

import signal
import threading
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from pipeloom._core import TORCH_VERSION
from pipeloom.errors import ExecutorError

_REBUILD = (
    "Reinstall pipeloom from source with the PyTorch that you use installed: "
    "pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps SOURCE"
)

if TORCH_VERSION is None:
    raise ImportError(f"This pipeloom was built without its executor. {_REBUILD}")
try:
    import torch
except ModuleNotFoundError as error:
    raise ImportError(
        f"pipeloom's executor needs PyTorch {TORCH_VERSION}, which is not installed."
    ) from error
if str(torch.__version__) != TORCH_VERSION:
    raise ImportError(
        f"pipeloom's executor was built against PyTorch {TORCH_VERSION}, "
        f"and PyTorch {torch.__version__} is installed. Install that PyTorch, or a pipeloom "
        f"that was built for yours. {_REBUILD}"
    )
try:
    from pipeloom import _executor as extension
except ImportError as error:
    raise ImportError(
        f"pipeloom's executor cannot be loaded ({error}), as happens with another build of "
        f"PyTorch {TORCH_VERSION} than the one that it was built against. {_REBUILD}"
    ) from error

__all__ = ["blocking", "extension"]

_Result = TypeVar("_Result")
_Args = TypeVarTuple("_Args")


def blocking(function: Callable[[*_Args, bool], _Result], *args: *_Args) -> _Result:
    """Calls a function of the extension that may wait for peers, and may call back.

    Ctrl-C ends the wait, unless the program handles SIGINT itself. What a callback raised is
    raised again, with its traceback and a note that says where in the schedule it happened.
    """
    interruptible = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    try:
        return function(*args, interruptible)
    except ExecutorError as error:
        cause = error.__cause__
        if cause is None:
            raise
        while isinstance(cause, ExecutorError) and cause.__cause__ is not None:
            cause = cause.__cause__
        cause.add_note(f"pipeloom: {error}")
    # Outside the handler, so that the exception keeps its own cause and context.
    try:
        raise cause
    finally:
        del cause
