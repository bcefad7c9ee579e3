"""Elementwise and reducing kernels for GPUs. Neighbouring threads take neighbouring vectors."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from engine.compiler.emit.addressing import known, lane
from engine.compiler.emit.evaluate import Buffers, Evaluator
from engine.compiler.emit.passes import Bindings, emit_passes
from engine.compiler.emit.schedule import gpu_tiling, is_row_wise, weight
from engine.compiler.nest import Nest, bind, part_variable
from engine.dtypes import uint8
from engine.expr import ceil_div
from engine.ir.builder import Builder
from engine.ir.launch import each
from engine.ir.program import Array, Value
from engine.opcodes import Op


def emit(k: Builder, nest: Nest, buffers: Buffers) -> None:
    if nest.reduced:
        _emit_reduction(k, nest, buffers)
        return
    lanes, _, _, vectors, _ = gpu_tiling(nest, k.target)
    with each(k, vectors, lanes) as vector:
        bindings = bind(nest.axes, known(vector, vectors) * lanes + lane(lanes))
        Evaluator(k, buffers, nest, bindings, lanes).store_all(nest.members)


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
    unroll = 4 if weight(nest) * lanes < 200 and length >= 4 * along else 1

    def walk() -> Iterator[tuple[Bindings, int]]:
        with k.loop(part * length + turn, stop, along, unroll) as step:
            yield (
                bind(nest.reduced, known(step, extent) * walk_lanes + lane(walk_lanes)),
                walk_lanes,
            )

    share = Butterfly(k, 1 if row_wise else across, along)
    writer = partial(k.when, active & turn.eq(0))
    emit_passes(k, nest, buffers, kept, kept_lanes, walk_lanes, walk, share, writer, active)


class Butterfly:
    """Combines a value among `count` threads that are `gap` apart. Each gets the same total."""

    def __init__(self, k: Builder, gap: int, count: int) -> None:
        self._k, self._distances = k, [gap << n for n in range(count.bit_length() - 1)]
        self._boards: dict[int, Array] = {}  # shared memory, by bytes for each thread

    def __call__(self, combine: Op, value: Value) -> Value:
        k = self._k
        for distance in self._distances:
            if distance < k.target.warp:
                other = k.pack([k.exchange(value[n], distance) for n in range(value.lanes)])
            else:
                other = self._through_memory(value, distance)
            value = k.apply(combine, value, other)
        return value

    def _through_memory(self, value: Value, distance: int) -> Value:
        k, lanes, width = self._k, value.lanes, value.lanes * value.dtype.itemsize
        if width not in self._boards:
            self._boards[width] = k.shared(uint8, k.kernel.threads * width)
        board, thread = self._boards[width].viewed_as(value.dtype), k.thread()
        k.store(board, thread * lanes, value, lanes)
        k.barrier()
        other = k.load(board, (thread ^ distance) * lanes, lanes, lanes)
        k.barrier()
        return other
