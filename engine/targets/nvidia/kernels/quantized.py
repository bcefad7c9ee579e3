"""A quantized matrix times up to some hundred rows, on the tensor cores.

Each thread unpacks whole steps of two of a panel's rows in its registers, and they are `mma.sync`'s
left operand as they lie there: a product may sum in any order. The inputs are its right operand, 8
rows to a tile.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from engine.base.dtypes import DType, bfloat16, encode, float32, int32
from engine.base.expr import ceil_div
from engine.base.quantized import PANEL, STEP, BlockFormat
from engine.graph.movement import pad, permute, reshape
from engine.ir.builder import Builder
from engine.ir.launch import power_of_two
from engine.ir.program import Array, Value, Variable
from engine.ir.target import Target
from engine.kernels.gemm.template import Epilogue, Product, Template
from engine.kernels.unpacking import Group, Step, Unpacker
from engine.targets.nvidia import ptx
from engine.targets.nvidia.instructions import WARP

MOST_ROWS = 256  # More repay unpacking the matrix for the large tiles of a plain product.
_TILE, _QUAD, _VECTOR = 8, 4, 8  # rows of the inputs; threads; inputs in 16 bytes
_TURN = _QUAD * STEP  # the depth that a warp takes at once
_IN_PLACE = 2  # rows that are read as they lie. More are copied into the order of their use


class Shape(NamedTuple):
    tiles: int  # of a warp
    panels: int  # of a warp
    across: int  # warps that share the inputs
    along: int  # warps that share the depth
    splits: int = 1
    ahead: int = 1  # turns that are loaded at once


def ranked(product: Product, target: Target) -> list[Template]:
    rows, columns, depth = map(product.size, (product.rows, product.columns, product.depth))
    if not product.packed or rows > MOST_ROWS or not product.dtype.is_half:
        return []
    tiles, turns = min(power_of_two(ceil_div(rows, _TILE)), 8), ceil_div(depth, _TURN)
    if tiles == 1:
        along = min(power_of_two(turns), 8)
        return [QuantizedProduct(product, Shape(1, 1, 1, along, ahead=2 - turns // along % 2))]
    blocks = ceil_div(columns, 8 * PANEL) * ceil_div(rows, tiles * _TILE)
    splits = max(min(2 * target.cores // blocks, turns // 4), 1)
    return [QuantizedProduct(product, Shape(tiles, 2, 4, 1, splits))]


class QuantizedProduct(Template):
    name = "mma_quantized"

    def __init__(self, product: Product, shape: Shape) -> None:
        assert product.packed
        (words, self._form), self._shape, self.splits = product.packed, shape, shape.splits
        self._rows, self._columns = product.size(product.rows), product.size(product.columns)
        self._depth, left = product.size(product.depth), product.left_rows()
        self._turns = ceil_div(self._depth, _TURN)
        if self._rows > _IN_PLACE:
            left = pad(left, 0, 0, -self._rows % (shape.tiles * _TILE))
            left = pad(left, 1, 0, -self._depth % _TURN)
            tiled = left.shape[0] // _TILE, _TILE, self._turns, _QUAD, STEP // _VECTOR, _VECTOR
            left = permute(reshape(left, tiled), (0, 2, 4, 1, 3, 5))
        self.operands = left, words

    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        (left, words), (tiles, panels, across, along, splits, ahead) = operands, self._shape
        height, width = tiles * _TILE, across * panels * PANEL
        stacks, strips = ceil_div(self._rows, height), ceil_div(self._columns, width)
        block, thread = k.grid(stacks * strips * splits, across * along * WARP), k.thread()
        k.kernel.resident_blocks = 4 if tiles * panels == 1 else 2
        top, split = block % stacks * height, block // (stacks * strips)
        first, warp = block // stacks % strips * width, thread // WARP
        quad, place = thread % WARP // _QUAD, thread % _QUAD
        own = [(warp % across * panels + n) * PANEL + 2 * quad for n in range(panels)]
        last = ceil_div(self._columns, PANEL) * PANEL - 2
        columns = [k.minimum(first + column, last) for column in own]
        unpacker, steps = Unpacker(k, words, self._form, self._depth, 2), self._depth // STEP
        sums = [[_zeros(k) for _ in range(tiles)] for _ in own]
        stride = along * splits
        is_ragged = steps % (_QUAD * stride * ahead) > 0
        with k.loop(split * along + warp // across, self._turns, stride * ahead) as start:
            loaded = []
            for turn in (start + n * stride for n in range(ahead)):
                number = k.minimum(wanted := turn * _QUAD + place, steps - 1)
                parts = [unpacker.step(column, number) for column in columns]
                real = wanted < steps if is_ragged else True
                loaded.append((number, real, [(part, list(part.groups())) for part in parts]))
            for number, real, grouped in loaded:
                weights = [_weights(k, x, groups, self._form, left.dtype) for x, groups in grouped]
                for vector, tile in itertools.product(range(STEP // _VECTOR), range(tiles)):
                    x = self._inputs(k, left, top + tile * _TILE, quad, number, vector)
                    x, types = k.where(real, x.bitcast(int32), 0), [left.dtype] * 2
                    for pairs, totals in zip(weights, sums, strict=True):
                        for n in (0, 2):
                            a = [*pairs[4 * vector + n], *pairs[4 * vector + n + 1]]
                            ptx.multiply_in_warp(k, totals[tile], a, [x[n], x[n + 1]], types)
        self._finish(k, sums, own, (split, top, first), epilogue)

    def _finish(
        self,
        k: Builder,
        sums: Sequence[Sequence[list[Variable]]],
        own: Sequence[Value],
        corner: tuple[Value, Value, Value],
        epilogue: Epilogue,
    ) -> None:
        """Add up the warps that share the depth. `own` has this thread's columns in the block."""
        (tiles, panels, across, along, *_), (split, top, first) = self._shape, corner
        shown, width, thread = min(tiles * _TILE, self._rows), across * panels * PANEL, k.thread()
        board = k.shared(float32, along * shown * (pitch := width + 4))
        for column, by_tiles in zip(own, sums, strict=True):
            for (tile, totals), n in itertools.product(enumerate(by_tiles), (0, 1)):
                with k.when((row := 2 * (thread % _QUAD) + (tile * _TILE + n)) < shown):
                    at = (thread // WARP // across * shown + row) * pitch + column
                    k.store(board, at, k.pack([x.get() for x in totals[n::2]]), 2)
        k.barrier()
        lanes = min(self._columns & -self._columns, 4 if shown * width > k.kernel.threads else 1)
        end = k.minimum(self._rows - top, shown) * width
        with k.loop(thread * lanes, end, k.kernel.threads * lanes) as item:
            row, column = item // width, item % width
            places = ((n * shown + row) * pitch + column for n in range(along))
            total, *others = (k.load(board, at, lanes, lanes) for at in places)
            with k.when(first + column < self._columns):
                epilogue(split * self._rows + top + row, first + column, sum(others, total), lanes)

    def _inputs(
        self, k: Builder, left: Array, top: Value, quad: Value, step: Value, vector: int
    ) -> Value:
        """A vector of a step, of the row `quad` of the tile from `top` on."""
        if self._rows <= _IN_PLACE:
            at = quad % self._rows * self._depth + step * STEP + vector * _VECTOR
        else:
            line = (top // _TILE * self._turns + step // _QUAD) * (STEP // _VECTOR) + vector
            at = ((line * _TILE + quad) * _QUAD + step % _QUAD) * _VECTOR
        return k.load(left, at, _VECTOR, _VECTOR)


def _zeros(k: Builder) -> list[Variable]:
    return [k.variable(k.const(0, float32)) for _ in range(4)]


def _weights(
    k: Builder, step: Step, groups: Sequence[Group], form: BlockFormat, dtype: DType
) -> list[list[Value]]:
    """For each pair of a step's weights, a word of each of the two rows.

    Codes that fit go into the mantissa of a power of two, and are then scaled by pairs.
    """

    def word(low: Value, high: Value) -> Value:
        return k.pack([low, high]).cast(dtype).bitcast(int32)

    mantissa, found = 7 if dtype is bfloat16 else 10, []
    if not form.is_uniform or form.bits > mantissa:
        for group in groups:
            for place in group.places[::2]:
                low, high = step.weight(group, place), step.weight(group, place + 1)
                found.append([word(low[row], high[row]) for row in (0, 1)])
        return found
    power, one, shift = (
        int(encode(x, dtype).view("u2")) * 0x10001
        for x in (2**mantissa, 1, -(2**mantissa) - form.zero)
    )
    for places, scale, offset in groups:
        offset = k.const(0, float32, 2) if offset is None else offset
        settings = [[word(x[row], x[row]) for x in (scale, offset)] for row in (0, 1)]
        for place in places[::2]:
            codes = (step.pair(place // 2) | power).bitcast(int32)
            levels = (ptx.fma_pairs(k, codes[row], one, shift, dtype) for row in (0, 1))
            pairs = zip(levels, settings, strict=True)
            found.append([ptx.fma_pairs(k, level, a, b, dtype) for level, (a, b) in pairs])
    return found
