"""Reads texts, or pairs of texts, and their labels from CSV, TSV, JSONL and JSON files."""

import hashlib
import json
import logging
import re
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.data.former import CURRENT
from zoo.data.order import Indices
from zoo.data.text import rows
from zoo.data.text.classes import MAX_CLASSES, Label, find_classes, number_labels
from zoo.data.text.columns import LABEL_COLUMNS, OTHER_TEXTS, Columns
from zoo.data.text.fields import Ledger
from zoo.errors import ZooError
from zoo.models.labels import same_classes

# As spreadsheets and pandas write a value that is missing, or that could not be computed.
_NO_VALUE = re.compile(r"|#?n/a|nan|null|-?inf|#(div/0|value|ref|num|null)!|#name\?", re.IGNORECASE)
_LIST = re.compile(r"""\[(\s*(['"\d].*)?)\]""")  # As pandas writes one into a cell.
_HIDDEN = (None, "", -1, "-1")
_WEIGHTS = dict.fromkeys(
    ("weight", "weights", "sample_weight", "sample_weights", "loss_weight"),
    "weighs the row, and all rows count alike here. Remove that column",
)
_SECOND_TEXTS = dict.fromkeys(
    OTHER_TEXTS,
    "is a second text, which the first rows lack. Name the text with --set data.text_column=NAME, "
    "and any that goes with it with --set data.pair_column=NAME",
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelledTexts:
    texts: list[str]
    seconds: list[str]  # Of pairs: each row's second text. Otherwise empty.
    labels: NDArray[np.int64]
    classes: tuple[str, ...]
    taken: dict[str, str]  # Which columns were read as what, for people.

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, indices: Indices) -> "LabelledTexts":
        texts = [self.texts[n] for n in indices]
        seconds = [self.seconds[n] for n in indices] if self.seconds else []
        return replace(self, texts=texts, seconds=seconds, labels=self.labels[indices])

    def shown(self, index: int) -> str:
        return " | ".join(side[index] for side in (self.texts, self.seconds) if side)

    def numbered_as(self, classes: Sequence[str]) -> "LabelledTexts":
        """With the names and the order of a model that has the same classes."""
        numbers = np.array(same_classes(self.classes, classes), np.int64)
        return replace(self, labels=numbers[self.labels], classes=tuple(classes))

    @property
    def digest(self) -> str:
        total = hashlib.sha256(json.dumps(self.classes).encode() + self.labels.tobytes())
        for text in (*self.texts, *self.seconds):
            total.update(text.encode() + b"\0")
        return total.hexdigest()


def read_labelled(
    files: Sequence[Path], columns: Columns, classes: Sequence[str] = (), case: str = "auto"
) -> LabelledTexts:
    """Labels are numbered as the `classes` are, or with none given, in their sorted order.

    `case` is the setting data.label_case.
    """
    chosen = {file: columns.chosen(file) for file in files}
    used = [each for each in chosen.values() if each.text and each.label]
    if len({bool(each.pair) for each in used}) > 1:
        paired = next(file for file in files if chosen[file].pair)
        raise ZooError(f"{paired} has pairs of texts, and other files single texts. Give one kind.")
    ledger = Ledger(_WEIGHTS if columns.text else _WEIGHTS | _SECOND_TEXTS)
    texts, seconds, names, labels = [], [], [], dict[str, Label]()
    for file in files:
        for line, text, second, name in _examples(file, chosen[file], ledger):
            texts.append(text)
            seconds += [second] if chosen[file].pair else []
            names.append(sys.intern(name))
            labels.setdefault(name, Label(file, line)).count += 1
            if len(labels) > MAX_CLASSES:
                raise ZooError(f"{file} has over {MAX_CLASSES:,} labels. Check data.label_column.")
    if not texts:
        raise ZooError(f"{files[0]} has no rows with a text. It needs {columns}.")
    classes = tuple(classes or find_classes(labels, case))
    numbers = number_labels(labels, classes)
    taken = {
        f"{role}_column": ", ".join(dict.fromkeys(getattr(each, role) for each in used))
        for role in ("text", "pair", "label")
    }
    taken = {
        key: text for key, text in (taken | {"unused_columns": ledger.unknown}).items() if text
    }
    numbered = np.array([numbers[name] for name in names], np.int64)
    return LabelledTexts(texts, seconds, numbered, classes, taken)


def lacks_labels(file: Path, columns: Columns) -> bool:
    """A contest's test rows come with no label column, or with -1 or nothing in each row's."""
    wanted = [rows.field_name(columns.label)] if columns.label else LABEL_COLUMNS
    return all(
        isinstance(row, dict)
        and all(row[key] in _HIDDEN for key in row if rows.field_name(key) in wanted)
        for _, row in replace(columns, labelled=False).read(file)
    )


def _examples(file: Path, columns: Columns, ledger: Ledger) -> Iterator[tuple[int, str, str, str]]:
    """Each row's line, text, second text and label."""
    blank = []
    for line, row in columns.read(file):
        try:
            fields = rows.named_fields(row, "a row")
            if columns.rules == CURRENT:
                ledger.enter(fields, columns.names)
            text, second = row_texts(fields, columns)
            if text or second:
                yield line, text, second, _label(fields[columns.label], columns)
            else:
                blank.append(line)
        except rows.RowError as error:
            raise rows.row_error(file, line, error) from None
    if blank:
        log.warning(
            "%s: rows left out, with no text: %d, from line %d.", file, len(blank), blank[0]
        )


def row_texts(fields: dict[str, Any], columns: Columns) -> tuple[str, str]:
    """The text and any second one, by columns that have been chosen."""
    if not all(name in fields for name in columns.names):
        raise rows.RowError(f"it needs {columns}")
    text, second = (
        rows.cell_text(fields[name], f"its {name}") if name and fields[name] is not None else ""
        for name in (columns.text, columns.pair)
    )
    return text.strip(), second.strip()


def _label(value: Any, columns: Columns) -> str:
    """Spacing does not count, and 1.0 is 1."""
    column, is_spelt_list = columns.label, isinstance(value, str) and _LIST.fullmatch(value.strip())
    if isinstance(value, list) or (is_spelt_list and columns.rules == CURRENT):
        raise rows.RowError(f"its {column} must be text, not a list: a row has one class")
    label = " ".join(rows.cell_text("" if value is None else value, f"its {column}").split())
    if _NO_VALUE.fullmatch(label):
        raise rows.RowError(f"it has no {column}")
    return re.sub(r"^(-?\d+)(\.0+|,00?)$", r"\1", unicodedata.normalize("NFC", label))
