"""The contraction: a sum of products over affine indices with zero fill.

Matrix products, einsum, convolutions and all their gradients are this one node. Dimensions carry
labels, as in einsum. Each label occurs in at least two of the three tensors.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from engine.base.dtypes import DType
from engine.base.errors import ShapeError
from engine.base.expr import ceil_div
from engine.base.opcodes import Op
from engine.graph.movement import concatenate, replaced, reshape, take
from engine.graph.node import Node, const, same_device


class Window(NamedTuple):
    """A dimension of the left operand read at outer × outer_step + inner × inner_step + offset.

    `outer` labels a dimension of the result, and `inner` one of the right operand.
    """

    outer: str
    outer_step: int
    inner: str
    inner_step: int
    offset: int

    def swapped(self) -> Window:
        return Window(self.inner, self.inner_step, self.outer, self.outer_step, self.offset)


@dataclass(frozen=True)
class Contraction:
    left: tuple[str | Window, ...]
    right: tuple[str, ...]
    result: tuple[str, ...]
    # Whether matrix units may lose bits: of float32 operands (TF32), or of sums of 8-bit floats.
    fast: bool = False
    formats: tuple[DType, ...] = ()  # in the passes: the 8-bit floats that the operands' bytes are
    # In the passes: a label whose indices, from a third source's count on, need not be computed.
    bounded: str = ""

    @property
    def windows(self) -> list[Window]:
        return [axis for axis in self.left if isinstance(axis, Window)]


def contract(
    left: Node,
    left_axes: Sequence[str | Window],
    right: Node,
    right_labels: Sequence[str],
    result: Mapping[str, int],
    fast: bool = False,
    dtype: DType | None = None,
) -> Node:
    """`result` maps the result's labels, in order, to their sizes. 16-bit floats add in float32.

    With a wider `dtype` than the operands', the result is that of operands cast to it.
    """
    same_device(left, right)
    if left.dtype is not right.dtype and not (dtype and left.dtype.is_float8):
        raise ShapeError(
            f"expected operands of one dtype, but got {left.dtype} and {right.dtype}; "
            "cast one, or use autocast"
        )
    sizes: dict[str | Window, int] = dict(result.items())
    for axis, size in zip((*left_axes, *right_labels), left.shape + right.shape, strict=True):
        if sizes.setdefault(axis, size) != size:
            raise ShapeError(
                f"shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied: "
                f"a shared dimension has the sizes {sizes[axis]} and {size}"
            )
    spec = Contraction(tuple(left_axes), tuple(right_labels), tuple(result), fast)
    shape = tuple(result.values())
    return Node(Op.CONTRACT, (left, right), spec, shape, dtype or left.dtype, left.device)


def right_gradient(node: Node, gradient: Node) -> Node:
    spec, (left, right) = node.arg, node.sources
    axes = [axis.swapped() if isinstance(axis, Window) else axis for axis in spec.left]
    sizes = dict(zip(spec.right, right.shape, strict=True))
    wide = left.cast(gradient.dtype)
    return contract(wide, axes, gradient, spec.result, sizes, spec.fast).cast(right.dtype)


@dataclass(frozen=True)
class _Transposed:
    """A left gradient in the making: `slid` gets the windows, and `taps` stays plain."""

    slid: Node
    slid_axes: tuple[str | Window, ...]
    taps: Node
    tap_labels: tuple[str, ...]
    axes: tuple[str | Window, ...]  # of the result; windows are those still to be solved
    shape: tuple[int, ...]
    fast: bool


def left_gradient(node: Node, gradient: Node) -> Node:
    spec, (left, right) = node.arg, node.sources
    right, rest = right.cast(gradient.dtype), (left.shape, spec.fast)
    problem = _Transposed(gradient, spec.result, right, spec.right, spec.left, *rest)
    outer = math.prod(gradient.shape[spec.result.index(w.outer)] for w in spec.windows)
    inner = math.prod(right.shape[spec.right.index(w.inner)] for w in spec.windows)
    if inner > outer:  # sum over the shorter of the two
        axes = tuple(axis.swapped() if isinstance(axis, Window) else axis for axis in spec.left)
        problem = _Transposed(right, spec.right, gradient, spec.result, axes, *rest)
    return _solve(problem).cast(left.dtype)


def _solve(problem: _Transposed) -> Node:
    """Solve each window for its outer label. A stride of s splits it into s dense phases."""
    found = [(d, axis) for d, axis in enumerate(problem.axes) if isinstance(axis, Window)]
    if not found:
        result = dict(zip(map(str, problem.axes), problem.shape, strict=True))
        operands = problem.slid, problem.slid_axes, problem.taps, problem.tap_labels
        return contract(*operands, result, problem.fast)
    dim, window = found[0]
    size, stride = problem.shape[dim], abs(window.outer_step)
    count = ceil_div(size, stride)
    problem = replace(problem, shape=replaced(problem.shape, dim, count))
    phases = [_phase(problem, dim, window, phase) for phase in range(stride)]
    if stride == 1:
        return phases[0]
    shape = replaced(problem.shape, dim, count, 1)
    woven = concatenate([reshape(phase, shape) for phase in phases], dim + 1)
    return take(reshape(woven, replaced(problem.shape, dim, count * stride)), dim, 0, size)


def _phase(problem: _Transposed, dim: int, window: Window, phase: int) -> Node:
    """The positions phase, phase + stride, ... along `dim`, from the taps that hit them."""
    outer, step, inner, inner_step, offset = window
    tap_dim = problem.tap_labels.index(inner)
    hits = [
        tap
        for tap in range(problem.taps.shape[tap_dim])
        if (phase - offset - tap * inner_step) % step == 0
    ]
    if not hits:
        return const(0, problem.shape, problem.slid.dtype, problem.slid.device)
    gap = abs(step) // math.gcd(step, inner_step)
    start = (phase - offset - hits[0] * inner_step) // step
    solved = Window(outer, 1 if step > 0 else -1, inner, -gap * inner_step // step, start)
    return _solve(
        replace(
            problem,
            slid_axes=tuple(solved if axis == outer else axis for axis in problem.slid_axes),
            taps=take(problem.taps, tap_dim, hits[0], len(hits), gap),
            axes=(*problem.axes[:dim], outer, *problem.axes[dim + 1 :]),
        )
    )
