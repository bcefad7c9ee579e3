"""Keeping the gradient of a large table as the few rows that are not zero.

Each place gets the row of its first write. The whole is then a formula, which an optimizer's kernel
reads with no table of zeros in memory.
"""

from __future__ import annotations

from engine.base.dtypes import int32, int64
from engine.base.opcodes import Op
from engine.graph.movement import expand, reshape
from engine.graph.node import Node, apply, const, iota, where
from engine.graph.primitives import gather, scatter
from engine.passes.graph import DEVICE, Graph
from engine.passes.options import Options

_SPARSE = 8  # rows of the table, for each write
_LEAST_WIDTH, _LEAST_ELEMENTS = 16, 1 << 22


def compact_tables(graph: Graph, options: Options) -> Graph:
    """A table that is only returned must be written whole anyway."""
    returned = set(graph.outputs)
    used = {x for node in graph.nodes if node not in returned for x in node.sources}
    tables = (node for node in graph.nodes if _is_sparse(node) and node in used)
    return graph.replacing({node: _compact(node) for node in tables})


def _is_sparse(node: Node) -> bool:
    if node.op is not Op.SCATTER or node.ndim != 2 or node.numel < _LEAST_ELEMENTS:
        return False
    (base, values, index, *_), (rows, width) = node.sources, node.shape
    if node.arg != ((None, values.ndim - 1), Op.ADD) or base.op is not Op.CONST or base.arg:
        return False
    is_by_rows = index.op is Op.EXPAND and index.sources[0].shape == (*values.shape[:-1], 1)
    is_whole = values.shape[-1] == width >= _LEAST_WIDTH
    return is_by_rows and is_whole and node.numel >= _SPARSE * values.numel and rows < 1 << 31


def _compact(node: Node) -> Node:
    (_, values, index), (rows, width) = node.sources, node.shape
    ids = reshape(index.sources[0], (count := index.sources[0].numel,))
    steps = iota((count,), 0, DEVICE, int32)
    firsts = scatter(const(count, (rows,), int32, DEVICE), [ids], steps, Op.MIN)

    def spread(column: Node) -> Node:
        return expand(reshape(column, (column.numel, 1)), (column.numel, width))

    values, own = reshape(values, (count, width)), gather(firsts, [ids]).cast(int64)
    sums = scatter(values.full_like(0), [spread(own), 1], values, Op.ADD)
    found = gather(sums, [spread(apply(Op.MIN, firsts, count - 1).cast(int64)), 1])
    return where(spread(firsts < count), found, 0)
