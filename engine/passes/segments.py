"""Making a long scatter parallel on a GPU, with no atomics and no change of any bit.

A stable sort brings the writes to each place together. One thread then does each such segment, in
the order that a serial loop would.
"""

from __future__ import annotations

import math

from engine.base.opcodes import Op
from engine.graph.arguments import Scattering
from engine.graph.movement import expand, flip, pad, permute, reshape
from engine.graph.node import Node, iota, where
from engine.graph.primitives import argsort, gather, scan
from engine.passes.graph import Graph, Rewriter
from engine.passes.options import Options

_LONG = 256  # steps in order, from which sorting pays


def sort_scatters(graph: Graph, options: Options) -> Graph:
    """Where a kernel is made of many threads, one serial loop would leave the device idle."""
    if options.target.simt and any(_in_segments(node) for node in graph.nodes):
        return Rewriter(_in_segments).graph(graph)
    return graph


def _in_segments(node: Node) -> Node | None:
    """A scatter along dimension 0 with one more source: where each step's segment ends.

    That is the step itself for all but a segment's first. None where the plain kernel serves.
    """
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

    shape = (count, *(values.shape[dim] for dim in parallel))
    single = [size if dim in serial else 1 for dim, size in enumerate(values.shape)]
    flat = [reshape(expand(source, single), (count,)) for source in sources]
    sizes = [size for size, axis in zip(base.shape, axes, strict=True) if axis is None]
    places = flat[0]
    for index, size in zip(flat[1:], sizes[1:], strict=True):
        places = places * size + index
    order = argsort(places, 0)
    places, step = gather(places, [order]), iota((count,), 0, node.device)
    is_first = places.ne(pad(places, 0, 1, -1, value=-1))
    following = pad(where(is_first, step, count), 0, -1, 1, value=count)
    ends = where(is_first, flip(scan(flip(following, 0), Op.MIN, 0), 0), step)

    def spread(x: Node) -> Node:
        return expand(reshape(x, (count,) + (1,) * len(parallel)), shape)

    rows = reshape(permute(values, [*serial, *parallel]), shape)
    return base.derive(
        Op.SCATTER,
        Scattering(tuple(None if x is None else 1 + parallel.index(x) for x in axes), combine),
        base.shape,
        gather(rows, [spread(order), *range(1, len(shape))]),
        *(spread(gather(index, [order])) for index in flat),
        spread(ends),
    )
