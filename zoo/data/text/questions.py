"""Reads questions whose answers are parts of a passage, in SQuAD's format."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

from zoo.base.errors import ZooError
from zoo.data.sources import DataFile
from zoo.data.spool import Spool
from zoo.data.text import rows
from zoo.data.text.fields import Ledger
from zoo.files.text import read_blocks, read_text

MAX_NESTED_BYTES = 1 << 29  # Such a file is read whole. One of rows may be of any size.
_FIELDS = ("question", "context", "answers", "is_impossible", "plausible_answers", "title")
_NESTED = {"paragraphs", "qas"}


@dataclass(frozen=True)
class Question:
    text: str
    passage: str
    answers: tuple[str, ...] = ()  # Each is right. The first is trained on. There may be none.
    start: int = 0  # of the first, in the passage's characters
    source: int = field(default=0, compare=False)  # The number of its --data.


def holds_questions(file: DataFile | Path) -> bool:
    """By its columns, or by the keys near its start."""
    file = DataFile.of(file)
    keys = _first_keys(file.path) | {*rows.first_names(file.path), *file.mapping.made}
    return bool(keys & _NESTED) or {"context", "answers"} <= keys


def _first_keys(path: Path) -> set[str]:
    head = "" if rows.is_columnar(path) else next(read_blocks(path), "")
    return set(re.findall(r'(?<!\\)"(paragraphs|qas|context|answers)"\s*:', head))


def read_questions(
    files: Sequence[DataFile | Path], ledger: Ledger | None = None
) -> Spool[Question]:
    """From SQuAD's nested JSON, or from rows as the datasets library writes them."""
    questions, ledger = Spool.of_objects(), ledger or Ledger({})
    for file in map(DataFile.of, files):
        for place, passage, entry in _entries(file):
            try:
                questions.extend([replace(_question(passage, entry), source=file.source)])
                ledger.enter(entry, _FIELDS)
            except rows.RowError as error:
                raise ZooError(f"{place}: {error}. Mend or remove it.") from None
    if not any(question.answers for question in questions):
        raise ZooError(f"{files[0]} has no question with an answer.")
    return questions


def digest(questions: Sequence[Question]) -> str:
    total = hashlib.sha256()
    for question in questions:
        total.update(json.dumps(astuple(question)[:-1]).encode())
    return total.hexdigest()


def _entries(file: DataFile) -> Iterator[tuple[str, Any, Any]]:
    """Each question's place, its passage and its object."""
    if not _first_keys(file.path) & _NESTED:
        unit = file.place(0).removesuffix("0")
        wanted = "the columns question, context and answers"
        for line, row in file.rows({"question", "context", "answers"}.issubset, wanted):
            yield f"{unit}{line}", row.get("context") if isinstance(row, dict) else None, row
        return
    if file.mapping.read:
        raise ZooError(f"{file} is nested as SQuAD is, and has no columns for --column to name.")
    text = read_text(file.path, MAX_NESTED_BYTES)
    try:
        whole = json.loads(text, strict=False)
        articles = whole["data"] if isinstance(whole, dict) else whole
        paragraphs = [each for article in articles for each in article.get("paragraphs", [article])]
        entries = [(each["context"], entry) for each in paragraphs for entry in each["qas"]]
    except json.JSONDecodeError as error:
        raise ZooError(f"{file}, line {error.lineno}: not JSON ({error.msg}). Mend it.") from error
    except (KeyError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise ZooError(
            f"{file} is not in SQuAD's format: a list named data, of articles with paragraphs, "
            "each with a context and qas."
        ) from error
    for number, (passage, entry) in enumerate(entries, 1):
        name = f" (id {entry['id']!r})" if isinstance(entry, dict) and "id" in entry else ""
        yield f"{file}, question {number}{name}", passage, entry


def _question(passage: Any, entry: Any) -> Question:
    try:
        text, answers = entry["question"], rows.parse_cell(entry["answers"])
        if isinstance(answers, dict):
            texts, starts = answers["text"], answers.get("answer_start")
        else:
            texts = [each["text"] for each in answers]
            starts = [each.get("answer_start") for each in answers]
        texts = [texts] if isinstance(texts, str) else list(texts)
    except (KeyError, TypeError, AttributeError):
        raise rows.RowError("it needs a question, and answers with a text") from None
    text, passage = rows.cell_text(text, "its question"), rows.cell_text(passage, "its context")
    texts = [answer for each in texts if (answer := rows.cell_text(each, "its answer").strip())]
    if not texts or entry.get("is_impossible") is True:
        return Question(text, passage)
    # Editing a passage shifts its answers, so the nearest place is taken.
    given = str(starts[0] if isinstance(starts, list) and starts else starts)
    answer, hint = texts[0], int(found[0]) if (found := re.match("[0-9]{1,9}", given)) else 0
    around = passage.rfind(answer, 0, hint + len(answer)), passage.find(answer, hint)
    if not (places := [place for place in around if place >= 0]):
        raise rows.RowError(f"its answer {answer[:80]!r} is not in its context")
    return Question(text, passage, tuple(texts), min(places, key=lambda at: abs(at - hint)))
