"""What is known of Python's kinds of value: which are constant, pure, or open to be read."""

from __future__ import annotations

import abc
import argparse
import collections
import dataclasses
import enum
import functools
import numbers
import re
import types
import typing
from collections.abc import Hashable, Iterable

import numpy as np

from engine.base.dtypes import DType
from engine.base.errors import JitError
from engine.frontend.observer import is_engine, is_own

_CONSTANTS = (
    *(type(None), type(...), numbers.Number, str, bytes, range, slice, enum.Enum, re.Pattern),
    *(DType, np.bool_, np.dtype, types.UnionType, types.GenericAlias, types.CodeType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.ClassMethodDescriptorType, np.ufunc),
    type(collections.namedtuple("Pair", "first").first),  # type: ignore[attr-defined]
)
COLLECTIONS = (tuple, list, set, frozenset, bytearray, collections.deque)
MAPPINGS = (dict, types.MappingProxyType)
_PLAIN_BASES = {
    *(object, abc.ABC, typing.Generic, types.SimpleNamespace, argparse.Namespace),
    *(argparse.Namespace.__base__, collections.OrderedDict, collections.Counter),
    *(collections.defaultdict, *COLLECTIONS, *MAPPINGS),
}
WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
}
# Their functions and classes depend on nothing but their arguments, but for those named next.
PURE_MODULES = re.compile(
    r"_?(builtins|abc|bisect|c?math|collections|contextlib|copy|dataclasses|enum|fractions|"
    r"functools|heapq|itertools|numbers|operator|re|namedtuple_\w+|statistics|string|struct|types|typing)(\..*)?|"
    r"numpy(\.(_core|lib|linalg|fft).*)?"
)
IMPURE_NAMES = re.compile(
    r"print|input|open|id|exec|eval|globals|breakpoint|__import__|"
    r"load.*|save.*|.*from(file|txt|regex)|.*memmap"
)
REFLECTION = {
    *("getattr", "hasattr", "setattr", "delattr", "vars", "dir", "__dict__", "__getattribute__"),
    *("attrgetter", "methodcaller", "asdict", "astuple", "replace", "copy", "deepcopy"),
    *("format", "format_map"),
}


def is_constant(value: object) -> bool:
    return isinstance(value, _CONSTANTS) or type(value).__module__ == "dataclasses"  # its markers


def has_state(value: object) -> bool:
    """A constant of the program's own class, such as an enum's member, may have attributes."""
    return not is_constant(value) or (hasattr(value, "__dict__") and is_followed(type(value)))


def is_code(value: object) -> bool:
    return isinstance(value, types.ModuleType | types.FunctionType | type | functools.partial)


def are_links(values: Iterable[object]) -> bool:
    """Whether they are the entries of an `lru_cache`."""
    return any(type(value).__name__ == "_lru_list_elem" for value in values)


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
    return type(value), value if is_frozen else value_key(value)


def value_key(value: object) -> object:
    """Equal for the same constant or object. 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if isinstance(value, float):
        return type(value), value.hex()
    return (type(value), value) if is_constant(value) else id(value)


def is_followed(kind: type) -> bool:
    """Whether it is the program's, and written in Python, so that its state is its attributes."""
    is_native = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return is_own(kind.__module__) and "__module__" in vars(kind) and not is_native


def is_readable(kind: type) -> bool:
    module = kind.__module__
    is_mixin = module in ("collections.abc", "contextlib") and not kind.__name__.startswith("_")
    return kind in _PLAIN_BASES or is_mixin or is_engine(module) or is_followed(kind)
