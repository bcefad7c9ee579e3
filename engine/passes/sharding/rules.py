"""The ways in which each primitive can be computed in parts.

As in einsum, a rule labels the dimensions of the sources and of the result. To split a label splits
every dimension that has it, and a result that lacks it is partial. None cannot be split.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from engine.base.opcodes import ELEMENTWISE, MOVEMENT, Op
from engine.base.placement import REPLICATED, Partial, Placement, Split
from engine.base.quantized import PANEL
from engine.graph.movement import affine_rows
from engine.graph.node import Node, Shape

Labels = Sequence[Hashable]
RESULT = -1  # the result's position, after the sources'


class Strategy(NamedTuple):
    sources: Sequence[Placement]
    result: Placement


def _but(ndim: int, *dims: int) -> Labels:
    return [None if dim in dims else dim for dim in range(ndim)]


def _elementwise(node: Node) -> list[Labels]:
    return [range(node.ndim)] * (len(node.sources) + 1)


def _movement(node: Node) -> list[Labels]:
    """A dimension that passes whole can be split, and so can one that is broadcast."""
    (source,), rows = node.sources, affine_rows(node)
    labels: list[Hashable] = []
    blocked: list[int] = []
    for row, size in zip(rows, source.shape, strict=True):
        dims = [dim for dim, _ in row.terms]
        whole = len(dims) == 1 and row == (0, ((dims[0], 1),)) and node.shape[dims[0]] == size
        labels.append(dims[0] if whole else None)
        blocked += [] if whole else dims
    if node.op is Op.EXPAND:
        labels = [dim if size == node.shape[dim] else None for dim, size in enumerate(source.shape)]
    return [[None if label in blocked else label for label in labels], _but(node.ndim, *blocked)]


def _indexed(base: Node, axes: Sequence[int | None], shape: Shape) -> tuple[Labels, Labels]:
    """Of a gather's source and its selection. One that runs along only a part stays whole."""
    cut = [
        x for x, size in zip(axes, base.shape, strict=True) if x is not None and shape[x] != size
    ]
    own = [("indexed", dim) if x is None else None if x in cut else x for dim, x in enumerate(axes)]
    return own, _but(len(shape), *cut)


def _gather(node: Node) -> list[Labels]:
    """Split along an indexed dimension, a device gives zeros for what it lacks."""
    base, selection = _indexed(node.sources[0], node.arg, node.shape)
    return [base, *[selection] * len(node.sources)]


def _scatter(node: Node) -> list[Labels]:
    """Only additions can be shared out other than along the base."""
    (axes, combine), (_, values, *indices) = node.arg, node.sources
    base, selection = _indexed(node, axes, values.shape)
    base = [label if isinstance(label, int) else None for label in base]
    selection = [label if combine is Op.ADD or label in base else None for label in selection]
    return [base, *[selection] * (1 + len(indices)), base]


def _contraction(node: Node) -> list[Labels]:
    spec = node.arg
    sliding = {label for window in spec.windows for label in (window.outer, window.inner)}
    return [
        [x if isinstance(x, str) and x not in sliding else None for x in axes]
        for axes in (spec.left, spec.right, spec.result)
    ]


def _grouped(node: Node) -> list[Labels]:
    """The bounds count a part's rows, so those stay together."""
    matrices, rows = ["part", None, "in", "out"], ["part", None, "out"]
    right, result = (matrices, rows) if node.ndim == 3 else (rows, matrices)
    return [["part", None, "in"], right, ["part"], result]


def _batch_and_heads(node: Node) -> list[Labels]:
    if node.op is Op.RESULT and node.sources[0].op is not Op.ATTENTION:
        return [[], [None] * node.ndim]
    labels: list[Labels] = [[0, 1, *[None] * (len(shape) - 2)] for shape in _shapes(node)]
    if node.op is Op.ATTENTION and "documents" in node.arg.names:  # all heads share them
        labels[node.arg.names.index("documents")] = [0]
    return labels


def _paged(node: Node) -> list[Labels]:
    by_head: Labels = [None, 1, None, None]
    return [*[by_head, [None, 1], [], [], [1]][: len(node.sources)], by_head]


def _unpack(node: Node) -> list[Labels]:
    if len(node.sources) == 2:
        return [[None, None], [0], [0, None]]
    return [[None if node.shape[0] % PANEL else 0, None]] * 2


_RULES: dict[Op, Callable[[Node], list[Labels]]] = {
    **dict.fromkeys([*ELEMENTWISE, Op.DENSE, Op.SHARD], _elementwise),
    **dict.fromkeys(MOVEMENT, _movement),
    Op.REDUCE: lambda node: [range(node.ndim), _but(node.ndim, *node.arg.axes)],
    Op.SCAN: lambda node: [_but(node.ndim, node.arg.dim)] * 2,
    Op.ARGSORT: lambda node: [_but(node.ndim, node.arg.dim)] * 2,
    Op.GATHER: _gather,
    Op.SCATTER: _scatter,
    Op.CONTRACT: _contraction,
    Op.GROUPED: _grouped,
    Op.ATTENTION: _batch_and_heads,
    Op.RESULT: _batch_and_heads,
    Op.PAGED: _paged,
    Op.UNPACK: _unpack,
}


def _shapes(node: Node) -> list[Shape]:
    """Of the sources and the result. Attention has no value, and is placed as its query is."""
    return [(x.sources[0] if x.op is Op.ATTENTION else x).shape for x in (*node.sources, node)]


def _reshaped(split: Split, old: Shape, new: Shape) -> Split | None:
    """The split of the new shape that gives each device the same elements."""
    inner = math.prod(old[split.dim + 1 :])
    bounds, found = [bound * inner for bound in split.bounds], []
    for dim, size in enumerate(new if all(new) else ()):
        step = math.prod(new[dim + 1 :])
        if not any(bound % step for bound in bounds) and size * step % bounds[-1] == 0:
            within = tuple(bound // step for bound in bounds)
            found.append(replace(split, dim=dim, bounds=within, outer=size // within[-1]))
    return min(found, key=lambda candidate: candidate.outer, default=None)


def following(node: Node, position: int, split: Split) -> Strategy | None:
    """The way to compute the node that has this split of one source, or of the RESULT."""
    shapes = _shapes(node)
    if node.op is Op.RESHAPE:
        if (other := _reshaped(split, shapes[position], shapes[~position])) is None:
            return None
        return Strategy([other], split) if position == RESULT else Strategy([split], other)
    labels = _RULES[node.op](node) if node.op in _RULES else []
    if not labels or split.dim >= len(labels[position]):
        return None
    if (label := labels[position][split.dim]) is None:
        return None
    if isinstance(label, tuple) and split.outer > 1:
        return None
    placements: list[Placement] = []
    for names, shape in zip(labels, shapes, strict=True):
        dim = list(names).index(label) if label in names else None
        if (carried := REPLICATED if dim is None else split.carried(dim, shape[dim])) is None:
            return None
        placements.append(carried)
    *sources, result = placements
    if result == REPLICATED:
        result = Partial(node.arg.combine if node.op is Op.REDUCE else Op.ADD)
        sources[0] = result if node.op is Op.SCATTER else sources[0]
    return Strategy(sources, result)


def is_additive(node: Node) -> bool:
    """Whether it can be applied to the terms of a sum, with no rounding that the sum would lack."""
    if node.op is Op.CAST:
        source = node.sources[0].dtype
        return (
            source.is_floating_point
            and node.dtype.kind == "float"
            and node.dtype.bits > source.bits
        )
    if node.op is Op.REDUCE:
        return node.arg.combine is Op.ADD
    return node.op in (Op.ADD, Op.NEG, Op.RESHAPE, Op.PERMUTE, Op.SLICE)
