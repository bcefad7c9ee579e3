"""Reads rows of texts that match, by their columns' names or else, as sentence-transformers does,
by their order."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from zoo.base.errors import ZooError
from zoo.data.sources import DataFile, Row, read_rows
from zoo.data.sources.files import TELLING_ROWS, blaming
from zoo.data.text.fields import SPLIT_FIELDS, is_blank, is_harmless, listed
from zoo.data.text.messages import first_of
from zoo.data.text.rows import (
    TABLE_SUFFIXES,
    cell_text,
    field_name,
    named_fields,
    parse_cell,
    suffix,
)
from zoo.files.columnar import columnar_format

NEEDS = ("anchor", "positive")
NEGATIVE = re.compile(r"negatives?|negative_?\d+")
ROWS_OF_A_CLASS = 5  # A column whose values each come so often holds classes, and not texts.

_USUAL_NAMES = {
    "anchor": {"question", "questions", "query", "queries", "prompt"},
    "positive": {"answer", "answers", "passage", "document", "doc", "response", "completion"},
}
_SAYS_POSITIVE = re.compile(r"(.*_)?pos(itive)?(_.*)?")
_SAYS_NEGATIVE = re.compile(r"(.*_)?neg(ative)?s?(_.*|\d+)?")
_GRADE = re.compile(
    r"(.*_)?(labels?|scores?|similarity|relevance|rating|class|category|type|topic)|is_.*"
)
_NO_NEGATIVE = ("context", "title", "instruction", "input", "explanation", "comment", "comments")
_ID = re.compile(r"(q|p|d|doc)id\d?|key|.*_ids")
_CODE = re.compile(r"[^\s\d]*\d\S*|true|false|yes|no", re.IGNORECASE | re.ASCII)


class MatchReader:
    def __init__(self) -> None:
        self._taken: list[dict[str, str]] = []  # Each gives the fields by their columns.

    def rows(self, files: Sequence[DataFile]) -> Iterator[Row]:
        for file in files:
            fields = self._fields_of(file)
            needs = [column for column, name in fields.items() if name in NEEDS] or NEEDS
            for row in read_rows([file], needs):
                yield replace(row, fields={fields.get(x, x): y for x, y in row.fields.items()})

    def __str__(self) -> str:
        """For a run's first lines, if any columns had other names."""
        renamed = (each for taken in self._taken for each in taken.items() if each[0] != each[1])
        return "; ".join(dict.fromkeys(f"{name} from {column!r}" for column, name in renamed))

    def _fields_of(self, file: DataFile) -> dict[str, str]:
        """Nothing if the names are the usual ones, or if reading by those will say the fault."""
        with suppress(ZooError):
            next(read_rows([file], NEEDS), None)
            return {}
        head = []
        with suppress(ZooError):
            for line, row in islice(file.rows(_is_header, ""), TELLING_ROWS):
                with blaming(file, line):
                    head.append(named_fields(row, "a row"))
        names = list(dict.fromkeys(name for row in head for name in row))
        if not head or set(NEEDS) <= set(names):
            return {}
        for earlier in self._taken:  # Another file may have the same columns in another order.
            if earlier.keys() <= set(names):
                return earlier
        index = _pandas_index(file)
        names = [x for x in index if x in names] + [x for x in names if x not in index]
        try:
            self._taken.append(_in_order({x: [row.get(x) for row in head] for x in names}))
        except _UnclearError as error:
            raise ZooError(
                f"{file} has the columns {listed(names)}, which cannot be taken in order, as "
                f"{error}. Name them, as in --column anchor=COLUMN --column positive=COLUMN."
            ) from None
        return self._taken[-1]


def read_texts(row: Row, name: str) -> list[str]:
    """A text, or a list of texts, which a CSV's cell spells out. Blank ones are left out."""
    cell, is_table = row.fields[name], suffix(row.file.path) in TABLE_SUFFIXES
    if is_table and isinstance(cell, str) and cell.lstrip().startswith("["):
        parsed = parse_cell(cell)
        if isinstance(parsed, list) and all(isinstance(each, str) for each in parsed):
            cell = parsed
    cells = cell if isinstance(cell, list) else [cell]
    texts = (cell_text(each, name) for each in cells if each is not None)
    return [text for text in texts if text.strip()]


class _UnclearError(Exception):
    """It gives the reason, after "as"."""


def _is_header(names: Collection[str]) -> bool:
    """Not a first row of texts, in a table that has no header."""
    given = list(filter(None, names))
    return len(given) > 1 and all(name.isidentifier() or is_harmless(name) for name in given)


def _pandas_index(file: DataFile) -> list[str]:
    """The columns that pandas shows first, and stores last."""
    if columnar_format(file.path) == "Parquet":
        from pyarrow.parquet import read_schema

        with suppress(KeyError, TypeError, ValueError):  # The note is optional.
            index = read_schema(file.path).pandas_metadata["index_columns"]
            return [field_name(each) for each in index if isinstance(each, str)]
    return []


def _in_order(columns: dict[str, list[Any]]) -> dict[str, str]:
    """The fields by their columns. One whose name gives its part keeps that."""
    names = [name for name in columns if not _is_aside(name, columns)]
    if grades := [name for name in names if _GRADE.fullmatch(name)]:
        raise _UnclearError(f"{grades[0]!r} seems to grade or class the rows")
    fields = {name: name for name in names if name in NEEDS}
    positives = [name for name in names if _SAYS_POSITIVE.fullmatch(name)]
    if len(positives) == 1:
        fields[positives[0]] = "positive"
    negatives = [name for name in names if _SAYS_NEGATIVE.fullmatch(name)]
    lacking = [name for name in NEEDS if name not in fields.values()]
    others = _arranged([name for name in names if name not in (*fields, *negatives)], lacking)
    for name in (*others, *negatives):
        if not _holds_texts(columns[name], may_repeat=name in others[: len(lacking)]):
            raise _UnclearError(f"{name!r} seems to hold ids, numbers or classes")
    if not len(lacking) <= len(others) <= len(lacking) + (not negatives):
        raise _UnclearError("they are not two or three texts")
    if len(others) > len(lacking) and (part := first_of(_NO_NEGATIVE, others)):
        raise _UnclearError(f"with {part!r} among them, the third does not seem to be a negative")
    fields |= dict(zip(others, lacking, strict=False))
    negatives += others[len(lacking) :]
    if len(negatives) == 1:
        return fields | {negatives[0]: "negative"}
    return fields | {name: f"negative_{n}" for n, name in enumerate(negatives, 1)}


def _arranged(names: list[str], parts: list[str]) -> list[str]:
    """A usual name goes to its part's place, unless it has a rival, as answer has best_answer."""
    placed = {}
    for part in parts:
        alike = [name for name in names if _USUAL_NAMES[part] & {*name.split("_")}]
        if len(alike) == 1 and alike[0] in _USUAL_NAMES[part]:
            placed[part] = alike[0]
    rest = (name for name in names if name not in placed.values())
    first = [placed.get(part) or next(rest, "") for part in parts]
    return [*filter(None, first), *rest]


def _is_aside(name: str, names: Collection[str]) -> bool:
    is_translated = name == "source" and "target" in names
    is_about = is_harmless(name) or name in SPLIT_FIELDS or bool(_ID.fullmatch(name))
    return is_about and not is_translated


def _holds_texts(cells: list[Any], may_repeat: bool) -> bool:
    """Many questions may share a passage."""
    every = (each for cell in cells for each in (cell if isinstance(cell, list) else [cell]))
    given = [each for each in every if not is_blank(each)]
    if not all(isinstance(each, str | bytes) or may_repeat for each in given):
        return False
    if given and all(_CODE.fullmatch(str(x).strip()) and str(x).isascii() for x in given):
        return False
    return may_repeat or len(given) < 2 or len(set(given)) > max(len(given) / ROWS_OF_A_CLASS, 1)
