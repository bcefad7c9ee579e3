"""Runs a language model as a few plans: one for each size of a chunk of prompt, and of a batch."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import engine
from engine import Tensor, nn
from zoo.decoding.capacity import PAGE, Capacity, is_recent, page_count, pages_for, recent_pages
from zoo.decoding.sampling import (
    Chooser,
    Sampler,
    Sampling,
    Score,
    greedy,
    read_scores,
    score,
)
from zoo.devices.placement import Placement, replicated
from zoo.models.decoders.caches import Cache, CacheShape, Keys, LayerCache
from zoo.models.decoders.interface import LanguageModel

PADDING = -1  # as a position

_GREEDY = Chooser(Sampling(temperature=0))
_LEAST_WIDTH = 32  # pages


class Row(NamedTuple):
    """A sequence's last token, which is not in the cache yet."""

    token: int
    position: int
    pages: Sequence[int]
    recent: Sequence[int] = ()  # the table of its recent pages


class Decoded(NamedTuple):
    logits: Tensor
    likeliest: Tensor


class Runner:
    """Owns the cache, but not the choice of pages. A step uploads a few small arrays."""

    def __init__(self, model: LanguageModel, vocabulary: int, capacity: Capacity) -> None:
        """Logits beyond `vocabulary`, which pad some models' heads, are dropped."""
        self.capacity, self.vocabulary = capacity, min(vocabulary, model.config.vocabulary)
        self.model, self._device = model, model.device
        self.recent = recent_pages(model, capacity)
        self._recent_width = self.recent.width if self.recent else 0
        self._layers = [self._allocate(shape) if shape else None for shape in model.config.caches()]
        self._width = pages_for(capacity.context)
        self._batches = _ladder(1, 2, capacity.slots)
        # On a GPU a chunk's time follows the width of its table, and hardly its own size.
        self._on_cpu = self._device.type == "cpu"
        self._widths = [self._width] if self._on_cpu else _ladder(_LEAST_WIDTH, 4, self._width)
        self.runs_ahead = self._device.type == "cuda"  # Whether the host is free during a step.
        self._sampler = Sampler()
        self._read = engine.jit(self._read_chunk, pure=True)
        self._step = engine.jit(self._step_rows, pure=True)
        self._score = engine.jit(self._score_chunk, pure=True)

    def chunk_size(self, remaining: int) -> int:
        """For the next piece of a prompt."""
        *smaller, size = self.capacity.chunks
        while smaller and remaining <= max(smaller[-1], size // 2 if self._on_cpu else 0):
            size = smaller.pop()
        return size

    def prefill(
        self,
        tokens: Sequence[int],
        start: int,
        length: int,
        pages: Sequence[int],
        recent: Sequence[int] = (),
    ) -> Tensor:
        """Caches tokens from the position `start` of a sequence of `length` tokens, and returns
        their features, with padding."""
        size, used = _least(self.capacity.chunks, len(tokens)), pages_for(start + len(tokens))
        packed = np.zeros(2 * size + 1 + self._recent_width + _least(self._widths, used), np.int32)
        packed[: len(tokens)] = tokens
        packed[size : 2 * size] = PADDING
        packed[size : size + len(tokens)] = range(start, start + len(tokens))
        self._describe(packed[2 * size :], length, recent, pages[:used])
        with engine.no_grad():
            return self._read(self._upload(packed), size)

    def score(self, features: Tensor, following: Sequence[int], alternatives: int) -> list[Score]:
        """Of the token that follows each of a chunk's."""
        targets = np.zeros(len(features), np.int32)
        targets[: len(following)] = following
        with engine.no_grad():
            scores = self._score(features, self._upload(targets))
        return read_scores(scores, [alternatives] * len(following))

    def batch_size(self, rows: int) -> int:
        """With padding."""
        return _least(self._batches, rows)

    def decode(self, rows: Sequence[Row | None], chosen: Tensor | None = None) -> Decoded:
        """Starts a step, and does not wait for it. None is padding.

        `chosen` has tokens from the step before, still on the device, in place of the rows' own.
        """
        packed = np.zeros(
            (self.batch_size(len(rows)), 2 + self._recent_width + self._width), np.int32
        )
        packed[:, 0], tokens = PADDING, np.zeros(len(packed), np.int64)
        for number, row in enumerate(rows):
            if row:
                tokens[number], packed[number, 0] = row.token, row.position
                self._describe(packed[number, 1:], row.position + 1, row.recent, row.pages)
        chosen = self._upload(tokens) if chosen is None else chosen
        with engine.no_grad():
            return Decoded(*self._step(self._upload(packed), chosen))

    def choose(self, step: Decoded, choosers: Sequence[Chooser | None]) -> Tensor:
        """Each row's next token, on the device."""
        with engine.no_grad():
            return self._sampler.choose(*step, [chooser or _GREEDY for chooser in choosers])

    def score_choices(self, step: Decoded, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with engine.no_grad():
            return self._sampler.score(step.logits, tokens)

    def compile(self) -> None:
        """Runs every plan once. It writes the first page, so it comes before any sequence."""
        for size in self.capacity.chunks:
            for width in self._widths:
                start = max(min(width * PAGE, self.capacity.context) - size, 0)
                count = min(size, self.capacity.context)
                features = self.prefill([0] * count, start, start + count, array("i", [0]) * width)
            self.score(features, [0], 0)
        demanding = Chooser(
            Sampling(top_k=1, top_p=0.5, logit_bias={0: 0.0}, min_p=0.5, repetition_penalty=2.0)
        )
        demanding.mask = b"\xff" * (self.vocabulary // 8 + 4)
        for size in self._batches:
            step = self.decode([None] * size)
            self.score_choices(step, self.choose(step, [demanding] * size))[0].tolist()

    def _upload(self, values: Any) -> Tensor:
        return engine.tensor(values, device=self._device)

    def _allocate(self, shape: CacheShape) -> tuple[nn.Module, bool]:
        """A block's memory, and whether it has only recent pages."""
        count = page_count(shape, self.capacity, self.recent)
        memory = shape.allocate(count, self.model.dtype, self._device)
        if isinstance(shape, Keys):  # On several devices, each caches its own heads.
            Placement(str(self._device), "tensor").place(memory)
        return memory, is_recent(shape, self.recent)

    def _describe(
        self, row: NDArray[np.int32], length: int, recent: Sequence[int], pages: Sequence[int]
    ) -> None:
        """Writes what `_features` reads of a sequence."""
        row[0], row[1 : 1 + len(recent)] = length, recent
        row[1 + self._recent_width :][: len(pages)] = pages

    def _features(self, tokens: Tensor, positions: Tensor, sequences: Tensor) -> Tensor:
        middle = 1 + self._recent_width
        lengths, recent, whole = sequences[:, :1], sequences[:, 1:middle], sequences[:, middle:]
        layers = [x and LayerCache(x[0], recent if x[1] else whole) for x in self._layers]
        return self.model.features(tokens, positions, cache=Cache(layers, lengths))

    def _logits(self, features: Tensor) -> Tensor:
        logits: Tensor = replicated(self.model.logits(features))
        return logits[:, : self.vocabulary].float()

    def _read_chunk(self, packed: Tensor, size: int) -> Tensor:
        row = packed[None]
        return self._features(row[:, :size], row[:, size : 2 * size], row[:, 2 * size :])[0]

    def _score_chunk(self, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return score(self._logits(features), targets)

    def _step_rows(self, packed: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        tokens = tokens.clamp(min=0)[:, None]  # The host may not have seen NOT_FINITE yet.
        logits = self._logits(self._features(tokens, packed[:, :1], packed[:, 1:])[:, 0])
        return logits, greedy(logits)


def _ladder(first: int, factor: int, last: int) -> list[int]:
    sizes = []
    while first < last:
        sizes.append(first)
        first *= factor
    return [*sizes, last]


def _least(sizes: Sequence[int], needed: int) -> int:
    return next(size for size in sizes if size >= needed)
