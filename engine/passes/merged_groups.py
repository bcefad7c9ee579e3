"""Widening the groups of a grouped convolution until they fill a matrix unit or a vector.

Neighbouring groups become one, whose filter is zero outside the blocks on its diagonal. That is
more arithmetic, but whole lines of memory in place of a few channels from each. A NaN or an
infinity reaches its neighbours' results through those zeros.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

from engine.base.dtypes import DType, widened
from engine.base.opcodes import Op
from engine.graph.contraction import Window, contract
from engine.graph.movement import expand, replaced, reshape
from engine.graph.node import Node, iota, where
from engine.graph.primitives import reduce
from engine.ir.target import Target
from engine.passes.graph import Graph, Rewriter
from engine.passes.options import Options

_WIDTH = 64  # channels of a merged group, for a matrix unit
LEAST_ELEMENTS = 1 << 16  # of the images, to repay the filter's copy

Axes = Sequence[str | Window]


def merge_groups(graph: Graph, options: Options) -> Graph:
    merged = partial(_merged, options.target)
    return Rewriter(merged).graph(graph) if any(map(merged, graph.nodes)) else graph


def _width(target: Target, dtype: DType) -> int:
    if not target.simt:
        return target.vector_bytes // widened(dtype).itemsize * dtype.is_floating_point
    return _WIDTH if target.instructions and dtype.is_half else 0


def _merged(target: Target, node: Node) -> Node | None:
    if node.op is not Op.CONTRACT or not node.arg.windows:
        return None
    spec, (left, right) = node.arg, node.sources
    tensors = [(left, spec.left), (right, spec.right), (node, spec.result)]
    groups = [x for x in spec.result if x in spec.left and x in spec.right]
    if len(groups) != 1:
        return None
    # The channels follow their group's label. Of the three tensors, the filter alone has both.
    (group,) = groups
    sizes = {axis: n for x, axes in tensors for axis, n in zip(axes, x.shape, strict=True)}
    pair = list(dict.fromkeys(_after(group, axes) for _, axes in tensors))
    if len(pair) != 2 or group in pair or not all(isinstance(label, str) for label in pair):
        return None
    widest = max(sizes[label] for label in pair)
    most = _width(target, node.sources[0].dtype) // max(widest, 1)
    count = max((n for n in range(1, most + 1) if sizes[group] % n == 0), default=1)
    has_both = [set(pair) <= set(axes) for _, axes in tensors]
    if widest == 1 or count == 1 or sum(has_both) != 1:
        return None
    image = next(x for (x, _), is_filter in zip(tensors, has_both, strict=True) if not is_filter)
    if image.numel < LEAST_ELEMENTS:
        return None

    wide = sizes | {group: sizes[group] // count} | {x: count * sizes[x] for x in pair}
    operands = [
        _on_diagonal(x, axes, group, pair, count) if is_filter else x
        for (x, axes), is_filter in zip(tensors[:2], has_both, strict=False)
    ]
    left, right = (
        reshape(x, [wide[axis] for axis in axes])
        for x, (_, axes) in zip(operands, tensors, strict=False)
    )
    result = contract(left, spec.left, right, spec.right, {x: wide[x] for x in spec.result})
    if has_both[2]:
        result = _diagonal(result, spec.result, sizes, pair, count)
    return reshape(result, node.shape)


def _after(label: str, axes: Axes) -> str | Window:
    """The next axis, or the label itself if it is the last."""
    return axes[min(axes.index(label) + 1, len(axes) - 1)]


def _is_on_diagonal(x: Node, first: int, second: int) -> Node:
    return iota(x.shape, first, x.device).eq(iota(x.shape, second, x.device))


def _on_diagonal(x: Node, axes: Axes, group: str, pair: Axes, count: int) -> Node:
    """From [..., group, one, ..., other, ...], with a new dimension for the other's block."""
    first, second = axes.index(group), max(map(axes.index, pair))
    shape = replaced(x.shape, second, 1, x.shape[second])
    shape = replaced(shape, first, x.shape[first] // count, count)
    blocks = expand(reshape(x, shape), replaced(shape, second + 1, count))
    return where(_is_on_diagonal(blocks, first + 1, second + 1), blocks, 0)


def _diagonal(
    x: Node, axes: Axes, sizes: Mapping[str | Window, int], pair: Axes, count: int
) -> Node:
    first, second = sorted(map(axes.index, pair))
    shape = replaced(x.shape, second, count, sizes[axes[second]])
    blocks = reshape(x, replaced(shape, first, count, sizes[axes[first]]))
    kept = where(_is_on_diagonal(blocks, first, second + 1), blocks, 0)
    return reduce(kept, Op.ADD, [second + 1])
