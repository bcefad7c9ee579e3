"""The Python state that some lines can reach, to tell later whether any of it has changed.

A call that starts and ends with the same snapshot has no effects, and will do the same again for as
long as the snapshot holds. That is sound only for state that can be read, so anything else within
reach, such as an iterator, a file or a clock, is a doubt.
"""

from __future__ import annotations

import abc
import argparse
import builtins
import collections
import dataclasses
import enum
import functools
import numbers
import pathlib
import re
import types
import typing
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import chain, repeat
from operator import call, is_
from typing import Any

import numpy as np

from engine.base.dtypes import DType
from engine.base.errors import JitError
from engine.frontend.cell import Cell
from engine.frontend.observer import Usage, is_engine, is_library, is_own

MAX_VALUES, MAX_ARRAY_BYTES = 100_000, 16 << 20
Reader = Callable[[], Iterable[Any]]
Test = Callable[[str, object], bool]  # of an attribute's name and value
_ABSENT = object()
_CONSTANTS = (
    *(type(None), type(...), numbers.Number, str, bytes, range, slice, enum.Enum, re.Pattern),
    *(DType, np.bool_, np.dtype, types.UnionType, types.GenericAlias),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.ClassMethodDescriptorType, np.ufunc),
    type(collections.namedtuple("Pair", "first").first),  # type: ignore[attr-defined]
)
_COLLECTIONS = (tuple, list, set, frozenset, bytearray, collections.deque)
_MAPPINGS = (dict, types.MappingProxyType)
_PLAIN_BASES = {
    *(object, abc.ABC, typing.Generic, types.SimpleNamespace, argparse.Namespace),
    *(argparse.Namespace.__base__, collections.OrderedDict, collections.Counter),
    *(collections.defaultdict, *_COLLECTIONS, *_MAPPINGS),
}
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    type(functools.cache(abs)): ("__wrapped__",),
}
# Their functions and classes depend on nothing but their arguments, but for those named next.
_PURE_MODULES = re.compile(
    r"_?(builtins|abc|bisect|c?math|collections|contextlib|copy|dataclasses|enum|fractions|"
    r"functools|heapq|itertools|numbers|operator|re|namedtuple_\w+|statistics|string|struct|types|typing)(\..*)?|"
    r"numpy(\.(_core|lib|linalg|fft).*)?"
)
_IMPURE_NAMES = re.compile(
    r"print|input|open|id|exec|eval|globals|breakpoint|__import__|"
    r"load.*|save.*|.*from(file|txt|regex)|.*memmap"
)
_REFLECTION = {
    *("getattr", "hasattr", "setattr", "delattr", "vars", "dir", "__dict__", "__getattribute__"),
    *("attrgetter", "methodcaller", "asdict", "astuple", "replace", "copy", "deepcopy"),
}


def _is_constant(value: object) -> bool:
    return isinstance(value, _CONSTANTS) or type(value).__module__ == "dataclasses"  # its markers


def argument_key(value: object) -> object:
    """For one that is no tensor. Keep it alive beside its key, so that its id stays its own."""
    if isinstance(value, tuple):
        return type(value), *map(argument_key, value)
    if not isinstance(value, Hashable):
        raise JitError(
            f"an argument of type {type(value).__name__} could change unnoticed between calls; "
            "pass tensors, hashable values, or lists, dicts and dataclasses of those"
        )
    is_frozen = dataclasses.is_dataclass(value) or isinstance(value, frozenset)
    return type(value), value if is_frozen else _value_key(value)


def _value_key(value: object) -> object:
    """Equal for the same constant or object. 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if isinstance(value, float):
        return type(value), value.hex()
    return (type(value), value) if _is_constant(value) else id(value)


class Snapshot:
    def __init__(self, usage: Usage, roots: Iterable[object]) -> None:
        self.doubt: str | None = None  # what was reached that cannot be watched
        self.is_whole = True
        self._usage, self._names = usage, usage.attributes | usage.methods
        variables = {name for _, name in usage.variables}
        self._is_reflective = not _REFLECTION.isdisjoint(self._names | variables)
        self._readers: list[Reader] = []
        self._values: list[Any] = []
        self._waiting, self._array_bytes = list(roots), 0
        for table, name in usage.variables:
            self._watch_entries(usage.tables[table], [name])
            if name not in usage.tables[table]:
                self._waiting.append(vars(builtins).get(name))
        self._reached: dict[int, object] = {}
        while self._waiting and self.is_whole:
            if id(value := self._waiting.pop()) not in self._reached and not _is_constant(value):
                self._reached[id(value)] = value
                self._visit(value)

    def holds(self) -> bool:
        now, then = list(chain.from_iterable(map(call, self._readers))), self._values
        if len(now) != len(then):
            return False
        return all(map(is_, now, then)) or all(
            a is b or _value_key(a) == _value_key(b) for a, b in zip(now, then, strict=True)
        )

    def has(self, value: object) -> bool:
        return _is_constant(value) or id(value) in self._reached

    def _watch(self, read: Reader, size: int = 0) -> None:
        if len(self._values) + size > MAX_VALUES:
            self.is_whole, self.doubt = False, f"reaches more than {MAX_VALUES:,} Python values"
            return
        self._readers.append(read)
        self._values += (found := list(read()))
        self._waiting += (value for value in found if value is not _ABSENT)

    def _watch_entries(self, table: Mapping[str, Any], names: list[str]) -> None:
        if names:
            self._watch(functools.partial(map, table.get, names, repeat(_ABSENT)))

    def _watch_table(self, table: Mapping[str, Any], is_named: Test) -> None:
        self._watch(lambda: (len(table),))  # for those that are not there yet
        self._watch_entries(table, [name for name, x in table.items() if is_named(name, x)])

    def _is_named(self, name: str, value: object) -> bool:
        if name in (self._names if callable(value) else self._usage.attributes):
            return True
        return self._is_reflective and not name.startswith("__")

    def _is_named_or_method(self, name: str, value: object) -> bool:
        """Python and the engine call methods that no line names."""
        return hasattr(value, "__get__") or self._is_named(name, value)

    def _visit(self, value: Any) -> None:
        if isinstance(value, types.ModuleType):
            self._visit_module(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            if isinstance(value.__self__, types.ModuleType):
                self._judge(value.__self__.__name__, value.__name__)
            else:
                self._waiting.append(value.__self__)
        elif type(value) in _WRAPPERS:
            self._waiting += (getattr(value, name) for name in _WRAPPERS[type(value)])
        elif type(value) is weakref.ref:
            self._waiting.append(value())
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._visit_array(value)
        elif isinstance(value, pathlib.PurePath):
            self.doubt = "uses a path"
        elif type(value) is type(np.sum):
            self._judge(value.__module__, value.__name__)
        elif type(value).__module__ != "typing":
            self._visit_instance(value)

    def _judge(self, module: str, name: str) -> None:
        """Of a function or class whose code is not followed."""
        is_hidden = name in _REFLECTION and not self._is_reflective
        if is_hidden or _IMPURE_NAMES.fullmatch(name) or not _PURE_MODULES.fullmatch(module):
            self.doubt = f"uses {module}.{name}".replace("builtins.", "")

    def _visit_module(self, module: types.ModuleType) -> None:
        if is_own(module.__name__):
            self._watch_table(vars(module), self._is_named)
        elif is_library(module.__name__):
            self._watch_entries(vars(module), sorted(self._names & vars(module).keys()))
            if self._is_reflective:
                self._judge(module.__name__, "*")

    def _visit_class(self, kind: type) -> None:
        if not isinstance(kind.__module__, str):  # as Cython's metaclass has it
            self.doubt = f"uses {kind.__name__}"
            return
        if not is_engine(kind.__module__) and not _is_followed(kind):
            self._judge(kind.__module__, kind.__name__)
        for base in filter(_is_followed, kind.__mro__):
            self._watch_table(vars(base), self._is_named_or_method)

    def _visit_function(self, function: types.FunctionType) -> None:
        module, code = function.__globals__.get("__name__", ""), function.__code__
        wrapped = getattr(function, "__wrapped__", None)
        if not is_own(module):
            self._waiting.append(wrapped)
            if is_library(module) and wrapped is None:
                self._judge(module, function.__name__)
            return
        if code in self._usage.codes:
            self._waiting += (function.__defaults__, function.__kwdefaults__)
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                if name in self._usage.enclosed:
                    self._watch(functools.partial(_contents, cell))
        self._watch_entries(vars(function), sorted(self._names & vars(function).keys()))

    def _visit_array(self, array: np.ndarray[Any, Any]) -> None:
        self._array_bytes += array.nbytes
        if self._array_bytes > MAX_ARRAY_BYTES:
            self.is_whole, self.doubt = False, f"reaches over {MAX_ARRAY_BYTES >> 20} MiB of arrays"
        else:
            self._watch(lambda: (array.tobytes(), *array.shape))

    def _visit_instance(self, value: Any) -> None:
        kind, table = type(value), getattr(value, "__dict__", None)
        is_readable = all(map(_is_readable, kind.__mro__)) and isinstance(table, dict | None)
        if not is_readable or hasattr(kind, "__next__"):
            self.doubt = f"uses a {kind.__name__}"
            return
        if isinstance(value, _MAPPINGS):
            self._watch(lambda: (len(value), *value, *value.values()), 2 * len(value))
            self._waiting.append(getattr(value, "default_factory", None))
        elif isinstance(value, _COLLECTIONS):
            self._watch(lambda: (len(value), *value), len(value))
        is_named: Test = self._is_named
        if hasattr(kind, "_calls"):
            self._waiting += value._calls()  # it tells the tracer of the state that it reads itself
        elif not isinstance(value, Cell) and any(is_engine(x.__module__) for x in kind.__mro__):
            is_named = _always  # the engine's lines are not followed, and may read any attribute
        if table is not None:
            self._watch_table(table, is_named)
        if followed := list(filter(_is_followed, kind.__mro__)):
            self._waiting.append(kind)
        for name, slot in chain.from_iterable(vars(base).items() for base in followed):
            if isinstance(slot, types.MemberDescriptorType) and is_named(name, type):
                self._watch(functools.partial(map, getattr, [value], [name], [_ABSENT]))


def _always(name: str, value: object) -> bool:
    return True


def _is_followed(kind: type) -> bool:
    """Whether it is the program's, and written in Python, so that its state is its attributes."""
    is_native = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return is_own(kind.__module__) and "__module__" in vars(kind) and not is_native


def _is_readable(kind: type) -> bool:
    module = kind.__module__
    is_mixin = module in ("collections.abc", "contextlib") and not kind.__name__.startswith("_")
    return kind in _PLAIN_BASES or is_mixin or is_engine(module) or _is_followed(kind)


def _contents(cell: types.CellType) -> tuple[object]:
    try:
        return (cell.cell_contents,)
    except ValueError:  # not assigned yet
        return (_ABSENT,)
