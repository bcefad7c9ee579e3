"""Kernels whose steps depend on their order: scans, scatters, and the merges of a sort."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from engine.base.expr import ceil_div
from engine.base.opcodes import Op, neutral
from engine.ir.builder import Builder
from engine.ir.launch import block_size, each
from engine.ir.program import Value
from engine.kernels.loops.addressing import known, lane
from engine.kernels.loops.evaluate import Buffers, Evaluator
from engine.kernels.loops.nest import Nest, bind, size_of
from engine.kernels.loops.sweeps import Bindings
from engine.kernels.loops.terms import TermKind, reachable

_STRETCHES = 4


def _lanes(k: Builder, nest: Nest) -> int:
    """Vectors serve where the innermost axis is independent and lies in a row in the result."""
    if not nest.axes or nest.axes[-1].reduced:
        return 1
    last = nest.axes[-1]
    variable = last.atom
    (member,) = nest.members
    indices = reachable(member.term.sources[1].sources) if member.term.op is TermKind.BUNDLE else []
    if member.offset.terms.get(variable) != 1 or any(
        variable in expression.variables for term in indices for expression in term.expressions
    ):
        return 1
    return min(last.size & -last.size, k.target.vector_bytes // 4)


@contextlib.contextmanager
def _independent(k: Builder, nest: Nest, lanes: int) -> Iterator[Bindings]:
    count = size_of(nest.kept) // lanes
    with each(k, count, size_of(nest.reduced) * lanes) as item:
        yield bind(nest.kept, known(item, count) * lanes + lane(lanes))


@contextlib.contextmanager
def _in_order(k: Builder, nest: Nest) -> Iterator[Bindings]:
    with k.loop(0, size_of(nest.reduced)) as step:
        yield bind(nest.reduced, known(step, size_of(nest.reduced)))


def emit_scan(k: Builder, nest: Nest, buffers: Buffers) -> None:
    (member,), lanes = nest.members, 1 if k.target.simt else _lanes(k, nest)
    dtype = member.node.dtype
    if _suits_warps(k, nest):
        _emit_warp_scan(k, nest, buffers)
        return
    with _independent(k, nest, lanes) as kept:
        total = k.variable(k.const(neutral(member.combine, dtype), dtype, lanes))
        with _in_order(k, nest) as step:
            at = Evaluator(k, buffers, nest, {**kept, **step}, lanes)
            total.set(k.apply(member.combine, total.get(), at.value(member.term)))
            at.store(member.node, member.offset, total.get())


def _suits_warps(k: Builder, nest: Nest) -> bool:
    """Sums of floats stay in order, so that they never fall and a zero never changes them."""
    (member,), warp = nest.members, k.target.warp
    is_exact = member.combine in (Op.MAX, Op.MIN) or not member.node.dtype.is_floating_point
    is_idle = size_of(nest.kept) < k.target.cores * block_size(k.target)
    is_long = bool(warp) and size_of(nest.reduced) >= warp
    return is_exact and is_long and (is_idle or nest.axes[-1].reduced)


def _emit_warp_scan(k: Builder, nest: Nest, buffers: Buffers) -> None:
    """A warp takes a row. It loads several stretches at once, and scans each among its lanes."""
    (member,), warp = nest.members, k.target.warp
    rows, length, combine = size_of(nest.kept), size_of(nest.reduced), member.combine
    start = k.const(neutral(combine, member.node.dtype), member.node.dtype)
    kept = bind(nest.kept, known(k.grid(rows, warp), rows))
    carried, stretches = k.variable(start), min(ceil_div(length, warp), _STRETCHES)

    def at(place: Value) -> Evaluator:
        step = bind(nest.reduced, known(k.minimum(place, length - 1), length))
        return Evaluator(k, buffers, nest, {**kept, **step}, 1)

    with k.loop(0, length, stretches * warp) as first:
        places = [first + n * warp + k.thread() for n in range(stretches)]
        for place, value in [(x, at(x).vector(member.term)) for x in places]:
            prefix = total = value  # What lies past the row's end reaches none of it.
            for distance in (1 << n for n in range(warp.bit_length() - 1)):
                other, is_later = k.exchange(total, distance), (k.thread() & distance).ne(0)
                prefix = k.where(is_later, k.apply(combine, other, prefix), prefix)
                total = k.apply(combine, total, other)
            with k.when(place < length):
                at(place).store(member.node, member.offset, k.apply(combine, carried.get(), prefix))
            carried.set(k.apply(combine, carried.get(), total))


def emit_scatter(k: Builder, nest: Nest, buffers: Buffers) -> None:
    """Axes that run along the base never collide, so they go in parallel; the rest in order."""
    (member,), lanes = nest.members, 1 if k.target.simt else _lanes(k, nest)
    combine, (new, old, *ends) = member.node.arg.combine, member.term.sources
    if ends:
        _emit_segments(k, nest, buffers)
        return
    with _independent(k, nest, lanes) as kept, _in_order(k, nest) as step:
        at = Evaluator(k, buffers, nest, {**kept, **step}, lanes)
        value = at.value(new)
        if combine not in (None, Op.ANY):
            value = k.apply(combine, at.value(old), value)
        at.store(member.node, member.offset, value)


def _emit_segments(k: Builder, nest: Nest, buffers: Buffers) -> None:
    """Each segment writes one place, so all go in parallel. See `passes.segments`."""
    (member,), (axis,), lanes = nest.members, nest.reduced, _lanes(k, nest)
    count = size_of(nest.kept) // lanes
    combine, (new, old, ends) = member.node.arg.combine, member.term.sources
    with each(k, axis.size * count, 1) as item:
        kept = bind(nest.kept, known(item % count, count) * lanes + lane(lanes))
        first = item // count

        def at(step: Value) -> Evaluator:
            return Evaluator(k, buffers, nest, {**kept, axis.atom: known(step, axis.size)}, lanes)

        end = at(first).value(ends).cast(k.index)
        with k.when(first < end):
            total = k.variable(at(first).vector(old))
            with k.loop(first, end, unroll=8) as step:
                value = at(step).vector(new)
                total.set(k.apply(combine, total.get(), value) if combine else value)
            at(first).store(member.node, member.offset, total.get())


def emit_merge(k: Builder, nest: Nest, buffers: Buffers) -> None:
    """Merge neighbouring sorted runs. Each piece of the result finds its start by bisection."""
    node = nest.head
    assert node
    order, keys, merged = buffers[node.sources[0]], buffers[node.sources[1]], buffers[node]
    length, level, piece = node.shape[-1], k.parameter(node.arg), 4 if k.target.simt else 1024
    width, pieces = k.const(1, k.index) << level, ceil_div(length, piece)
    with each(k, node.numel // length * pieces, 8 * min(piece, length)) as item:
        row, first = item // pieces * length, item % pieces * piece

        def key(place: Value) -> Value:
            return k.load(
                keys, row + k.load(order, row + k.minimum(place, length - 1)).cast(k.index)
            )

        taken = k.variable(first)  # from the left run, before this place
        with k.loop(first, k.minimum(first + piece, length)) as place:
            start = place & -(2 * width)
            middle, done = k.minimum(start + width, length), place - start
            end = k.minimum(middle + width, length)
            with k.when(done.eq(0) | place.eq(first)):
                taken.set(k.maximum(done - (end - middle), 0))
                most = k.variable(k.minimum(done, middle - start))
                with k.loop(0, level + 1), k.when(taken.get() < most.get()):
                    guess = (taken.get() + most.get()) >> 1
                    more = key(start + guess) <= key(middle + done - guess - 1)
                    taken.set(k.where(more, guess + 1, taken.get()))
                    most.set(k.where(more, most.get(), guess))
            left, right = start + taken.get(), middle + done - taken.get()
            from_left = (left < middle) & ((right >= end) | (key(left) <= key(right)))  # stable
            k.store(merged, row + place, k.load(order, row + k.where(from_left, left, right)))
            taken.set(taken.get() + from_left.cast(k.index))
