"""The tensor cores' instructions and `cp.async`, as the records that the tile algorithms take."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from engine.base.dtypes import (
    DType,
    bfloat16,
    bool_,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    int8,
    int16,
    int32,
    int64,
    tfloat32,
    uint8,
)
from engine.base.expr import round_up
from engine.ir.builder import Builder
from engine.ir.functions.float8 import Conversions
from engine.ir.program import Value
from engine.ir.tiles.instructions import (
    AsynchronousCopies,
    Asynchrony,
    Grid,
    MatrixInstruction,
    Sums,
)
from engine.ir.tiles.layout import Digit, Dimension, Layout, layout_of
from engine.ir.tiles.memory import (
    LINE_BYTES,
    SWIZZLE_BYTES,
    Access,
    GlobalTile,
    SharedTile,
    Swizzled,
)
from engine.targets.nvidia import ptx

T = TypeVar("T")
Types = tuple[DType, DType]  # of the left operand and the right one
WARP, WARPGROUP = 32, 128  # threads
_SWIZZLE_OF_128_BYTES = 1 << 30
_BEYOND_E5M2 = 61440.0  # from which a number rounds to infinity
_QUADS, _QUAD = Digit(8, 4), Digit(4, 1)  # four neighbouring lanes share a row
_ROWS = [Digit(2), _QUADS]


def _in_order(grid: Sequence[Sequence[T]], run: int = 1) -> list[T]:
    """PTX numbers a fragment's registers run by run, down the rows first."""
    return [x for n in range(0, len(grid[0]), run) for row in grid for x in row[n : n + run]]


def _layouts(rows: list[Digit], dtype: DType) -> tuple[Layout, Layout, Layout]:
    """Of the sums, the left operand and the right one. The depth is 32 bytes."""
    depth = [Digit(2), _QUAD, Digit(32 // dtype.bits)]
    return layout_of(rows, [_QUAD, Digit(2)]), layout_of(rows, depth), layout_of([_QUADS], depth)


def _load(
    lane: Value, tile: SharedTile, rows: Sequence[int], is_left: bool
) -> Iterator[Sequence[Value]] | None:
    """`ldmatrix`, in the order that leaves an operand's registers side by side."""
    k, size = lane.builder, tile.array.dtype.itemsize
    if (
        not isinstance(tile.arrangement, Swizzled)
        or len(rows) % 2
        or (tile.transposed and size != 2)
    ):
        return None
    row, half = (lane // 8 % 2, lane // 16) if is_left else (lane // 16, lane // 8 % 2)
    line, along = tile.by_lines(row * 8, half * (16 // size))
    address = tile.offsets(line + lane % 8, along, as_addresses=True)

    def pair(first: int) -> Grid:
        a, b, c, d = ptx.load_matrices(k, address(*tile.by_lines(first, 0)), tile.transposed)
        return [(a, c), (b, d)] if is_left else [(a, b), (c, d)]

    return (words for first in rows[::2] for words in pair(first))


def _store(lane: Value, tile: SharedTile, words: Grid) -> None:
    """`stmatrix`, which only Hopper has."""
    k, ordered = lane.builder, _in_order(words)
    address = tile.offsets(lane % 16, lane // 16 * 8, as_addresses=True)
    for n in range(0, len(ordered), 4):
        ptx.store_matrices(k, address(0, 4 * n), ordered[n : n + 4])


def _mma(types: Types, k: Builder, sums: Sums, left: Grid, right: Grid, adds: bool) -> None:
    ptx.multiply_in_warp(k, _in_order(sums, 2), _in_order(left), _in_order(right), types)


def _descriptor(k: Builder, tile: SharedTile) -> Value:
    """Fields of 14 bits count in 16 bytes: the start, the next panel, the next 8 lines."""
    arrangement = tile.arrangement
    assert isinstance(arrangement, Swizzled)
    address = tile.address(k) + arrangement.unswizzled(*tile.corner) * tile.array.dtype.itemsize
    further = arrangement.unswizzled(*tile.shift) * tile.array.dtype.itemsize // 16
    low = ((address & 0x3FFFF) >> 4) + (further + (arrangement.lines * LINE_BYTES // 16 << 16))
    return k.pack([low, k.const(SWIZZLE_BYTES // 16 | _SWIZZLE_OF_128_BYTES, int32)]).bitcast(int64)


def _wgmma(
    types: Types, k: Builder, sums: Sums, left: Grid | SharedTile, right: SharedTile, adds: bool
) -> None:
    tiles = [x for x in (left, right) if isinstance(x, SharedTile)]
    words = [] if isinstance(left, SharedTile) else _in_order(left)
    operands = [*words, *(_descriptor(k, tile) for tile in tiles)]
    transposed = [tile.transposed for tile in tiles]
    ptx.multiply_in_group(k, _in_order(sums, 2), operands, transposed, types, adds)


_WARPGROUPS = Asynchrony(
    ptx.fence_async_proxy,
    ptx.begin_group_products,
    ptx.commit_group_products,
    ptx.wait_for_group_products,
    ptx.pin,
)
_FLOAT8 = float8_e4m3fn, float8_e5m2
# The operands' types, and the first compute capability that multiplies them.
_SINCE: dict[Types, int] = {
    (float16, float16): 75,
    (bfloat16, bfloat16): 80,
    (tfloat32, tfloat32): 80,
    (int8, int8): 80,
    **{(left, right): 89 for left in _FLOAT8 for right in _FLOAT8},
}


def _instruction(name: str, types: Types, rows: list[Digit], **own: Any) -> MatrixInstruction:
    left, right = types
    total = int32 if left.is_integer else float32
    threads = WARP * Dimension(tuple(rows)).size // 16
    own |= {"right_operand": right, "approximate": left.is_float8}
    return MatrixInstruction(name, left, total, threads, WARP, *_layouts(rows, left), **own)


@functools.cache
def tensor_cores(capability: int) -> tuple[MatrixInstruction, ...]:
    """The best first."""
    known = [types for types, since in _SINCE.items() if capability >= since]
    in_warps = [
        _instruction("mma", types, _ROWS, multiply=partial(_mma, types), load=_load)
        for types in known
    ]
    in_groups = [
        _instruction(
            "wgmma",
            types,
            [Digit(4, WARP), *_ROWS],
            multiply=partial(_wgmma, types),
            asynchrony=_WARPGROUPS,
            store=_store,
            transposes=types[0].is_half,
        )
        for types in known
    ]
    return (*(in_groups if capability == 90 else ()), *in_warps)


def _encode(x: Value, dtype: DType) -> Value:
    k, even = x.builder, x.builder.filled_up(x, round_up(x.lanes, 2))
    pairs = [ptx.encode_pair(k, even[n], even[n + 1], dtype) for n in range(0, x.lanes, 2)]
    codes = k.pack(pairs).bitcast(uint8)[: x.lanes]
    if dtype is float8_e4m3fn:
        return codes
    return k.where(abs(x) >= _BEYOND_E5M2, codes + 1, codes)  # infinity follows the largest


def _decode(codes: Value, dtype: DType) -> Value:
    k = codes.builder
    if codes.lanes % 4:
        pairs = k.filled_up(codes, round_up(codes.lanes, 2)).bitcast(int16)
        halves = [pairs[n] for n in range(pairs.lanes)]
    else:  # By whole words, or LLVM would load each pair alone.
        fours = codes.bitcast(int32)
        halves = [(fours[n] >> shift).cast(int16) for n in range(fours.lanes) for shift in (0, 16)]
    words = [ptx.decode_pair(k, half, dtype) for half in halves]
    return k.pack(words).bitcast(float16)[: codes.lanes].cast(float32)


FLOAT8_CONVERSIONS = Conversions(_encode, _decode)


def _copy(to: Value, source: GlobalTile, access: Access) -> None:
    k, size = to.builder, source.array.dtype.itemsize
    address = k.address(source.array) + access.offset.cast(int64) * size + access.shift * size
    ptx.copy_async(k, to, address, k.fit(access.inside, bool_, 1), source.reused)


CP_ASYNC = AsynchronousCopies(_copy, ptx.commit_copies, ptx.wait_for_copies)
