"""The Python state that some lines can reach, to tell later whether any of it has changed.

A call that starts and ends with the same snapshot has no effects, and will do the same again for as
long as the snapshot holds. That is sound only for state that can be read, so anything else within
reach, such as an iterator, a file or a clock, is a doubt.
"""

from __future__ import annotations

import builtins
import functools
import gc
import pathlib
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain, repeat
from operator import attrgetter, call, is_
from typing import Any

import numpy as np

from engine.frontend import kinds
from engine.frontend.cell import Cell
from engine.frontend.observer import Usage, is_engine, is_library, is_own

MAX_VALUES, MAX_ARRAY_BYTES = 100_000, 16 << 20
Reader = Callable[[], Iterable[Any]]
Test = Callable[[str, object], bool]  # of an attribute's name and value
_ABSENT = object()
_CACHE = type(functools.cache(abs))
_DEFINITION = attrgetter("__code__", "__defaults__", "__kwdefaults__")


class Snapshot:
    def __init__(self, usage: Usage, roots: Iterable[object]) -> None:
        self.doubt: str | None = None  # what was reached that cannot be watched
        self.is_whole = True
        self._usage, self._names = usage, usage.attributes | usage.methods
        variables = {name for _, name in usage.variables}
        self._is_reflective = not kinds.REFLECTION.isdisjoint(self._names | variables)
        self._readers: list[Reader] = []
        self._values: list[Any] = []
        self._collections: list[Collection[Any]] = []  # read whole, with no Python for each
        self._size = 0  # of those
        self._functions: set[types.CodeType] = set()
        self._keys: set[int] = set()  # the ids of the tensors in sets, and among dicts' keys
        self.tensors: list[Cell] = []
        self._waiting, self._array_bytes = list(roots), 0
        for table, name in usage.variables:
            self._watch_entries(usage.tables[table], [name])
            if name not in usage.tables[table]:
                self._waiting.append(vars(builtins).get(name))
        self._reached: dict[int, object] = {}
        while self._waiting and self.is_whole:
            value = self._waiting.pop()
            try:
                if id(value) not in self._reached and kinds.has_state(value):
                    self._reached[id(value)] = value
                    self._visit(value)
            except Exception:  # a proxy's own code, which even `isinstance` runs
                self.is_whole, self.doubt = False, f"uses a {type(value).__name__}"
        self._filled = [members for members in self._collections if len(members)]
        self._values += self._members()
        self.doubt = self.doubt or self._hidden_closure()
        # The tensors that the lines may tell from others with the same values, by their ids.
        self.recognized = set(map(id, self.tensors)) if usage.identities else self._keys

    def _members(self) -> Iterable[Any]:
        return chain(map(len, self._collections), *self._filled)

    def _hidden_closure(self) -> str | None:
        """One that ran, but was neither made by those lines nor found from them."""
        codes = self._usage.codes
        made = {x for code in codes for x in code.co_consts if isinstance(x, types.CodeType)}
        for code in codes - made - self._functions:
            if not self._usage.enclosed.isdisjoint({*code.co_freevars} - {"__class__"}):
                return f"calls {code.co_qualname} by a way that cannot be watched"
        return None

    def holds(self) -> bool:
        now, then = [*chain(*map(call, self._readers), self._members())], self._values
        if len(now) != len(then):
            return False
        return all(map(is_, now, then)) or all(
            a is b or kinds.value_key(a) == kinds.value_key(b)
            for a, b in zip(now, then, strict=True)
        )

    def has(self, value: object) -> bool:
        return kinds.is_constant(value) or id(value) in self._reached

    def _has_room(self, size: int) -> bool:
        if len(self._values) + self._size + size > MAX_VALUES:
            self.is_whole, self.doubt = False, f"reaches more than {MAX_VALUES:,} Python values"
        return self.is_whole

    def _watch(self, read: Reader, follow: Callable[[Any], bool] | None = None) -> None:
        if self._has_room(0):
            self._readers.append(read)
            self._values += (found := list(read()))
            found = list(filter(follow, found)) if follow else found
            self._waiting += (value for value in found if value is not _ABSENT)

    def _watch_members(self, members: Collection[Any]) -> None:
        if self._has_room(len(members)):
            self._collections.append(members)
            self._size += len(members)
            self._waiting += members

    def _watch_code(self, table: Mapping[str, Any]) -> None:
        """Of a module or class of the engine's, whose functions a program may replace."""
        if names := sorted((self._names | {"forward", "__call__"}) & table.keys()):
            self._watch(functools.partial(map, table.get, names), kinds.is_code)

    def _watch_entries(self, table: Mapping[str, Any], names: list[str]) -> None:
        if names:
            self._watch(functools.partial(map, table.get, names, repeat(_ABSENT)))

    def _watch_table(self, table: Mapping[str, Any], is_named: Test) -> None:
        self._watch_members(table)  # for those that are not there yet
        self._watch_entries(table, [k for k, x in list(table.items()) if is_named(k, x)])

    def _is_named(self, name: str, value: object) -> bool:
        if name in (self._names if callable(value) else self._usage.attributes):
            return True
        return self._is_reflective and not name.startswith("__")

    def _is_named_or_method(self, name: str, value: object) -> bool:
        """Python and the engine call methods that no line names."""
        return hasattr(type(value), "__get__") or self._is_named(name, value)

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
        elif type(value) in kinds.WRAPPERS:
            self._waiting += (getattr(value, name) for name in kinds.WRAPPERS[type(value)])
        elif isinstance(value, _CACHE):
            self._visit_cache(value)
        elif kinds.is_constant(value):
            self._watch_table(vars(value), self._is_named)
            self._waiting += (vars(value).get("_value_"), type(value))  # an enum's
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
        is_hidden = name in kinds.REFLECTION and not self._is_reflective
        if (
            is_hidden
            or kinds.IMPURE_NAMES.fullmatch(name)
            or not kinds.PURE_MODULES.fullmatch(module)
        ):
            self.doubt = f"uses {module}.{name}".replace("builtins.", "")

    def _visit_module(self, module: types.ModuleType) -> None:
        if is_own(module.__name__):
            self._watch_table(vars(module), self._is_named)
        elif is_library(module.__name__):
            self._watch_entries(vars(module), sorted(self._names & vars(module).keys()))
            if self._is_reflective:
                self._judge(module.__name__, "*")
        else:
            self._watch_code(vars(module))

    def _visit_cache(self, cache: Any) -> None:
        """Its results may be objects that change, and `cache_clear` runs the function again."""
        self._waiting.append(cache.__wrapped__)
        if is_own(cache.__module__):
            is_bounded = cache.cache_info().maxsize is not None
            self._watch(functools.partial(_cached, cache, is_bounded))

    def _visit_class(self, kind: type) -> None:
        if not isinstance(kind.__module__, str):  # as Cython's metaclass has it
            self.doubt = f"uses {kind.__name__}"
            return
        if not is_engine(kind.__module__) and not kinds.is_followed(kind):
            self._judge(kind.__module__, kind.__name__)
        for base in kind.__mro__:
            if kinds.is_followed(base):
                self._watch_table(vars(base), self._is_named_or_method)
            elif is_engine(base.__module__):
                self._watch_code(vars(base))
        if isinstance(type(kind).__module__, str) and kinds.is_followed(type(kind)):
            self._waiting.append(type(kind))

    def _visit_function(self, function: types.FunctionType) -> None:
        module, code = function.__globals__.get("__name__", ""), function.__code__
        wrapped = getattr(function, "__wrapped__", None)
        if not is_own(module):
            self._waiting.append(wrapped)
            if is_library(module) and wrapped is None:
                self._judge(module, function.__name__)
            return
        if code in self._usage.codes:
            self._functions.add(code)
            self._watch(functools.partial(_DEFINITION, function))
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                if name in self._usage.enclosed:
                    self._watch(functools.partial(_contents, cell))
        self._watch_table(vars(function), self._is_named)

    def _visit_array(self, array: np.ndarray[Any, Any]) -> None:
        self._array_bytes += array.nbytes
        if self._array_bytes > MAX_ARRAY_BYTES:
            self.is_whole, self.doubt = False, f"reaches over {MAX_ARRAY_BYTES >> 20} MiB of arrays"
        else:
            self._watch(lambda: (array.tobytes(), *array.shape))

    def _visit_instance(self, value: Any) -> None:
        kind = type(value)  # `getattr` would run its `__getattr__`, which may make entries
        table = vars(value) if kind.__dictoffset__ else None
        is_readable = all(map(kinds.is_readable, kind.__mro__)) and isinstance(table, dict | None)
        if not is_readable or hasattr(kind, "__next__"):
            self.doubt = f"uses a {kind.__name__}"
            return
        if isinstance(value, kinds.MAPPINGS):
            self._watch_members(value)
            self._watch_members(dict.values(value) if isinstance(value, dict) else value.values())
            if isinstance(value, defaultdict):
                self._waiting.append(value.default_factory)
        elif isinstance(value, kinds.COLLECTIONS):
            self._watch_members(value)
        if isinstance(value, dict | set | frozenset) and self.is_whole:
            self._keys.update(id(key) for key in value if isinstance(key, Cell))
        is_named: Test = self._is_named
        if isinstance(value, Cell):
            self.tensors.append(value)
            self._waiting.append(value._hooks)
        elif hasattr(kind, "_calls"):
            self._waiting += value._calls()  # it tells the tracer of the state that it reads itself
            self._watch_entries(table or {}, list(getattr(kind, "_shown", ())))
        elif any(is_engine(x.__module__) for x in kind.__mro__):
            is_named = _always  # the engine's lines are not followed, and may read any attribute
        if table is not None:
            self._watch_table(table, is_named)
        if followed := list(filter(kinds.is_followed, kind.__mro__)):
            self._watch(functools.partial(map, type, [value]))
        elif is_engine(kind.__module__):
            self._waiting.append(kind)
        for name, slot in chain.from_iterable(vars(base).items() for base in followed):
            if isinstance(slot, types.MemberDescriptorType) and is_named(name, type):
                self._watch(functools.partial(map, getattr, [value], [name], [_ABSENT]))


def _always(name: str, value: object) -> bool:
    return True


def _cached(cache: Any, is_bounded: bool) -> list[object]:
    """Keys and results. An unbounded cache has them in a dict, and a bounded one in its links."""
    found: list[object] = [cache.cache_info().currsize]
    for part in gc.get_referents(cache):
        if type(part) is not dict:
            found.append(part)
        elif not is_bounded and part is not vars(cache):
            found += (*part, *part.values())
        elif part is not vars(cache) and not kinds.are_links(part.values()):
            found.append(part)
    return found


def _contents(cell: types.CellType) -> tuple[object]:
    try:
        return (cell.cell_contents,)
    except ValueError:  # not assigned yet
        return (_ABSENT,)
