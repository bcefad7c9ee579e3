"""Runs a language model as a few plans: one for each size of a chunk of prompt, and of a batch."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import engine
from engine import Tensor, nn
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
from zoo.models.decoders.attention import LayerCache
from zoo.models.decoders.interface import LanguageModel

PAGE = nn.PagedCache.PAGE
PADDING = -1  # as a position
CHUNKS = (16, 64, 256)

_POSITION, _TABLE = range(2)  # columns of a decoded row
_GREEDY = Chooser(Sampling(temperature=0))
_LEAST_WIDTH = 32  # pages


@dataclass(frozen=True)
class Capacity:
    context: int  # the tokens of the longest sequence
    pages: int  # of the whole cache
    slots: int = 1  # sequences decoded at once
    chunks: tuple[int, ...] = CHUNKS  # the sizes in which prompts are read, in rising order

    def __post_init__(self) -> None:
        if self.pages < pages_for(self.context):
            raise ValueError(f"{self.pages} pages cannot hold a context of {self.context} tokens")


class Row(NamedTuple):
    """A sequence's last token, which is not in the cache yet."""

    token: int
    position: int
    pages: Sequence[int]


class Decoded(NamedTuple):
    logits: Tensor
    likeliest: Tensor


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def page_bytes(model: LanguageModel) -> int:
    size = 2 * model.config.layers * PAGE * math.prod(model.config.key_shape)
    return size * engine.finfo(model.dtype).bits // 8


class Runner:
    """Owns the cache, but not the choice of pages. A step uploads a few small arrays."""

    def __init__(self, model: LanguageModel, vocabulary: int, capacity: Capacity) -> None:
        """Logits beyond `vocabulary`, which pad some models' heads, are dropped."""
        self.capacity, self.vocabulary = capacity, min(vocabulary, model.config.vocabulary)
        self._model, self._device = model, model.device
        (heads, size), dtype = model.config.key_shape, model.dtype
        self._layers = [
            nn.PagedCache(capacity.pages, heads, size, dtype, self._device) for _ in model.blocks
        ]
        for layer in self._layers:  # On several devices, each caches its own heads.
            Placement(str(self._device), "tensor").place(layer)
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

    def prefill(self, tokens: Sequence[int], start: int, pages: Sequence[int]) -> Tensor:
        """Caches tokens from the position `start`, and returns their features, with padding."""
        size = _least(self.capacity.chunks, len(tokens))
        used = pages_for(start + len(tokens))
        packed = np.zeros(2 * size + _least(self._widths, used), np.int32)
        packed[: len(tokens)] = tokens
        packed[size : 2 * size] = PADDING
        packed[size : size + len(tokens)] = range(start, start + len(tokens))
        packed[2 * size : 2 * size + used] = pages[:used]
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
        packed = np.zeros((self.batch_size(len(rows)), _TABLE + self._width), np.int32)
        packed[:, _POSITION], tokens = PADDING, np.zeros(len(packed), np.int64)
        for number, row in enumerate(rows):
            if row:
                tokens[number], packed[number, _POSITION] = row.token, row.position
                packed[number, _TABLE : _TABLE + len(row.pages)] = row.pages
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
                features = self.prefill([0] * count, start, array("i", [0]) * width)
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

    def _features(self, tokens: Tensor, positions: Tensor, table: Tensor) -> Tensor:
        cache = [LayerCache(pages, table) for pages in self._layers]
        return self._model.features(tokens, positions, cache=cache)

    def _logits(self, features: Tensor) -> Tensor:
        logits: Tensor = replicated(self._model.logits(features))
        return logits[:, : self.vocabulary].float()

    def _read_chunk(self, packed: Tensor, size: int) -> Tensor:
        row = packed[None]
        return self._features(row[:, :size], row[:, size : 2 * size], row[:, 2 * size :])[0]

    def _score_chunk(self, features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return score(self._logits(features), targets)

    def _step_rows(self, packed: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        tokens = tokens.clamp(min=0)[:, None]  # The host may not have seen NOT_FINITE yet.
        positions = packed[:, _POSITION, None]
        logits = self._logits(self._features(tokens, positions, packed[:, _TABLE:])[:, 0])
        return logits, greedy(logits)


def _ladder(first: int, factor: int, last: int) -> list[int]:
    sizes = []
    while first < last:
        sizes.append(first)
        first *= factor
    return [*sizes, last]


def _least(sizes: Sequence[int], needed: int) -> int:
    return next(size for size in sizes if size >= needed)
