"""Elementwise GPU kernels that read an operand across its rows, as a transposed copy does.

A thread loads a small block in vectors along one axis, turns it in its registers, and computes
vectors along the other. A warp's blocks make whole sectors of memory in both directions.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from engine.base.dtypes import bool_, int32
from engine.base.expr import ceil_div
from engine.ir.builder import Builder
from engine.ir.launch import block_size
from engine.ir.program import Value
from engine.ir.tiles.memory import VECTOR_BYTES
from engine.kernels.loops.addressing import known, lane
from engine.kernels.loops.evaluate import Buffers, Evaluator
from engine.kernels.loops.nest import Nest, bind, size_of
from engine.kernels.loops.schedule import weight
from engine.kernels.loops.transposing import Crossing, find_crossing

_LEAST_ELEMENTS, _MOST_WEIGHT = 1 << 16, 32  # the formula is written out for each row of a block
_HELD_BYTES, _LEAST_RUN = 256, 8  # of a thread's block, and of its vectors
_WARP_ACROSS, _DOWN = 4, 8  # threads


class Blocks(NamedTuple):
    crossing: Crossing
    high: int  # elements along the crossing's axis
    wide: int  # and along the innermost one


def blocks_of(nest: Nest) -> Blocks | None:
    if nest.reduced or size_of(nest.axes) < _LEAST_ELEMENTS or weight(nest) > _MOST_WEIGHT:
        return None
    if not (crossing := find_crossing(nest, lambda dtype: dtype is not bool_)):
        return None
    loaded = [load.dtype.itemsize for load in crossing.loads]
    stored = min(member.node.dtype.itemsize for member in nest.members)
    high = math.gcd(crossing.axis.size, VECTOR_BYTES // max(loaded))
    wide = math.gcd(nest.axes[-1].size, max(VECTOR_BYTES // stored, 4 // min(loaded)))
    while high * wide * sum(loaded) > _HELD_BYTES and wide > 1:
        wide //= 2
    fills = crossing.axis.size >= _DOWN * high and nest.axes[-1].size >= _WARP_ACROSS * wide
    has_words = min(high, wide) * min(loaded) >= 4 and high * max(loaded) >= _LEAST_RUN
    return Blocks(crossing, high, wide) if fills and has_words else None


def emit(k: Builder, nest: Nest, buffers: Buffers, blocks: Blocks) -> None:
    ((outer, loads), high, wide), inner = blocks, nest.axes[-1]
    others = [axis for axis in nest.axes[:-1] if axis is not outer]
    rows, columns = outer.size // high, inner.size // wide
    threads = min(block_size(k.target), _DOWN * (1 << columns.bit_length() - 1))
    down, across = ceil_div(rows, _DOWN), ceil_div(columns, threads // _DOWN)
    number, thread = k.grid(size_of(others) * down * across, threads), k.thread()
    row = number % down * _DOWN + thread % _DOWN
    column = number // down % across * (threads // _DOWN) + thread // _DOWN
    fixed = bind(others, known(number // (down * across), size_of(others)))
    top, left = known(row, rows) * high, known(column, columns) * wide
    with k.when((row < rows) & (column < columns)):
        places = (bind([outer], top + lane(high)) | bind([inner], left + n) for n in range(wide))
        readers = [Evaluator(k, buffers, nest, fixed | place, high) for place in places]
        turned = {load: _turned(k, [at.vector(load) for at in readers]) for load in loads}
        for n in range(high):
            place = bind([outer], top + n) | bind([inner], left + lane(wide))
            evaluator = Evaluator(k, buffers, nest, fixed | place, wide)
            evaluator.provide({load: vectors[n] for load, vectors in turned.items()})
            evaluator.store_all(nest.members)


def _turned(k: Builder, lines: Sequence[Value]) -> list[Value]:
    """Lane n of each line, for each n. Narrow elements are shuffled a word at a time."""
    dtype, lanes = lines[0].dtype, lines[0].lanes
    if (count := 4 // dtype.itemsize) <= 1:
        return [k.pack([line[n] for line in lines]) for n in range(lanes)]
    words, rows = [line.bitcast(int32) for line in lines], list[Value]()
    for place in range(lanes // count):
        own = [word[place].bitcast(dtype) for word in words]
        squares = [_square(k, own[n : n + count]) for n in range(0, len(own), count)]
        for parts in zip(*squares, strict=True):
            rows.append(k.pack([part.bitcast(int32) for part in parts]).bitcast(dtype))
    return rows


def _square(k: Builder, lines: list[Value]) -> list[Value]:
    """To take the even lanes of pairs, and then the odd ones, transposes in log n rounds."""
    count = len(lines)
    for _ in range(count.bit_length() - 1):
        pairs = [lines[n : n + 2] for n in range(0, count, 2)]
        lines = [k.select(pair, range(odd, 2 * count, 2)) for odd in (0, 1) for pair in pairs]
    return lines
