"""Lays a question and its passage out for an encoder, finds the answer, and scores it."""

import logging
import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.base.errors import ZooError
from zoo.data.former import CURRENT, FORMER, QUESTION_TOKENS
from zoo.data.spool import Spool
from zoo.data.text.padding import Row
from zoo.data.text.questions import Question
from zoo.tokenizer.pairs import PairTokenizer

MAX_ANSWER_TOKENS = 30
OVERLAP = 128  # Tokens that a passage's windows share, or half a window if that is less.
_PASSAGES_KEPT = 256  # Encoded, since the questions on one usually follow one another.

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Window:
    """A question, with as much of its passage as fits after it."""

    question: int
    row: Row
    spans: NDArray[np.int32]  # [passage token, 2]: its characters
    answer: tuple[int, int]  # Its first and last token in the row, or [CLS] if it is not all here.


def make_windows(
    questions: Sequence[Question], tokenizer: PairTokenizer, context: int, rules: int = CURRENT
) -> Spool[Window]:
    """A question may take up to half of a window."""
    longest = min((context - 3) // 2, QUESTION_TOKENS if rules == FORMER else context)

    @lru_cache(_PASSAGES_KEPT)
    def encoded(passage: str) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        ((tokens, spans),) = tokenizer.encode_with_spans([passage])
        return np.array(tokens, np.int32), np.array(spans, np.int32).reshape(-1, 2)

    windows, cut = Spool.of_objects(), 0
    for number, question in enumerate(questions):
        tokens, spans = encoded(question.passage)
        if not len(tokens):
            raise ZooError(f"the passage for {question.text[:80]!r} has no words.")
        own = tokenizer.encode(question.text, start=False, special=False)
        own, cut = own[:longest], cut + (len(own) > longest)
        head = [tokenizer.opening, *own, *[tokenizer.separator] * tokenizer.joint]
        room = context - len(head) - 1
        end = question.start + len("".join(question.answers[:1]))
        first = int(np.searchsorted(spans[:, 1], question.start, side="right"))
        last = int(np.searchsorted(spans[:, 0], end)) - 1
        overlap = min(OVERLAP, room // 2)
        for start in range(0, max(len(tokens) - overlap, 1), room - overlap):
            part, shift = slice(start, start + room), len(head) - start
            row = Row(
                np.concatenate([head, tokens[part], [tokenizer.separator]], dtype=np.int32),
                len(head),
            )
            inside = start <= first <= last < start + room
            answer = (first + shift, last + shift) if inside else (0, 0)
            windows.extend([Window(number, row, spans[part], answer)])
    if cut:
        log.warning(f"Questions cut to {longest:,} tokens, in a --context of {context:,}: {cut:,}.")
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
