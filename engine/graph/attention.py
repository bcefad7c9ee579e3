"""Attention as one node each way, so that a target can compute it without the matrix of scores.

`Scores` is the one description of every variant. Its formulas run on whole matrices in a graph, on
a CPU's vectors and on a GPU's tiles alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from engine.base.dtypes import DType, int32, widened
from engine.base.opcodes import Op
from engine.graph.movement import concatenate, expand, flip, replaced, reshape, take
from engine.graph.node import Node, Shape, apply, iota, where
from engine.graph.primitives import reduce, scan

X = TypeVar("X", bound=Any)


class Pairs(Protocol[X]):
    """Some pairs of a query and a key. An X has a number for each, and has +, - and ×."""

    def apply(self, op: Op, *operands: X | float) -> X: ...

    def term(self, name: str) -> X | None:
        """Their elements of one of `Operands.terms`, or None if there is no such term."""


class Scores(NamedTuple):
    """weights = softmax(capped(query · key × scale) × gates + bias) × factors, within reach."""

    scale: float
    causal: bool = False  # drops each key after its query
    window: int | None = None  # drops each key that is so far from its query, or further
    cap: float | None = None  # makes x into cap × tanh(x / cap)
    # Whether a bias may be so large that adding the log of a row's sum to it changes nothing.
    # Then each row's highest score is saved too, and its log counts from there.
    keeps_peaks: bool = False

    @property
    def before(self) -> int | None:
        """How many keys before its own a query can see, if not all."""
        return None if self.window is None else self.window - 1

    @property
    def after(self) -> int | None:
        return 0 if self.causal else self.before

    def of(self, pairs: Pairs[X], products: X, scale: float) -> tuple[X, X | None]:
        """The scores, and their slopes unless 1. `scale` is what the products still lack of it."""
        gains = None
        if self.cap:
            products, scale = pairs.apply(Op.TANH, products * (scale / self.cap)), self.cap
            gains = pairs.apply(Op.SUB, 1.0, products * products)
        if (gates := pairs.term("gates")) is not None:
            products, gains = products * gates, gates if gains is None else gains * gates
        bias = pairs.term("bias")
        if scale != 1:
            scores = pairs.apply(Op.FMA, products, scale, 0.0 if bias is None else bias)
        else:
            scores = products if bias is None else products + bias
        peaks = pairs.term("peaks")
        return scores if peaks is None else scores - peaks, gains

    def weights(self, pairs: Pairs[X], softmax: X) -> X:
        factors = pairs.term("factors")
        return softmax if factors is None else softmax * factors

    def gradients(
        self, pairs: Pairs[X], softmax: X, of_weights: X, dots: X, gains: X | None
    ) -> tuple[X, X, X]:
        """The gradients of the bias and of the scaled products, and the weights.

        `dots` has the product of each query's output with that one's gradient.
        """
        weights = softmax
        if (factors := pairs.term("factors")) is not None:
            weights, of_weights = softmax * factors, of_weights * factors
        of_bias = softmax * (of_weights - dots)
        return of_bias, of_bias if gains is None else of_bias * gains, weights


class Operands(NamedTuple):
    """Query head h uses the shared head h // (heads / shared heads)."""

    query: Node  # [batch, heads, queries, features]
    key: Node  # [batch, shared heads, keys, features]
    value: Node  # [batch, shared heads, keys, value features]
    bias: Node | None = None  # [batch, heads, queries, keys], widened; -inf hides a key
    factors: Node | None = None  # the same: dropout's
    gates: Node | None = None  # the same: 0 where a score is replaced by its bias
    documents: Node | None = None  # see `document_bounds`; there are as many queries as keys

    @property
    def pairs(self) -> Shape:
        return (*self.query.shape[:3], self.key.shape[2])

    def terms(self, peaks: Node | None = None) -> dict[str, Node]:
        """Those with a number for each pair. A kernel computes them, so none need be in memory."""
        every = {
            "bias": self.bias,
            "factors": self.factors,
            "gates": self.gates,
            "peaks": peaks and across(peaks, self.pairs),
        }
        return {name: node for name, node in every.items() if node}


class Results(NamedTuple):
    """A row with no key gives zeros, +inf for its log and 0 for its peak."""

    output: Node  # [batch, heads, queries, value features]
    logs: Node  # [batch, heads, queries], widened: of the sum of each row's exponentials
    peaks: Node | None = None  # the same, if the scores keep them


class Saved(NamedTuple):
    """What the backward pass takes besides the operands."""

    gradient: Node  # of the output
    output: Node
    logs: Node
    peaks: Node | None = None

    def dots(self) -> Node:
        """Each row's output · gradient, in the shape of `logs`."""
        products = self.output.cast(self.logs.dtype) * self.gradient.cast(self.logs.dtype)
        return reshape(reduce(products, Op.ADD, [3]), self.logs.shape)


class Attention(NamedTuple):
    """The node's arg."""

    scores: Scores
    names: tuple[str, ...]  # of its sources, among the fields of `Operands` and `Saved`
    to_bias: bool = False  # whether the backward pass gives the bias's gradient too

    def parts(self, sources: Sequence[Node]) -> tuple[Operands, Saved | None]:
        named = dict(zip(self.names, sources, strict=True))
        saved = {name: named.pop(name) for name in Saved._fields if name in named}
        return Operands(**named), Saved(**saved) if saved else None


def across(rows: Node, shape: Shape) -> Node:
    """A number for each query, repeated along the last dimension of `shape`."""
    return expand(reshape(rows, (*rows.shape, 1)), shape)


def document_bounds(numbers: Node) -> Node:
    """int32 [batch, 2, length]: where the run of equal `numbers` round a token starts and ends."""
    length = numbers.shape[1]
    position = iota(numbers.shape, 1, numbers.device, int32)
    starts = where(numbers.ne(take(numbers, 1, -1, length)), position, 0)
    ends = where(numbers.ne(take(numbers, 1, 1, length)), position, length - 1)
    bounds = scan(starts, Op.MAX, 1), flip(scan(flip(ends, 1), Op.MIN, 1), 1)
    return concatenate([reshape(x, (numbers.shape[0], 1, length)) for x in bounds], 1)


def within_reach(x: Node, scores: Scores, documents: Node | None, otherwise: float) -> Node:
    """`x` [batch, heads, queries, keys] where the query can see the key, whatever the bias."""
    query, key = (iota(x.shape, dim, x.device, int32) for dim in (2, 3))
    tests = [] if scores.before is None else [key >= query - scores.before]
    tests += [] if scores.after is None else [key <= query + scores.after]
    if documents:
        first, last = (across(take(documents, 1, n, 1), x.shape) for n in (0, 1))
        tests += [key >= first, key <= last]
    for test in tests:
        x = where(test, x, otherwise)
    return x


def with_sinks(results: Results, sinks: Node) -> tuple[Results, Node]:
    """With one more score in each row, which has no value; and that score's weight.

    No kernel knows of it: the backward pass is right as it is, given these results.
    """
    output, logs, peaks = results
    gap = (sinks - peaks if peaks else sinks) - logs
    most = apply(Op.MAX, gap.detach(), 0)
    growth = most + apply(Op.LOG, apply(Op.EXP, -most) + apply(Op.EXP, gap - most))
    shrunk = output.cast(logs.dtype) * across(apply(Op.EXP, -growth), output.shape)
    return Results(shrunk.cast(output.dtype), logs + growth, peaks), apply(Op.EXP, gap - growth)


def _results(
    scores: Scores,
    named: dict[str, Node | None],
    kinds: Sequence[tuple[Shape, DType]],
    to_bias: bool = False,
) -> list[Node]:
    given = {name: node.detach() for name, node in named.items() if node}
    device, spec = given["query"].device, Attention(scores, tuple(given), to_bias)
    node = Node(Op.ATTENTION, tuple(given.values()), spec, (), int32, device)
    return [Node(Op.RESULT, (node,), n, *kind, device) for n, kind in enumerate(kinds)]


def attend(scores: Scores, operands: Operands) -> Results:
    """None of the results has a gradient."""
    query = operands.query
    output = replaced(query.shape, 3, operands.value.shape[3]), query.dtype
    rows = [(query.shape[:3], widened(query.dtype))] * (1 + scores.keeps_peaks)
    return Results(*_results(scores, operands._asdict(), [output, *rows]))


def attend_backward(scores: Scores, operands: Operands, saved: Saved, to_bias: bool) -> list[Node]:
    """The gradients of the query, the key, the value and perhaps the bias, in the query's dtype."""
    shapes = [x.shape for x in operands[:3] if x] + [operands.pairs] * to_bias
    kinds = [(shape, operands.query.dtype) for shape in shapes]
    return _results(scores, operands._asdict() | saved._asdict(), kinds, to_bias)


def attend_pages(
    scores: Scores, query: Node, pages: Node, table: Node, counts: Node, sinks: Node | None
) -> Node:
    """Each query of [batch, heads, queries, features] attends to the first tokens of its row.

    `pages` is [pages, shared heads, keys then values, tokens, features], `table` [batch, width] has
    each row's checked page numbers, and `counts` [batch, queries] how many tokens a query sees, at
    most all; with a window, only the last of those. No other token has any effect, and a count of 0
    gives zeros. `sinks` is float32 [heads]. It has no gradient.
    """
    others = (x.detach() for x in (pages, table, counts, sinks) if x)
    return query.detach().derive(Op.PAGED, scores, query.shape, *others)
