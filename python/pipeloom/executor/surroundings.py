"""All the Python state that a stage could change, so that a forward can be seen to change none."""

import collections
import contextvars
import dis
import enum
import functools
import logging
import numbers
import pathlib
import pickle
import random
import re
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

from pipeloom.executor.replay import containers_of, is_copied
from pipeloom.executor.splitting import is_block_mask

_Found = TypeVar("_Found")
# More objects are data, and take too long to look through.
_MOST_OBJECTS = 500_000
# What their code keeps to itself is no state of the trainer's.
_LIBRARIES = sys.stdlib_module_names | {"einops", "numpy", "pipeloom", "torch", "triton"}
# Operators, kernels, the compiler's wrappers, FSDP's state and NumPy's types.
_INERT = re.compile(
    r"torch\.(_[a-z]|distributed\.(_composable|device_mesh|fsdp))|triton|typing|numpy($|\.dtypes)"
)
# The flag of a class that is not written in Python.
_IMMUTABLE_TYPE = 1 << 8
_USES_GLOBAL = {"DELETE_GLOBAL", "LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"}
_VALUES = (types.NoneType, numbers.Number, str, bytes)
_STATELESS = (
    *_VALUES,
    contextvars.ContextVar,
    enum.Enum,
    logging.Filterer,
    pathlib.PurePath,
    range,
    re.Pattern,
    slice,
    type(collections.namedtuple("Pair", "first").first),  # type: ignore[attr-defined]
    type(threading.RLock()),
    torch.device,
    torch.dtype,
    torch.finfo,
    torch.iinfo,
    torch.jit.ScriptFunction,
    torch.layout,
    torch.memory_format,
    torch.qscheme,
    types.CodeType,
    types.EllipsisType,
    types.GenericAlias,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.NotImplementedType,
    types.UnionType,
    types.WrapperDescriptorType,
)
_MUTABLE = (collections.deque, dict, list, set, types.CellType)
# What a callable of each kind leads to.
_CALLABLES: dict[type, tuple[str, ...]] = {
    classmethod: ("__func__",),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    type(functools.cache(id)): ("__wrapped__",),
    types.BuiltinFunctionType: ("__self__",),
    types.MethodType: ("__self__", "__func__"),
}


class _OpaqueError(Exception):
    """Something has state that cannot be seen, as an iterator, a queue or a file has."""


def is_library(name: object) -> bool:
    return str(name).partition(".")[0] in _LIBRARIES


def _array_type() -> Any:
    return getattr(sys.modules.get("numpy"), "ndarray", ())


def is_table(value: Any) -> bool:
    """Whether it is one of NumPy's arrays that may be a meter's, as a confusion matrix is."""
    is_small = issubclass(type(value), _array_type()) and value.size <= _MOST_OBJECTS
    # Memory that it does not own may be another process's too.
    return is_small and value.flags.writeable and value.flags.owndata and not value.dtype.hasobject


def _names_in_code(code: types.CodeType, strings: bool) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, types.CodeType):
            yield from _names_in_code(each, strings)
        elif strings and isinstance(each, str):
            yield each


def names_in(function: types.FunctionType, strings: bool = False) -> list[str]:
    """The globals and attributes that it uses, if it is the trainer's."""
    is_own = not is_library(function.__globals__.get("__name__"))
    return list(_names_in_code(function.__code__, strings)) if is_own else []


@functools.lru_cache(maxsize=4096)
def _globals_in(code: types.CodeType) -> tuple[str, ...]:
    """Its other names are attributes, which a script may well have globals of too."""
    own = (each.argval for each in dis.get_instructions(code) if each.opname in _USES_GLOBAL)
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return (*own, *(name for each in inner for name in _globals_in(each)))


def _of_function(function: types.FunctionType) -> list[Any]:
    if is_library(function.__globals__.get("__name__")) and hasattr(function, "__wrapped__"):
        return [function.__wrapped__]
    own = function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)
    names = _globals_in(function.__code__) if names_in(function) else ()
    return [*own, *map(function.__globals__.get, names)]


def _of_instance(value: object) -> list[Any]:
    kind = type(value)
    if isinstance(value, torch.nn.Module):
        return [kind, vars(value)]
    if _INERT.match(kind.__module__) or kind.__name__ == "ProcessGroup":
        return []
    is_ours = kind.__module__.startswith("pipeloom")
    # Queues, events and barriers have one.
    waits = isinstance(value, threading.Condition)
    is_native = kind.__new__ is not object.__new__ or any(
        each.__flags__ & _IMMUTABLE_TYPE for each in kind.__mro__[:-1]
    )
    if is_native or is_ours or waits or is_block_mask(value):
        raise _OpaqueError
    state = object.__getstate__(value)
    slots = state[1].values() if isinstance(state, tuple) else ()
    return [kind, getattr(value, "__dict__", None), *slots]


def _contents(value: Any) -> list[Any]:
    """What it holds now. Modules and classes are read by the names that code uses."""
    if isinstance(value, dict | types.MappingProxyType):
        return [each for entry in list(value.items()) for each in entry]
    if isinstance(value, list | tuple | set | frozenset | collections.deque):
        return list(value)
    if isinstance(value, torch.Tensor):
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            raise _OpaqueError
        own = (each for name, each in vars(value).copy().items() if not name.startswith("_dynamo"))
        return [value.data_ptr(), 0 if value.is_inference() else value._version, *own]
    if isinstance(value, types.FunctionType):
        return _of_function(value)
    if isinstance(value, torch.Generator):
        return []
    if type(value) is random.Random or type(value).__module__.startswith("numpy.random."):
        return [pickle.dumps(value)]
    if isinstance(value, types.CellType):
        return [value.cell_contents] if value != types.CellType() else []
    if type(value) in _CALLABLES:
        return [getattr(value, name) for name in _CALLABLES[type(value)]]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, type(threading.Lock())):
        return [value.locked()]
    if isinstance(value, types.SimpleNamespace | threading.local):
        return [vars(value)]
    if isinstance(value, _array_type()):
        return [value.tobytes()] if value.size <= _MOST_OBJECTS else []
    return _of_instance(value)


def _is_same(earlier: object, now: object) -> bool:
    is_value = type(earlier) is type(now) and isinstance(now, _VALUES)
    return earlier is now or (is_value and earlier == now)


def _are_same(earlier: list[Any], now: list[Any]) -> bool:
    return len(earlier) == len(now) and all(map(_is_same, earlier, now))


class Surroundings:
    """Everything that `roots` lead to, through attributes, closures and global names."""

    def __init__(self, roots: Iterable[object], left_out: Iterable[object]) -> None:
        self._seen: dict[int, tuple[Any, list[Any]]] = {id(each): ((), [each]) for each in left_out}
        self._names = {"__call__", "__getattr__", "apply", "forward"}
        # Of the trainer's modules and classes.
        self._spaces: list[Any] = []
        self._named: list[Any] = []
        try:
            pending = list(roots)
            while pending:
                self._walk(pending)
                self._named = self._read_spaces()
                pending = [each for each in self._named if self._is_new(each)]
            self._is_known = True
        except (_OpaqueError, ReferenceError):
            self._is_known = False

    def _is_new(self, value: object) -> bool:
        # Unlike isinstance(), this asks no proxy for its class.
        return id(value) not in self._seen and not issubclass(type(value), _STATELESS)

    def _walk(self, pending: list[Any]) -> None:
        while pending:
            if not self._is_new(value := pending.pop()):
                continue
            if len(self._seen) + len(pending) > _MOST_OBJECTS:
                raise _OpaqueError
            if isinstance(value, type | types.ModuleType):
                self._seen[id(value)] = (), [value]
                is_class = isinstance(value, type)
                if not is_library(value.__module__ if is_class else value.__name__):
                    self._spaces.append(value)
                pending += value.__bases__ if is_class else ()
                continue
            contents = _contents(value)
            self._seen[id(value)] = value, contents
            pending += contents
            if isinstance(value, types.FunctionType):
                self._names.update(names_in(value))

    def _read_spaces(self) -> list[Any]:
        # Another thread may be adding to one.
        spaces = (vars(each).copy() for each in self._spaces)
        return [each for space in spaces for name, each in space.items() if name in self._names]

    def of_kind(self, kind: type[_Found]) -> list[_Found]:
        return [value for value, _ in self._seen.values() if issubclass(type(value), kind)]

    def changed(self, may_set: bool) -> list[Any] | None:
        """None if it cannot tell. It leaves out its modules' small buffers, and with `may_set`
        their attributes."""
        if not (self._is_known and _are_same(self._named, self._read_spaces())):
            return None
        spared: set[int] = set()
        for module in self.of_kind(torch.nn.Module):
            spared.update(map(id, filter(is_copied, module.buffers(recurse=False))))
            own = vars(module), module._buffers, *containers_of(module).values()
            spared.update(map(id, own if may_set else ()))
        return [
            value
            for key, (value, contents) in self._seen.items()
            if key not in spared and id(value) == key and not _are_same(contents, _contents(value))
        ]

    def holders(self) -> list[Any]:
        """Its classes, and the instances of those that are no modules."""
        classes = dict.fromkeys(each for each in self._spaces if isinstance(each, type))
        plain = (v for v in self.of_kind(object) if type(v) in classes and hasattr(v, "__dict__"))
        return [*classes, *(each for each in plain if not isinstance(each, torch.nn.Module))]

    def put_back(self, only: Iterable[object] | None = None) -> None:
        """Its containers, arrays, attributes and closures. A forward may log only now and then."""
        keys = self._seen.keys() if only is None else self._seen.keys() & set(map(id, only))
        for value, contents in (self._seen[key] for key in keys):
            is_mutable = isinstance(value, _MUTABLE) or is_table(value)
            if not is_mutable or _are_same(contents, _contents(value)):
                continue
            if is_table(value):
                value[...] = _array_type()(value.shape, value.dtype, contents[0])
                continue
            if isinstance(value, types.CellType):
                value.cell_contents = next(iter(contents), None)
                continue
            value.clear()
            if isinstance(value, dict):
                for key, each in zip(contents[::2], contents[1::2], strict=True):
                    value[key] = each
            else:
                (value.update if isinstance(value, set) else value.extend)(contents)
