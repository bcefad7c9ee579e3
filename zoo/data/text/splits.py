"""Divides text or chats into sequences to train on and sequences to validate on."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from zoo.data.text.sequences import Packs, Sequences, Windows, truncated
from zoo.data.text.token_cache import Corpus

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    corpus: Corpus
    sequences: Sequences
    examples: int  # Chats, or windows of text.
    counts: dict[str, int]


def whole(corpus: Corpus, context: int, separate: bool, limit: int = 0) -> Split:
    """The corpus, or its first `limit` examples."""
    if corpus.chats:
        return _chats(corpus, np.arange(len(corpus))[: limit or None], context)
    return _text(corpus, 0, len(corpus.tokens), context, separate, limit)


def hold_out(
    corpus: Corpus, context: int, separate: bool, share: float, limits: tuple[int, int]
) -> tuple[Split, Split]:
    """Sets aside the end of a text, or chats picked at random but alike in every run.

    `limits` are the most examples to train and to validate on; 0 is no limit.
    """
    total = len(corpus) if corpus.chats else len(corpus.tokens)
    least = 1 if corpus.chats else 2  # A window needs a token and its target.
    held = min(max(round(share * total), least), total - least) if share else 0
    if limits[1]:
        held = min(held, limits[1] if corpus.chats else limits[1] * context + 1)
    cut = total - held
    if corpus.chats:
        order = np.random.default_rng(0).permutation(total)
        train = order[:cut][: limits[0] or None]
        return _chats(corpus, train, context), _chats(corpus, order[cut:], context)
    return (
        _text(corpus, 0, cut, context, separate, limits[0]),
        _text(corpus, cut, total, context, separate, 0),
    )


def _text(corpus: Corpus, start: int, stop: int, context: int, separate: bool, limit: int) -> Split:
    stop = min(stop, start + limit * context + 1) if limit else stop
    windows = Windows(corpus, start, stop, context, separate and len(corpus) > 1)
    return Split(corpus, windows, len(windows), {"tokens": stop - start})


def _chats(corpus: Corpus, examples: Any, context: int) -> Split:
    kept = []
    counts = dict.fromkeys(("tokens", "answer_tokens", "truncated", "without_answer"), 0)
    for example in examples.tolist():
        stored = truncated(corpus, example, context)
        if answer_tokens := int(np.count_nonzero(stored[1:] >= 0)):
            kept.append(example)
            counts["tokens"] += len(stored)
            counts["answer_tokens"] += answer_tokens
            counts["truncated"] += len(stored) < int(np.ptp(corpus.starts[example : example + 2]))
        else:
            counts["without_answer"] += 1
    return Split(corpus, Packs(corpus, kept, context), len(kept), counts)
