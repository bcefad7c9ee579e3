"""Reads and writes the TOML of recipes and run folders."""

import re
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from zoo.base.errors import ZooError
from zoo.files.text import read_text

MAX_BYTES = 64 << 10
MAX_LINE_LENGTH = 4096
MAX_DEPTH = 8

Table = dict[str, Any]


def read_toml(path: Path) -> Table:
    text = read_text(path, MAX_BYTES)
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_LENGTH:
            raise ZooError(f"{path}, line {number}: longer than {MAX_LINE_LENGTH:,} characters.")
    try:
        return parse_toml(text)
    except ValueError as error:
        raise ZooError(f"{path} is not valid TOML: {error}.{_hint(str(error), lines)}") from error


def parse_toml(text: str) -> Table:
    """Raises ValueError for bad syntax, and for values nested beyond MAX_DEPTH."""
    too_deep = ValueError(f"values are nested more than {MAX_DEPTH} deep")
    try:
        table = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [table]
    for _ in range(MAX_DEPTH + 1):
        level = [
            child
            for value in level
            if isinstance(value, dict | list)
            for child in (value.values() if isinstance(value, dict) else value)
        ]
    if level:
        raise too_deep
    return table


def format_toml(table: Table) -> str:
    return tomli_w.dumps(_without_nulls(table))


def _without_nulls(table: Table) -> Table:
    """TOML has no null."""
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if value is not None
    }


def _hint(message: str, lines: list[str]) -> str:
    place = re.search(r"at line (\d+)", message)
    line = lines[int(place[1]) - 1] if place else ""
    if "\\" in line:
        return " Put a Windows path in single quotes, or write it with forward slashes."
    if re.search("[“”‘’]", line):
        return " Replace the curly quotes with straight ones."
    if "\u00a0" in line:
        return " Replace the no-break spaces with plain ones."
    return f" The line reads: {line.strip()[:80]!r}" if line.strip() else ""
