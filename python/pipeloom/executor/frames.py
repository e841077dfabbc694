"""Where in a model's code this thread is, for a message."""

import inspect
import os

_CALLERS = ("pipeloom.executor.stage", "pipeloom.executor.trial", "pipeloom.executor.executor")


def locate() -> str:
    """The innermost call that is the trainer's own, or a module's `forward`."""
    frame = inspect.currentframe()
    while frame is not None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if module in _CALLERS:
            break
        is_layer = code.co_name == "forward" and module.startswith(("torch.nn.", "torch.ao."))
        if is_layer or module.partition(".")[0] not in ("torch", "pipeloom", "einops"):
            place = f"{code.co_qualname} ({os.path.basename(code.co_filename)}:{frame.f_lineno})"
            return place.encode(errors="replace").decode()
        frame = frame.f_back
    return ""
