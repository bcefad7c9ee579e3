"""Products of small matrices that a task keeps in its scratch space."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.ir.builder import Builder
from engine.ir.program import Array, Operand, Value
from engine.ir.target import Target

_TALLEST = 12  # rows of a register tile


class Matrix(NamedTuple):
    """Element (i, j) lies at start + i × row_step + j × column_step."""

    array: Array
    row_step: int
    column_step: int = 1
    start: Operand = 0

    def at(self, row: Operand, column: Operand) -> Operand:
        return row * self.row_step + column * self.column_step + self.start

    def transposed(self) -> Matrix:
        return self._replace(row_step=self.column_step, column_step=self.row_step)


def tallest_tile(target: Target, vectors: int) -> int:
    """Beside the sums, registers hold one operand's part of a step, and an element of the other."""
    fits = (n for n in range(1, _TALLEST + 1) if n * vectors + min(n, vectors) < target.registers)
    return max(fits)


def tile_vectors(target: Target, vectors: int) -> int:
    """The best count across a register tile, of those that divide a row's."""
    choices = (4, 3, 2, 1) if target.registers > 16 else (2, 3, 1)
    return next(count for count in choices if vectors % count == 0)


def transposed(k: Builder, rows: Sequence[Value]) -> list[Value]:
    """Of a square whose side is a power of two. Each round swaps blocks across the diagonal."""
    rows, side = list(rows), len(rows)
    for gap in (side >> n for n in range(1, side.bit_length())):
        for top in (n for n in range(side) if not n & gap):
            pair, lanes = rows[top : top + gap + 1 : gap], range(side)
            rows[top] = k.select(pair, [side + n - gap if n & gap else n for n in lanes])
            rows[top + gap] = k.select(pair, [side + n if n & gap else n + gap for n in lanes])
    return rows


def multiply(
    k: Builder,
    out: Matrix,
    left: Matrix,
    right: Matrix,
    shape: tuple[int, int, Operand],
    finish: Callable[[Value, Operand, Operand], Value] = lambda sums, at, column: sums,
) -> None:
    """out = finish(left × right, its offset, its column), for a `shape` of (rows, columns, depth).

    The rows of `out` and of `right` are whole, aligned vectors.
    """
    (rows, columns, depth), lanes = shape, k.target.vector_bytes // out.array.dtype.itemsize
    vectors = tile_vectors(k.target, columns // lanes)
    places, tallest = range(0, vectors * lanes, lanes), tallest_tile(k.target, vectors)

    def strip(top: Operand, height: int) -> None:
        with k.loop(0, columns, vectors * lanes) as first:
            zero = k.const(0, out.array.dtype, lanes)
            sums = [[k.variable(zero) for _ in places] for _ in range(height)]
            with k.loop(0, depth, unroll=2) as n:
                line = [k.load(right.array, right.at(n, first + x), lanes, lanes) for x in places]
                for row, totals in enumerate(sums):
                    element = k.load(left.array, left.at(top + row, n))
                    for vector, total in zip(line, totals, strict=True):
                        total.set(k.fma(element, vector, total.get()))
            for row, totals in enumerate(sums):
                for place, total in zip(places, totals, strict=True):
                    at = out.at(top + row, first + place)
                    k.store(out.array, at, finish(total.get(), at, first + place), lanes)

    if whole := rows - rows % tallest:
        with k.loop(0, whole, tallest) as top:
            strip(top, tallest)
    if whole < rows:
        strip(whole, rows - whole)
