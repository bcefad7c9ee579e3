"""Questions whose answers are parts of a passage, in SQuAD's format, and SQuAD's two scores."""

import hashlib
import json
import logging
import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.data.text import rows
from zoo.data.text.padding import Row
from zoo.errors import ZooError
from zoo.files.text import read_blocks
from zoo.tokenizer.pairs import PairTokenizer

MAX_FILE_CHARACTERS = 1 << 29
MAX_QUESTION_TOKENS = 64
MAX_ANSWER_TOKENS = 30
OVERLAP = 128  # Tokens that a passage's windows share, or half a window if that is less.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Question:
    text: str
    passage: str
    answers: tuple[str, ...] = ()  # Each is right. The first is trained on.
    start: int = 0  # of the first, in the passage's characters


@dataclass(frozen=True, slots=True)
class Window:
    """A question, with as much of its passage as fits after it."""

    question: int
    row: Row
    spans: NDArray[np.int32]  # [passage token, 2]: its characters
    answer: tuple[int, int]  # Its first and last token in the row, or [CLS] if it is not all here.


def holds_questions(path: Path) -> bool:
    """By the keys near the file's start."""
    head = next(read_blocks(path), "")
    keys = set(re.findall(r'(?<!\\)"(paragraphs|qas|context|answers)"\s*:', head))
    return bool(keys & {"paragraphs", "qas"}) or keys == {"context", "answers"}


def read_questions(files: Sequence[Path]) -> list[Question]:
    """From SQuAD's nested JSON, or from rows as the datasets library writes them."""
    questions = []
    for file in files:
        for place, passage, entry in _entries(file):
            try:
                questions.append(_question(passage, entry))
            except ValueError as error:
                raise ZooError(f"{file}, {place}: {error}. Mend or remove it.") from None
    answered = [question for question in questions if question.answers]
    if not answered:
        raise ZooError(f"{files[0]} has no question with an answer.")
    if len(answered) < len(questions):
        log.warning(f"Questions left out, with no answer: {len(questions) - len(answered):,}.")
    return answered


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
    blocks = read_blocks(file, MAX_FILE_CHARACTERS)
    text = next(blocks)
    if next(blocks, ""):
        raise ZooError(f"{file} has over {MAX_FILE_CHARACTERS:,} characters. Split it.")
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
        hint = int((starts[0] if isinstance(starts, list) and starts else starts) or 0)
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError):
        raise ValueError("it needs a question, and answers with text and answer_start") from None
    if not all(isinstance(each, str) for each in (text, passage, *texts)):
        raise ValueError("its question, context and answers must be text")
    texts = [each.strip() for each in texts if each.strip()]
    if not texts:
        return Question(text, passage)
    # Editing a passage shifts its answers, so the nearest place is taken.
    places = [found.start() for found in re.finditer(f"(?={re.escape(texts[0])})", passage)]
    if not places:
        raise ValueError(f"its answer {texts[0][:80]!r} is not in its context")
    return Question(text, passage, tuple(texts), min(places, key=lambda at: abs(at - hint)))


def make_windows(
    questions: Sequence[Question], tokenizer: PairTokenizer, context: int
) -> list[Window]:
    passages = list(dict.fromkeys(question.passage for question in questions))
    encoded = {
        passage: (tokens, np.array(spans, np.int32).reshape(-1, 2))
        for passage in passages
        for tokens, spans in tokenizer.encode_with_spans([passage])
    }
    asked = tokenizer.encode_batch([each.text for each in questions], start=False, special=False)
    windows = []
    for number, (question, own) in enumerate(zip(questions, asked, strict=True)):
        tokens, spans = encoded[question.passage]
        if not tokens:
            raise ZooError(f"the passage for {question.text[:80]!r} has no words.")
        own = own[: min(MAX_QUESTION_TOKENS, (context - 3) // 2)]
        head, room = [tokenizer.opening, *own, tokenizer.separator], context - len(own) - 3
        end = question.start + len("".join(question.answers[:1]))
        first = int(np.searchsorted(spans[:, 1], question.start, side="right"))
        last = int(np.searchsorted(spans[:, 0], end)) - 1
        overlap = min(OVERLAP, room // 2)
        for start in range(0, max(len(tokens) - overlap, 1), room - overlap):
            part, shift = slice(start, start + room), len(head) - start
            row = Row(np.array([*head, *tokens[part], tokenizer.separator], np.int32), len(head))
            inside = start <= first <= last < start + room
            answer = (first + shift, last + shift) if inside else (0, 0)
            windows.append(Window(number, row, spans[part], answer))
    return windows


def best_spans(window: Window, logits: NDArray[Any], count: int) -> list[tuple[float, int, int]]:
    """The likeliest answers by a row's logits [time, 2]: the score, and the characters' span."""
    starts, ends = logits[window.row.second :][: len(window.spans)].T
    gaps = np.arange(len(ends)) - np.arange(len(starts))[:, None]
    firsts, lasts = np.nonzero((gaps >= 0) & (gaps < MAX_ANSWER_TOKENS))
    scores = starts[firsts] + ends[lasts]
    return [
        (float(scores[n]), int(window.spans[firsts[n], 0]), int(window.spans[lasts[n], 1]))
        for n in np.argsort(-scores, kind="stable")[:count]
    ]


def score_answer(guess: str, answers: Sequence[str]) -> tuple[bool, float]:
    """Whether it matches a right answer exactly, and its best F1 of words (Rajpurkar, 2016)."""
    words, right = _words(guess), [_words(answer) for answer in answers]
    scores = [
        2 * (Counter(words) & Counter(each)).total() / max(len(words) + len(each), 1)
        for each in right
    ]
    return words in right, 1.0 if words in right else max(scores)


def _words(text: str) -> list[str]:
    plain = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", plain).split()
