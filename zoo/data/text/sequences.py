"""Cuts a corpus into sequences of one length: windows of text, or packs of whole chats."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import accumulate, pairwise
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from zoo.data.text.token_cache import Corpus

IGNORED = -100  # The target of a position that has no loss.

_FEWEST_SHIFTED = 100  # Windows, so that a shift skips under 1% of the text.
Stored = NDArray[Any]  # Tokens as a corpus stores them.


class Sequences(Protocol):
    @property
    def separate(self) -> bool:
        """Whether a sequence may hold examples that must not see one another."""

    def __len__(self) -> int: ...

    def parts(self, index: int, shift: int = 0) -> list[Stored]:
        """The stretches that make up a sequence. Each takes a position less than it has tokens."""


@dataclass(frozen=True)
class Windows:
    """The text from `start` to `stop`. Each token but the first is a target in one window."""

    corpus: Corpus
    start: int
    stop: int
    context: int
    separate: bool

    def __len__(self) -> int:
        return max(-(-(self.stop - self.start - 1) // self.context), 0)

    def parts(self, index: int, shift: int = 0) -> list[Stored]:
        """A shift moves the windows on, so that a later epoch sees the text cut elsewhere.

        It skips as many tokens at the start, so a short text is never shifted.
        """
        first = self.start + index * self.context
        if shift and len(self) >= _FEWEST_SHIFTED:
            first = max(min(first + shift, self.stop - 1 - self.context), self.start)
        last, starts = min(first + self.context + 1, self.stop), self.corpus.starts
        if not self.separate:
            return [self.corpus.tokens[first:last]]
        inner = starts[slice(*np.searchsorted(starts, [first + 1, last]))]
        return [self.corpus.tokens[begin:end] for begin, end in pairwise([first, *inner, last])]


class Packs:
    """Whole chats, as many to a sequence as fit. One longer than the context loses its end."""

    separate = True

    def __init__(self, corpus: Corpus, examples: ArrayLike, context: int) -> None:
        self._corpus, self._context = corpus, context
        examples = np.asarray(examples, np.intp)
        sizes = np.minimum(corpus.starts[examples + 1] - corpus.starts[examples] - 1, context)
        longest_first = np.argsort(-sizes, kind="stable")
        packs = _best_fit(sizes[longest_first], context)
        self._members = examples[longest_first][np.argsort(packs, kind="stable")]
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(packs))])
        # So that the first few packs are a fair sample, and not the longest chats.
        self._order = np.random.default_rng(0).permutation(len(self._starts) - 1)

    def __len__(self) -> int:
        return len(self._order)

    def parts(self, index: int, shift: int = 0) -> list[Stored]:
        first, last = self._starts[self._order[index] :][:2]
        return [self.example(example) for example in self._members[first:last].tolist()]

    def example(self, example: int) -> Stored:
        return truncated(self._corpus, example, self._context)


def _best_fit(sizes: NDArray[Any], context: int) -> NDArray[np.intp]:
    """The pack of each size in turn: the fullest that has room for it."""
    packs, count = np.empty(len(sizes), np.intp), 0
    rooms: list[int] = []  # The numbers of free positions that packs have, in order,
    holders: dict[int, list[int]] = {}  # and for each a heap of those packs.
    for number, size in enumerate(map(int, sizes)):
        if (place := bisect_left(rooms, size)) < len(rooms):
            pack = heappop(holders[room := rooms[place]])
            if not holders[room]:
                del holders[room], rooms[place]
        else:
            room, pack, count = context, count, count + 1
        packs[number] = pack
        if room := room - size:
            if room not in holders:
                insort(rooms, room)
            heappush(holders.setdefault(room, []), pack)
    return packs


class Mixture:
    """The sequences of several sources: of each those that are chosen, some more than once."""

    def __init__(self, sources: Sequence[Sequences], chosen: Sequence[NDArray[np.intp]]) -> None:
        self._sources, self._chosen = sources, chosen
        self._starts = [0, *accumulate(map(len, chosen))]

    @property
    def separate(self) -> bool:
        return any(source.separate for source in self._sources)

    def __len__(self) -> int:
        return self._starts[-1]

    def parts(self, index: int, shift: int = 0) -> list[Stored]:
        source = bisect_right(self._starts, index) - 1
        own = int(self._chosen[source][index - self._starts[source]])
        return self._sources[source].parts(own, shift)


def truncated(corpus: Corpus, example: int, context: int) -> Stored:
    return corpus.tokens[corpus.starts[example] : corpus.starts[example + 1]][: context + 1]


def token_ids(stored: Stored) -> NDArray[np.int32]:
    signed = stored.astype(np.int32)
    return np.where(signed < 0, ~signed, signed)


def make_batch(
    sequences: Sequences, indices: Sequence[int], shape: tuple[int, int], shift: int = 0
) -> dict[str, NDArray[np.int32]]:
    """Tokens and their targets, with positions and segments if examples must be kept apart.

    Padding is told by its target and its segment, never by its token, which may be any.
    """
    tokens, positions, segments = np.zeros((3, *shape), np.int32)
    targets = np.full(shape, IGNORED, np.int32)
    for row, index in enumerate(indices):
        column = 0
        for segment, part in enumerate(sequences.parts(index, shift), 1):
            place = row, slice(column, column := column + len(part) - 1)
            tokens[place], following = token_ids(part[:-1]), part[1:].astype(np.int32)
            targets[place] = np.where(following < 0, IGNORED, following)
            positions[place], segments[place] = np.arange(len(part) - 1), segment
    apart = {"positions": positions, "segments": segments} if sequences.separate else {}
    return {"tokens": tokens, "targets": targets, **apart}
