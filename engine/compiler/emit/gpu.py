"""Elementwise and reducing kernels for GPUs. Neighbouring threads take neighbouring vectors."""

from __future__ import annotations

from collections.abc import Iterator

from engine.compiler.emit.evaluate import Buffers, Evaluator, known, lane
from engine.compiler.emit.passes import Bindings, emit_passes
from engine.compiler.emit.schedule import ceil_div, each, gpu_tiling, is_row_wise, weight
from engine.compiler.nest import Nest, bind, part_variable
from engine.dtypes import uint8
from engine.ir.builder import Builder
from engine.ir.program import Value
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

    distances = [(1 if row_wise else across) << n for n in range(along.bit_length() - 1)]
    widest = max(member.node.dtype.itemsize for member in nest.members if member.role == "reduced")
    through_memory = any(distance >= k.target.warp for distance in distances)
    scratch = k.shared(uint8, across * along * kept_lanes * widest * through_memory)

    def share(combine: Op, value: Value) -> Value:
        """A butterfly, after which every thread has the same total."""
        for distance in distances:
            if distance < k.target.warp:
                other = k.pack([k.exchange(value[n], distance) for n in range(kept_lanes)])
            else:
                board = scratch.viewed_as(value.dtype)
                k.store(board, thread * kept_lanes, value, kept_lanes)
                k.barrier()
                other = k.load(board, (thread ^ distance) * kept_lanes, kept_lanes, kept_lanes)
                k.barrier()
            value = k.apply(combine, value, other)
        return value

    first = active & turn.eq(0)
    emit_passes(k, nest, buffers, kept, kept_lanes, walk_lanes, walk, share, lambda: k.when(first))
