"""Elementwise and reducing kernels for GPUs. Neighbouring threads take neighbouring vectors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial

from engine.base.expr import Atom, ceil_div
from engine.ir.builder import Builder
from engine.ir.butterfly import Butterfly
from engine.ir.launch import each
from engine.ir.program import Value
from engine.kernels.loops import blocks
from engine.kernels.loops.addressing import known, lane
from engine.kernels.loops.evaluate import Buffers, Evaluator
from engine.kernels.loops.nest import Axis, Nest, bind, part_variable, size_of
from engine.kernels.loops.rows import emit_rows
from engine.kernels.loops.schedule import gpu_tiling, held_tiling, is_row_wise, weight
from engine.kernels.loops.stash import Stash
from engine.kernels.loops.sweeps import Bindings, emit_sweeps
from engine.kernels.loops.terms import TermKind, index_test

_MOST_JOINED, _MOST_JOINED_WEIGHT = 4, 100  # parts, and the instructions that each repeats
_LEAST_JOINED_RUN = 16  # elements, so that a warp takes whole sectors of memory


def emit(k: Builder, nest: Nest, buffers: Buffers) -> None:
    if tiling := held_tiling(nest, k.target):
        emit_rows(k, nest, buffers, tiling)
        return
    if nest.reduced:
        _emit_reduction(k, nest, buffers)
        return
    if found := blocks.blocks_of(nest):
        blocks.emit(k, nest, buffers, found)
        return
    _emit_map(k, nest, buffers)


def _emit_map(k: Builder, nest: Nest, buffers: Buffers) -> None:
    """Of a concatenation, a thread takes the same vector of each part.

    It then computes only that part's formula, and the parts share what they load.
    """
    axes, shifts = nest.axes, [dict[Atom, int]()]
    if found := _joined_axis(nest):
        axis, length = found
        axes = [x._replace(size=length) if x is axis else x for x in axes]
        shifts = [{axis.atom: start} for start in range(0, axis.size, length)]
    lanes = math.gcd(gpu_tiling(nest, k.target).lanes, axes[-1].size if axes else 1)
    with each(k, vectors := size_of(axes) // lanes, lanes) as vector:
        first = bind(axes, known(vector, vectors) * lanes + lane(lanes))
        bindings = (first | {x: first[x] + n for x, n in shift.items()} for shift in shifts)
        places = [Evaluator(k, buffers, nest, each, lanes) for each in bindings]
        for at, member in itertools.product(places, nest.members):  # A store would end the sharing.
            at.of(member)
        for at in places:
            at.store_all(nest.members)


def _joined_axis(nest: Nest) -> tuple[Axis, int] | None:
    """An axis that the nest's tests cut into a few equal parts, and their length."""
    tests = [test for term in nest.terms() if (test := index_test(term))]
    for axis in reversed(nest.axes) if weight(nest) <= _MOST_JOINED_WEIGHT else ():
        own = [(x.constant, bound) for x, bound in tests if x.terms == {axis.atom: 1}]
        length = math.gcd(axis.size, *itertools.chain(*own))
        is_wide = axis is not nest.axes[-1] or not length % _LEAST_JOINED_RUN
        if 1 < axis.size // length <= _MOST_JOINED and is_wide:
            return axis, length
    return None


def _emit_reduction(k: Builder, nest: Nest, buffers: Buffers) -> None:
    lanes, across, along, results, extent = gpu_tiling(nest, k.target)
    row_wise, groups = is_row_wise(nest), ceil_div(results, across)
    kept_lanes, walk_lanes = (1, lanes) if row_wise else (lanes, 1)
    block, thread = k.grid(groups * nest.parts, across * along), k.thread()
    slot, turn = (
        (thread // along, thread % along) if row_wise else (thread % across, thread // across)
    )
    result, part = block % groups * across + slot, block // groups

    # Threads past the end do no steps and store nothing, but they meet the others at barriers.
    active = result < results
    at = known(k.minimum(result, results - 1), results) * kept_lanes + lane(kept_lanes)
    kept = bind(nest.kept, at)
    kept |= {atom: known(part, nest.parts) for atom in part_variable(nest.parts).variables}
    length = ceil_div(ceil_div(extent, nest.parts), along) * along
    stop = k.where(active, k.minimum((part + 1) * length, extent), 0)
    is_light = weight(nest) * lanes < 200 * (nest.last_stage + 1) ** 2
    unroll = 4 if is_light and length >= 4 * along else 1

    def stretch(
        first: Value, end: Value, bound: int, unroll: int
    ) -> Iterator[tuple[Bindings, int]]:
        with k.loop(first, end, along, unroll) as step:
            yield bind(nest.reduced, known(step, bound) * walk_lanes + lane(walk_lanes)), walk_lanes

    def walk() -> Iterator[tuple[Bindings, int]]:
        if unpadded := _unpadded(nest) // walk_lanes:  # whose tests for padding then fall away
            yield from stretch(turn, k.minimum(stop, unpadded), unpadded, unroll)
            yield from stretch(turn + unpadded, stop, extent, 1)
        else:
            yield from stretch(part * length + turn, stop, extent, unroll)

    share = Butterfly(k, 1 if row_wise else across, along)
    writer = partial(k.when, active & turn.eq(0))
    stash = Stash(k, nest, row_wise and across == 1)
    emit_sweeps(k, nest, buffers, kept, kept_lanes, walk_lanes, walk, share, writer, active, stash)


def _unpadded(nest: Nest) -> int:
    """The length of whole rows before the padding at their end, or 0 if they have none."""
    if len(nest.reduced) > 1 or nest.parts > 1:
        return 0
    (axis,), tests = nest.reduced, (term.arg for term in nest.terms() if term.op is TermKind.INDEX)
    sizes = [size for place, size in tests if size and place == axis.variable and size < axis.size]
    return min(sizes, default=0)
