"""Attention as products and a softmax, for what no kernel takes and for higher gradients.

Each function gives what its namesake in `attention` does. Products and matrices of scores keep the
operands' dtype, so 16-bit ones use the matrix units.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from engine.base.dtypes import widened
from engine.base.opcodes import Op
from engine.graph.attention import Operands, Results, Saved, Scores, across, within_reach
from engine.graph.contraction import contract
from engine.graph.movement import reshape
from engine.graph.node import Node, Operand, apply, where
from engine.graph.primitives import reduce

_HEAD, _SHARED = ("batch", "shared", "member"), ("batch", "shared")
_LABELS = {
    "pairs": (*_HEAD, "query", "key"),
    "query": (*_HEAD, "query", "feature"),
    "output": (*_HEAD, "query", "out"),
    "key": (*_SHARED, "key", "feature"),
    "value": (*_SHARED, "key", "out"),
}


class _AllPairs(NamedTuple):
    terms: Mapping[str, Node]

    def apply(self, op: Op, *operands: Operand) -> Node:
        return apply(op, *operands)

    def term(self, name: str) -> Node | None:
        return self.terms.get(name)


class _Matrices:
    def __init__(self, scores: Scores, operands: Operands, peaks: Node | None = None) -> None:
        query, key, value = operands.query, operands.key, operands.value
        self.pairs, self.wide = _AllPairs(operands.terms(peaks)), widened(query.dtype)
        # One query's products are with a vector, which no matrix unit would take.
        self._dtype = self.wide if query.shape[2] == 1 else query.dtype
        self._heads = query.shape[1]
        self._sizes = dict(zip(_LABELS["key"], key.shape, strict=True))
        self._sizes |= {"member": self._heads // max(key.shape[1], 1), "query": query.shape[2]}
        self._sizes["out"] = value.shape[3]
        # A float16 product could overflow before it is scaled.
        early = 2.0 ** min(math.frexp(scores.scale)[1], 0)
        products = self.product("pairs", query=query * early, key=key)
        found, self.gains = scores.of(self.pairs, products, scores.scale / early)
        self.scores = within_reach(found, scores, operands.documents, -math.inf)

    def product(self, result: str, **factors: Node) -> Node:
        """Of two factors, widened. All three are named as in `_LABELS`."""
        sizes = self._sizes
        (left, left_labels), (right, right_labels) = (
            (reshape(x.cast(self._dtype), [sizes[n] for n in _LABELS[name]]), _LABELS[name])
            for name, x in factors.items()
        )
        y = contract(left, left_labels, right, right_labels, {n: sizes[n] for n in _LABELS[result]})
        shape = (y.shape[0], self._heads, *y.shape[3:]) if y.ndim == 5 else y.shape
        return reshape(y, shape).cast(self.wide)


def attend(scores: Scores, operands: Operands) -> Results:
    """The results have gradients of any order, with no NaN from a row that has no key."""
    matrices, shape = _Matrices(scores, operands), operands.pairs
    peaks = reshape(reduce(matrices.scores.detach(), Op.MAX, [3]), shape[:3])
    is_empty = peaks.eq(-math.inf)
    peaks = where(is_empty, 0, peaks)
    exponentials = apply(Op.EXP, matrices.scores - across(peaks, shape))
    totals = where(is_empty, 1, reshape(reduce(exponentials, Op.ADD, [3]), shape[:3]))
    weights = scores.weights(matrices.pairs, exponentials / across(totals, shape))
    output = matrices.product("output", pairs=weights, value=operands.value)
    output, logs = (
        output.cast(operands.query.dtype),
        where(is_empty, math.inf, apply(Op.LOG, totals)),
    )
    return Results(output, logs, peaks) if scores.keeps_peaks else Results(output, logs + peaks)


def attend_backward(scores: Scores, operands: Operands, saved: Saved, to_bias: bool) -> list[Node]:
    matrices, shape = _Matrices(scores, operands, saved.peaks), operands.pairs
    softmax = apply(Op.EXP, matrices.scores - across(saved.logs, shape))
    of_weights = matrices.product("pairs", output=saved.gradient, value=operands.value)
    of_bias, slopes, weights = scores.gradients(
        matrices.pairs, softmax, of_weights, across(saved.dots(), shape), matrices.gains
    )
    gradients = [
        matrices.product("query", pairs=slopes, key=operands.key) * scores.scale,
        matrices.product("key", pairs=slopes, query=operands.query) * scores.scale,
        matrices.product("value", pairs=weights, output=saved.gradient),
    ]
    return [x.cast(operands.query.dtype) for x in gradients + [of_bias] * to_bias]
