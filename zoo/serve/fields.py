"""Reads a request's JSON, so that each complaint names its field. A null counts as absent."""

import json
import reprlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NoReturn

from zoo.serve.errors import ApiError

MAX_NESTING = 32  # of lists and objects
MAX_BRACKETS = 2**18  # Each may open a list or an object, which takes 30 times its text's memory.

_NAMES = {str: "a string", bool: "true or false", list: "an array", dict: "an object"}


def parse_json(content: bytes | str, param: str | None = None) -> Any:
    subject = param or "the body"
    too_deep = ApiError(f"{subject} nests deeper than the limit of {MAX_NESTING} levels.", param)
    octets = content if isinstance(content, bytes) else content.encode(errors="replace")
    if (brackets := octets.count(b"[") + octets.count(b"{")) > MAX_BRACKETS:
        raise ApiError(f"{subject} has over {MAX_BRACKETS} opening brackets. Shorten it.", param)
    try:
        value = json.loads(content, parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"{subject} is not valid JSON: {error}.", param, "invalid_json") from None
    level = [value] if brackets > MAX_NESTING else []
    for _ in range(MAX_NESTING):
        level = [item for each in level for item in _items(each) if type(item) in (list, dict)]
    if level:
        raise too_deep
    return value


def _items(value: Any) -> Collection[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}")


def mismatch(param: str, wanted: str, given: Any) -> ApiError:
    return ApiError(f"{param} must be {wanted}, not {reprlib.repr(given)}.", param, "invalid_value")


def read_number(value: Any, param: str, least: float, most: float) -> float:
    if type(value) not in (int, float) or not least <= value <= most:
        raise mismatch(param, f"a number from {least:g} to {most:g}", value)
    return float(value)


class Fields:
    """An object at `path` in the body. Fields that nobody asks for are ignored."""

    def __init__(self, table: Any, path: str = "") -> None:
        if not isinstance(table, dict):
            if path:
                raise mismatch(path, "an object", table)
            raise ApiError(f"the body must be a JSON object, not {reprlib.repr(table)}.")
        self.table: dict[str, Any] = table
        self._prefix = path and f"{path}."

    def path(self, name: str) -> str:
        return self._prefix + name

    def get(self, name: str, kind: type, default: Any = None) -> Any:
        if (value := self.table.get(name)) is None:
            return default
        if not isinstance(value, kind):
            raise mismatch(self.path(name), _NAMES[kind], value)
        return value

    def get_json(self, name: str, kind: type) -> Any:
        """As `get`, but the value may also come as JSON in a string."""
        if isinstance(text := self.table.get(name), str):
            value = parse_json(text, self.path(name))
            if not isinstance(value, kind):
                raise mismatch(self.path(name), _NAMES[kind], value)
            return value
        return self.get(name, kind)

    def spelling(self, *names: str) -> str:
        """Which of one setting's names is given; the first, if none is. They must not disagree."""
        given = [name for name in names if self.table.get(name) is not None] or names
        for other in given[1:]:
            if self.table.get(other) != self.table.get(given[0]):
                first, path = self.path(given[0]), self.path(other)
                raise ApiError(f"{first} and {path} are one setting. Send only one.", path)
        return given[0]

    def require(self, name: str, kind: type = object) -> Any:
        if (value := self.get(name, kind)) is None:
            path = self.path(name)
            raise ApiError(f"{path} is required.", path, "missing_required_parameter")
        return value

    def number(self, name: str, least: float, most: float) -> float | None:
        value = self.table.get(name)
        return None if value is None else read_number(value, self.path(name), least, most)

    def integer(self, name: str, least: int, most: int = 2**31 - 1) -> int | None:
        if (value := self.table.get(name)) is None:
            return None
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise mismatch(self.path(name), f"an integer from {least} to {most}", value)
        return int(value)

    def choice(self, name: str, known: Collection[str], default: str | None = None) -> str:
        value: str = self.get(name, str, default) if default else self.require(name, str)
        if value not in known:
            raise mismatch(self.path(name), f"one of {', '.join(known)}", value)
        return value

    def child(self, name: str) -> "Fields":
        return Fields(self.get(name, dict, {}), self.path(name))

    def children(self, name: str) -> Iterator["Fields"]:
        for number, item in enumerate(self.get(name, list, [])):
            yield Fields(item, f"{self.path(name)}[{number}]")

    def refuse(self, name: str, remedy: str, *harmless: Any) -> None:
        """For a parameter that would change the result in a way that this server cannot."""
        if self.table.get(name) not in (None, *harmless):
            path = self.path(name)
            raise ApiError(f"{path} is not supported here. {remedy}", path, "unsupported_parameter")

    def refuse_all(self, table: Mapping[str, tuple[Any, ...]]) -> None:
        for name in sorted(table.keys() & self.table.keys()):
            self.refuse(name, *table[name])
