"""Tells which of a table's columns hold its text, or its pair of texts, and which its labels."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from zoo.base.errors import ZooError
from zoo.data.former import CURRENT, FORMER
from zoo.data.sources import DataFile
from zoo.data.text import rows
from zoo.data.text.fields import is_blank, is_harmless, listed

SAMPLE_ROWS = 200
PROSE_WORDS = 4  # A column of any name is a text if its cells have so many on average.

TEXT_COLUMNS = ("text", "sentence", "review", "comment", "message", "tweet", "content", "body")
LABEL_COLUMNS = ("label", "labels", "class", "category", "sentiment", "intent", "topic", "target")
PAIRS = (
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("claim", "evidence"),
    ("text", "text_pair"),
    ("#1 string", "#2 string"),
    *(
        (stem + first, stem + second)
        for stem in ("sentence", "text", "question")
        for first, second in (("1", "2"), ("_1", "_2"), ("_a", "_b"))
    ),
)
# These are never taken unasked, but beside a column of a usual name they leave the choice open.
OTHER_TEXTS = (
    *("title", "headline", "subject", "summary", "description", "context", "query", "aspect"),
    *("prompt", "response", "answer", "reply", "entity"),
    *(name for pair in PAIRS for name in pair),
)
_OTHER_LABELS = ("emotion", "polarity", "stance", "rating", "stars", "gold_label", "y")
# The labels' names, NLI's parses of a text, and where, when and by whom it was written.
_NOT_PROSE = re.compile(r"label.*|.*(parse|location|place|address|zone|created|name)")


@dataclass(frozen=True)
class Columns:
    """Those that the user has named. For one left empty, the usual names are tried."""

    text: str = ""
    label: str = ""
    pair: str = ""  # The second text.
    labelled: bool = True  # Whether there must be labels. To predict, there need be none.
    rules: int = CURRENT  # By the former ones, the first usual name wins, and there are no pairs.

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.text, self.pair, self.label)))

    def among(self, names: Collection[str]) -> bool:
        """Whether a header, or a row, has such columns."""
        text, label, pair = map(rows.field_name, (self.text, self.label, self.pair))
        has_text = text in names if text else bool(_found(TEXT_COLUMNS, names) or _pairs(names))
        has_label = label in names if label else bool(_found(LABEL_COLUMNS, names))
        return has_text and (has_label or not self.labelled) and (not pair or pair in names)

    def read(self, file: DataFile | Path) -> rows.Rows:
        return DataFile.of(file).rows(self.among, str(self))

    def mapped(self, file: DataFile | Path) -> "Columns":
        """What --column or --template has made comes before any other name."""
        made = DataFile.of(file).mapping.made
        return replace(
            self,
            text="text" if "text" in made else self.text,
            label="label" if "label" in made and self.labelled else self.label,
            pair="text_pair" if "text_pair" in made else self.pair,
        )

    def chosen(self, file: DataFile | Path) -> "Columns":
        """With those filled in that the file's first rows leave no doubt about."""
        if (mapped := self.mapped(file)) != self:
            return mapped.chosen(file)
        cells: dict[str, list[Any]] = {}
        for line, row in islice(self.read(file), SAMPLE_ROWS):
            try:
                fields = rows.named_fields(row, "a row")
                if not cells and not self.among(fields):
                    raise rows.ColumnError(f"it has {listed(fields)}, but needs {self}")
            except rows.RowError as error:
                raise rows.row_error(file, line, error) from None
            for name, value in fields.items():
                cells.setdefault(name, []).extend([] if is_blank(value) else [value])
        if not cells:
            return self
        label = self._label(file, cells) if self.labelled else ""
        text, pair = self._texts(file, cells | {label: []})
        return replace(self, text=text, label=label, pair=pair)

    def _label(self, file: DataFile | Path, cells: Mapping[str, list[Any]]) -> str:
        """A column named label is the label, whatever else there is."""
        if self.label:
            return rows.field_name(self.label)
        if self.rules == FORMER:
            return _found(LABEL_COLUMNS, cells)[0]
        filled = [name for name in cells if cells[name] and name != rows.field_name(self.text)]
        usual = _found(LABEL_COLUMNS, filled) or _found(LABEL_COLUMNS, cells)
        rivals = _found(("label", "labels"), usual) or [*usual, *_found(_OTHER_LABELS, filled)]
        if len(rivals) > 1:
            raise ZooError(
                f"{file} has several columns that may be the labels: {listed(rivals)}. "
                "Name one with --column label=NAME."
            )
        return rivals[0]

    def _texts(self, file: DataFile | Path, cells: Mapping[str, list[Any]]) -> tuple[str, str]:
        pair = rows.field_name(self.pair)
        if self.text:
            return rows.field_name(self.text), pair
        if self.rules == FORMER and (usual := _found(TEXT_COLUMNS, cells)):
            return usual[0], pair
        filled = [name for name in cells if cells[name] and name != pair]
        usual = _found(TEXT_COLUMNS, filled)
        pairs = [] if pair else _pairs(filled)
        taken = pairs[0] if pairs else usual[:1]
        if not taken:  # The first rows have no text.
            return (*_pairs(cells), *((name, pair) for name in _found(TEXT_COLUMNS, cells)))[0]
        others = [name for name in filled if name not in taken and _is_text(name, cells[name])]
        if others:
            raise ZooError(
                f"{file} has several columns that may be the text: {listed([*taken, *others])}. "
                "Name one with --column text=NAME, and any second text that goes with "
                "it with --column text_pair=NAME."
            )
        return taken[0], taken[1] if pairs else pair

    def __str__(self) -> str:
        texts = f"{self.text or 'text'}, {self.pair}" if self.pair else self.text or "text"
        flags = "--column text=NAME" + ", --column text_pair=NAME" * bool(self.pair)
        if not self.labelled:
            return f"the columns {texts} (name another with {flags})"
        return (
            f"the columns {texts} and {self.label or 'label'} (name others with "
            f"{flags} and --column label=NAME)"
        )


def _found(wanted: Sequence[str], names: Collection[str]) -> list[str]:
    return [name for name in wanted if name in names]


def _pairs(names: Collection[str]) -> list[tuple[str, str]]:
    return [pair for pair in PAIRS if pair[0] in names and pair[1] in names]


def _is_text(name: str, values: Sequence[Any]) -> bool:
    """By its name or its prose."""
    if name in TEXT_COLUMNS or name in OTHER_TEXTS:
        return True
    texts = [value for value in values if isinstance(value, str)]
    if is_harmless(name) or _NOT_PROSE.fullmatch(name) or not texts:
        return False
    return sum(len(text.split()) for text in texts) >= PROSE_WORDS * len(texts)
