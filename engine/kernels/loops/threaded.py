"""Elementwise and reducing kernels for GPUs. Neighbouring threads take neighbouring vectors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial

from engine.base.expr import ceil_div
from engine.base.opcodes import Op
from engine.ir.builder import Builder
from engine.ir.butterfly import Butterfly
from engine.ir.launch import each
from engine.ir.program import Value
from engine.kernels.loops import blocks, unrolling
from engine.kernels.loops.addressing import known, lane
from engine.kernels.loops.evaluate import Buffers, Evaluator
from engine.kernels.loops.nest import Nest, bind, part_variable, size_of
from engine.kernels.loops.rows import emit_rows
from engine.kernels.loops.schedule import gpu_tiling, held_tiling, is_row_wise, weight
from engine.kernels.loops.stash import Stash
from engine.kernels.loops.sweeps import Bindings, emit_sweeps
from engine.kernels.loops.terms import TermKind

_BRANCHING = Op.DIV, Op.SQRT  # No load moves above them, so it would wait for the earlier ones.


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
    axes = (unrolled := unrolling.for_map(nest, k.target)).axes
    lanes = math.gcd(gpu_tiling(nest, k.target).lanes, axes[-1].size if axes else 1)
    with each(k, vectors := size_of(axes) // lanes, lanes) as vector:
        first = bind(axes, known(vector, vectors) * lanes + lane(lanes))
        places = [Evaluator(k, buffers, nest, x, lanes) for x in unrolled.places(first)]
        if any(term.op in _BRANCHING for term in nest.terms()):
            for at, term in itertools.product(places, nest.plain_loads()):
                at.value(term)
        for at, member in itertools.product(places, nest.members):  # A store would end the sharing.
            at.of(member)
        for at in places:
            at.store_all(nest.members)


def _emit_reduction(k: Builder, nest: Nest, buffers: Buffers) -> None:
    lanes, across, along, results, extent = gpu_tiling(nest, k.target)
    row_wise, groups = is_row_wise(nest), ceil_div(results, across)
    kept_lanes, walk_lanes = (1, lanes) if row_wise else (lanes, 1)
    unrolled = unrolling.for_reduction(nest)
    extent //= unrolled.count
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
    is_light = weight(nest) * lanes * unrolled.count < 200 * (nest.last_stage + 1) ** 2
    unroll = 4 if is_light and length >= 4 * along else 1

    def stretch(
        first: Value, end: Value, bound: int, unroll: int
    ) -> Iterator[tuple[Bindings, int]]:
        with k.loop(first, end, along, unroll) as step:
            at = bind(unrolled.axes, known(step, bound) * walk_lanes + lane(walk_lanes))
            yield from ((place, walk_lanes) for place in unrolled.places(at))

    is_plain = unrolled.count == 1
    stash = Stash(k, nest, row_wise and across == 1, along * walk_lanes * unroll * is_plain)
    # The tests for padding fall away before it starts, and so does the stash where it ends.
    ends = (_unpadded(nest) // walk_lanes, stash.length // walk_lanes) if is_plain else ()
    cuts = sorted({0, *ends, extent})
    stash.send_for(lambda place: Evaluator(k, buffers, nest, {**kept, **place}, 1))

    def walk() -> Iterator[tuple[Bindings, int]]:
        if len(cuts) <= 2:
            yield from stretch(part * length + turn, stop, extent, unroll)
            return
        for first, end in itertools.pairwise(cuts):
            times = unroll if end - first >= 4 * along else 1
            yield from stretch(turn + first, k.minimum(stop, end), end, times)

    share = Butterfly(k, 1 if row_wise else across, along)
    writer = partial(k.when, active & turn.eq(0))
    emit_sweeps(k, nest, buffers, kept, kept_lanes, walk_lanes, walk, share, writer, active, stash)


def _unpadded(nest: Nest) -> int:
    """The length of whole rows before the padding at their end, or 0 if they have none."""
    if len(nest.reduced) > 1 or nest.parts > 1:
        return 0
    (axis,), tests = nest.reduced, (term.arg for term in nest.terms() if term.op is TermKind.INDEX)
    sizes = [size for place, size in tests if size and place == axis.variable and size < axis.size]
    return min(sizes, default=0)
