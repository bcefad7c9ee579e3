"""Turns the arguments of `zoo predict` and `zoo embed` into inputs: a file gives its rows, a folder
its files, and - what standard input holds."""

import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from zoo.base.errors import ZooError
from zoo.config.code import is_code
from zoo.config.sections import TextData
from zoo.data.former import CURRENT
from zoo.data.layout import some, walk
from zoo.data.sources import DataFile, Sources
from zoo.data.sources.mapping import ColumnMap
from zoo.data.text import cells, rows
from zoo.data.text.columns import Columns
from zoo.data.text.files import holds_rows
from zoo.data.text.labelled import row_texts
from zoo.data.text.tagged import WORD_COLUMNS
from zoo.files.text import first_line, other_format, read_text

STANDARD_INPUT = "-"
MAX_DOCUMENT_BYTES = 1 << 22  # Of a passage, and of a folder's file that is one text.
MAX_LINES_BYTES = 1 << 28  # Of a file with an input on each line.
_NAME_OF_DATA = re.compile(r"\S+\.(csv|tsv|txt|jsonl?|ndjson|parquet|xlsx?)(\.gz)?", re.IGNORECASE)
_KINDS = {"questions": "questions", "tagged_text": "words", "volumes": "scans"}  # by task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Input:
    shown: str  # As the results name it.
    value: str  # A text, or a path.
    second: str | None = None  # Of a pair of texts; or a question's passage.
    file: str = ""  # These two say where it was read.
    line: int = 0
    fault: ZooError | None = None
    row: Mapping[str, Any] = field(default_factory=dict)  # Of a table, with all its columns.
    is_pair: bool = False  # Whether `second` is its own, and not a passage that all share.
    words: Sequence[str] = ()  # If the text came as a list of them.

    @property
    def named(self) -> dict[str, str]:
        return {"input": self.shown} | ({"pair": self.second or ""} if self.is_pair else {})

    @property
    def entry(self) -> dict[str, Any]:
        """How its result begins in JSON."""
        return self.named | ({"file": self.file, "line": self.line} if self.line else {})


@dataclass(frozen=True)
class Reading:
    """How a model wants its inputs."""

    kind: str  # texts, words, questions, pictures or scans
    columns: Columns
    passage: str | None = None
    asked: ColumnMap = field(default_factory=ColumnMap)
    trained: ColumnMap = field(default_factory=ColumnMap)  # where a table has its columns
    takes_rows: bool = False  # Whether a table with no pictures gives its rows, as JSON.
    by_place: bool = False  # Whether results name no input, so that a blank line needs one too.

    @classmethod
    def of(cls, config: Any, flags: Mapping[str, Any], passage: str | None) -> Self:
        data = config.data
        kind = _KINDS.get(config.task.name, "texts" if isinstance(data, TextData) else "pictures")
        text, pair = (getattr(data, key, "") for key in ("text_column", "pair_column"))
        if kind == "questions":
            text, pair = text or "question", (pair or "context") if passage is None else ""
        rules = CURRENT if kind == "questions" else getattr(data, "rules", CURRENT)
        columns = Columns(text, pair=pair, labelled=False, rules=rules)
        trained = data.first_mapping if isinstance(data, Sources) else ColumnMap()
        is_own = is_code(config.task.name) and not config.model.kind
        return cls(kind, columns, passage, _asked(flags), trained, is_own)

    @classmethod
    def by_flags(cls, kind: str, flags: Mapping[str, Any]) -> Self:
        known = (
            "data.text_column",
            "data.columns",
            "data.template",
            "train.dtype",
            "eval.batch_size",
        )
        if other := [key for key in flags if key not in known]:
            raise ZooError(
                f"{other[0]} means nothing here. Try --column, --template or --batch-size."
            )
        text = str(flags.get("data.text_column") or "")
        return cls(kind, Columns(text, labelled=False), asked=_asked(flags))

    def mapping(self, names: Collection[str]) -> ColumnMap:
        """For a table with these columns. One to predict for has none for the labels."""
        if self.asked:
            return self.asked
        fits, trained = lambda part: part.reads_one_of(names), self.trained
        columns = tuple(each for each in trained.columns if fits(ColumnMap((each,))))
        templates = tuple(each for each in trained.templates if fits(ColumnMap((), (each,))))
        return ColumnMap(columns, templates, tuple(x for x in trained.ignored if x in names))


def _asked(flags: Mapping[str, Any]) -> ColumnMap:
    columns, template = (flags.get(f"data.{key}") or {} for key in ("columns", "template"))
    return Sources(columns=columns, template=template).first_mapping


def read_inputs(arguments: Sequence[str], reading: Reading, scratch: Path) -> list[Input]:
    """What is piped in is kept in the folder `scratch`, since the readers need a file."""
    if arguments.count(STANDARD_INPUT) > 1:
        raise ZooError("standard input can be read only once. Give - once.")
    inputs: list[Input] = []
    read = _files if reading.kind in ("pictures", "scans") else _texts
    for number, argument in enumerate(arguments):
        path = _spooled(argument, scratch / str(number))
        try:
            found = list(read(argument, path, reading))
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
        return read_text(Path(given), MAX_DOCUMENT_BYTES)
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


def _files(argument: str, path: Path, reading: Reading) -> Iterator[Input]:
    """A pipe holds one picture, or a file's name on each line."""
    is_piped, is_scan = path != Path(argument), reading.kind == "scans"
    if not is_scan and os.path.isfile(path) and _lists_pictures(path):
        yield from _pictures(argument, path, reading)
    elif is_piped and not other_format(path):
        yield from _lines(argument, path, reading, lambda name, _: Input(name, name))
    elif is_piped and is_scan:
        raise ZooError("a scan cannot be piped in. Give its file, or pipe in the names of files.")
    elif not is_scan and os.path.isdir(path):
        from zoo.data.images.folders import pictures_in  # Pillow is slow to import.

        yield from (Input(name, name) for name in pictures_in(path))
    else:
        yield Input(argument, str(path) if is_piped else argument)


def _lists_pictures(path: Path) -> bool:
    return rows.is_columnar(path) or rows.suffix(path) in (
        *rows.JSON_SUFFIXES,
        *rows.TABLE_SUFFIXES,
    )


def _pictures(name: str, path: Path, reading: Reading) -> Iterator[Input]:
    from zoo.data.images.tables import NoPicturesError, PictureTable, given_rows

    file, table = DataFile(path, mapping=reading.mapping(_column_names(path))), None
    try:
        table = PictureTable.open(file, labelled=False)
    except NoPicturesError:
        if not reading.takes_rows:
            raise

    def of_row(given: Input, fields: dict[str, Any]) -> Input:
        if not table:
            text = json.dumps(fields, ensure_ascii=False, default=str)
            return replace(given, shown=text, value=text)
        shown, found = table.picture_of(given.line, fields)
        held = {  # A picture in the table is shown by its name, or by its row's number.
            column: shown
            for column, cell in given.row.items()
            if isinstance(cell, bytes | dict)
            and rows.field_name(column) == file.mapping.origin(table.picture)
        }
        return replace(given, shown=shown, value=found, row={**given.row, **held})

    return _of_rows(name, file, given_rows(file), of_row, "it is empty")


def _texts(argument: str, path: Path, reading: Reading) -> Iterator[Input]:
    """A bare word is a text even if a file has that name. ./word is the file."""
    is_named = bool(path.suffix or os.path.dirname(argument))
    if path != Path(argument) or (is_named and os.path.isfile(path)):
        if not rows.is_columnar(path) and (kind := other_format(path)):
            raise ZooError(f"{path} is not text but {kind}. Give plain text, or a table.")
        if _is_table(path, reading):
            yield from _rows(argument, path, reading)
        else:
            yield from _lines(argument, path, reading, lambda x, n: _alone(x, reading, argument, n))
    elif os.path.dirname(argument).strip("/") and os.path.isdir(path):
        yield from _documents(path, reading)
    elif _NAME_OF_DATA.fullmatch(argument) and "://" not in argument:
        raise ZooError(f"{argument} does not exist. If it is a text, pipe it in, and give -.")
    else:
        if argument and os.path.isdir(path):
            log.warning(f"Taking {argument} for a text. For the folder, give {argument}/.")
        yield _alone(argument, reading)


def _alone(text: str, reading: Reading, file: str = "", line: int = 0) -> Input:
    if reading.columns.pair and reading.kind != "questions":
        raise ZooError(
            f"this model takes pairs of texts. Give a table with the columns "
            f"{reading.columns.text} and {reading.columns.pair}."
        )
    return Input(text, text, reading.passage, file, line)


def _documents(folder: Path, reading: Reading) -> Iterator[Input]:
    """A table gives its rows, and any other file is one text."""
    others = []
    for file in walk(folder):
        if rows.is_columnar(file) or (not other_format(file) and holds_rows(file)):
            yield from _rows(str(file), file, reading)
        elif other_format(file):
            others.append(file.name)
        elif text := read_text(file, MAX_DOCUMENT_BYTES).strip():
            yield replace(_alone(text, reading), shown=str(file))
        else:
            yield Input(str(file), "", fault=ZooError(f"{file} has no text."))
    if others:
        log.warning(f"Skipping {len(others):,} files that are not text: {some(others)}.")


def _column_names(path: Path) -> list[str]:
    if rows.is_columnar(path) or rows.is_json(path):
        return rows.first_names(path)
    return [rows.field_name(name.strip('" ')) for name in re.split(r"[,;\t|]", first_line(path))]


def _is_table(path: Path, reading: Reading) -> bool:
    """A pipe or a .txt file has only its first line to say so."""
    if reading.asked or holds_rows(path) or (rows.is_json(path) and rows.first_names(path)):
        return True
    names = _column_names(path)
    is_known = reading.columns.among(names) or bool(reading.mapping(names).made)
    return is_known and all(len(name.split()) <= 2 for name in names)


def _rows(name: str, path: Path, reading: Reading) -> Iterator[Input]:
    names, columns = _column_names(path), reading.columns
    mapping = reading.mapping(names)
    if reading.kind == "words" and not columns.text:
        listed = (each for each in WORD_COLUMNS if each in (*mapping.made, *names))
        columns = replace(columns, text=next(listed, ""))
    columns = columns.chosen(file := DataFile(path, mapping=mapping))

    def is_header(found: Collection[str]) -> bool:
        return mapping.reads_one_of(found) or columns.among(found)

    every = rows.read_rows(path, is_header, str(columns), as_given=True)
    return _of_rows(name, file, every, partial(_of_row, columns, reading), "it has no text")


def _of_rows(
    name: str,
    file: DataFile,
    every: rows.Rows,
    of_row: Callable[[Input, dict[str, Any]], Input],
    if_empty: str,
) -> Iterator[Input]:
    """One for each row, which keeps its own columns, and its place if it has a fault."""
    for line, row in every:
        given = Input("", "", None, name, line, row=row if isinstance(row, dict) else {})
        try:
            fields = rows.named_fields(row, "a row")
            if all(x is None or (isinstance(x, str) and not x.strip()) for x in fields.values()):
                raise rows.RowError(if_empty)
            yield of_row(given, file.mapping.apply(fields))
        except rows.RowError as error:
            yield replace(given, fault=_row_fault(name, file.path, line, error))
        except ZooError as error:
            yield replace(given, fault=error)


def _of_row(columns: Columns, reading: Reading, given: Input, fields: dict[str, Any]) -> Input:
    words = []
    if reading.kind == "words" and cells.is_list(cell := fields.get(columns.text)):
        words = [rows.cell_text(each, "a word") for each in cells.items(cell, columns.text)]
        fields = fields | {columns.text: " ".join(words := [x.strip() for x in words])}
    text, second = row_texts(fields, columns)
    if not (text or second):
        raise rows.RowError("it has no text")
    other = second if columns.pair else reading.passage
    return replace(
        given, shown=text, value=text, second=other, is_pair=bool(columns.pair), words=words
    )


def _row_fault(name: str, path: Path, line: int, error: object) -> ZooError:
    return ZooError(f"{rows.place(path, line).replace(str(path), _title(name))}: {error}.")


def _lines(
    name: str, path: Path, reading: Reading, of_line: Callable[[str, int], Input]
) -> Iterator[Input]:
    text = read_text(path, MAX_LINES_BYTES).rstrip()
    for number, line in enumerate(text.split("\n") if text else (), 1):
        if line.strip():
            yield of_line(line.strip(), number)
        elif reading.by_place:
            yield Input("", "", None, name, number, _row_fault(name, path, number, "it is blank"))
