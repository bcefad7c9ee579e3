"""Which lines of a program's own Python run during a trace, and the names that they use."""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, TypeVar

T = TypeVar("T")
_STANDARD_FOLDER = sysconfig.get_path("stdlib")
_DEVICE_CODE = ("engine.runtime", "engine.targets")  # what they call is theirs, not the program's


@functools.cache
def is_engine(module: str) -> bool:
    return module.partition(".")[0] == "engine"


@functools.cache
def is_library(module: str) -> bool:
    """NumPy and the standard library, which are judged by what they are known to do."""
    package = module.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package == "numpy" or package.startswith("namedtuple_")  # their constructors
    file = getattr(sys.modules.get(package), "__file__", None)  # a script may shadow the name
    return file is None or file.startswith(_STANDARD_FOLDER) or not file.endswith(".py")


def is_own(module: str) -> bool:
    """Whether it is the program's, so that its lines are followed."""
    return not (is_engine(module) or is_library(module))


@dataclass
class Usage:
    """All that some lines can have reached starts from these names."""

    codes: set[CodeType] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    methods: set[str] = field(default_factory=set)  # attributes that are only called
    enclosed: set[str] = field(default_factory=set)
    identities: set[CodeType] = field(default_factory=set)  # those that ask `is` of a variable
    variables: set[tuple[int, str]] = field(default_factory=set)  # by the id of their table
    tables: dict[int, dict[str, Any]] = field(default_factory=dict)

    def absorb(self, other: Usage) -> bool:
        """Returns whether it had all of it already."""
        ours, theirs = vars(self).values(), vars(other).values()
        before = list(map(len, ours))
        for mine, more in zip(ours, theirs, strict=True):
            mine.update(more)
        return before == list(map(len, ours))

    def add(self, code: CodeType, table: dict[str, Any], lines: set[int]) -> None:
        self.codes.add(code)
        for kind, name, line in _instructions(code):
            if line not in lines:
                continue
            if kind == "IS_OP":
                self.identities.add(code)
            elif kind == "LOAD_METHOD":
                self.methods.add(name)
            elif kind.endswith(("_ATTR", "_FROM")):
                self.attributes.add(name)
            elif kind.endswith("DEREF"):
                self.enclosed.add(name)
            elif kind == "IMPORT_NAME":
                for part in (name, name.partition(".")[0], f"{table.get('__package__')}.{name}"):
                    self._add_variable(sys.modules, part.rstrip("."))
            else:
                self._add_variable(table, name)

    def _add_variable(self, table: dict[str, Any], name: str) -> None:
        self.tables[id(table)] = table
        self.variables.add((id(table), name))


@functools.lru_cache(4096)
def _instructions(code: CodeType) -> list[tuple[str, str, int | None]]:
    """Those that use a name from outside the function, or compare identities."""
    found: list[tuple[str, str, int | None]] = []
    for last, each in itertools.pairwise(dis.get_instructions(code)):
        kind, line = each.opname, each.positions and each.positions.lineno
        if kind == "MATCH_CLASS":  # patterns by position may stand for any attributes
            found += (("LOAD_ATTR", x, line) for x in (["getattr"] if each.arg else last.argval))
        elif each.opcode in dis.hasname and "NULL|self" in each.argrepr:  # since Python 3.12
            found.append(("LOAD_METHOD", each.argval, line))
        elif each.opcode in dis.hasname or kind.endswith("DEREF"):
            found.append((kind, each.argval, line))
        elif kind == "IS_OP" and last.opname != "LOAD_CONST":
            found.append((kind, "", line))
    return found


class Observer:
    def __init__(self) -> None:
        self._is_paused = False
        self._ran: dict[tuple[int, int], tuple[CodeType, dict[str, Any], set[int]]] = {}

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        outer = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            if sys.gettrace() == self._on_call:  # `breakpoint()` puts a debugger there
                sys.settrace(outer)

    def unobserved(self, read: Callable[[], T]) -> T:
        was_paused, self._is_paused = self._is_paused, True
        try:
            return read()
        finally:
            self._is_paused = was_paused

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if self._is_paused:
            return None
        table = frame.f_globals
        if not is_own(module := table.get("__name__", "")):
            if not module.startswith(_DEVICE_CODE):
                return None
            self._is_paused, frame.f_trace_lines = True, False
            return self._until_return
        code = frame.f_code
        lines = self._ran.setdefault((id(code), id(table)), (code, table, set()))[2]
        lines.add(frame.f_lineno)  # a generator resumes in the middle of one

        def on_line(frame: FrameType, event: str, argument: object) -> None:
            lines.add(frame.f_lineno)

        return on_line

    def _until_return(self, frame: FrameType, event: str, argument: object) -> None:
        self._is_paused = event != "return"

    def usage(self) -> Usage:
        usage = Usage()
        for ran in self._ran.values():
            usage.add(*ran)
        return usage
