"""How a block gets its tiles of work, and their matrices into shared memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from engine.base.dtypes import float32, int32
from engine.ir.builder import Builder
from engine.ir.program import Value
from engine.ir.tiles.memory import VECTOR_BYTES, GlobalTile, Padded, SharedTile, allocate, strided
from engine.ir.tiles.pipeline import Copies, Pipeline
from engine.ir.tiles.registers import ThreadBlock
from engine.ir.tiles.transfers import Memory
from engine.kernels.attention.problem import Scoring
from engine.kernels.attention.work import Bundle, Place, Work, WorkTile

OWN = -1  # in place of a stream's number


class Feed:
    """A block to each tile, whose threads both copy and multiply. A target may have a better way.

    A bundle's tiles are its matrices, and then its numbers as one row.
    """

    def __init__(
        self, k: Builder, work: Work, scoring: Scoring, own: Bundle, streams: Sequence[Bundle]
    ) -> None:
        self.k, self.work, self.scoring, self.tiling = k, work, scoring, work.tiling
        tiling = work.tiling
        self.number = self.grid().cast(int32)
        self.block = ThreadBlock(k, tiling.instruction, tiling.threads)
        self.bundles = [*streams, own]
        self.lines = [*[tiling.columns] * len(streams), tiling.rows]
        self.stages = [*[tiling.stages] * len(streams), tiling.own_stages]
        sizes = list(zip(self.bundles, self.lines, self.stages, strict=True))
        self.slots = [
            [allocate(k, work.arrangement(n, x.side), count) for x in bundle.matrices]
            for bundle, n, count in sizes
        ]
        for slots, (bundle, n, count) in zip(self.slots, sizes, strict=True):
            # They come after all the matrices, whose alignment they would spoil.
            slots += [allocate(k, Padded(float32, 1, n), count)] if bundle.numbers else []

    def grid(self) -> Value:
        self.k.kernel.resident_blocks = self.tiling.resident
        return self.k.grid(self.work.count, self.tiling.threads)

    def run(self, body: Callable[[WorkTile], None]) -> None:
        """Have the multiplying threads run `body` for each of the block's tiles."""
        self._tile = tile = self.work.tile(self.k, self.scoring, self.number)
        self._copies = copies = Copies(self.block, plain=True)
        if self.tiling.own_stages:
            for to, source in zip(self.slots[OWN], self._sources(OWN, tile.place), strict=True):
                copies.start(to, source)
            copies.commit()

        def sources(step: Value) -> list[GlobalTile]:
            return [x for n in (0, 1) for x in self._sources(n, self.work.step(tile, step))]

        slots: list[SharedTile] = [*self.slots[0], *self.slots[1]]
        stages, holds = self.tiling.stages, self.tiling.fetches_early
        self._pipeline = Pipeline(copies, slots, sources, tile.steps, stages, holds=holds)
        self._pipeline.start()
        body(tile)

    def _sources(self, stream: int, place: Place) -> list[GlobalTile]:
        """With zeros past the length and past the features."""
        k, work, (matrices, numbers) = self.k, self.work, self.bundles[stream]
        zero, tiles = k.const(0, k.index), []
        for array, (_, offset, strides), (*_, length, _), side in matrices:
            start = sum(
                (x.cast(k.index) * n for x, n in zip(place[:2], strides, strict=False)), offset
            )
            is_ragged = length % self.lines[stream] or stream == OWN
            rows = strided(place.position, strides[2], length if is_ragged else None, start)
            along = strided(zero, 1, work.feature_bound(side))
            lanes = VECTOR_BYTES // array.dtype.itemsize
            tiles.append(GlobalTile(array=array, axes=(rows, along), lanes=lanes))
        if numbers:
            axes = strided(zero, 0, None), strided(work.number_offset(k, place), 1, None)
            tiles.append(GlobalTile(array=numbers, axes=axes, lanes=4))
        return tiles

    def take(self, stream: int, step: Value) -> Value:
        """Wait for a stream's tiles, and return what `tiles` and `release` know them by."""
        if stream == OWN:
            self._copies.wait(self._pipeline.ahead)
        elif stream == 0:
            self._pipeline.take(step)
            self._pipeline.refill(step)
            self._pipeline.commit()
        return step

    def tiles(self, stream: int, slot: Value) -> Sequence[Memory]:
        if self.stages[stream]:
            return [tile.slot(slot % self.stages[stream]) for tile in self.slots[stream]]
        tile = self._tile
        return self._sources(stream, tile.place if stream == OWN else self.work.step(tile, slot))

    def release(self, stream: int, slot: Value) -> None:
        """The warp has finished with a slot. Here the next step's barrier says so."""

    def hold_back_waits(self) -> None:
        """Have the work so far done beside the running products, and not after the next wait."""

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the start of a step's products."""
        return contextlib.nullcontext()
