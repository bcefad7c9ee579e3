"""The syntaxes other than JSON in which a call's arguments are written. A new one is a row."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from zoo.serve.dialects.literals import GEMMA_QUOTE, LiteralReader
from zoo.serve.tools import Schema

Read = tuple[dict[str, Any], int]  # the arguments, and where their text ends

_CDATA, _END_CDATA = "<![CDATA[", "]]>"
_MOST_BRANCHES = 256  # of one parameter's schema, which may refer to itself
_TYPES: dict[type, tuple[str, ...]] = {
    **{bool: ("boolean",), int: ("integer", "number"), float: ("integer", "number")},
    **{type(None): ("null",), list: ("array",), dict: ("object",), str: ("string",)},
}


@dataclass(frozen=True)
class Tags:
    """Each argument stands in tags. A string is written bare, so only a schema tells it from the
    number or the list that it may spell."""

    before_key: str
    before_value: str
    after_value: str
    before_string: str = ""  # if a string is marked as one
    has_cdata: bool = False  # whether a string may stand in XML's <![CDATA[ ]]>

    def write(self, key: str, number: int) -> str:
        return f"{self.before_key}{key}{self.before_value}{number}{self.after_value}"

    def ender(self, closing: str) -> str:
        """What shows that the arguments are over, in a call that ends with `closing`."""
        return "".join(closing.strip().partition(">")[:2])

    def read(self, text: str, parameters: Schema, ender: str) -> Read | None:
        """None unless they are whole."""
        following = rf"(?=\s*(?:{loosely(self.before_key)}|{re.escape(ender)}))"
        closer = re.compile(re.escape(self.after_value.strip()) + following)
        values, place, properties = {}, 0, properties_of(parameters)
        while opening := self._opening.match(text, place):
            is_raw = self.has_cdata and text.startswith(_CDATA, opening.end())
            start = max(text.find(_END_CDATA, opening.end()) if is_raw else 0, opening.end())
            if not (closing := closer.search(text, start)):
                return None
            key, value = opening["key"].strip(), text[opening.end() : closing.start()]
            if self.after_value.startswith("\n"):
                value = value.removeprefix("\n").removesuffix("\n")
            types = set() if self.before_string else _types(properties.get(key), parameters)
            if is_raw and value.endswith(_END_CDATA):
                values[key] = value[len(_CDATA) : -len(_END_CDATA)]
            else:
                values[key] = value if opening["string"] else _typed(value, types)
            place = closing.end()
        return (values, place) if text[place:].lstrip().startswith(ender) else None

    @cached_property
    def _opening(self) -> re.Pattern[str]:
        string = loosely(self.before_string) or "(?!)"
        value = rf"(?:(?P<string>{string})|{loosely(self.before_value)})"
        return re.compile(rf"\s*{loosely(self.before_key)}(?P<key>[^<>]{{1,200}}?){value}")


@dataclass(frozen=True)
class Literals:
    """Keys are bare, and values are literals."""

    opening: str
    assigning: str
    separator: str
    closing: str
    quote: str = ""  # around a string that has no escapes, if the syntax has such
    sorts_keys: bool = False

    def write(self, key: str, number: int) -> str:
        return f"{self.opening}{key}{self.assigning}{number}{self.closing}"

    def ender(self, closing: str) -> str:
        return self.closing

    def read(self, text: str, parameters: Schema, ender: str) -> Read | None:
        reader = LiteralReader(text)
        try:
            return reader.members(self.opening), reader.place
        except ValueError:
            return None


Syntax = Tags | Literals

SYNTAXES: tuple[Syntax, ...] = (
    Tags("\n<parameter=", ">\n", "\n</parameter>"),  # Qwen3-Coder, Qwen3.5, Nemotron 3
    Tags("\n<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),  # GLM-4.5
    Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),  # GLM-4.7 and 5
    Tags(  # DeepSeek-V4
        '\n<｜DSML｜ parameter name="',
        '" string="false">',
        "</｜DSML｜ parameter>",
        '" string="true">',
    ),
    Tags('\n<atem:parameter name="', '">', "</atem:parameter>"),  # Muse
    Tags('<param name="', '">', "</param>", has_cdata=True),  # MiniCPM5
    Literals("{", ":", ",", "}", GEMMA_QUOTE, sorts_keys=True),  # Gemma 4
    Literals("(", "=", ", ", ")"),  # OLMo 3, LFM2
)


def loosely(text: str) -> str:
    """A pattern for the text, with any white space wherever it has some, and none at its ends."""
    return r"\s*".join(map(re.escape, text.split()))


def properties_of(schema: Schema) -> dict[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """A value fits the schema if it fits one of these, which name at most one type each."""
    pending = [schema]
    for _ in range(_MOST_BRANCHES):
        if not pending:
            return
        each = pending.pop(0)
        each = each if isinstance(each, dict) else {}
        for key in ("$ref", "anyOf", "oneOf", "type"):
            rest = {name: value for name, value in each.items() if name != key}
            if key == "$ref" and isinstance(target := _referred(each.get(key), root), dict):
                pending.append(target | rest)
            elif key != "$ref" and isinstance(options := each.get(key), list):
                options = [{"type": x} for x in options] if key == "type" else options
                pending += [rest | x if isinstance(x, dict) else rest for x in options]
            else:
                continue
            break
        else:
            yield each
    yield from (each for each in pending if isinstance(each, dict))


def listed_values(schema: Schema) -> list[Any] | None:
    if "const" in schema:
        return [schema["const"]]
    return schema["enum"] if isinstance(schema.get("enum"), list) else None


def _referred(reference: Any, root: Schema) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    found: Any = root
    for part in reference.split("/")[1:]:
        found = found.get(part) if isinstance(found, dict) else None
    return found


def _types(schema: Any, root: Schema) -> set[str]:
    """Empty if a value may have any."""
    found: set[str] = set()
    for each in branches(schema, root):
        if isinstance(each.get("type"), str):
            found.add(each["type"])
        elif (values := listed_values(each)) is not None:
            found.update(name for value in values for name in _TYPES[type(value)])
        else:
            return set()
    return found


def _typed(text: str, types: set[str]) -> Any:
    try:
        value = LiteralReader(text).whole()
    except ValueError:
        return text
    is_unwanted = "string" in types and types.isdisjoint(_TYPES[type(value)])
    return text if isinstance(value, str) or is_unwanted else value
