"""An encoder's sequences, and batches of them that are padded to one of a few lengths."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.data.order import Indices, epoch_order

SORTED_BATCHES = 64  # So many are sorted by length together.
_SHORTEST = 8

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True, slots=True)
class Row:
    tokens: NDArray[np.int32]
    second: int = 0  # Where the second text of a pair begins. 0 is a single text.


def marked_row(
    sides: Sequence[list[int]],
    opening: int,
    separator: int,
    context: int,
    joint: int = 1,
    keeps_ends: bool = False,
) -> tuple[Row, bool]:
    """[CLS] first [SEP], with any second [SEP], and whether the context has cut it.

    A text that has those marks already gets no more. The longer text is cut first. A pair has
    `joint` separators between its texts.
    """
    sides = [side[side[:1] == [opening] : len(side) - (side[-1:] == [separator])] for side in sides]
    extra = [separator] * (joint - 1) * (len(sides) - 1)
    room, lengths = context - 1 - len(sides) - len(extra), [len(side) for side in sides]
    shorter = min(*lengths, room // 2) if len(sides) > 1 else 0
    limits = [shorter, room - shorter] if lengths[0] <= lengths[-1] else [room - shorter, shorter]
    kept = [
        [*(side[max(len(side) - most, 0) :] if keeps_ends else side[:most]), separator]
        for side, most in zip(sides, limits[-len(sides) :], strict=True)
    ]
    kept[0] += extra
    tokens = np.array([opening, *(token for side in kept for token in side)], np.int32)
    return Row(tokens, 1 + len(kept[0]) if len(sides) > 1 else 0), sum(lengths) > room


def padded_length(length: int, context: int) -> int:
    """8, 16, 24, 32, 48, 64, 96 and so on. Each length compiles a plan, so there are few."""
    step = max(2 ** (length - 1).bit_length() // 4, _SHORTEST)
    return min(-(-length // step) * step, context)


def pad_rows(rows: Sequence[Row], count: int, context: int) -> Arrays:
    """The model's arguments for `count` rows. Those beyond the given ones are all padding."""
    shape = count, padded_length(max(len(row.tokens) for row in rows), context)
    tokens, segments, mask = np.zeros((3, *shape), np.int32)
    for number, row in enumerate(rows):
        tokens[number, : len(row.tokens)], mask[number, : len(row.tokens)] = row.tokens, 1
        segments[number, row.second : len(row.tokens)] = row.second > 0
    return {"tokens": tokens, "mask": mask, "segments": segments}


def training_batches(
    lengths: NDArray[Any], size: int, accumulate: int, seed: int, epoch: int
) -> Indices:
    """An epoch's rows as [batch, row]. A batch's rows are alike in length, so little is padding."""
    order = epoch_order(len(lengths), size * accumulate, seed, epoch)
    for start in range(0, len(order), SORTED_BATCHES * size):
        pool = order[start : start + SORTED_BATCHES * size]
        pool[:] = pool[np.argsort(lengths[pool], kind="stable")]
    return np.random.default_rng([seed, epoch, 1]).permutation(order.reshape(-1, size))


def scoring_batches(rows: Sequence[Row], size: int) -> Iterator[Indices]:
    """Every row once, the longest first. The last batch may be short."""
    order = np.argsort([-len(row.tokens) for row in rows], kind="stable")
    return (order[start : start + size] for start in range(0, len(order), size))
