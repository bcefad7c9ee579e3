"""A node's value without a kernel or a wait, where a few plain steps lead to it from host memory.

That is so for most labels and token ids, which can thus be checked before anything uses them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.base.opcodes import IDENTITIES, Op
from engine.graph.movement import replaced
from engine.graph.node import Node, needs
from engine.graph.primitives import join_indices

_MAX_NODES, _MAX_ELEMENTS = 512, 1 << 20  # about a millisecond of either
Array = NDArray[Any]
Present = Mapping[Node, Node]  # values for a trace's placeholders

_FUNCTIONS: dict[Op, Any] = {
    **{Op.ADD: np.add, Op.SUB: np.subtract, Op.MUL: np.multiply, Op.NEG: np.negative},
    **{Op.MAX: np.maximum, Op.MIN: np.minimum, Op.ABS: np.abs, Op.FLOOR: np.floor},
    **{Op.AND: np.bitwise_and, Op.OR: np.bitwise_or, Op.XOR: np.bitwise_xor, Op.WHERE: np.where},
    **{Op.LT: np.less, Op.LE: np.less_equal, Op.EQ: np.equal, Op.NE: np.not_equal},
}


def _positions(node: Node, dim: int) -> Array:
    return np.arange(node.shape[dim]).reshape(replaced((1,) * node.ndim, dim, -1))


def _slice(node: Node, x: Array) -> Array:
    dim, start, step = node.arg
    places = start + step * np.arange(node.shape[dim])
    inside, before = (places >= 0) & (places < x.shape[dim]), (slice(None),) * dim
    result = np.zeros(node.shape, x.dtype)
    result[(*before, inside)] = x[(*before, places[inside])]
    return result


def _unfold(node: Node, x: Array) -> Array:
    dim, step = node.arg
    strides = replaced(x.strides, dim, x.strides[dim] * step, x.strides[dim])
    return np.lib.stride_tricks.as_strided(x, node.shape, strides, writeable=False)


def _gather(node: Node, x: Array, *indices: Any) -> Any:
    parts: list[Any] = join_indices(node.arg, indices)
    return x[tuple(_positions(node, part) if isinstance(part, int) else part for part in parts)]


def _check(node: Node, index: Array) -> Array:
    size, wrap = node.arg
    if index.size and not -size * wrap <= index.min() <= index.max() < size:
        raise IndexError
    return index % size


def _reduce(node: Node, x: Array) -> Any:
    return _FUNCTIONS[node.arg.combine].reduce(x, node.arg.axes, keepdims=True)


_RULES: dict[Op, Callable[..., Any]] = {
    **{op: lambda node, *sources: _FUNCTIONS[node.op](*sources) for op in _FUNCTIONS},
    **{op: lambda node, x: x for op in (*IDENTITIES, Op.CAST, Op.EXPAND, Op.TRANSFER, Op.SHARD)},
    Op.CONST: lambda node: node.arg,
    Op.IOTA: lambda node: _positions(node, node.arg),
    Op.RESHAPE: lambda node, x: x.reshape(node.shape),
    Op.PERMUTE: lambda node, x: x.transpose(node.arg),
    Op.SLICE: _slice,
    Op.UNFOLD: _unfold,
    Op.GATHER: _gather,
    Op.CHECK: _check,
    Op.REDUCE: _reduce,
}
_FREE = IDENTITIES | {Op.INPUT, Op.CONST, Op.EXPAND, Op.RESHAPE, Op.UNFOLD, Op.TRANSFER, Op.SHARD}


def _steps(root: Node, present: Present) -> list[Node] | None:
    """The nodes to evaluate, oldest first. It gives up at the first that is not plain."""
    seen, waiting, elements = {root}, [root], 0
    while waiting:
        node = waiting.pop()
        if node.buffer is not None:
            is_plain = node.buffer.memory.device.is_host
        else:
            is_plain = node in present if node.op is Op.INPUT else node.op in _RULES
            elements += 0 if node.op in _FREE else node.numel
        if not is_plain or node.dtype.is_foreign or not node.numel:
            return None
        if len(seen) > _MAX_NODES or max(elements, root.numel) > _MAX_ELEMENTS:
            return None
        waiting += (new := set(needs(node)) - seen)
        seen |= new
    return sorted(seen, key=lambda node: node.serial)


def peek(root: Node, present: Present) -> Array | None:
    """None if it is not at hand. The array may be a view of a buffer, so do not keep it."""
    values: dict[Node, Array] = {}
    with np.errstate(all="ignore"):
        for node in _steps(root, present) or ():
            if node.buffer is not None:
                memory = node.buffer.memory
                values[node] = memory.device.view(memory, node.shape, node.dtype.storage)
                continue
            if node in present:
                if (given := peek(present[node], {})) is None:
                    return None
                values[node] = given
                continue
            try:
                value = _RULES[node.op](node, *map(values.__getitem__, needs(node)))
            except IndexError:  # of an earlier check, which its kernel will report
                return None
            value = np.asarray(value).astype(node.dtype.storage, copy=False)
            values[node] = (
                value if value.shape == node.shape else np.broadcast_to(value, node.shape)
            )
    return values.get(root)
