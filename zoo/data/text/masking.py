"""Hides some of a text's tokens for BERT to guess (Devlin et al., 2019)."""

from collections.abc import Sequence

import numpy as np

from zoo.data.text.padding import Arrays, Row, pad_rows
from zoo.data.text.sequences import IGNORED, Sequences, token_ids
from zoo.models.encoders.interface import GUESSED_SHARE
from zoo.tokenizer.pairs import PairTokenizer

# Of the tokens that are to be guessed,
MASKED, REPLACED = 0.8, 0.1  # these shares become [MASK] and a random token, and the rest stay.
MARKS_AND_OVERLAP = 3  # A window has a token more than its context, and gets [CLS] and [SEP].


def masked_batch(
    windows: Sequences,
    indices: Sequence[int],
    shape: tuple[int, int],
    tokenizer: PairTokenizer,
    seed: Sequence[int],
) -> Arrays:
    """The model's arguments, with the `chosen` positions, and the `targets` at those.

    What is hidden in a window depends on the seed and the window alone.
    """
    count, context = shape
    chosen = np.zeros((count, _guessed(context - 2)), np.int32)
    targets, rows = np.full_like(chosen, IGNORED), []
    for number, index in enumerate(indices):
        random = np.random.default_rng([*seed, index])
        text = token_ids(windows.parts(index)[0])
        text = text[text != tokenizer.opening]
        tokens = np.array([tokenizer.opening, *text, tokenizer.separator], np.int32)
        words = np.flatnonzero(text != tokenizer.separator) + 1
        places = np.sort(random.permutation(words)[: _guessed(len(words))])
        chosen[number, : len(places)], targets[number, : len(places)] = places, tokens[places]
        fate = random.random(len(places))
        replaced = places[fate < MASKED + REPLACED]
        tokens[replaced] = random.integers(tokenizer.vocabulary, size=len(replaced))
        tokens[places[fate < MASKED]] = tokenizer.mask
        rows.append(Row(tokens))
    return {**pad_rows(rows, count, context), "chosen": chosen, "targets": targets}


def _guessed(tokens: int) -> int:
    return max(int(GUESSED_SHARE * tokens), 1)
