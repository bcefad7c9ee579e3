"""Reads texts and their labels from CSV, TSV, JSONL and JSON files."""

import hashlib
import json
import logging
import re
import reprlib
import sys
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from zoo.data.order import Indices
from zoo.data.text import rows
from zoo.errors import ZooError

MAX_CLASSES = 10_000
TEXT_COLUMNS = ("text", "sentence", "review", "comment", "message", "tweet", "content", "body")
LABEL_COLUMNS = ("label", "labels", "class", "category", "sentiment", "intent", "topic", "target")
# As spreadsheets and pandas write a value that is missing, or that could not be computed.
_NO_VALUE = re.compile(r"|#?n/a|nan|null|-?inf|#(div/0|value|ref|num|null)!|#name\?", re.IGNORECASE)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Columns:
    """Those that the user has named. For one left empty, the usual names are tried."""

    text: str = ""
    label: str = ""

    def among(self, names: Collection[str]) -> tuple[str, str] | None:
        text, label = (
            next((name for name in candidates if name in names), None)
            for candidates in (
                [rows.field_name(self.text)] if self.text else TEXT_COLUMNS,
                [rows.field_name(self.label)] if self.label else LABEL_COLUMNS,
            )
        )
        return (text, label) if text and label else None

    def read(self, file: Path) -> rows.Rows:
        return rows.read_rows(file, lambda names: bool(self.among(names)), str(self))

    def __str__(self) -> str:
        return (
            f"the columns {self.text or 'text'} and {self.label or 'label'} (name others with "
            "--set data.text_column=NAME and --set data.label_column=NAME)"
        )


@dataclass(frozen=True)
class LabelledTexts:
    texts: list[str]
    labels: NDArray[np.int64]
    classes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, indices: Indices) -> "LabelledTexts":
        return LabelledTexts([self.texts[n] for n in indices], self.labels[indices], self.classes)

    @property
    def digest(self) -> str:
        total = hashlib.sha256(json.dumps(self.classes).encode() + self.labels.tobytes())
        for text in self.texts:
            total.update(text.encode() + b"\0")
        return total.hexdigest()


def read_labelled(
    files: Sequence[Path], columns: Columns, classes: Sequence[str] = ()
) -> LabelledTexts:
    """Labels are numbered as the `classes` are, or with none given, in their sorted order.

    Labels that differ only in case or spacing are one class, and so are 1 and 1.0.
    """
    texts, keys, first = [], [], dict[str, tuple[Path, int, str]]()  # Where each label first is.
    for file, line, text, label in _examples(files, columns):
        texts.append(text)
        keys.append(sys.intern(_key(label)))
        first.setdefault(keys[-1], (file, line, label))
        if len(first) > MAX_CLASSES:
            raise ZooError(f"{file} has over {MAX_CLASSES:,} labels. Check data.label_column.")
    if not texts:
        raise ZooError(f"{files[0]} has no rows with a text. It needs {columns}.")
    if not classes:
        classes = [first[key][2] for key in sorted(first, key=_place)]
        if lone := [first[key] for key, count in Counter(keys).items() if count == 1]:
            log.warning("%s, line %d: no other row has the label %r. Is it a class?", *lone[0])
    numbers = {_key(name): number for number, name in enumerate(classes)}
    if not any(map(str.isdecimal, classes)):  # A model may have words where a table has numbers.
        numbers |= {str(number): number for number in range(len(classes))}
    for file, line, label in (first[key] for key in first if key not in numbers):
        known = reprlib.repr(list(classes))
        raise rows.row_error(
            file, line, f"its label {label!r} is not among those trained on, {known}"
        )
    return LabelledTexts(texts, np.array([numbers[key] for key in keys], np.int64), tuple(classes))


def _examples(files: Sequence[Path], columns: Columns) -> Iterator[tuple[Path, int, str, str]]:
    for file in files:
        blank = []
        for line, row in columns.read(file):
            try:
                fields = rows.named_fields(row, "a row")
                if not (names := columns.among(fields)):
                    raise rows.RowError(f"it needs {columns}")
                text, label = (rows.cell_text(fields[n], f"its {n}").strip() for n in names)
            except rows.RowError as error:
                raise rows.row_error(file, line, error) from None
            if not text:
                blank.append(line)
            elif _NO_VALUE.fullmatch(label):
                raise rows.row_error(file, line, f"it has no {names[1]}")
            else:
                yield file, line, text, re.sub(r"^(-?\d+)[.,]0+$", r"\1", " ".join(label.split()))
        if blank:
            log.warning(
                "%s: rows left out, with no text: %d, from line %d.", file, len(blank), blank[0]
            )


def _key(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold()


def _place(key: str) -> tuple[bool, int, str]:
    """Numbers come first, by their value."""
    is_number = bool(re.fullmatch(r"-?\d{1,18}", key))
    return not is_number, int(key) if is_number else 0, key
