"""Elementwise and reducing kernels for CPUs: tasks, and vectors along the innermost axis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from engine.base import expr
from engine.base.expr import Atom, Expr, ceil_div
from engine.ir.builder import Builder
from engine.ir.launch import TASK_ELEMENTS, each
from engine.ir.program import Value
from engine.kernels.loops import transposing
from engine.kernels.loops.addressing import known, lane
from engine.kernels.loops.evaluate import Buffers, Evaluator
from engine.kernels.loops.nest import Axis, Nest, bind, part_variable, size_of
from engine.kernels.loops.schedule import is_row_wise, weight
from engine.kernels.loops.sweeps import Bindings, emit_sweeps

_LEAST_LANES = 8
_LIGHT = 6  # instructions
_SHORT_ROW, _MANY_LOADS = 64, 2


@dataclass(frozen=True)
class _Runs:
    """Axes cut into runs: pieces of one innermost row, each a loop over vectors."""

    axes: Sequence[Axis]
    inner: int
    lanes: int
    longest: int  # vectors in a run

    @property
    def vectors(self) -> int:
        return self.inner // self.lanes

    @property
    def pieces(self) -> int:
        return ceil_div(self.vectors, self.longest)

    @property
    def count(self) -> int:
        return size_of(self.axes) // self.inner * self.pieces

    @property
    def elements(self) -> int:
        return ceil_div(self.inner, self.pieces)

    def walk(self, k: Builder, run: Value) -> Iterator[tuple[Bindings, int]]:
        """Sizes are static, so the end of a row is simply a shorter vector."""
        row = known(run // self.pieces, size_of(self.axes) // self.inner) * self.inner
        piece = run % self.pieces
        first = piece * self.longest
        with k.loop(first, k.minimum(first + self.longest, self.vectors)) as vector:
            at = row + known(vector, self.vectors) * self.lanes + lane(self.lanes)
            yield bind(self.axes, at), self.lanes
        if rest := self.inner % self.lanes:
            with k.when(self.pieces == 1 or piece.eq(self.pieces - 1)):
                yield bind(self.axes, row + (self.inner - rest) + lane(rest)), rest


def _lanes(k: Builder, nest: Nest) -> int:
    """Several registers at once where that hides the latency of a sum or of a long formula."""
    registers = 1
    if size_of(nest.axes) >= TASK_ELEMENTS:
        registers = 4 if nest.reduced and weight(nest) < 30 else 2
    lanes = k.target.vector_bytes // 4
    pieces = (
        n & -n for axis in nest.axes[-1:] for x in nest.expressions() for n in _pieces(x, axis.atom)
    )
    longest = 1 << nest.inner_size().bit_length() - 1
    return min([lanes * registers, longest, *(n for n in pieces if n >= _LEAST_LANES)])


def _pieces(place: Expr, axis: Atom) -> Iterator[int]:
    """The lengths into which it divides an axis. A vector across two pieces would be gathered."""
    for atom in place.terms:
        if atom.kind != "variable" and axis in atom.variables:
            yield from (
                [atom.bound] if atom.operand.terms.get(axis) == 1 else _pieces(atom.operand, axis)
            )


def _work(nest: Nest, elements: int) -> int:
    """A long formula repays a task with fewer elements."""
    return elements * min(ceil_div(weight(nest) + 1, _LIGHT), 8)


def _as_read(nest: Nest) -> list[Axis]:
    """The axes in the order to walk them. Short rows that are mostly read follow the operands."""
    large = [load for load in nest.loads() if 8 * load.node.numel >= size_of(nest.axes)]
    if not nest.axes or nest.axes[-1].size > _SHORT_ROW or len(large) < _MANY_LOADS:
        return nest.axes
    offset = max(large, key=lambda load: load.node.numel).offset
    origin = dict.fromkeys(offset.variables, expr.constant(0))

    def span(axis: Axis) -> float:
        last = offset.substitute(origin | {axis.atom: expr.constant(axis.size - 1)})
        return abs(last.constant - offset.substitute(origin).constant) / max(axis.size - 1, 1)

    return [*sorted(nest.axes[:-1], key=span, reverse=True), nest.axes[-1]]


def emit(k: Builder, nest: Nest, buffers: Buffers) -> None:
    lanes, inner = _lanes(k, nest), nest.inner_size()
    if not nest.reduced and (crossing := transposing.find_crossing(nest)):
        transposing.emit(k, nest, buffers, crossing, lanes)
    elif not nest.reduced:
        runs = _Runs(_as_read(nest), inner, lanes, 4096 // lanes)
        with each(k, runs.count, _work(nest, runs.elements)) as run:
            for bindings, width in runs.walk(k, run):
                Evaluator(k, buffers, nest, bindings, width).store_all(nest.members)
    elif is_row_wise(nest):
        _emit_rows(k, nest, buffers, _Runs(nest.reduced, inner, lanes, 4096 // lanes))
    else:
        _emit_columns(k, nest, buffers, lanes, inner)


def _part(nest: Nest, part: Value) -> Bindings:
    return {atom: known(part, nest.parts) for atom in part_variable(nest.parts).variables}


def _emit_rows(k: Builder, nest: Nest, buffers: Buffers, runs: _Runs) -> None:
    results, length = size_of(nest.kept), ceil_div(runs.count, nest.parts)
    with each(k, results * nest.parts, _work(nest, length * runs.elements)) as item:
        part = item % nest.parts
        kept = {**bind(nest.kept, known(item // nest.parts, results)), **_part(nest, part)}

        def walk() -> Iterator[tuple[Bindings, int]]:
            with k.loop(part * length, k.minimum((part + 1) * length, runs.count)) as run:
                yield from runs.walk(k, run)

        emit_sweeps(k, nest, buffers, kept, 1, runs.lanes, walk)


def _emit_columns(k: Builder, nest: Nest, buffers: Buffers, lanes: int, inner: int) -> None:
    extent = size_of(nest.reduced)
    length = ceil_div(extent, nest.parts)
    runs = _Runs(nest.kept, inner, lanes, max(max(256, 2 * TASK_ELEMENTS // length) // lanes, 1))
    with each(k, runs.count * nest.parts, length * runs.elements) as item:
        part = item // runs.count

        def walk() -> Iterator[tuple[Bindings, int]]:
            with k.loop(part * length, k.minimum((part + 1) * length, extent)) as step:
                yield bind(nest.reduced, known(step, extent)), 1

        for kept, width in runs.walk(k, item % runs.count):
            emit_sweeps(k, nest, buffers, {**kept, **_part(nest, part)}, width, 1, walk)
