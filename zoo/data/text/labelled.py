"""Reads texts, or pairs of texts, each with a class, several classes, or numbers."""

import hashlib
import json
import logging
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from zoo.base.errors import ZooError
from zoo.data.former import CURRENT
from zoo.data.order import Indices
from zoo.data.sources import DataFile
from zoo.data.spool import Spool
from zoo.data.text import cells, rows
from zoo.data.text.classes import Labels
from zoo.data.text.columns import LABEL_COLUMNS, OTHER_TEXTS, Columns
from zoo.data.text.fields import Ledger, is_blank
from zoo.models.labels import same_classes

_HIDDEN = (None, "", -1, "-1")
_WEIGHTS = dict.fromkeys(
    ("weight", "weights", "sample_weight", "sample_weights", "loss_weight"),
    "weighs the row, and all rows count alike here. Remove that column",
)
_SECOND_TEXTS = dict.fromkeys(
    OTHER_TEXTS,
    "is a second text, which the first rows lack. Name the text with --column text=NAME, "
    "and any that goes with it with --column text_pair=NAME",
)
TICKS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}

Files = Sequence[DataFile | Path]
Fields = dict[str, Any]
Value = TypeVar("Value")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelledTexts:
    texts: Spool[str]
    seconds: Spool[str]  # Of pairs: each row's second text. Otherwise empty.
    sources: NDArray[np.int16]  # The number of the --data that each row is from.
    taken: dict[str, str]  # Which columns were read as what, for people.
    labels: NDArray[Any]  # A class's number [row]; or ticks or amounts [row, class].
    classes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.texts)

    def take(self, indices: Indices) -> Self:
        return replace(
            self,
            texts=self.texts.take(indices),
            seconds=self.seconds.take(indices) if self.seconds else self.seconds,
            sources=self.sources[indices],
            labels=self.labels[indices],
        )

    def shown(self, index: int) -> str:
        return " | ".join(side[index] for side in (self.texts, self.seconds) if side)

    def numbered_as(self, classes: Sequence[str]) -> Self:
        """With the names and the order of a model that has the same classes. Amounts go by their
        order alone if their names are others."""
        numbers = np.array(same_classes(self.classes, classes) or range(len(classes)), np.int64)
        labels = (
            numbers[self.labels] if self.labels.ndim == 1 else self.labels[:, numbers.argsort()]
        )
        return replace(self, labels=labels, classes=tuple(classes))

    @property
    def strata(self) -> NDArray[Any]:
        """The groups of which a share each is held out."""
        return self.labels if self.labels.ndim == 1 else np.zeros(len(self))

    @property
    def digest(self) -> str:
        total = hashlib.sha256(json.dumps(self.classes).encode() + self.labels.tobytes())
        for text in chain(self.texts, self.seconds):
            total.update(text.encode() + b"\0")
        return total.hexdigest()


def read_labelled(
    files: Files, columns: Columns, classes: Sequence[str] = (), case: str = "auto"
) -> LabelledTexts:
    """One class to a row. Labels are numbered as the `classes` are; or with none given, as the
    files declare them, or in their sorted order. `case` is the setting data.label_case."""

    def label_of(fields: Fields, column: str) -> str:
        value = fields[column]
        if isinstance(value, list) or (cells.is_list(value) and columns.rules == CURRENT):
            raise rows.RowError(
                f"its {column} must be text, not a list: a row has one class. For several, add "
                "--set task.name=multilabel_text"
            )
        return cells.label(value, column)

    table, labels = _Table(files, columns), Labels()
    codes = array("q", (labels.enter(name, *place) for name, place in table.read(label_of)))
    classes, numbers = labels.numbered(classes or table.declared_classes(), case)
    return table.with_labels(numbers[np.asarray(codes)], classes)


def read_multilabel(
    files: Files, columns: Columns, ticked: Sequence[str], classes: Sequence[str], case: str
) -> LabelledTexts:
    """Any classes to a row: in one cell, or as a 0 or a 1 in each of the `ticked` columns."""

    def labels_of(fields: Fields, column: str) -> tuple[str, ...]:
        if ticked:
            return tuple(name for name in ticked if _is_ticked(fields[rows.field_name(name)], name))
        return tuple(cells.label(each, column) for each in several(fields[column], column))

    table, mixtures, codes = (
        _Table(files, columns, ticked),
        dict[tuple[str, ...], int](),
        array("q"),
    )
    places = []
    for names, place in table.read(labels_of):
        places += [] if names in mixtures else [place]
        codes.append(mixtures.setdefault(names, len(mixtures)))
    found, declared = list(mixtures), tuple(ticked) or table.declared_classes()
    if not ticked and are_ticks(found):
        declared = tuple(map(str, range(len(found[0]))))
        found = [tuple(str(n) for n, tick in enumerate(each) if tick == "1") for each in found]
    labels, counts = Labels(), np.bincount(codes).tolist()
    entered = [
        [labels.enter(name, *place, count) for name in names]
        for names, place, count in zip(found, places, counts, strict=True)
    ]
    classes, numbers = labels.numbered(classes or declared, case)
    ticks = np.zeros((len(found), len(classes)), bool)
    for row, own in zip(ticks, entered, strict=True):
        row[numbers[own]] = True
    return table.with_labels(ticks[np.asarray(codes)], classes)


def read_scored(files: Files, columns: Columns, several_columns: Sequence[str]) -> LabelledTexts:
    """A number to a row; or several, in a list or in the `several_columns`."""
    amounts, widths = array("f"), list[int]()

    def amounts_of(fields: Fields, column: str) -> list[float]:
        names = list(map(rows.field_name, several_columns)) or [column]
        if not several_columns and cells.is_list(fields[column]):
            found = [cells.number(each, column) for each in cells.items(fields[column], column)]
        else:
            found = [cells.number(fields[name], name) for name in names]
        widths[:] = widths or [len(found) or 1]
        if len(found) != widths[0]:
            raise rows.RowError(f"its {column} has {len(found)} numbers, and not {widths[0]}")
        return found

    table = _Table(files, columns, several_columns)
    for found, _ in table.read(amounts_of):
        amounts.extend(found)
    name, numbers = table.used[0].label, range(widths[0])
    names = tuple(several_columns) or tuple(f"{name}_{n}" if numbers[1:] else name for n in numbers)
    return table.with_labels(np.asarray(amounts).reshape(-1, widths[0]), names)


def several(value: Any, column: str) -> list[Any]:
    """The labels of a list, or those between the strongest separator that a text has."""
    if cells.is_list(value):
        return cells.items(value, column)
    if is_blank(value):
        return []
    text = rows.cell_text(value, f"its {column}").strip()
    if re.fullmatch(r"\d+( \d+)+", text):
        return text.split()
    separator = next((each for each in "|;," if each in text), "|")
    return [part for part in text.split(separator) if part.strip()]


def are_ticks(mixtures: Sequence[Sequence[str]]) -> bool:
    """Whether these lists have a 0 or a 1 for each class, and not the numbers of some."""
    is_binary = set(chain.from_iterable(mixtures)) <= {"0", "1"}
    return is_binary and len(set(map(len, mixtures))) == 1 and len(mixtures[0]) > 1


def _is_ticked(value: Any, column: str) -> bool:
    if (text := cells.label(value, column)).lower() not in TICKS:
        raise rows.RowError(f"its {column} must be 0 or 1, not {text[:40]!r}")
    return TICKS[text.lower()]


class _Table:
    """Keeps the texts of the files' rows, while their labels are read."""

    def __init__(self, files: Files, columns: Columns, label_columns: Sequence[str] = ()) -> None:
        self._more = list(map(rows.field_name, label_columns))
        self._columns = columns = replace(columns, label=next(iter(label_columns), columns.label))
        self._chosen = {file: columns.chosen(file) for file in map(DataFile.of, files)}
        self.used = [each for each in self._chosen.values() if each.text and each.label]
        if len({bool(each.pair) for each in self.used}) > 1:
            paired = next(file for file, each in self._chosen.items() if each.pair)
            raise ZooError(
                f"{paired} has pairs of texts, and other files single texts. Give one kind."
            )
        is_named = columns.text or all("text" in file.mapping.made for file in self._chosen)
        self._ledger = Ledger(_WEIGHTS if is_named else _WEIGHTS | _SECOND_TEXTS)
        self._texts, self._seconds, self._sources = Spool.of_texts(), Spool.of_texts(), array("h")

    def read(
        self, value_of: Callable[[Fields, str], Value]
    ) -> Iterator[tuple[Value, tuple[DataFile, int]]]:
        """What `value_of` makes of each row and its label's column, with the file and the line."""
        for file, columns in self._chosen.items():
            blank = []
            for line, row in columns.read(file):
                try:
                    if (fields := self._enter(row, file, columns)) is None:
                        blank.append(line)
                        continue
                    value = value_of(fields, columns.label)
                except rows.RowError as error:
                    raise rows.row_error(file, line, error) from None
                yield value, (file, line)
            if blank:
                message = "%s: rows left out, with no text: %d, from line %d."
                log.warning(message, file, len(blank), blank[0])
        if not self._texts:
            first = next(iter(self._chosen))
            raise ZooError(f"{first} has no rows with a text. It needs {self._columns}.")

    def declared_classes(self) -> tuple[str, ...]:
        return declared_classes(file.classes(each.label) for file, each in self._chosen.items())

    def with_labels(self, labels: NDArray[Any], classes: Sequence[str]) -> LabelledTexts:
        taken = {
            f"{role}_column": ", ".join(dict.fromkeys(getattr(each, role) for each in self.used))
            for role in ("text", "pair", "label")
        }
        taken["label_column"] = ", ".join(self._more) or taken["label_column"]
        taken["unused_columns"] = self._ledger.unknown
        texts = self._texts, self._seconds, np.asarray(self._sources)
        return LabelledTexts(*texts, {k: v for k, v in taken.items() if v}, labels, tuple(classes))

    def _enter(self, row: Any, file: DataFile, columns: Columns) -> Fields | None:
        """None for a row with no text."""
        fields = rows.named_fields(row, "a row")
        if missing := [name for name in self._more if name not in fields]:
            raise rows.RowError(f"it has no {missing[0]}, which data.label_columns names")
        if columns.rules == CURRENT:
            self._ledger.enter(fields, (*columns.names, *self._more))
        text, second = row_texts(fields, columns)
        if not (text or second):
            return None
        self._texts.extend([text])
        self._seconds.extend([second] if columns.pair else [])
        self._sources.append(file.source)
        return fields


def declared_classes(of_each_file: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """The classes that the files' schemas list, if they all list the same."""
    lists = set(of_each_file)
    return lists.pop() if len(lists) == 1 else ()


def lacks_labels(file: DataFile | Path, columns: Columns) -> bool:
    """A contest's test rows come with no label column, or with -1 or nothing in each row's."""
    columns = columns.mapped(file)
    wanted = [rows.field_name(columns.label)] if columns.label else LABEL_COLUMNS
    return all(
        isinstance(row, dict)
        and all(row[key] in _HIDDEN for key in row if rows.field_name(key) in wanted)
        for _, row in replace(columns, labelled=False).read(file)
    )


def row_texts(fields: Fields, columns: Columns) -> tuple[str, str]:
    """The text and any second one, by columns that have been chosen."""
    if not all(name in fields for name in columns.names):
        raise rows.RowError(f"it needs {columns}")
    text, second = (
        rows.cell_text(fields[name], f"its {name}") if name and fields[name] is not None else ""
        for name in (columns.text, columns.pair)
    )
    return text.strip(), second.strip()
