"""Elementwise CPU kernels that read an operand across its rows.

One by one, each element would cost a cache line. So a tile of the operand is first transposed
through registers into the scratch space.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from engine.base.dtypes import DType
from engine.base.expr import Atom, Expr, ceil_div
from engine.ir.builder import Builder
from engine.ir.launch import each
from engine.ir.program import Array, Value
from engine.kernels.loops.addressing import Addressing, known, lane
from engine.kernels.loops.evaluate import Buffers, Evaluator
from engine.kernels.loops.nest import Axis, Nest, bind, size_of
from engine.kernels.loops.terms import Term, TermKind
from engine.kernels.scratch import Matrix, transposed

_BLOCK = 8  # the side of a square that goes through the registers
_AREA, _WIDEST = 4096, 64  # of a tile
_MOST_LOADS = 8


class Crossing(NamedTuple):
    """Loads that run on along an outer axis, and jump along the innermost one."""

    axis: Axis
    loads: list[Term]


def find_crossing(
    nest: Nest, suits: Callable[[DType], bool] = lambda dtype: dtype.is_floating_point
) -> Crossing | None:
    if size_of(nest.axes) < _AREA or nest.axes[-1].size < _BLOCK:
        return None
    *outer, inner = nest.axes
    outside = set(nest.loads())
    atoms = {atom for axis in nest.axes for atom in (axis.atom, *axis.merged)}
    jumping = [
        term
        for term in nest.terms()
        if term.op is TermKind.LOAD and term.arg in outside and suits(term.dtype)
        if not term.arg.unsure and set(term.arg.offset.terms) <= atoms
        if term.arg.offset.terms.get(inner.atom, 0) >= _BLOCK
    ]
    for axis in outer:
        loads = [term for term in jumping if term.arg.offset.terms.get(axis.atom) == 1]
        if loads and axis.size >= _BLOCK:
            return Crossing(axis, loads[:_MOST_LOADS])
    return None


def emit(k: Builder, nest: Nest, buffers: Buffers, crossing: Crossing, lanes: int) -> None:
    outer, inner = crossing.axis, nest.axes[-1]
    others = [axis for axis in nest.axes[:-1] if axis is not outer]
    wide = min(inner.size, _WIDEST)
    high = min(outer.size, _AREA // wide // _BLOCK * _BLOCK)
    down, along = ceil_div(outer.size, high), ceil_div(inner.size, wide)
    tiles = {load: k.shared(load.dtype, high * wide) for load in crossing.loads}

    with each(k, size_of(others) * down * along, high * wide) as item:
        fixed = bind(others, known(item // (down * along), size_of(others)))
        wanted = item // along % down * high, item % along * wide
        # The last tiles move back, but compute only what is new: a result may replace an operand.
        top, left = k.minimum(wanted[0], outer.size - high), k.minimum(wanted[1], inner.size - wide)

        def bindings(row: Expr, column: Expr) -> dict[Atom, Expr]:
            return fixed | bind([outer], row) | bind([inner], column)

        corner = bindings(known(top, outer.size), known(left, inner.size))
        for load, tile in tiles.items():
            node, offset, _ = load.arg
            start = Addressing(k, 1).index(offset.substitute(corner))
            _transpose(
                k, tile, (high, wide), Matrix(buffers[node], offset.terms[inner.atom], 1, start)
            )

        def compute(row: Value, column: Value, width: int) -> None:
            at = (row - top) * wide + column - left
            place = known(row, outer.size), known(column, inner.size - width + 1) + lane(width)
            evaluator = Evaluator(k, buffers, nest, bindings(*place), width)
            evaluator.provide({load: k.load(tile, at, width) for load, tile in tiles.items()})
            evaluator.store_all(nest.members)

        whole = inner.size - inner.size % lanes
        with k.loop(wanted[0], top + high) as row:
            with k.loop(wanted[1], k.minimum(left + wide, whole), lanes) as column:
                compute(row, column, lanes)
            if whole < inner.size:
                with k.when((item % along).eq(along - 1)):
                    compute(row, k.const(whole, k.index), inner.size - whole)


def _transpose(k: Builder, tile: Array, shape: tuple[int, int], source: Matrix) -> None:
    high, wide = shape
    with k.loop(0, wide, _BLOCK) as column, k.loop(0, high, _BLOCK) as row:
        y, x = k.minimum(row, high - _BLOCK), k.minimum(column, wide - _BLOCK)
        lines = [k.load(source.array, source.at(x + n, y), _BLOCK) for n in range(_BLOCK)]
        for n, vector in enumerate(transposed(k, lines)):
            k.store(tile, (y + n) * wide + x, vector)
