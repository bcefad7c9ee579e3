"""Gives a row's columns the names that a task reads, and makes texts of them by templates."""

import json
import re
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from string import Formatter
from typing import Any

from zoo.base.errors import ZooError, suggest
from zoo.data.text.fields import listed
from zoo.data.text.rows import RowError, cell_text, field_name, parse_cell

_FORM = "Put a column's name in braces, as in '{question}', and double any other brace."


@dataclass(frozen=True)
class Template:
    """Stretches of text, each followed by a column's name or by nothing."""

    parts: tuple[tuple[str, str], ...]

    @classmethod
    def parse(cls, text: str) -> "Template":
        """In the syntax of Python's format strings."""
        text = with_line_breaks(text)
        try:
            parts = list(Formatter().parse(text))
        except ValueError as error:
            raise ZooError(f"the template {text[:80]!r} is malformed: {error}. {_FORM}") from error
        if any(name == "" or form or conversion for _, name, form, conversion in parts):
            raise ZooError(f"the template {text[:80]!r} has braces around no plain name. {_FORM}")
        if not any(name for _, name, _, _ in parts):
            raise ZooError(f"the template {text[:80]!r} names no column. {_FORM}")
        return cls(tuple((literal, name or "") for literal, name, _, _ in parts))

    def fill(self, fields: Mapping[str, Any]) -> str:
        return "".join(text + (_as_text(fields, name) if name else "") for text, name in self.parts)


@dataclass(frozen=True)
class ColumnMap:
    """The settings data.columns, data.template and data.ignore_columns, for one source."""

    columns: tuple[tuple[str, str], ...] = ()  # A field, and the column that it is read from.
    templates: tuple[tuple[str, Template], ...] = ()
    ignored: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.columns or self.templates or self.ignored)

    @property
    def made(self) -> list[str]:
        """The fields that the user has named."""
        return [name for name, _ in (*self.columns, *self.templates)]

    @property
    def read(self) -> list[str]:
        """The columns that they are made of."""
        named = (name for _, template in self.templates for _, name in template.parts if name)
        return [*(column for _, column in self.columns), *named]

    def __str__(self) -> str:
        """For a run's first lines."""
        made = {name: [column] for name, column in self.columns}
        made |= {name: [x for _, x in template.parts if x] for name, template in self.templates}
        words = [f"{name} from {listed(dict.fromkeys(own))}" for name, own in made.items()]
        return "; ".join([*words, f"ignoring {listed(self.ignored)}"] if self.ignored else words)

    def reads_one_of(self, names: Collection[str]) -> bool:
        return any(_steps(column, names)[0] in names for column in self.read)

    def check(self, file: object, names: Collection[str]) -> None:
        for column in self.read:
            if (first := _steps(column, names)[0]) not in names:
                is_reversed = any(name in names for name, each in self.columns if each == column)
                advice = " The form is FIELD=COLUMN, with the file's name last." * is_reversed
                raise ZooError(
                    f"{file} has no column {first!r}, which --column or --template names. It has "
                    f"{listed(names)}.{advice or _nearest(first, names)}"
                )

    def apply(self, fields: dict[str, Any]) -> dict[str, Any]:
        """A column that something is made of is gone."""
        made = {name: _value(fields, column) for name, column in self.columns}
        made |= {name: template.fill(fields) for name, template in self.templates}
        gone = {*self.ignored, *(_steps(column, fields)[0] for column in self.read)}
        return {name: value for name, value in fields.items() if name not in gone} | made

    def origin(self, field: str) -> str:
        return field_name(dict(self.columns).get(field, field))


def with_line_breaks(typed: str) -> str:
    """A shell leaves \\n as it is typed."""
    return re.sub(r"\\([n\\])", lambda found: found[1].replace("n", "\n"), typed)


def _nearest(name: str, names: Collection[str]) -> str:
    offer = suggest(name, [each[:60] for each in names])
    return f" {offer}" if offer.startswith("Did") else ""


def _steps(column: str, names: Collection[str]) -> list[str]:
    """Such as translation.en or answers.text[0], unless a column has that very name."""
    if field_name(column) in names:
        return [field_name(column)]
    first, *inner = re.split(r"[.\[]", column.strip().replace("]", ""))
    return [field_name(first), *inner]


def _value(fields: Mapping[str, Any], column: str) -> Any:
    first, *inner = _steps(column, fields)
    value = fields.get(first)
    for step in inner:
        value = parse_cell(value)
        is_index = isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", step)
        if is_index and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        elif isinstance(value, dict) and step in value:
            value = value[step]
        else:
            raise RowError(f"it has no {column}: there is no {step} in {reprlib.repr(value)}")
    return value


def _as_text(fields: Mapping[str, Any], column: str) -> str:
    """A table's empty cell and a null are alike."""
    value = _value(fields, column)
    if isinstance(value, list | dict):
        try:
            value = json.dumps(value, ensure_ascii=False)
        except TypeError:
            raise RowError(f"its {column} holds bytes, and a template takes text") from None
    return "" if value is None else cell_text(value, column)
