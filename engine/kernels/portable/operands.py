"""Where each element of an operand lies in memory, given its place in the product's matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from engine.base.dtypes import widened
from engine.graph.contraction import Window
from engine.graph.movement import permute
from engine.graph.node import Node
from engine.ir.program import Value
from engine.kernels.gemm.template import Product

VECTOR_BYTES = 16  # the widest access of a thread


@dataclass(frozen=True)
class Digit:
    """A label, or several that lie together, and how far one step of it moves."""

    size: int
    steps: tuple[int, ...]  # in memory, and then along each window that can leave the operand


@dataclass(frozen=True)
class Side:
    """An operand as a stack of matrices [outer, depth], where outer means rows or columns.

    A position is an offset in memory followed by a coordinate for each entry of `limits`. It is
    the sum of `origin` and a part for each of the three indices, so loops recompute only their own.
    """

    node: Node
    batch: tuple[Digit, ...]
    outer: tuple[Digit, ...]
    depth: tuple[Digit, ...]
    origin: tuple[int, ...]
    limits: tuple[int, ...]
    along_depth: bool  # whether neighbours in memory differ in depth
    lanes: int  # so many of those neighbours are always one aligned vector


def extent(digits: Sequence[Digit]) -> int:
    return math.prod(digit.size for digit in digits)


def advance(position: Sequence[Value], digits: Sequence[Digit], index: Value) -> list[Value]:
    """Add the part of a row-major index over `digits`."""
    moved = list(position)
    for number, digit in reversed(list(enumerate(digits))):
        count, index = (index % digit.size, index // digit.size) if number else (index, index)
        moved = [
            x + count * step if step else x for x, step in zip(moved, digit.steps, strict=True)
        ]
    return moved


def arrange(product: Product) -> tuple[Side, Side]:
    return (
        _side(product, product.left, product.left_axes, product.rows),
        _side(product, product.right, product.right_labels, product.columns),
    )


def _side(product: Product, node: Node, axes: Sequence[str | Window], outer: Sequence[str]) -> Side:
    node, axes = _coalesced(product, node, axes, outer)
    strides = [math.prod(node.shape[dim + 1 :]) for dim in range(node.ndim)]
    windows = [(dim, axis) for dim, axis in enumerate(axes) if isinstance(axis, Window)]
    padded = [(dim, w) for dim, w in windows if _leaves(product, w, node.shape[dim])]

    def steps(label: str) -> tuple[int, ...]:
        in_memory = sum(_step(a, label) * stride for a, stride in zip(axes, strides, strict=True))
        return in_memory, *(_step(window, label) for _, window in padded)

    batch, outer_digits, depth = (
        _merged([Digit(product.sizes[label], steps(label)) for label in group])
        for group in (product.batch, outer, product.depth)
    )
    last, lanes = axes[-1], 1
    if isinstance(last, Window):
        along_depth = product.sizes[last.inner] > product.sizes[last.outer]
    else:
        along_depth = last in product.depth
        lanes = math.gcd(node.shape[-1], VECTOR_BYTES // widened(node.dtype).itemsize)
    origin = sum(w.offset * strides[dim] for dim, w in windows), *(w.offset for _, w in padded)
    limits = tuple(node.shape[dim] for dim, _ in padded)
    return Side(node, batch, outer_digits, depth, origin, limits, along_depth, lanes)


def _coalesced(
    product: Product, node: Node, axes: Sequence[str | Window], outer: Sequence[str]
) -> tuple[Node, Sequence[str | Window]]:
    """The operand itself if threads can read its innermost dimension together, or else a copy."""
    if isinstance(axes[-1], Window) or axes[-1] in (outer[-1], product.depth[-1]):
        return node, axes
    labels = [*product.batch, *product.depth, *outer]
    names = [axis.outer if isinstance(axis, Window) else axis for axis in axes]
    order = sorted(range(len(axes)), key=lambda dim: labels.index(names[dim]))
    return permute(node, order), [axes[dim] for dim in order]


def _step(axis: str | Window, label: str) -> int:
    if isinstance(axis, Window):
        return axis.outer_step * (axis.outer == label) + axis.inner_step * (axis.inner == label)
    return int(axis == label)


def _leaves(product: Product, window: Window, size: int) -> bool:
    spans = [_step(window, x) * (product.sizes[x] - 1) for x in (window.outer, window.inner)]
    lowest = window.offset + sum(min(span, 0) for span in spans)
    return lowest < 0 or window.offset + sum(max(span, 0) for span in spans) >= size


def _merged(digits: Sequence[Digit]) -> tuple[Digit, ...]:
    """Join the neighbours that need no division to tell them apart."""
    joined: list[Digit] = []
    for digit in digits:
        if joined and joined[-1].steps == tuple(step * digit.size for step in digit.steps):
            joined[-1] = Digit(joined[-1].size * digit.size, digit.steps)
        else:
            joined.append(digit)
    return tuple(joined)
