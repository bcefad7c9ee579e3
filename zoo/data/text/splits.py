"""Divides text or chats into sequences to train on and sequences to validate on."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.data.sources import DataFile, Found, mixing
from zoo.data.text.sequences import Mixture, Packs, Sequences, Windows
from zoo.data.text.token_cache import Corpus

_COUNTED_AT_ONCE = 1 << 18  # tokens


@dataclass(frozen=True)
class Split:
    corpus: Corpus
    sequences: Sequences
    examples: int  # Chats, or windows of text.
    counts: dict[str, int]
    unanswered: int = 0  # Chats that would be without an answer in any context.


def load_splits(
    found: Found,
    load: Callable[[list[DataFile]], Corpus],
    context: int,
    separate: bool,
    share: float,
    limits: tuple[int, int],
) -> tuple[Split, Split]:
    """What to train and to validate on. The other arguments are those of `hold_out`.

    Sources with weights are each cut into sequences, and held out of, before they are mixed.
    """
    groups, held_groups = found.grouped(found.train), found.grouped(found.validation)
    weights = [found.weights[files[0].source] for files in groups] if found.weights else [1]
    test_limit = math.ceil(limits[1] / len(held_groups or groups))
    train, held = [], [whole(load(files), context, separate, test_limit) for files in held_groups]
    for files, weight in zip(groups, weights, strict=True):
        own = math.ceil(limits[0] * weight / sum(weights)), test_limit
        if held_groups:
            train.append(whole(load(files), context, separate, own[0]))
        else:
            kept, aside = hold_out(load(files), context, separate, share, own)
            train.append(kept)
            held.append(aside)
    if not found.weights:
        return train[0], held[0]
    titles = [found.titles[files[0].source] for files in groups]
    times = mixing.repeats([each.examples for each in train], weights, titles)
    return _mixed(train, times), _mixed(held, [1] * len(held))


def _mixed(splits: Sequence[Split], times: Sequence[float]) -> Split:
    """Its corpus stands for all: it is one of chats if any is, and has the digest of the mix."""
    corpora, counts = [split.corpus for split in splits], Counter[str]()
    chosen = [mixing.repeated(len(s.sequences), n) for s, n in zip(splits, times, strict=True)]
    for split in splits:
        counts.update(split.counts)
    identity = [(corpus.digest, len(own)) for corpus, own in zip(corpora, chosen, strict=True)]
    fields = {
        key: "; ".join(dict.fromkeys(filter(None, (each.fields.get(key) for each in corpora))))
        for key in dict.fromkeys(key for each in corpora for key in each.fields)
    }
    corpus = replace(
        max(corpora, key=lambda each: each.chats),
        digest=hashlib.sha256(repr(identity).encode()).hexdigest(),
        fields=fields,
    )
    examples = sum(round(s.examples * n) for s, n in zip(splits, times, strict=True))
    mixture = Mixture([s.sequences for s in splits], chosen)
    return Split(corpus, mixture, examples, dict(counts), sum(s.unanswered for s in splits))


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


def _chats(corpus: Corpus, examples: NDArray[Any], context: int) -> Split:
    answers = _answer_tokens(corpus, context)[examples]
    kept = examples[answers > 0]
    lengths = corpus.starts[kept + 1] - corpus.starts[kept]
    counts = {
        "tokens": int(np.minimum(lengths, context + 1).sum()),
        "answer_tokens": int(answers.sum()),
        "truncated": int(np.count_nonzero(lengths > context + 1)),
        "without_answer": len(examples) - len(kept),
    }
    dropped = (corpus.tokens[slice(*corpus.starts[n : n + 2])] for n in examples[answers == 0])
    unanswered = sum(bool((tokens < 0).all()) for tokens in dropped)
    return Split(corpus, Packs(corpus, kept, context), len(kept), counts, unanswered)


def _answer_tokens(corpus: Corpus, context: int) -> NDArray[np.int32]:
    """Of each chat, how many are trained on within the context. The first is never a target."""
    counts, first = np.zeros(len(corpus), np.int32), 0
    while first < len(corpus):
        start = corpus.starts[first]
        last = min(int(np.searchsorted(corpus.starts, start + _COUNTED_AT_ONCE)), len(corpus))
        bounds = corpus.starts[first : last + 1] - start
        before = np.concatenate([[0], np.cumsum(corpus.tokens[start:][: bounds[-1]] >= 0)])
        ends = np.minimum(bounds[1:], bounds[:-1] + context + 1)
        counts[first:last] = before[ends] - before[np.minimum(bounds[:-1] + 1, ends)]
        corpus.release()
        first = last
    return counts
