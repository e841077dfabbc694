"""Where in a model's code this thread is."""

import functools
import inspect
import itertools
import os
import types
from collections.abc import Hashable

_CALLERS = ("pipeloom.executor.stage", "pipeloom.executor.trial", "pipeloom.executor.executor")


def _innermost() -> types.FrameType | None:
    """The innermost call that is the trainer's own, or a module's `forward`."""
    frame = inspect.currentframe()
    while frame is not None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if module in _CALLERS:
            break
        is_layer = code.co_name == "forward" and module.startswith(("torch.nn.", "torch.ao."))
        if is_layer or module.partition(".")[0] not in ("torch", "pipeloom", "einops"):
            return frame
        frame = frame.f_back
    return None


def locate() -> str:
    """For a message."""
    if (frame := _innermost()) is None:
        return ""
    code = frame.f_code
    place = f"{code.co_qualname} ({os.path.basename(code.co_filename)}:{frame.f_lineno})"
    return place.encode(errors="replace").decode()


@functools.lru_cache(maxsize=1024)
def _expression_at(code: types.CodeType, offset: int) -> Hashable:
    return code, next(itertools.islice(code.co_positions(), offset // 2, None))


def site() -> Hashable:
    """Tells the expressions of one line apart too."""
    frame = _innermost()
    return frame and _expression_at(frame.f_code, frame.f_lasti)
