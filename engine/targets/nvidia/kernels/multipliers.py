"""Multiplying the slices in shared memory: by warps (`mma.sync`) or by warpgroups (`wgmma`)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from engine.base.dtypes import float32, int32, int64
from engine.ir.builder import Builder
from engine.ir.program import Value, Variable
from engine.targets.nvidia import ptx
from engine.targets.nvidia.kernels.problem import LINE, Problem
from engine.targets.nvidia.kernels.tiles import (
    GROUP,
    PANEL_BYTES,
    SWIZZLE_BYTES,
    WARP,
    Slice,
    Tiling,
)

SLAB = 16  # rows of a warp's fragment, and the depth of one instruction
GROUP_ROWS = SLAB * GROUP // WARP  # of one wgmma


@dataclass(frozen=True)
class Fragments:
    """How a tile's sums are spread over the warps, each of which holds slabs of 16 rows.

    In a slab, sum n of a lane is at row lane // 4 + 8 × (n // 2 % 2) and at column
    8 × (n // 4) + 2 × (lane % 4) + n % 2.
    """

    tiling: Tiling
    by_groups: bool

    @property
    def slabs(self) -> int:
        return self.tiling.rows // (SLAB * self.tiling.row_warps)

    @property
    def columns(self) -> int:
        return self.tiling.columns // self.tiling.column_warps

    @property
    def slab_distance(self) -> int:
        """Rows from one of a warp's slabs to its next."""
        return GROUP_ROWS if self.by_groups else SLAB

    def origin(self, warp: Value) -> tuple[Value, Value]:
        """A warp's first row and column in the tile."""
        down, across = warp % self.tiling.row_warps, warp // self.tiling.row_warps
        if self.by_groups:
            return down // 4 * (self.slabs * GROUP_ROWS) + down % 4 * SLAB, across * self.columns
        return down * (self.slabs * SLAB), across * self.columns

    def zeros(self, k: Builder) -> list[list[Variable]]:
        zero = k.const(0, float32)
        return [[k.variable(zero) for _ in range(self.columns // 2)] for _ in range(self.slabs)]


class WarpMultiplier:
    """Each warp loads fragments to registers, one instruction's depth ahead of their use."""

    def __init__(
        self, k: Builder, problem: Problem, tiling: Tiling, slices: Sequence[Slice], warp: Value
    ) -> None:
        self.k, self.problem, self.slices = k, problem, slices
        self.fragments = Fragments(tiling, by_groups=False)
        self.sums = self.fragments.zeros(k)
        lane = k.thread().cast(int32) % WARP
        line, low, high = lane % 8, lane // 8 % 2 * 8, lane // 16 * 8
        row, column = self.fragments.origin(warp)
        # The four matrices of one load go down the rows first, but along the depth for columns.
        corners = (row + low, high), (column + high, low)
        self.offsets = [
            layout.offset(*((outer, depth + line) if layout.transposed else (outer + line, depth)))
            for layout, (outer, depth) in zip(slices, corners, strict=True)
        ]

    def _load(self, depth: int) -> list[list[tuple[Value, ...]]]:
        extents = self.fragments.slabs * SLAB, self.fragments.columns
        return [
            [
                ptx.load_matrices(
                    self.k, start + layout.moved(offset, outer, depth), layout.transposed
                )
                for outer in range(0, extent, SLAB)
            ]
            for layout, start, offset, extent in zip(
                self.slices, self.starts, self.offsets, extents, strict=True
            )
        ]

    def start(self, left: Value, right: Value) -> None:
        """Begin on the slices at two shared addresses."""
        self.starts = left, right
        self.loaded = self._load(0)

    def finish(self) -> None:
        depths, dtype = (
            range(0, min(self.problem.depth.size, LINE), SLAB),
            self.problem.product.dtype,
        )
        for depth in depths:
            lefts, rights = self.loaded
            if depth + SLAB in depths:
                self.loaded = self._load(depth + SLAB)
            halves = [right[half : half + 2] for right in rights for half in (0, 2)]
            for sums, left in zip(self.sums, lefts, strict=True):
                for n, right in enumerate(halves):
                    ptx.multiply_in_warp(self.k, sums[4 * n : 4 * n + 4], left, right, dtype)


class GroupMultiplier:
    """Each warpgroup has the tensor cores read the slices, while its threads go on."""

    def __init__(
        self, k: Builder, problem: Problem, tiling: Tiling, slices: Sequence[Slice], warp: Value
    ) -> None:
        self.k, self.problem, self.slices = k, problem, slices
        self.fragments = Fragments(tiling, by_groups=True)
        self.sums = self.fragments.zeros(k)
        self.group_start = warp // 4 * slices[0].start(self.fragments.slabs * GROUP_ROWS, 0)

    def _descriptor(self, layout: Slice, address: Value, outer: int, depth: int) -> Value:
        """Fields of 14 bits count in 16 bytes: the start, the next panel, the next 8 lines."""
        low = (address & 0x3FFFF) // 16 + layout.start(outer, depth) // 16
        low += PANEL_BYTES // 16 << 16
        swizzle_of_128_bytes = 1 << 30
        high = self.k.const(SWIZZLE_BYTES // 16 | swizzle_of_128_bytes, int32)
        return self.k.pack([low, high]).bitcast(int64)

    def start(
        self, left: Value, right: Value, shifts: Sequence[int] = (0,), filled: int = LINE
    ) -> None:
        """With several `shifts`, each of as many right slices meets the left one that far down.

        `filled` is the depth that the slices hold.
        """
        k, (left_layout, right_layout) = self.k, self.slices
        transposed = left_layout.transposed, right_layout.transposed
        left += self.group_start
        ptx.begin_group_products(k)
        for tap, shift in enumerate(shifts):
            for depth in range(0, min(self.problem.depth.size, filled), SLAB):
                b = self._descriptor(right_layout, right + tap * right_layout.nbytes, 0, depth)
                for slab, sums in enumerate(self.sums):
                    a = self._descriptor(left_layout, left, slab * GROUP_ROWS + shift, depth)
                    ptx.multiply_in_group(k, sums, (a, b), transposed, self.problem.product.dtype)
        ptx.commit_group_products(k)

    def finish(self) -> None:
        ptx.wait_for_group_products(self.k, 0)
