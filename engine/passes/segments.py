"""Making a long scatter parallel on a GPU, with no atomics and the same bits on every run.

A stable sort brings the writes to each place together, and one thread then does each such segment.
Ids are often skewed, so a segment stops at the end of its chunk. What continues one in later chunks
is reduced in each, and joins by a second, much shorter scatter.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from engine.base.expr import ceil_div
from engine.base.opcodes import Op, neutral
from engine.graph.arguments import Scattering
from engine.graph.movement import expand, flip, pad, permute, reshape, take
from engine.graph.node import Node, iota, where
from engine.graph.primitives import argsort, gather, reduce, scan
from engine.passes.graph import Graph, Rewriter
from engine.passes.options import Options

_LONG = 256  # steps in order, from which sorting pays
_CHUNK = 128


def sort_scatters(graph: Graph, options: Options) -> Graph:
    """Where a kernel is made of many threads, one serial loop would leave the device idle."""
    if options.target.simt and any(_in_segments(node) for node in graph.nodes):
        return Rewriter(_in_segments).graph(graph)
    return graph


def _in_segments(node: Node) -> Node | None:
    """None where the plain kernel serves."""
    if node.op is not Op.SCATTER:
        return None
    (axes, combine), (base, values, *indices) = node.arg, node.sources
    parallel = [axis for axis in axes if axis is not None]
    serial = [dim for dim in range(values.ndim) if dim not in parallel]
    count = math.prod(values.shape[dim] for dim in serial)
    sources = [x.sources[0] if x.op is Op.EXPAND else x for x in indices]
    if count < _LONG or combine is Op.ANY or len(indices) > axes.count(None):
        return None
    if any(source.shape[dim] != 1 for source in sources for dim in parallel):
        return None

    single = [size if dim in serial else 1 for dim, size in enumerate(values.shape)]
    flat = [reshape(expand(source, single), (count,)) for source in sources]
    sizes = [size for size, axis in zip(base.shape, axes, strict=True) if axis is None]
    places = flat[0]
    for index, size in zip(flat[1:], sizes[1:], strict=True):
        places = places * size + index
    order = argsort(places, 0)
    places, flat = gather(places, [order]), [gather(index, [order]) for index in flat]
    rows = permute(values, [*serial, *parallel])
    rows = reshape(rows, (count, *rows.shape[len(serial) :]))
    how = Scattering(tuple(None if x is None else 1 + parallel.index(x) for x in axes), combine)
    step = iota((count,), 0, node.device)
    is_first = places.ne(pad(places, 0, 1, -1, value=-1))
    if combine is None:  # of each segment, the last write alone counts
        is_last = places.ne(pad(places, 0, -1, 1, value=-1))
        return _scatter(base, how, _rows(rows, order), flat, where(is_last, step + 1, step))

    chunks = ceil_div(count, _CHUNK)

    def chunked(x: Node, filler: int) -> Node:
        return reshape(pad(x, 0, 0, -count % _CHUNK, value=filler), (chunks, _CHUNK))

    def heads(x: Node) -> Node:
        return take(x, 0, 0, chunks, _CHUNK)

    lengths = take(reshape(_lengths(chunked(places, -1)), (chunks * _CHUNK,)), 0, 0, count)
    first = _scatter(base, how, _rows(rows, order), flat, step + where(is_first, lengths, 0))

    order = chunked(order, 0)
    carried = where(heads(is_first), 0, heads(lengths))  # how many continue a segment
    continues = iota(order.shape, 1, node.device) < _spread(carried, order.shape)
    pieces = _rows(rows, where(continues, order, 0))  # the others need not be fetched
    pieces = where(_spread(continues, pieces.shape), pieces, neutral(combine, rows.dtype))
    totals = reshape(reduce(pieces, combine, [1]), (chunks, *rows.shape[1:]))
    places, step = heads(places), iota(carried.shape, 0, node.device)
    lengths = reshape(_lengths(reshape(places, (1, places.numel))), places.shape)
    ends = step + where(places.ne(pad(places, 0, 1, -1, value=-1)), lengths, 0)
    return _scatter(first, how, totals, [heads(index) for index in flat], ends)


def _lengths(places: Node) -> Node:
    """For each element of a matrix, how many equal ones its row has from there on."""
    step, width = iota(places.shape, 1, places.device), places.shape[1]
    is_last = places.ne(pad(places, 1, -1, 1, value=-1))
    return flip(scan(flip(where(is_last, step + 1, width), 1), Op.MIN, 1), 1) - step


def _spread(x: Node, shape: Sequence[int]) -> Node:
    return expand(reshape(x, x.shape + (1,) * (len(shape) - x.ndim)), shape)


def _rows(rows: Node, chosen: Node) -> Node:
    shape = (*chosen.shape, *rows.shape[1:])
    return gather(rows, [_spread(chosen, shape), *range(chosen.ndim, len(shape))])


def _scatter(base: Node, how: Scattering, rows: Node, indices: list[Node], ends: Node) -> Node:
    """It has one more source: where each step's segment ends, or the step if it starts none."""
    spread = (_spread(x, rows.shape) for x in (*indices, ends))
    return base.derive(Op.SCATTER, how, base.shape, rows, *spread)
