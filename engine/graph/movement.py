"""Movement: nodes that re-index their source and copy nothing. Dimensions count from zero."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from engine.base.dtypes import Scalar, bool_, int64
from engine.base.errors import ShapeError
from engine.base.opcodes import Op
from engine.graph.arguments import Slicing, Stepping
from engine.graph.node import Node, Shape, const, iota, where


class Affine(NamedTuple):
    """A source index: `offset` plus a sum of coefficient × index over (dim, coefficient) terms."""

    offset: int
    terms: tuple[tuple[int, int], ...]

    def bounds(self, shape: Sequence[int]) -> tuple[int, int]:
        spans = [coefficient * (shape[dim] - 1) for dim, coefficient in self.terms]
        low, high = sum(min(s, 0) for s in spans), sum(max(s, 0) for s in spans)
        return self.offset + low, self.offset + high


def _moved(x: Node, op: Op, arg: object, shape: Sequence[int]) -> Node:
    if x.op is Op.CONST:
        return const(x.arg, shape, x.dtype, x.device)
    return Node(op, (x,), arg, tuple(shape), x.dtype, x.device)


def replaced(values: Sequence[int], dim: int, *new: int) -> Shape:
    """`values` with the entry at `dim` replaced by any number of new ones."""
    return (*values[:dim], *new, *values[dim + 1 :])


def inverse(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def reshape(x: Node, shape: Sequence[int]) -> Node:
    if tuple(shape) == x.shape:
        return x
    if math.prod(shape) != x.numel or min(shape, default=0) < 0:
        raise ShapeError(f"shape {list(shape)} is invalid for {x.numel} elements {list(x.shape)}")
    return _moved(x, Op.RESHAPE, None, shape)


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The smallest runs of old and new dimensions that hold the same elements, without 1s."""
    sources = [dim for dim, size in enumerate(old) if size != 1][::-1]
    results = [dim for dim, size in enumerate(new) if size != 1][::-1]
    groups = []
    while sources:
        left, right = [sources.pop()], [results.pop()]
        while gap := math.prod(old[d] for d in left) - math.prod(new[d] for d in right):
            if gap < 0:
                left.append(sources.pop())
            else:
                right.append(results.pop())
        groups.append((left, right))
    return groups


def permute(x: Node, order: Sequence[int]) -> Node:
    if sorted(order) != list(range(x.ndim)):
        raise ShapeError(f"{list(order)} is not an order of the {x.ndim} dimensions")
    if list(order) == sorted(order):
        return x
    return _moved(x, Op.PERMUTE, tuple(order), [x.shape[dim] for dim in order])


def move_dim(x: Node, source: int, destination: int) -> Node:
    order = [dim for dim in range(x.ndim) if dim != source]
    order.insert(destination, source)
    return permute(x, order)


def expand(x: Node, shape: Sequence[int]) -> Node:
    """Broadcast to `shape`, adding leading dimensions if need be."""
    if tuple(shape) == x.shape:
        return x
    x = reshape(x, _with_rank_of(x.shape, tuple(shape)))
    return x if x.shape == tuple(shape) else _moved(x, Op.EXPAND, None, shape)


@functools.lru_cache(4096)
def _with_rank_of(own: Shape, shape: Shape) -> Shape:
    padded = (1,) * (len(shape) - len(own)) + own
    if len(padded) != len(shape) or any(
        new < 0 or old not in (1, new) for old, new in zip(padded, shape, strict=True)
    ):
        raise ShapeError(f"cannot broadcast shape {list(own)} to {list(shape)}")
    return padded


def take(x: Node, dim: int, start: int, length: int, step: int = 1) -> Node:
    """Elements start, start + step, ... along `dim`, and zeros for those out of range."""
    if (start, length) == (0, x.shape[dim]) and (step == 1 or length <= 1):
        return x
    shape = replaced(x.shape, dim, length)
    ends = start, start + step * (length - 1)
    if min(ends) >= 0 and max(ends) < x.shape[dim]:
        return _moved(x, Op.SLICE, Slicing(dim, start, step), shape)
    return x.derive(Op.SLICE, Slicing(dim, start, step), shape)


def flip(x: Node, dim: int) -> Node:
    return take(x, dim, x.shape[dim] - 1, x.shape[dim], -1)


def pad(x: Node, dim: int, before: int, after: int, value: Scalar = 0) -> Node:
    """Negative amounts cut."""
    size = x.shape[dim]
    if size + before + after < 0:
        raise ShapeError(f"padding ({before}, {after}) cuts more than the size, {size}")
    padded = take(x, dim, -before, size + before + after)
    if (value == 0 and math.copysign(1, value) > 0) or max(before, after) <= 0:
        return padded
    inside = take(const(True, x.shape, bool_, x.device), dim, -before, padded.shape[dim])
    return where(inside, padded, value)


def untake(x: Node, dim: int, start: int, size: int, step: int = 1) -> Node:
    """The transpose of `take`: `size` zeros, with x's elements at start, start + step, ..."""
    length, gap = x.shape[dim], abs(step)
    if gap > 1:
        spread = take(reshape(x, replaced(x.shape, dim, length, 1)), dim + 1, 0, gap)
        x = reshape(spread, replaced(x.shape, dim, length * gap))
    return take(x, dim, -start, size) if step > 0 else take(x, dim, start, size, -1)


def put(base: Node, values: Node, dim: int, start: int, step: int = 1) -> Node:
    """`base` with the elements that `take` would read replaced by `values`."""
    size = base.shape[dim]
    inside = untake(const(True, values.shape, bool_, base.device), dim, start, size, step)
    return where(inside, untake(values, dim, start, size, step), base)


def concatenate(parts: Sequence[Node], dim: int) -> Node:
    if len(parts) == 1:
        return parts[0]
    half = len(parts) // 2
    first, second = concatenate(parts[:half], dim), concatenate(parts[half:], dim)
    split, rest = first.shape[dim], second.shape[dim]
    first, second = pad(first, dim, 0, rest), pad(second, dim, split, 0)
    return where(iota(first.shape, dim, first.device, int64) < split, first, second)


def unfold(x: Node, dim: int, size: int, step: int) -> Node:
    """Windows of `size` every `step` along `dim`, which becomes two: [windows, size]."""
    if not 0 <= size <= x.shape[dim] or step < 1:
        raise ShapeError(f"no window of {size} with step {step} fits in a size of {x.shape[dim]}")
    count = (x.shape[dim] - size) // step + 1
    return _moved(x, Op.UNFOLD, Stepping(dim, step), replaced(x.shape, dim, count, size))


def skew(x: Node, dim: int, shift: int, length: int) -> Node:
    """Shift row r of `dim` right by r × shift along the next dimension, which gets `length`."""
    return x.derive(Op.SKEW, Stepping(dim, shift), replaced(x.shape, dim + 1, length))


def view(x: Node, rows: Sequence[Affine], shape: Sequence[int]) -> Node:
    """Any affine re-indexing with zero fill. It has no gradient: only the compiler makes it."""
    return x.derive(Op.VIEW, tuple(rows), shape)


def affine_rows(node: Node) -> list[Affine]:
    """For each dimension of a movement's source, its index. Not for reshapes."""
    source = node.sources[0]
    rows = [Affine(0, ((dim, 1),)) for dim in range(node.ndim)]
    match node.op:
        case Op.VIEW:
            return list(node.arg)
        case Op.PERMUTE:
            return [rows[dim] for dim in inverse(node.arg)]
        case Op.EXPAND:
            return [Affine(0, ()) if n == 1 else r for r, n in zip(rows, source.shape, strict=True)]
        case Op.SLICE:
            dim, start, step = node.arg
            rows[dim] = Affine(start, ((dim, step),))
        case Op.UNFOLD:
            dim, step = node.arg
            rows[dim : dim + 2] = [Affine(0, ((dim, step), (dim + 1, 1)))]
        case Op.SKEW:
            dim, shift = node.arg
            rows[dim + 1] = Affine(0, ((dim, -shift), (dim + 1, 1)))
    return rows
