"""Reads questions whose answers are parts of a passage, in SQuAD's format."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from zoo.data.text import rows
from zoo.data.text.fields import Ledger
from zoo.errors import ZooError
from zoo.files.text import read_blocks, read_text

MAX_NESTED_BYTES = 1 << 29  # Such a file is read whole. One of rows may be of any size.
_FIELDS = ("question", "context", "answers", "is_impossible", "plausible_answers", "title")


@dataclass(frozen=True)
class Question:
    text: str
    passage: str
    answers: tuple[str, ...] = ()  # Each is right. The first is trained on. There may be none.
    start: int = 0  # of the first, in the passage's characters


def holds_questions(path: Path) -> bool:
    """By the keys near the file's start."""
    head = next(read_blocks(path), "")
    keys = set(re.findall(r'(?<!\\)"(paragraphs|qas|context|answers)"\s*:', head))
    return bool(keys & {"paragraphs", "qas"}) or keys == {"context", "answers"}


def read_questions(files: Sequence[Path], ledger: Ledger | None = None) -> list[Question]:
    """From SQuAD's nested JSON, or from rows as the datasets library writes them."""
    questions, ledger = [], ledger or Ledger({})
    for file in files:
        for place, passage, entry in _entries(file):
            try:
                questions.append(_question(passage, entry))
                ledger.enter(entry, _FIELDS)
            except rows.RowError as error:
                raise ZooError(f"{file}, {place}: {error}. Mend or remove it.") from None
    if not any(question.answers for question in questions):
        raise ZooError(f"{files[0]} has no question with an answer.")
    return questions


def digest(questions: Sequence[Question]) -> str:
    total = hashlib.sha256()
    for question in questions:
        total.update(json.dumps(astuple(question)).encode())
    return total.hexdigest()


def _entries(file: Path) -> Iterator[tuple[str, Any, Any]]:
    """Each question's place, its passage and its object."""
    if '"paragraphs"' not in (head := next(read_blocks(file), "")) and '"qas"' not in head:
        for line, row in rows.json_rows(file):
            yield f"line {line}", row.get("context") if isinstance(row, dict) else None, row
        return
    text = read_text(file, MAX_NESTED_BYTES)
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
        yield f"question {number}{name}", passage, entry


def _question(passage: Any, entry: Any) -> Question:
    try:
        text, answers = entry["question"], entry["answers"]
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
