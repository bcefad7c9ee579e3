"""What a pass needs from a generation of cards: loaded operands, and two kinds of product.

A fragment is a thread's share of a matrix, slab after slab. Its element n of a slab is at row
lane // 4 + 8 × (n // 2 % 2) and at column 8 × (n // 4) + 2 × (lane % 4) + n % 2.
"""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from engine.base.dtypes import float32, int32, uint8
from engine.ir.builder import Builder
from engine.ir.program import Value, Variable
from engine.targets.nvidia import ptx
from engine.targets.nvidia.kernels.attention.work import Bundle, Tile, Work
from engine.targets.nvidia.kernels.multipliers import SLAB
from engine.targets.nvidia.kernels.problem import LINE
from engine.targets.nvidia.kernels.tiles import LINE_BYTES, SWIZZLE_BYTES, WARP, swizzled

Fragment = Sequence[Variable]
Words = Sequence[Value]  # a fragment of 16-bit floats, in pairs
Left = Value | Sequence[Words]  # a shared address, or a fragment for each instruction's depth


class Store:
    """The slots in shared memory through which one bundle passes."""

    def __init__(self, k: Builder, work: Work, bundle: Bundle, lines: int, slots: int) -> None:
        self.k, self.bundle, self.lines, self.slots = k, bundle, lines, slots
        self._matrix_bytes = work.matrix_bytes(lines)
        nbytes = slots * len(bundle.matrices) * self._matrix_bytes
        self._start = k.address(k.shared(uint8, nbytes, SWIZZLE_BYTES))

    def add_numbers(self) -> None:
        """They come after all the matrices, whose alignment they would spoil."""
        if self.bundle.numbers:
            self.numbers = self.k.shared(float32, self.slots * self.lines)

    def matrix(self, slot: Value, which: int = 0) -> Value:
        return self._start + (slot * len(self.bundle.matrices) + which) * self._matrix_bytes

    def numbers_address(self, slot: Value) -> Value:
        return self.k.address(self.numbers) + slot * (4 * self.lines)

    def read(self, slot: Value, line: Value, lanes: int = 1) -> Value:
        return self.k.load(self.numbers, slot * self.lines + line, lanes, lanes)

    @property
    def panel_bytes(self) -> int:
        return self.lines * LINE_BYTES

    def moved(self, start: Value, offset: Value, line: int, feature: int) -> Value:
        """The address of a lane's vector, given its swizzled offset near the matrix's corner."""
        far = feature // LINE * self.panel_bytes + line * LINE_BYTES
        return start + (offset ^ 2 * (feature % LINE)) + far


class Block(ABC):
    def __init__(self, k: Builder, work: Work, own: Bundle, streams: Sequence[Bundle]) -> None:
        self.k, self.work, self.tiling, self.dtype = k, work, work.tiling, work.problem.query.dtype
        tiling = work.tiling
        self.own = Store(k, work, own, tiling.rows, tiling.own_stages)
        self.streams = [Store(k, work, x, tiling.columns, tiling.stages) for x in streams]
        for store in (self.own, *self.streams):
            store.add_numbers()
        self.thread = k.thread().cast(int32)
        self.warp, self.lane = ptx.first_lane(k, self.thread // WARP) % WARP, self.thread % WARP
        self.first_row = self.warp * (tiling.slabs * SLAB)  # of the warp, in the tile

    def zeros(self, columns: int) -> list[Variable]:
        zero = self.k.const(0, float32)
        return [self.k.variable(zero) for _ in range(self.tiling.slabs * columns // 2)]

    def own_words(self, matrix: Value, depth: int) -> Words:
        """16 features of the warp's rows of an own matrix."""
        offset = swizzled(self.first_row + self.lane % SLAB, self.lane // SLAB)
        lines = range(0, self.tiling.slabs * SLAB, SLAB)
        addresses = (self.own.moved(matrix, offset, line, depth) for line in lines)
        return [word for at in addresses for word in ptx.load_matrices(self.k, at, False)]

    def left(self, matrix: Value) -> Left:
        """An own matrix as `multiply` takes it."""
        return [self.own_words(matrix, x) for x in self.work.depths] if self.tiling.held else matrix

    def part_of(self, store: Store, slot: Value, tile: Tile) -> Value:
        """The address of the features that the tile's results have."""
        return store.matrix(slot) + tile.part * (self.work.width // LINE * store.panel_bytes)

    @abstractmethod
    def run(self, body: Callable[[Tile], None]) -> None:
        """Set the grid, and have the multiplying warps run `body` for each of the block's tiles."""

    @abstractmethod
    def take(self, store: Store, tile: Tile, step: Value) -> Value:
        """Wait for the store's next load, and return its slot."""

    @abstractmethod
    def multiply(self, left: Left, store: Store, slot: Value) -> Fragment:
        """Start the products of the warp's rows with a stream's."""

    @abstractmethod
    def accumulate(self, sums: Fragment, weights: Words, store: Store, matrix: Value) -> None:
        """Start adding the weighted sums of a stream's rows."""

    @abstractmethod
    def release(self, store: Store, slot: Value) -> None:
        """The warp has finished with a slot."""

    @abstractmethod
    def wait(self, pending: int, fragments: Sequence[Fragment]) -> None:
        """Until at most `pending` products are unfinished, which makes `fragments` usable."""

    @abstractmethod
    def complete(self, fragments: Sequence[Fragment]) -> None:
        """Have these computed here, beside the running products, and not after the next `wait`."""

    def turn(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the start of a step's products."""
        return contextlib.nullcontext()
