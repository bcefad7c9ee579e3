"""Attention's blocks from sm_80 on: one to a tile, whose threads both copy and multiply.

Copies run ahead through a ring of stages. Products are done when `mma.sync` returns, so a softmax
overlaps only other warps' products.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from engine.base.dtypes import bool_, int32, int64
from engine.ir.program import Value
from engine.targets.nvidia import ptx
from engine.targets.nvidia.kernels.attention.block import Block, Fragment, Left, Store, Words
from engine.targets.nvidia.kernels.attention.work import Matrix, Place, Tile
from engine.targets.nvidia.kernels.multipliers import SLAB
from engine.targets.nvidia.kernels.problem import LINE, VECTOR
from engine.targets.nvidia.kernels.tiles import VECTOR_BYTES, WARP, swizzled

_VECTORS = LINE // VECTOR  # in a line


class AmpereBlock(Block):
    def run(self, body: Callable[[Tile], None]) -> None:
        k = self.k
        tile = self.work.tile(k, k.grid(self.work.count, self.tiling.warps * WARP).cast(int32))
        self._load(self.own, k.const(0, int32), tile.place)
        ptx.commit_copies(k)
        for step in range(self.tiling.stages - 1):
            self._load_step(tile, k.const(step, int32))
        body(tile)

    def _load_step(self, tile: Tile, step: Value) -> None:
        with self.k.when(step < tile.steps):
            for store in self.streams:
                self._load(store, step % store.slots, self.work.step(tile, step))
        ptx.commit_copies(self.k)

    def _load(self, store: Store, slot: Value, place: Place) -> None:
        k = self.k
        for which, matrix in enumerate(store.bundle.matrices):
            self._load_matrix(store, store.matrix(slot, which), matrix, place)
        if numbers := store.bundle.numbers:
            with k.when(self.thread < 4 * store.lines // VECTOR_BYTES):
                source = k.address(numbers) + self.work.number_offset(k, place).cast(int64) * 4
                offset = self.thread * VECTOR_BYTES
                shared = store.numbers_address(slot) + offset
                ptx.copy_async(k, shared, source + offset, k.const(1, bool_), reused=False)

    def _load_matrix(self, store: Store, shared: Value, matrix: Matrix, place: Place) -> None:
        """Eight threads copy a line, with zeros past the length and past the features."""
        k, (array, layout, (*_, length, features)) = self.k, matrix
        line, vector = self.thread // _VECTORS, self.thread % _VECTORS
        corner = place.batch, place.head, place.position + line, vector * VECTOR
        strides = *layout.strides[:3], 1
        start = sum(x.cast(k.index) * stride for x, stride in zip(corner, strides, strict=True))
        source = k.address(array) + k.fit(start + layout.offset, int64, 1) * 2
        for down in range(0, store.lines, self.tiling.warps * WARP // _VECTORS):
            for across in range(0, features, LINE):
                inside = k.const(1, bool_)
                if length % store.lines or store is self.own:
                    inside &= corner[2] < length - down
                if across + LINE > features:
                    inside &= corner[3] < features - across
                target = store.moved(shared, swizzled(line, vector), down, across)
                distance = 2 * (down * strides[2] + across)
                ptx.copy_async(k, target, source + distance, inside, reused=False)

    def take(self, store: Store, tile: Tile, step: Value) -> Value:
        """Taking the first stream starts the copies into the slots of the step before."""
        k, ahead = self.k, self.tiling.stages - 1
        if store is self.own:
            ptx.wait_for_copies(k, ahead)
            k.barrier()
        elif store is self.streams[0]:
            ptx.wait_for_copies(k, ahead - 1)
            k.barrier()
            self._load_step(tile, step + ahead)
        return step % store.slots

    def release(self, store: Store, slot: Value) -> None:
        """The barrier of the next step says so."""

    def wait(self, pending: int, fragments: Sequence[Fragment]) -> None:
        """No product is ever unfinished."""

    def complete(self, fragments: Sequence[Fragment]) -> None:
        """The assembler may choose the order."""

    def _add(self, sums: Fragment, column: int, lefts: Words, right: Words) -> None:
        """Each slab's 16×16 words times 16×16 others, to the sums from `column` on."""
        for slab in range(self.tiling.slabs):
            first, left = slab * len(sums) // self.tiling.slabs + column // 2, lefts[4 * slab :][:4]
            for half in range(2):
                four = sums[first + 4 * half :][:4]
                ptx.multiply_in_warp(self.k, four, left, right[2 * half :][:2], self.dtype)

    def multiply(self, left: Left, store: Store, slot: Value) -> Fragment:
        sums, lane = self.zeros(store.lines), self.lane
        offset = swizzled(lane % 8 + lane // 16 * 8, lane // 8 % 2)
        for number, depth in enumerate(self.work.depths):
            lefts = self.own_words(left, depth) if isinstance(left, Value) else left[number]
            for line in range(0, store.lines, SLAB):
                address = store.moved(store.matrix(slot), offset, line, depth)
                self._add(sums, line, lefts, ptx.load_matrices(self.k, address, False))
        return sums

    def accumulate(self, sums: Fragment, weights: Words, store: Store, matrix: Value) -> None:
        offset, slabs = swizzled(self.lane % SLAB, self.lane // SLAB), range(self.tiling.slabs)
        for line in range(0, store.lines, SLAB):
            lefts = [x for slab in slabs for x in weights[(slab * store.lines + line) // 4 :][:4]]
            for feature in range(0, min(self.work.width, self.work.problem.features), SLAB):
                address = store.moved(matrix, offset, line, feature)
                self._add(sums, feature, lefts, ptx.load_matrices(self.k, address, True))
