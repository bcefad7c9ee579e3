"""Turns the arguments of `zoo predict` into inputs: a file gives its rows, a folder its pictures,
and - what standard input holds."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.config.sections import TextData
from zoo.data.text import rows
from zoo.data.text.columns import Columns
from zoo.data.text.files import holds_rows
from zoo.data.text.labelled import row_texts
from zoo.errors import ZooError
from zoo.files.text import first_line, other_format, read_text

STANDARD_INPUT = "-"
MAX_PASSAGE_BYTES = 1 << 22
MAX_LINES_BYTES = 1 << 28  # Of a file with an input on each line.
_NAME_OF_DATA = re.compile(r"\S+\.(csv|tsv|txt|jsonl?|ndjson|parquet|xlsx?)(\.gz)?", re.IGNORECASE)


@dataclass(frozen=True)
class Input:
    shown: str  # As the results name it.
    value: str  # A text, or a path.
    second: str | None = None  # Of a pair of texts; or a question's passage.
    file: str = ""  # These two say where a text was read.
    line: int = 0
    fault: ZooError | None = None


def read_inputs(
    arguments: Sequence[str], config: Any, passage: str | None, scratch: Path
) -> list[Input]:
    """What is piped in is kept in the folder `scratch`, since the readers need a file."""
    if arguments.count(STANDARD_INPUT) > 1:
        raise ZooError("standard input can be read only once. Give - once.")
    inputs: list[Input] = []
    for number, argument in enumerate(arguments):
        path = _spooled(argument, scratch / str(number))
        try:
            if isinstance(config.data, TextData):
                found = list(_texts(argument, path, config, passage))
            else:
                found = list(_files(argument, path, config))
        except ZooError as error:
            raise ZooError(str(error).replace(str(path), _title(argument))) from error
        if not found:
            raise ZooError(f"{_title(argument)} holds nothing to predict for.")
        inputs += found
    if len({each.second is None for each in inputs if not each.fault}) > 1:
        raise ZooError("some inputs are single texts, and others have a second. Give one kind.")
    return inputs


def read_passage(given: str | None) -> str | None:
    if given and os.path.isfile(given):
        return read_text(Path(given), MAX_PASSAGE_BYTES)
    if given and _NAME_OF_DATA.fullmatch(given):
        raise ZooError(f"{given} does not exist. Give --passage a file, or the passage itself.")
    return given


def _title(argument: str) -> str:
    return "standard input" if argument == STANDARD_INPUT else argument


def _spooled(argument: str, copy: Path) -> Path:
    """The argument's file, or a copy of what its pipe holds."""
    if argument == STANDARD_INPUT:
        with copy.open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
    elif os.path.exists(argument) and Path(argument).is_fifo():
        with copy.open("wb") as file, open(argument, "rb") as pipe:
            shutil.copyfileobj(pipe, file)
    else:
        return Path(argument)
    return copy


def _files(argument: str, path: Path, config: Any) -> Iterator[Input]:
    """A pipe holds one picture, or a file's name on each line."""
    is_piped = path != Path(argument)
    if is_piped and not other_format(path):
        yield from (Input(name, name) for _, name in _lines(path))
    elif is_piped and config.task.name == "volumes":
        raise ZooError("a scan cannot be piped in. Give its file, or pipe in the names of files.")
    elif config.task.name != "volumes" and os.path.isdir(path):
        from zoo.data.images.folders import pictures_in  # Pillow is slow to import.

        yield from (Input(name, name) for name in pictures_in(path))
    else:
        yield Input(argument, str(path) if is_piped else argument)


def _texts(argument: str, path: Path, config: Any, passage: str | None) -> Iterator[Input]:
    """A bare word is a text even if a file has that name. ./word is the file."""
    is_named = bool(path.suffix or os.path.dirname(argument))
    if path != Path(argument) or (is_named and os.path.isfile(path)):
        if kind := other_format(path):
            raise ZooError(f"{path} is not text but {kind}. Give plain text, JSONL, JSON or CSV.")
        if _is_table(path, columns := _columns(config, passage)):
            yield from _rows(argument, path, columns, passage)
            return
        texts = [Input(text, text, passage, argument, line) for line, text in _lines(path)]
    elif os.path.dirname(argument).strip("/.") and os.path.isdir(path):
        raise ZooError(f"{argument} is a folder. Give the files in it.")
    elif _NAME_OF_DATA.fullmatch(argument) and "://" not in argument:
        raise ZooError(f"{argument} does not exist. If it is a text, pipe it in, and give -.")
    else:
        texts = [Input(argument, argument, passage)]
    if getattr(data := config.data, "pair_column", ""):
        raise ZooError(
            f"this model takes pairs of texts. Give a table with the columns {data.text_column} "
            f"and {data.pair_column}."
        )
    yield from texts


def _columns(config: Any, passage: str | None) -> Columns:
    if not hasattr(data := config.data, "text_column"):
        return Columns(labelled=False, rules=data.rules)
    if config.task.name != "questions":
        return Columns(data.text_column, pair=data.pair_column, labelled=False, rules=data.rules)
    context = (data.pair_column or "context") if passage is None else ""
    return Columns(data.text_column or "question", pair=context, labelled=False)


def _is_table(path: Path, columns: Columns) -> bool:
    """A pipe or a .txt file has only its first line to say so."""
    if holds_rows(path) or (rows.is_json(path) and rows.first_names(path)):
        return True
    names = [name.strip('" ').lower() for name in re.split(r"[,;\t|]", first_line(path))]
    return columns.among(names) and all(len(name.split()) <= 2 for name in names)


def _rows(name: str, path: Path, columns: Columns, passage: str | None) -> Iterator[Input]:
    columns = columns.chosen(path)
    for line, row in columns.read(path):
        try:
            text, second = row_texts(rows.named_fields(row, "a row"), columns)
            if not (text or second):
                raise rows.RowError("it has no text")
            yield Input(text, text, second if columns.pair else passage, name, line)
        except rows.RowError as error:
            fault = ZooError(f"{_title(name)}, line {line}: {error}.")
            yield Input("", "", None, name, line, fault)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    lines = enumerate(read_text(path, MAX_LINES_BYTES).split("\n"), 1)
    return ((number, line.strip()) for number, line in lines if line.strip())
