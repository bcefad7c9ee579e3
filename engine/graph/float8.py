"""A linear layer whose three products, one forward and two backward, are in 8-bit floats.

Each operand has one scale, from its present largest value, so there is no state. Scales are powers
of two, which add no rounding.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from engine.base.dtypes import DType, bfloat16, float8_e4m3fn, float32, int32
from engine.base.opcodes import Op
from engine.graph.contraction import contract
from engine.graph.movement import expand, reshape
from engine.graph.node import Node, apply
from engine.graph.primitives import call, reduce

_LARGEST = 448.0
_LEAST_SCALE = 2.0**-63  # so that the product of two is a normal number
_EXPONENT, _FRACTION = 0x7F800000, 0x007FFFFF  # of a float32


class _Scaled(NamedTuple):
    values: Node
    labels: Sequence[str]
    scale: Node


def _scaled(x: Node, labels: Sequence[str]) -> _Scaled:
    """An infinity or a NaN makes the scale infinite, and so every result NaN."""
    x = x.cast(float32)
    # Row by row first, which the kernel that makes the rows can do.
    peaks = reduce(apply(Op.ABS, x.detach()), Op.MAX, [x.ndim - 1])
    peak = reshape(reduce(peaks, Op.MAX, range(x.ndim)), ())
    least = apply(Op.ABS, apply(Op.MAX, peak * (1 / _LARGEST), _LEAST_SCALE)).bitcast(int32)
    scale = (apply(Op.MIN, least, _EXPONENT) + _FRACTION & _EXPONENT).bitcast(float32)
    return _Scaled((x * expand(1 / scale, x.shape)).cast(float8_e4m3fn), labels, scale)


def _product(a: _Scaled, b: _Scaled, result: Mapping[str, int], dtype: DType, fast: bool) -> Node:
    sums = contract(a.values, a.labels, b.values, b.labels, result, fast, bfloat16)
    return (sums.cast(float32) * expand(a.scale * b.scale, sums.shape)).cast(dtype)


def linear(x: Node, weight: Node) -> Node:
    """x [..., in] × weight [out, in], in the dtype of `x`."""
    rows = {f"row{dim}": size for dim, size in enumerate(x.shape[:-1])}
    outputs, inputs = {"out": weight.shape[0]}, {"in": weight.shape[1]}
    left, right = _scaled(x, [*rows, "in"]), _scaled(weight, ["out", "in"])
    y = _product(left, right, rows | outputs, x.dtype, fast=True)

    def backward(gradients: list[Node | None]) -> list[Node]:
        assert gradients[0] is not None
        gradient = _scaled(gradients[0], [*rows, "out"])
        # The sum over the rows is long, and its terms agree in sign, so 14 bits would lose them.
        return [
            _product(gradient, right, rows | inputs, x.dtype, fast=True),
            _product(gradient, left, outputs | inputs, weight.dtype, fast=False),
        ]

    return call("float8 linear", [x, weight], [y], backward)[0] if y.requires_grad else y
