"""Tells from the data what BERT is to learn."""

import re
from collections.abc import Sequence
from pathlib import Path

from zoo.data.text import rows
from zoo.data.text.columns import Columns
from zoo.data.text.fields import is_harmless
from zoo.data.text.files import find_files, holds_rows, refuse_class_folders
from zoo.data.text.questions import holds_questions
from zoo.errors import ZooError
from zoo.files.text import first_line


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
        refuse_class_folders(files)
        return "masked_text"
    if rows.is_json(file):
        row = next(rows.json_rows(file), (0, None))[1]
        names = list(row) if isinstance(row, dict) else []
    else:
        names = re.split(r'"?[,;\t|]"?', first_line(file).strip('"'))
    named = [name for name in map(rows.field_name, names) if not is_harmless(name)]
    return "masked_text" if named == ["text"] else "labelled_text"


def _is_labelled(file: Path, columns: Columns) -> bool:
    """Excel saves a table as Unicode text with the ending .txt."""
    try:
        return bool(columns.among(rows.named_fields(next(columns.read(file))[1], "a row")))
    except (ZooError, rows.RowError, StopIteration):
        return False
