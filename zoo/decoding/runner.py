"""Runs a language model as a few plans: one for each size of a chunk of prompt, and of a batch."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.decoding.capacity import PAGE, Capacity, is_recent, page_count, pages_for, recent_pages
from zoo.decoding.sampling import (
    SETTINGS,
    Chooser,
    Sampler,
    Sampling,
    Score,
    draw,
    greedy,
    read_scores,
    score,
)
from zoo.devices.placement import Placement, replicated
from zoo.lora.switched import BASE, choosing
from zoo.models.decoders.caches import Cache, CacheShape, Keys, LayerCache
from zoo.models.decoders.interface import LanguageModel

PADDING = -1  # as a position
OWN = -1  # as a row's source
MOST_SCORED = 256  # tokens of a chunk that is scored, which each have a row of logits

_GREEDY = Chooser(Sampling(temperature=0))
_ROW = 3 + SETTINGS  # columns before its table: a token, its position and its source, and those
_LEAST_WIDTH = 32  # pages
_DRAWING = 4  # rows, up to which a step also draws: a second plan would cost more than the work
_DOUBLED = 128  # rows, up to which each batch is twice the last. The next are this many apart.


class Place(NamedTuple):
    """Where a sequence is cached."""

    pages: "array[int]"
    recent: Sequence[int] = ()  # the table of its recent pages
    adapter: int = BASE


class Chunk(NamedTuple):
    """Tokens from the position `start` of a sequence of `length`."""

    tokens: Sequence[int]
    start: int
    length: int
    place: Place


class Row(NamedTuple):
    """A token that is not in the cache yet. Rows of one sequence see each other's keys."""

    token: int
    position: int
    place: Place
    source: int = OWN  # or else the row of the step before, whose choice is its token
    chooser: Chooser | None = None  # of the token after it. All of a step's rows have one, or none.


class Decoded(NamedTuple):
    logits: Tensor
    plain: Tensor  # see `Sampler.choose`; as long as the largest batch, as all choices are
    is_drawn: bool = False


class Runner:
    """Owns the cache, but not the choice of pages. A plan gets one array from the host."""

    def __init__(self, model: LanguageModel, vocabulary: int, capacity: Capacity) -> None:
        """Logits beyond `vocabulary`, which pad some models' heads, are dropped."""
        self.capacity, self.vocabulary = capacity, min(vocabulary, model.config.vocabulary)
        self.model, self._device = model, model.device
        self.recent = recent_pages(model, capacity)
        self._recent_width = self.recent.width if self.recent else 0
        self._layers = [self._allocate(shape) if shape else None for shape in model.config.caches()]
        self._width, rows = pages_for(capacity.context), max(capacity.slots, capacity.drafted)
        self._batches = _ladder(1, 2, min(rows, _DOUBLED))
        self._batches += [*range(2 * _DOUBLED, rows, _DOUBLED), rows] if rows > _DOUBLED else []
        # On a GPU a whole chunk's time follows the width of its table, and hardly its own size.
        self._on_cpu = self._device.type == "cpu"
        follows_width = not (self._on_cpu or capacity.piece)
        self._widths = _ladder(_LEAST_WIDTH, 4, self._width) if follows_width else [self._width]
        self.runs_ahead = self._device.type in ("cuda", "vulkan")  # The host is free in a step.
        self._sampler, self._no_choices = Sampler(), self._upload(np.zeros(rows, np.int64))
        self._read = engine.jit(self._read_chunks, pure=True)
        self._step = engine.jit(self._step_rows, pure=True)
        self._score = engine.jit(self._score_chunk, pure=True)
        self._predict = engine.jit(self._predict_chunk, pure=True)

    def chunk_size(self, remaining: int, room: int) -> int:
        """The room that the next part of a prompt takes. Pieces keep within the `room` given."""
        if piece := self.capacity.piece:
            return min(remaining + -remaining % piece, room - room % piece or piece)
        *smaller, size = self.capacity.chunks
        while smaller and remaining <= max(smaller[-1], size // 2 if self._on_cpu else 0):
            size = smaller.pop()
        return size

    def prefill(self, chunks: Sequence[Chunk]) -> Tensor:
        """Caches their tokens, and returns the features, with padding after each chunk's.

        Only with a `piece` may there be several.
        """
        piece, count = self.capacity.piece, len(chunks[0].tokens)
        rows = [row for chunk in chunks for row in _cut(chunk, piece or count)]
        size = _least(self.capacity.chunks, len(rows) * (piece or count))
        time, width = piece or size, _least(self._widths, pages_for(chunks[0].start + count))
        places = [row.place for row in rows]
        packed = self._table(size // time, 2 * time, width, places, [row.length for row in rows])
        packed[:, time : 2 * time] = PADDING
        for line, (tokens, start, _, _) in zip(packed, rows, strict=False):
            line[: len(tokens)] = tokens
            line[time : time + len(tokens)] = np.arange(start, start + len(tokens))
        with engine.no_grad():
            return self._read(self._upload(packed), time)

    def score(
        self, features: Tensor, following: Sequence[int], alternatives: int, adapter: int = BASE
    ) -> list[Score]:
        """Of the token that follows each of a chunk's."""
        packed = np.zeros(len(features) + 1, np.int32)
        packed[: len(following)], packed[-1] = following, adapter
        with engine.no_grad():
            scores = self._score(features, self._upload(packed))
        return read_scores(scores, [alternatives] * len(following))

    def predict(self, chunk: Chunk) -> Decoded:
        """As `decode` for each of its tokens, also where those must go through a state in turn.

        They must fit the least of the capacity's chunks, and that its `drafted`.
        """
        features, adapter = self.prefill([chunk]), np.array([chunk.place.adapter], np.int32)
        with engine.no_grad():
            return Decoded(*self._predict(features, self._upload(adapter)))

    def decode(self, rows: Sequence[Row], chosen: Tensor | None = None) -> Decoded:
        """Starts a step, and does not wait for it. `chosen` is the step before's, on the device."""
        return self._decode(rows, _least(self._batches, len(rows)), chosen)

    def choose(self, step: Decoded, choosers: Sequence[Chooser | None]) -> Tensor:
        """Each row's next token, on the device."""
        with engine.no_grad():
            return self._sampler.choose(*step, [chooser or _GREEDY for chooser in choosers])

    def score_choices(self, step: Decoded, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with engine.no_grad():
            return self._sampler.score(step.logits, tokens)

    def compile(self) -> None:
        """Runs every plan once. It writes the first page, so it comes before any sequence."""
        context = self.capacity.context
        for size in self.capacity.chunks:
            for width in self._widths:
                start, count = max(min(width * PAGE, context) - size, 0), min(size, context)
                chunk = Chunk([0] * count, start, start + count, Place(array("i", [0]) * width))
                copies = size // self.chunk_size(count, size) if self.capacity.piece else 1
                features = self.prefill([chunk] * copies)
            if size <= MOST_SCORED:
                self.score(features, [0], 0)
        demanding = Chooser(
            Sampling(top_k=1, top_p=0.5, logit_bias={0: 0.0}, min_p=0.5, repetition_penalty=2.0)
        )
        demanding.mask = b"\xff" * (self.vocabulary // 8 + 4)
        for size in self._batches:
            step = self._decode([], size, None)
            self.score_choices(step, chosen := self.choose(step, [demanding] * size))[0].tolist()
            self._decode([], size, chosen)

    def _decode(self, rows: Sequence[Row], size: int, chosen: Tensor | None) -> Decoded:
        tokens, positions, places, sources, choosers = zip(*rows, strict=True) if rows else [()] * 5
        packed = self._table(size, _ROW, self._width, places, [each + 1 for each in positions])
        packed[len(rows) :, 1] = PADDING
        packed[: len(rows), :3].T[:] = tokens, positions, sources
        is_drawn = size <= _DRAWING and any(choosers)
        for number, chooser in enumerate(choosers if is_drawn else ()):
            packed[number, 3:_ROW] = chooser.next_settings(int(sources[number] != OWN))
        chosen = self._no_choices if chosen is None else chosen
        with engine.no_grad():
            return Decoded(*self._step(self._upload(packed), chosen), is_drawn)

    def _upload(self, values: Any) -> Tensor:
        return engine.tensor(values, device=self._device)

    def _allocate(self, shape: CacheShape) -> tuple[nn.Module, bool]:
        """A block's memory, and whether it has only recent pages."""
        count = page_count(shape, self.capacity, self.recent)
        memory = shape.allocate(count, self.capacity.dtype or self.model.dtype, self._device)
        if isinstance(shape, Keys):  # On several devices, each caches its own heads.
            Placement(str(self._device), "tensor").place(memory)
        return memory, is_recent(shape, self.recent)

    def _table(
        self, rows: int, spare: int, width: int, places: Sequence[Place], lengths: Sequence[int]
    ) -> NDArray[np.int32]:
        """What `_features` reads of each row's sequence, after some spare columns."""
        first = spare + 2 + self._recent_width
        table = np.zeros((rows, first + width), np.int32)
        table[: len(places), spare : spare + 2].T[:] = [x.adapter for x in places], lengths
        flat = table.reshape(-1).data  # NumPy takes several times as long for a row.
        for start, (pages, _, _) in zip(range(first, table.size, first + width), places):  # noqa: B905
            flat[start : start + min(len(pages), width)] = pages[:width]
        for row, place in enumerate(places if self.recent else ()):
            table[row, spare + 2 :][: len(place.recent)] = place.recent
        return table

    def _features(self, tokens: Tensor, positions: Tensor, sequences: Tensor) -> Tensor:
        middle = 2 + self._recent_width
        lengths, recent, whole = sequences[:, 1:2], sequences[:, 2:middle], sequences[:, middle:]
        layers = [x and LayerCache(x[0], recent if x[1] else whole) for x in self._layers]
        with choosing(self.model, sequences[:, 0]):
            return self.model.features(tokens, positions, cache=Cache(layers, lengths))

    def _logits(self, features: Tensor, adapters: Tensor) -> Tensor:
        with choosing(self.model, adapters):
            logits: Tensor = replicated(self.model.logits(features))
        return logits[:, : self.vocabulary].float()

    def _read_chunks(self, packed: Tensor, time: int) -> Tensor:
        parts = packed[:, :time], packed[:, time : 2 * time], packed[:, 2 * time :]
        return self._features(*parts).flatten(0, 1)

    def _score_chunk(self, features: Tensor, packed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return score(self._logits(features, packed[-1:]), packed[:-1])

    def _predict_chunk(self, features: Tensor, adapters: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._logits(features, adapters)
        return logits, self._padded(greedy(logits))

    def _step_rows(self, packed: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """The host may not yet have seen that a choice is NOT_FINITE."""
        sources = packed[:, 2]
        earlier = chosen[sources.clamp(min=0)].clamp(min=0)
        tokens = engine.where(sources == OWN, packed[:, 0], earlier)[:, None]
        features = self._features(tokens, packed[:, 1:2], packed[:, _ROW:])
        logits = self._logits(features[:, 0], packed[:, _ROW])
        plain = draw(logits, packed[:, 3:_ROW]) if len(packed) <= _DRAWING else greedy(logits)
        return logits, self._padded(plain)

    def _padded(self, tokens: Tensor) -> Tensor:
        return F.pad(tokens, (0, self._batches[-1] - len(tokens)))


def _cut(chunk: Chunk, size: int) -> Iterator[Chunk]:
    tokens, start, length, place = chunk
    return (
        Chunk(tokens[n : n + size], start + n, length, place) for n in range(0, len(tokens), size)
    )


def _ladder(first: int, factor: int, last: int) -> list[int]:
    sizes = []
    while first < last:
        sizes.append(first)
        first *= factor
    return [*sizes, last]


def _least(sizes: Sequence[int], needed: int) -> int:
    return next(size for size in sizes if size >= needed)
