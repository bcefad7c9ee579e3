"""Elementwise GPU kernels that read or write across their rows, as a transposed copy does.

A thread takes a small block. It accesses it in vectors along either axis, and turns it in its
registers. A warp's blocks make whole sectors of memory in both directions.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from engine.base.dtypes import bool_, int32
from engine.base.expr import Expr, ceil_div
from engine.ir.builder import Builder
from engine.ir.launch import block_size
from engine.ir.program import Value
from engine.ir.tiles.memory import VECTOR_BYTES
from engine.kernels.loops.addressing import known, lane
from engine.kernels.loops.evaluate import Buffers, Evaluator
from engine.kernels.loops.nest import Axis, Nest, bind, size_of
from engine.kernels.loops.schedule import weight
from engine.kernels.loops.terms import Term
from engine.kernels.loops.transposing import find_crossing

_LEAST_ELEMENTS, _MOST_WEIGHT = 1 << 16, 32  # the formula is written out for each row of a block
_HELD_BYTES, _LEAST_RUN = 256, 8  # of a thread's block, and of its vectors
_WARP = 32


class Blocks(NamedTuple):
    axis: Axis  # the outer one
    high: int  # elements along it
    wide: int  # and along the innermost one
    down: int  # neighbouring threads, along the outer axis
    loads: Sequence[Term] = ()  # that run on along it


def blocks_of(nest: Nest) -> Blocks | None:
    if nest.reduced or size_of(nest.axes) < _LEAST_ELEMENTS:
        return None
    if not (blocks := _for_stores(nest) if nest.turned else _for_loads(nest)):
        return None
    axis, high, wide, down, _ = blocks
    fills = axis.size >= down * high and nest.axes[-1].size >= _WARP // down * wide
    return blocks if fills else None


def _for_loads(nest: Nest) -> Blocks | None:
    crossing = find_crossing(nest, lambda dtype: dtype is not bool_)
    if not crossing or weight(nest) > _MOST_WEIGHT:
        return None
    loaded = [load.dtype.itemsize for load in crossing.loads]
    stored = min(member.node.dtype.itemsize for member in nest.members)
    high = math.gcd(crossing.axis.size, VECTOR_BYTES // max(loaded))
    wide = math.gcd(nest.axes[-1].size, max(VECTOR_BYTES // stored, 4 // min(loaded)))
    while high * wide * sum(loaded) > _HELD_BYTES and wide > 1:
        wide //= 2
    has_words = min(high, wide) * min(loaded) >= 4 and high * max(loaded) >= _LEAST_RUN
    return Blocks(crossing.axis, high, wide, 8, crossing.loads) if has_words else None


def _for_stores(nest: Nest) -> Blocks | None:
    """Turned members are bytes, and what they are made of is wider."""
    *_, outer, inner = nest.axes
    most = VECTOR_BYTES if weight(nest) <= _MOST_WEIGHT else _LEAST_RUN
    high, wide = math.gcd(outer.size, most), math.gcd(inner.size, _LEAST_RUN)
    return Blocks(outer, high, wide, 4) if min(high, wide) >= 4 else None


def emit(k: Builder, nest: Nest, buffers: Buffers, blocks: Blocks) -> None:
    (outer, high, wide, down, loads), inner = blocks, nest.axes[-1]
    others = [axis for axis in nest.axes[:-1] if axis is not outer]
    rows, columns = outer.size // high, inner.size // wide
    threads = min(block_size(k.target), down * (1 << columns.bit_length() - 1))
    stacks, strips = ceil_div(rows, down), ceil_div(columns, threads // down)
    number, thread = k.grid(size_of(others) * stacks * strips, threads), k.thread()
    row = number % stacks * down + thread % down
    column = number // stacks % strips * (threads // down) + thread // down
    fixed = bind(others, known(number // (stacks * strips), size_of(others)))
    top, left = known(row, rows) * high, known(column, columns) * wide

    def at(row: Expr, column: Expr, lanes: int) -> Evaluator:
        bindings = fixed | bind([outer], row) | bind([inner], column)
        return Evaluator(k, buffers, nest, bindings, lanes)

    with k.when((row < rows) & (column < columns)):
        by_columns = [at(top + lane(high), left + n, high) for n in range(wide)]
        by_rows = [at(top + n, left + lane(wide), wide) for n in range(high)]
        for load in loads:
            vectors = _turned(k, [place.vector(load) for place in by_columns])
            for place, vector in zip(by_rows, vectors, strict=True):
                place.provide({load: vector})
        # All are computed before any is stored, so that the loads overlap.
        found = [(m, [place.vector(m.term) for place in by_rows]) for m in nest.members]
        for member, vectors in ((m, vectors) for m, vectors in found if m.stored):
            places = by_rows
            if member.role == "turned":
                places, vectors = by_columns, _turned(k, vectors)
            for place, vector in zip(places, vectors, strict=True):
                place.store(member.node, member.offset, vector)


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
