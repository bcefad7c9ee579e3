"""Tells from the data what an encoder is to learn."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from zoo.base.errors import ZooError
from zoo.data.layout import some, splits_among
from zoo.data.sources import DataFile
from zoo.data.text import cells, rows
from zoo.data.text.classes import DECIMAL, lists_several, seldom_repeat
from zoo.data.text.columns import LABEL_COLUMNS, Columns
from zoo.data.text.fields import is_blank, is_harmless
from zoo.data.text.files import holds_rows
from zoo.data.text.labelled import TICKS
from zoo.data.text.questions import holds_questions
from zoo.data.text.tagged import holds_tags
from zoo.files.text import first_line, read_head

_CLASS_NAMES = {"pos", "neg", "positive", "negative", "spam", "ham"}
_LINES_SEEN = 200
_ROWS_SEEN = 5000
_SCORE_COLUMNS = ("score", "similarity", "similarity_score", "relatedness_score")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
# A label at the end of a line, at its start, and as fastText marks it.
_LINE_LABELS = (r".*[\t;]([\w-]{1,20})\s*", r"([\w-]{1,20})\t.*", r"__label__(\S+) .*")


def detect_kind(files: Sequence[DataFile], columns: Columns, several: Sequence[str] = ()) -> str:
    """The task's name: "questions", "masked_text", or one of `label_kind`'s.

    Rows with more than a text and its id or source count as labelled, so that a label column of an
    unusual name is an error, and is not passed over.
    """
    if not files:
        return "labelled_text" if columns.text or columns.label else "masked_text"
    file = next((each for each in files if holds_rows(each.path)), files[0])
    if columns.text or columns.label or holds_tags(file, "", ""):
        return label_kind(file, columns, several)
    if holds_questions(file):
        return "questions"
    if not holds_rows(file.path):
        if _is_labelled(file, Columns()):
            return label_kind(file, columns)
        _refuse_other_labels([each.path for each in files])
        return "masked_text"
    named = [name for name in _names(file) if not is_harmless(name)]
    return "masked_text" if named == ["text"] else label_kind(file, columns)


def label_kind(file: DataFile, columns: Columns, several: Sequence[str] = ()) -> str:
    """By the first rows: "labelled_text", "multilabel_text", "scored_text" or "tagged_text".

    `several` are the columns of the labels, if there is one for each. Whatever is wrong with the
    rows is left for the task's reader to say.
    """
    if holds_tags(file, columns.text, columns.label):
        return "tagged_text"
    try:
        named = with_score_column(columns, file)
        wanted = list(map(rows.field_name, several)) or [named.chosen(file).label]
        first = (rows.named_fields(row, "a row") for _, row in islice(named.read(file), _ROWS_SEEN))
        found = [cell for row in first for name in wanted if not is_blank(cell := row.get(name))]
        has_lists = any(map(cells.is_list, found))
        items = [cells.items(each, "") if cells.is_list(each) else [each] for each in found]
        labels = Counter(cells.label(item, "") for each in items for item in each)
    except (ZooError, rows.RowError):
        return "multilabel_text" if several else "labelled_text"
    if several:
        return "multilabel_text" if set(map(str.lower, labels)) <= TICKS.keys() else "scored_text"
    are_amounts = named != columns or (seldom_repeat(labels, len(found)) and not has_lists)
    decimals = sum(
        n for each, n in labels.items() if _NUMBER.fullmatch(each) and DECIMAL.fullmatch(each)
    )
    are_numbers = all(map(_NUMBER.fullmatch, labels))
    if (are_numbers and (are_amounts or decimals)) or 2 * decimals > labels.total():
        return "scored_text"
    # A comma between digits may be a decimal's, so the reader asks.
    is_mixed = any(lists_several(each, labels) and not DECIMAL.fullmatch(each) for each in labels)
    return "multilabel_text" if has_lists or is_mixed else "labelled_text"


def with_score_column(columns: Columns, file: DataFile) -> Columns:
    """A table with no column of a label's name may have one of a score's."""
    if columns.label or not holds_rows(file.path):
        return columns
    names = _names(file)
    scores = [name for name in _SCORE_COLUMNS if name in names]
    if len(scores) != 1 or not set(names).isdisjoint(LABEL_COLUMNS):
        return columns
    return replace(columns, label=scores[0])


def _names(file: DataFile) -> list[str]:
    """Of the first row's fields."""
    is_columnar = rows.is_columnar(file.path)
    if file.mapping.read or is_columnar or rows.is_json(file.path):
        # The header of a CSV is known by the columns that the mapping reads.
        row = next(file.rows(lambda names: is_columnar, "columns"), (0, None))[1]
        return list(map(rows.field_name, row)) if isinstance(row, dict) else []
    names = map(rows.field_name, re.split(r'"?[,;\t|]"?', first_line(file.path).strip('"')))
    return [name for name in names if name not in file.mapping.ignored]


def _refuse_other_labels(files: Sequence[Path]) -> None:
    """Plain texts may be labelled by their folders, or by a word on each line."""
    folders = {file.parent for file in files}
    names = {folder.name.lower() for folder in folders}
    are_in_splits = splits_among(folder.parent.name for folder in folders)
    if len(names) > 1 and (are_in_splits or names & _CLASS_NAMES):
        found = f"the folders {some(sorted(names))} may be the classes of their texts"
    elif labels := _line_labels(files[0]):
        found = f"each line of {files[0]} may have a label, such as {some(labels)}"
    else:
        return
    raise ZooError(
        f"{found}. Labels are read only from a table with a header, such as text,label. Give "
        "that; or to pretrain on the text as it is, add --set task.name=masked_text."
    )


def _line_labels(file: Path) -> list[str]:
    lines = [line for line in read_head(file).splitlines()[:-1][:_LINES_SEEN] if line.strip()]
    for pattern in _LINE_LABELS:
        found = [match[1] for line in lines if (match := re.fullmatch(pattern, line))]
        if len(found) == len(lines) and 1 < len(set(found)) <= len(lines) / 3:
            return sorted(set(found))
    return []


def _is_labelled(file: DataFile, columns: Columns) -> bool:
    """Excel saves a table as Unicode text with the ending .txt."""
    try:
        return bool(columns.among(rows.named_fields(next(columns.read(file))[1], "a row")))
    except (ZooError, rows.RowError, StopIteration):
        return False
