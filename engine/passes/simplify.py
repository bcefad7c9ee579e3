"""Rewrites of one node that change no bit of any result, or that spell it in simpler nodes."""

from __future__ import annotations

import math
from collections.abc import Callable

from engine.base.dtypes import SIGNED, bool_, int32, int64, widened
from engine.base.expr import ceil_div
from engine.base.opcodes import ELEMENTWISE, Op, neutral
from engine.graph.movement import expand, move_dim, pad, permute, replaced, reshape, take
from engine.graph.node import Node, apply, iota, where
from engine.graph.primitives import reduce, scan

_AS_THEY_ARE = {Op.CONST, Op.INPUT, Op.DENSE, Op.CUSTOM, Op.KERNEL, Op.ATTENTION, Op.COLLECTIVE}
_SCAN_BLOCK = 256  # a longer scan runs in blocks, for parallelism and for accuracy


def _is(node: Node, value: int) -> bool:
    return node.op is Op.CONST and node.arg == value and math.copysign(1, node.arg) > 0


def _cast(node: Node) -> Node | None:
    (source,) = node.sources
    if source.op is Op.CAST and source.sources[0].dtype is node.dtype:
        return source.sources[0] if source.dtype is widened(node.dtype) else None
    return None


def _multiply(node: Node) -> Node | None:
    a, b = node.sources
    return a if _is(b, 1) else b if _is(a, 1) else None


def _where(node: Node) -> Node | None:
    condition, then, otherwise = node.sources
    if condition.op is Op.CONST:
        return then if condition.arg else otherwise
    return then if then is otherwise else None


def _reshape(node: Node) -> Node | None:
    (source,) = node.sources
    return reshape(source.sources[0], node.shape) if source.op is Op.RESHAPE else None


def _permute(node: Node) -> Node | None:
    (source,) = node.sources
    if source.op is not Op.PERMUTE:
        return None
    return permute(source.sources[0], [source.arg[dim] for dim in node.arg])


def _reduce(node: Node) -> Node | None:
    """A sum over the leading dimensions of a flattened value, as one over the value itself.

    It can then share the kernel that computes that value.
    """
    (combine, axes), (source,) = node.arg, node.sources
    flat, count = source.sources[0] if source.op is Op.CAST else source, len(axes)
    if flat.op is not Op.RESHAPE or axes != tuple(range(count)) or flat.ndim != count + 1:
        return None
    (value,) = flat.sources
    if value.op not in ELEMENTWISE or value.shape[:count] != flat.shape[:count]:
        return None
    if value.ndim <= flat.ndim:
        return None
    return reshape(reduce(value.cast(source.dtype), combine, axes), node.shape)


def _scan(node: Node) -> Node | None:
    (combine, dim), (source,) = node.arg, node.sources
    length = node.shape[dim]
    if length <= 4 * _SCAN_BLOCK:
        return None
    count, start = ceil_div(length, _SCAN_BLOCK), neutral(combine, node.dtype)
    padded = take(source, dim, 0, count * _SCAN_BLOCK)
    blocks = scan(reshape(padded, replaced(node.shape, dim, count, _SCAN_BLOCK)), combine, dim + 1)
    totals = scan(take(blocks, dim + 1, _SCAN_BLOCK - 1, 1), combine, dim)
    joined = apply(combine, expand(pad(totals, dim, 1, -1, start), blocks.shape), blocks)
    return take(reshape(joined, padded.shape), dim, 0, length)


def _sort_keys(x: Node) -> Node:
    """Integers in the same order as x, with NaN above all and the two zeros equal."""
    if not x.dtype.is_floating_point:
        return x.cast(int32) if x.dtype is bool_ else x
    kind = SIGNED[x.dtype.itemsize]
    bits = x.bitcast(kind)
    return where(x.ne(x), kind.highest, where(bits < 0, -(bits & kind.highest), bits))


def _argsort(node: Node) -> Node:
    """Merge runs of 1, 2, 4, ... elements."""
    (dim, descending), (source,) = node.arg, node.sources
    if not node.ndim or node.shape[dim] == 1:
        return node.full_like(0)
    keys = move_dim(_sort_keys(source), dim, node.ndim - 1)
    keys = (~keys if descending else keys).copy()
    order = iota(keys.shape, node.ndim - 1, node.device, int64).copy()
    for level in range((keys.shape[-1] - 1).bit_length()):
        order = order.derive(Op.MERGE, level, keys.shape, keys)
    return move_dim(order, node.ndim - 1, dim)


_RULES: dict[Op, Callable[[Node], Node | None]] = {
    Op.CAST: _cast,
    Op.MUL: _multiply,
    Op.DIV: lambda node: node.sources[0] if _is(node.sources[1], 1) else None,
    Op.SUB: lambda node: node.sources[0] if _is(node.sources[1], 0) else None,
    Op.WHERE: _where,
    Op.RESHAPE: _reshape,
    Op.PERMUTE: _permute,
    Op.REDUCE: _reduce,
    Op.SCAN: _scan,
    Op.ARGSORT: _argsort,
}


def simplified(node: Node) -> Node | None:
    """A replacement for a node whose sources are simplified already, or None."""
    if node.op in _AS_THEY_ARE:
        return None
    if not node.numel:
        return node.full_like(0)
    if not all(source.numel for source in node.sources):
        if node.op is Op.SCATTER:
            return node.sources[0]
        return node.full_like(neutral(node.arg.combine, node.dtype) if node.op is Op.REDUCE else 0)
    rule = _RULES.get(node.op)
    return rule(node) if rule else None
