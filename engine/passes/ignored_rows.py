"""Sparing a wide layer the rows that a loss ignores, such as a chat's prompts and its padding.

A loss sets such rows of its logits to 0, so their gradient is 0 too. `sort_rows` moves them to the
end. `bound_products` then tells each product, at run time, after which row it may stop.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from engine.base.dtypes import int32, int64
from engine.base.opcodes import ELEMENTWISE, Op
from engine.graph.movement import expand, reshape, take
from engine.graph.node import Node, const, iota, where
from engine.graph.primitives import gather, reduce, scan, scatter
from engine.passes.graph import DEVICE, Graph
from engine.passes.options import Options

_LEAST_ROWS, _LEAST_COLUMNS = 256, 2048
_ROW = "(rows)"
Users = defaultdict[Node, list[Node]]


def _kept(node: Node) -> Node | None:
    """If it is a wide matrix with some rows set to 0, the column that is true for the others."""
    if node.op is not Op.WHERE or node.ndim != 2 or node.shape[0] < _LEAST_ROWS:
        return None
    condition, _, otherwise = node.sources
    is_by_rows = condition.op is Op.EXPAND and condition.sources[0].shape == (node.shape[0], 1)
    is_zeroed = otherwise.op is Op.CONST and not otherwise.arg
    is_wide = node.shape[1] >= _LEAST_COLUMNS
    return condition.sources[0] if is_by_rows and is_zeroed and is_wide else None


def _users(graph: Graph) -> Users:
    """An output counts as a user of itself."""
    users = Users(list, {node: [node] for node in (*graph.outputs, *graph.effects)})
    for node in graph.nodes:
        for source in set(node.sources):
            users[source].append(node)
    return users


def sort_rows(graph: Graph, options: Options) -> Graph:
    users = _users(graph) if any(map(_kept, graph.nodes)) else None
    replacements: dict[Node, Node] = {}
    for node in graph.nodes if users else ():
        if users and (kept := _kept(node)) and (layer := _layer_of(node.sources[1])):
            found = _Sorted(layer, kept).replacements(users)
            replacements |= found if replacements.keys().isdisjoint(found) else {}
    return graph.replacing(replacements)


def _layer_of(node: Node) -> Node | None:
    while node.op in ELEMENTWISE or (node.op is Op.RESHAPE and _keeps_rows(node)):
        node = node.sources[0]
    return node if node.op is Op.CONTRACT else None


def _keeps_rows(node: Node) -> bool:
    return node.shape[-1:] == node.sources[0].shape[-1:]


class _Unsortable(Exception):
    pass


class _Sorted:
    """Makes a layer's result and all that follows row by row again, as matrices in a new order."""

    def __init__(self, layer: Node, kept: Node) -> None:
        self._layer, self._rows = layer, kept.numel
        kept, rows = reshape(kept, (self._rows,)), iota((self._rows,), 0, DEVICE)
        counted = scan(kept.cast(int64), Op.ADD, 0)
        total = expand(take(counted, 0, self._rows - 1, 1), kept.shape)
        self._places = where(kept, counted - 1, total + rows - counted)
        self._order = scatter(rows.full_like(0), [self._places], rows, Op.ANY)
        self._inside: set[Node] = set()
        self._twins: dict[Node, Node] = {}

    def replacements(self, users: Users) -> dict[Node, Node]:
        """For the small nodes at which the wide ones end. None, if any other has a use."""
        inside, ends, pending = self._inside, set[Node](), [self._layer]
        while pending:
            inside.add(node := pending.pop())
            for user in users[node]:
                follows = self._goes_by_rows(user) and user is not node
                if self._is_wide(node) and not (follows and self._is_wide(user)):
                    ends.add(user)
                pending += [user] if follows and user not in inside else []
        try:
            return {node: self._unsorted(node) for node in sorted(ends, key=lambda x: x.serial)}
        except _Unsortable:
            return {}

    def _is_wide(self, node: Node) -> bool:
        return node.numel == self._layer.numel and node.shape[-1] == self._layer.shape[-1]

    def _goes_by_rows(self, node: Node) -> bool:
        if not (self._is_wide(node) or node.numel == self._rows):
            return False
        if node.op is Op.REDUCE:
            return node.arg.axes == (node.ndim - 1,) and self._is_wide(node.sources[0])
        if node.op is Op.EXPAND:
            return node.sources[0].shape == (*node.shape[:-1], 1) and self._is_wide(node)
        is_view = node.op is Op.RESHAPE and (node.numel == self._rows or _keeps_rows(node))
        return is_view or node.op in ELEMENTWISE

    def _unsorted(self, node: Node) -> Node:
        if self._is_wide(node):
            raise _Unsortable
        if node.op is Op.REDUCE and node.arg.axes == tuple(range(node.ndim - 1)):  # a bias's
            return reshape(reduce(self._twin(node.sources[0]), node.arg.combine, [0]), node.shape)
        made = self._product(node) if node.op is Op.CONTRACT else self._twin(node)
        is_summed = made.op is Op.CONTRACT and _ROW not in made.arg.result
        return made if is_summed else reshape(_rows_at(made, self._places), node.shape)

    def _twin(self, node: Node) -> Node:
        if node not in self._twins:
            self._twins[node] = self._make(node)
        return self._twins[node]

    def _make(self, node: Node) -> Node:
        shape = self._rows, node.numel // self._rows
        if node is self._layer:
            return self._product(node)
        if node.op is Op.CONST:
            return const(node.arg, shape, node.dtype, DEVICE)
        if node.op is Op.EXPAND and node.sources[0].numel == 1:
            return expand(reshape(node.sources[0], (1, 1)), shape)
        if node not in self._inside and node.numel == self._rows and not _spreads(node):
            return _rows_at(reshape(node, shape), self._order)
        if node.op is Op.IOTA and node.arg == node.ndim - 1:
            return iota(shape, 1, DEVICE, node.dtype)
        if node.op is Op.EXPAND and node.sources[0].shape[-1] == node.sources[0].numel:
            return expand(reshape(node.sources[0], (1, node.sources[0].numel)), shape)
        if not self._goes_by_rows(node):
            raise _Unsortable
        twins = [self._twin(source) for source in node.sources]
        if node.op is Op.REDUCE:
            return reduce(twins[0], node.arg.combine, [1])
        if node.op in ELEMENTWISE:
            return Node(node.op, tuple(twins), node.arg, shape, node.dtype, DEVICE)
        return expand(twins[0], shape)

    def _product(self, node: Node) -> Node:
        """With one label for the rows, which must come first wherever they occur."""
        spec, tensors = node.arg, (*node.sources, node)
        labels = [spec.left, spec.right, spec.result]
        wide = next(n for n, x in enumerate(tensors) if x in self._inside and self._is_wide(x))
        rows, made = labels[wide][:-1], list(tensors)
        for n, own in enumerate(labels):
            if own[:-1] == rows:
                labels[n], x = (_ROW, own[-1]), tensors[n]
                if x is not node and self._is_wide(x):
                    made[n] = self._twin(x)
                elif x is not node:
                    made[n] = _rows_at(reshape(x, (self._rows, x.shape[-1])), self._order)
            elif not set(own).isdisjoint(rows) or spec.windows:
                raise _Unsortable
        shape = (self._rows, node.shape[-1]) if _ROW in labels[2] else node.shape
        spec = replace(spec, left=labels[0], right=labels[1], result=labels[2])
        return Node(Op.CONTRACT, tuple(made[:2]), spec, shape, node.dtype, DEVICE)


def _spreads(node: Node) -> bool:
    """Whether it only picks one of two numbers for each row, as a mean's gradient does.

    Gathered, that would be stored after the loss, too late to share its kernel.
    """
    if node.op is Op.RESHAPE:
        return _spreads(node.sources[0])
    numbers = (x.sources[0] if x.op is Op.EXPAND else x for x in node.sources[1:])
    return node.op is Op.WHERE and all(x.op is Op.CONST or x.numel == 1 for x in numbers)


def _rows_at(matrix: Node, rows: Node) -> Node:
    return gather(matrix, [expand(reshape(rows, (rows.numel, 1)), matrix.shape), 1])


def bound_products(graph: Graph, options: Options) -> Graph:
    if not any(map(_kept, graph.nodes)):
        return graph
    users, replacements = _users(graph), {}
    for node in filter(_is_plain_product, graph.nodes):
        spec, (left, right) = node.arg, node.sources
        found = _zero_rows(left), _zero_rows(right), _unused_rows(node, users)
        for kept, labels in zip(found, (spec.left, spec.right, spec.result), strict=True):
            if kept:
                ends = where(kept, iota(kept.shape, 0, DEVICE, int32) + 1, 0)
                sources = left, right, reduce(ends, Op.MAX, [0])
                bounded = replace(spec, bounded=labels[0])
                replacements[node] = Node(node.op, sources, bounded, node.shape, node.dtype, DEVICE)
    return graph.replacing(replacements)


def _is_plain_product(node: Node) -> bool:
    if node.op is not Op.CONTRACT or len(node.sources) != 2 or node.arg.windows:
        return False
    is_large = math.prod(x.numel for x in node.sources) >= _LEAST_ROWS * _LEAST_COLUMNS
    return is_large and all(x.ndim == 2 and x.dtype is node.dtype for x in (node, *node.sources))


def _is_columns(node: Node) -> bool:
    return node.op is Op.SLICE and node.arg.dim == 1


def _zero_rows(node: Node) -> Node | None:
    """A product with 0 counts as 0, whatever the other factor."""
    if node.op is Op.MUL:
        return _zero_rows(node.sources[0]) or _zero_rows(node.sources[1])
    if node.op in (Op.CAST, Op.NEG, Op.DIV) or _is_columns(node):
        return _zero_rows(node.sources[0])
    return _kept(node)


def _unused_rows(node: Node, users: Users) -> Node | None:
    while len(users[node]) == 1 and (user := users[node][0]) is not node:
        if (kept := _kept(user)) or not (user.op in ELEMENTWISE or _is_columns(user)):
            return kept
        node = user
    return None
