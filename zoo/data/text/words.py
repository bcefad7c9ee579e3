"""Finds the words of a text among its tokens."""

import unicodedata
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from zoo.tokenizer.pairs import Spans


def word_places(text: str, words: Sequence[str], spans: Spans) -> tuple[NDArray[np.int64], Spans]:
    """Each word's first token, and its characters. `spans` are the tokens' characters.

    If the `words` are known, the text is those with a space between them.
    """
    known = set(accumulate((len(word) + 1 for word in words), initial=0))
    firsts, places, space = [], list[tuple[int, int]](), None
    for token, (start, end) in enumerate(spans):
        start = end - len(text[start:end].lstrip())  # A token may begin with a space,
        if start == end:  # or be nothing else, and then it is the first of the next word.
            space = token
            continue
        last = places[-1] if places else (-1, -1)
        if not places or (start >= last[1] and (start in known if words else _begins(text, start))):
            firsts.append(token if space is None else space)
            places.append((start, end))
        else:
            places[-1] = last[0], max(end, last[1])
        space = None
    return np.array(firsts, np.int64), places


def _begins(text: str, place: int) -> bool:
    """As BERT parts words: at spaces, around punctuation, and around each Chinese character."""
    return any(
        unicodedata.category(letter)[0] not in "LMN" or "CJK" in unicodedata.name(letter, "")
        for letter in text[place - 1 : place + 1]
    )
