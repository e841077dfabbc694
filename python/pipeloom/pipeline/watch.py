"""Follows a model's own forward: its calls of units, and the tensors that depend on weights."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from pipeloom.pipeline.cut import Call, Cut
from pipeloom.pipeline.logits import TARGET

Function = Callable[..., Any]

_DESCRIBING = {"size", "dim", "ndimension", "numel", "nelement", "__len__", "is_floating_point"}
_DESCRIBING |= {"is_complex", "element_size", "__hash__", "__repr__", "get_device"}
_VIEWS = {"T", "mT", "H", "mH", "data", "real", "imag", "grad"}
_IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "pow", "and", "or", "xor")}
_IN_PLACE |= {"__setitem__", "__idiv__", "__ifloordiv__", "__imod__"}

_running = threading.local()


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def describes(function: Any, name: str) -> bool:
    """Whether it only asks for a tensor's shape, type or the like."""
    is_getter = getattr(function, "__name__", "") == "__get__"
    return name not in _VIEWS if is_getter else name in _DESCRIBING


def edited_by(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The argument that a function writes to, if any."""
    in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    return args[0] if args and (in_place or kwargs.get("inplace")) else kwargs.get("out")


def in_function() -> bool:
    """Whether an autograd function's forward is running, as that of a reentrant checkpoint."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@functools.cache
def _watched(kind: Any) -> type:
    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        watch = getattr(_running, "watch", None)
        if watch is None or watch.is_inside:
            return kind.__call__(module, *args, **kwargs)
        return watch.enter_unit(module, functools.partial(kind.__call__, module), args, kwargs)

    same = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    made: type = type(kind)(kind.__name__, (kind,), {"__call__": call, **same})
    # One that __init_subclass__ has wrapped anew would differ from what a checkpoint calls later.
    if "forward" in vars(made):
        delattr(made, "forward")
    return made


class Watch(TorchFunctionMode):
    """The model is as it was before and after `run`."""

    def __init__(self, cut: Cut) -> None:
        super().__init__()
        self.cut = cut
        self.is_inside = False
        self.call: Call = ("", 0)
        self._calls: Counter[str] = Counter()
        self._functions: Counter[str] = Counter()

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        classes: dict[nn.Module, Any] = {module: type(module) for module in self.cut.units}
        outer, _running.watch = getattr(_running, "watch", None), self
        head = self.cut.head
        try:
            for module, kind in classes.items():
                object.__setattr__(module, "__class__", _watched(kind))
            if head is not None:
                head.labelling.batch = dict(enumerate(args)) | dict(kwargs)
                kwargs = {name: each for name, each in kwargs.items() if name != TARGET}
            with self:
                return self.cut.model(*args, **kwargs)
        finally:
            if head is not None:
                head.labelling.batch = None
            _running.watch = outer
            for module, kind in classes.items():
                object.__setattr__(module, "__class__", kind)

    def enter_unit(self, module: nn.Module, forward: Function, args: Any, kwargs: Any) -> Any:
        name = self.cut.units[module].name
        self.call = name, self._calls[name]
        self._calls[name] += 1
        self._functions.clear()
        self.is_inside = True
        try:
            with self._unseen():
                return self.on_unit(module, forward, args, kwargs)
        finally:
            self.is_inside = False

    def on_unit(self, module: nn.Module, forward: Function, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def source(self, what: str) -> tuple[Call, str, int]:
        """The start of the names of the tensors that `what` makes now."""
        self._functions[what] += 1
        return self.call, what, self._functions[what]

    def where_is(self, name: str) -> Any:
        """Answers for a tensor that is elsewhere as if it were on the device."""
        device = self.cut.store.device
        if name in ("is_cpu", "is_cuda", "is_meta", "is_xpu"):
            return device.type == name[3:]
        return device if name == "device" else None

    @contextlib.contextmanager
    def _unseen(self) -> Iterator[None]:
        is_top = _get_current_function_mode() is self
        with _pop_mode_temporarily() if is_top else contextlib.nullcontext():
            yield
