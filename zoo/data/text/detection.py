"""Tells from the data what BERT is to learn."""

import re
from collections.abc import Sequence
from pathlib import Path

from zoo.data.layout import some, splits_among
from zoo.data.text import rows
from zoo.data.text.columns import Columns
from zoo.data.text.fields import is_harmless
from zoo.data.text.files import find_files, holds_rows
from zoo.data.text.questions import holds_questions
from zoo.errors import ZooError
from zoo.files.text import first_line, read_head

_CLASS_NAMES = {"pos", "neg", "positive", "negative", "spam", "ham"}
_LINES_SEEN = 200
# A label at the end of a line, at its start, and as fastText marks it.
_LINE_LABELS = (r".*[\t;]([\w-]{1,20})\s*", r"([\w-]{1,20})\t.*", r"__label__(\S+) .*")


def detect_kind(path: str, patterns: Sequence[str], text: str, label: str) -> str:
    """The data's name: "questions", "labelled_text" or "masked_text".

    Rows with more than a text and its id or source count as labelled, so that a label column of an
    unusual name is an error, and is not passed over.
    """
    if text or label:
        return "labelled_text"
    if not path:
        return "masked_text"
    files = find_files(Path(path), patterns)
    file = next(filter(holds_rows, files), files[0])
    if holds_questions(file):
        return "questions"
    if not holds_rows(file):
        if _is_labelled(file, Columns()):
            return "labelled_text"
        _refuse_other_labels(files)
        return "masked_text"
    if rows.is_json(file):
        row = next(rows.json_rows(file), (0, None))[1]
        names = list(row) if isinstance(row, dict) else []
    else:
        names = re.split(r'"?[,;\t|]"?', first_line(file).strip('"'))
    named = [name for name in map(rows.field_name, names) if not is_harmless(name)]
    return "masked_text" if named == ["text"] else "labelled_text"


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


def _is_labelled(file: Path, columns: Columns) -> bool:
    """Excel saves a table as Unicode text with the ending .txt."""
    try:
        return bool(columns.among(rows.named_fields(next(columns.read(file))[1], "a row")))
    except (ZooError, rows.RowError, StopIteration):
        return False
