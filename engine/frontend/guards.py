"""The Python values outside its arguments that a function names, and keys for comparing them."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from engine.base.errors import JitError

_OPAQUE = (types.ModuleType, types.FunctionType, type)


class Guards:
    """Globals, enclosing variables, and the attributes that the function reads from objects."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._owner = [function.__self__] if isinstance(function, types.MethodType) else []
        function = inspect.unwrap(getattr(function, "__func__", function))
        self._readers: list[Callable[[], object]] = []
        self._attributes: list[str] = []
        if isinstance(function, types.FunctionType):
            names = sorted(set(_global_names(function.__code__)))
            self._readers += (functools.partial(function.__globals__.get, name) for name in names)
            self._readers += (functools.partial(_contents, c) for c in function.__closure__ or ())
            read, written = (set(_named(function.__code__, f"{x}_ATTR")) for x in ("LOAD", "STORE"))
            self._attributes = sorted(read - written)  # a counter would trace anew on every call

    def values(self, arguments: Iterable[object] = ()) -> list[object]:
        """Keep them alive beside their `watch_key`, so that their ids stay theirs."""
        variables = [read() for read in self._readers]
        owners = (*self._owner, *variables, *arguments)
        tables = (getattr(x, "__dict__", None) for x in owners if not isinstance(x, _OPAQUE))
        return variables + [t[name] for t in tables if t for name in self._attributes if name in t]


def static_key(value: object) -> object:
    """A key for an argument that is no tensor. 1, 1.0 and True differ, as do 0.0 and -0.0."""
    if isinstance(value, float):
        return float, value.hex()
    if isinstance(value, tuple):
        return type(value), *map(static_key, value)
    try:
        hash(value)
    except TypeError:
        raise JitError(
            f"an argument of type {type(value).__name__} could change unnoticed between calls; "
            "pass tensors, hashable values, or lists, dicts and dataclasses of those"
        ) from None
    return type(value), value


def watch_key(value: object) -> object:
    return static_key(value) if isinstance(value, int | float | str) else id(value)


def _named(code: types.CodeType, opname: str) -> Iterator[str]:
    return (each.argval for each in dis.get_instructions(code) if each.opname == opname)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from _named(code, "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _contents(cell: types.CellType) -> object:
    with contextlib.suppress(ValueError):  # not assigned yet
        return cell.cell_contents
    return None
