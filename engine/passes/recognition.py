"""Finding attention that is written out as two products round a softmax.

The forward pass is matched step by step. The backward pass is not matched but built again, by the
rules that made it: where the graph holds it, CSE gives the very same nodes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.base.dtypes import float32
from engine.base.opcodes import Op
from engine.graph.attention import Operands, Saved, Scores, across, attend, attend_backward
from engine.graph.gradients import RULES
from engine.graph.movement import expand, inverse, permute, reshape
from engine.graph.node import Node, Shape, ancestors, const, where
from engine.graph.primitives import reduce
from engine.graph.softmax import less_maximum, normalized, softmax_gradient
from engine.kernels.attention.problem import Problem
from engine.passes.graph import Graph, Rewriter
from engine.passes.options import Options

_LEAST = 16  # queries and keys; fewer would leave a tile nearly empty
_LONGEST = 24  # steps between a product and the softmax
# The operations that may stand there, with the sources that the scores may come through.
_BEFORE = {
    **dict.fromkeys((Op.CAST, Op.RESHAPE, Op.TANH, Op.DIV), (0,)),
    **dict.fromkeys((Op.ADD, Op.MUL), (0, 1)),
    Op.SUB: (0,),
    Op.WHERE: (1, 2),
}
_AFTER = {op: _BEFORE[op] for op in (Op.CAST, Op.RESHAPE, Op.MUL)}


class _Step(NamedTuple):
    node: Node
    through: int  # the position of its source that leads on

    @property
    def source(self) -> Node:
        return self.node.sources[self.through]

    @property
    def other(self) -> Node:
        """Of a binary operation, or the other branch of a choice."""
        return self.node.sources[(3 if self.node.op is Op.WHERE else 1) - self.through]

    def gradient(self, of_result: Node) -> Node:
        rule = RULES[self.node.op][self.through]
        assert rule
        return rule(of_result, self.node, *self.node.sources)


class _Side(NamedTuple):
    """A product's operand or result, which attention takes as [batch, heads, rows, width]."""

    node: Node
    order: Shape  # of its dimensions
    leading: Shape  # the product's sizes before the last two, with 1 where this one lacks a label
    whole: Shape  # the same, with none lacking

    def arranged(self, heads: Shape, like: Node | None = None) -> Node:
        x = permute(like or self.node, self.order)
        x = expand(reshape(x, (*self.leading, *x.shape[-2:])), (*self.whole, *x.shape[-2:]))
        return reshape(x, (*heads, *x.shape[-2:]))

    def restored(self, x: Node) -> Node:
        """The transpose of `arranged`."""
        lacking = [dim for dim, size in enumerate(self.leading) if size == 1]
        x = reduce(reshape(x, (*self.whole, *x.shape[-2:])), Op.ADD, lacking)
        return permute(
            reshape(x, [self.node.shape[dim] for dim in self.order]), inverse(self.order)
        )


def _side(node: Node, labels: Sequence[str], batch: Mapping[str, int], *last: str) -> _Side | None:
    wanted = [*(label for label in batch if label in labels), *last]
    if sorted(wanted) != sorted(labels):
        return None
    leading = tuple(size if label in labels else 1 for label, size in batch.items())
    return _Side(node, tuple(map(labels.index, wanted)), leading, tuple(batch.values()))


@dataclass
class _Found:
    scores: Scores
    operands: Operands
    softmax: Node
    output: _Side
    sides: Sequence[_Side]  # the query, the key and the value
    # For each gradient of the output: those of the query, the key, the value and the scores.
    gradients: dict[Node, Sequence[Node]] = field(default_factory=dict)

    def needs(self) -> Iterator[tuple[Node, list[Node]]]:
        """Each node that it would replace, and what that then needs."""
        operands = [x for x in self.operands if x]
        yield self.output.node, operands
        for seed, nodes in self.gradients.items():
            yield from ((node, [*operands, seed]) for node in nodes)

    def replacements(self, live: set[Node]) -> Iterator[tuple[Node, Node]]:
        heads, results = self.operands.pairs[:2], attend(self.scores, self.operands)
        output = results.output
        if self.operands.bias:  # a softmax of nothing but -inf is NaN
            output = where(across(results.logs.eq(math.inf), output.shape), math.nan, output)
        yield self.output.node, self.output.restored(output)
        for seed, (*nodes, of_scores) in self.gradients.items():
            saved = Saved(self.output.arranged(heads, seed), *results)
            found = attend_backward(self.scores, self.operands, saved, of_scores in live)
            yield from zip(nodes, map(_Side.restored, self.sides, found), strict=True)
            for x in found[3:]:
                yield of_scores, reshape(x, of_scores.shape).cast(of_scores.dtype)


def recognize_attention(graph: Graph, options: Options) -> Graph:
    """Attention whose weights are wanted for anything else stays as it is."""
    if not any(_weights_of(node) for node in graph.nodes):
        return graph
    graph = (known := Rewriter()).graph(graph)
    users: dict[Node, list[Node]] = {node: [] for node in graph.nodes}
    for node in graph.nodes:
        for source in node.sources:
            users[source].append(node)
    by_softmax: dict[Node, _Found] = {}  # its first product; the gradients' look alike
    for node in graph.nodes:
        steps = _weights_of(node)
        if (
            steps
            and steps[-1].source not in by_softmax
            and (found := _match(steps, known.add, users))
        ):
            by_softmax[found.softmax] = found
    every = by_softmax.values()
    needs = {node: sources for found in every for node, sources in found.needs()}
    roots = *graph.outputs, *graph.effects
    live = set(ancestors(roots, lambda node: needs.get(node, node.sources)))
    fused = (found for found in every if found.softmax not in live)
    return graph.replacing({old: new for found in fused for old, new in found.replacements(live)})


def _path(
    node: Node, ops: Mapping[Op, tuple[int, ...]], ends: Callable[[Node], bool]
) -> list[_Step] | None:
    """The fewest steps from a node down to one that `ends`, through matrices of the same shape."""
    paths, seen = {node: list[_Step]()}, {node}
    for _ in range(_LONGEST):
        if found := next(filter(ends, paths), None):
            return paths[found]
        steps = (_Step(x, through) for x in paths for through in ops.get(x.op, ()))
        paths = {
            step.source: [*paths[step.node], step]
            for step in steps
            if step.source not in seen
            and step.source.shape[-2:] == node.shape[-2:]
            and step.source.dtype.is_floating_point
        }
        seen.update(paths)
    return None


def _is_product(node: Node) -> bool:
    return node.op is Op.CONTRACT and not node.arg.windows and node.dtype is node.sources[0].dtype


def _looks_like_softmax(node: Node) -> bool:
    top = node.sources[0] if node.op is Op.DIV else node
    return top is not node and top.op is Op.EXP and top.sources[0].op is Op.SUB


def _weights_of(node: Node) -> list[_Step] | None:
    """From a product down to a softmax that it takes."""
    for side in (0, 1) if _is_product(node) else ():
        x = node.sources[side]
        is_large = x.ndim >= 2 and min(x.shape[-2:]) >= _LEAST
        if is_large and (path := _path(x, _AFTER, _looks_like_softmax)) is not None:
            return [_Step(node, side), *path]
    return None


def _match(
    after: Sequence[_Step], known: Callable[[Node], Node], users: Mapping[Node, list[Node]]
) -> _Found | None:
    """`known` gives the graph's node that equals another, if it has one."""
    output, softmax = after[0].node, after[-1].source
    logits, last = softmax.sources[0].sources[0].sources[0], (softmax.ndim - 1,)
    if known(normalized(less_maximum(logits, last), last)) is not softmax:
        return None
    if (before := _path(logits, _BEFORE, _is_product)) is None:
        return None
    first = before[-1].source if before else logits
    inputs, outputs = _query_and_key(first), _value_and_output(after[0])
    if not (inputs and outputs):
        return None
    sides, leading = (*inputs, outputs[0]), first.shape[:-2]
    heads = math.prod(leading[:-1]), leading[-1] if leading else 1
    operands = Operands(*(side.arranged(heads) for side in sides))
    if not (described := _described(before[::-1], after[1:], operands)):
        return None
    if first.dtype is not output.dtype or not Problem(*described).suits_flash:
        return None

    found = _Found(*described, softmax, outputs[1], sides)
    products = filter(_is_product, (*users[after[0].source], *users[after[0].other]))
    seeds = (x for product in products if product is not output for x in product.sources)
    # In 16 bits, the gradient may take the softmax as it was rounded.
    rounded = after[-1].node.cast(softmax.dtype) if after[-1].node.op is Op.CAST else softmax
    for seed in dict.fromkeys(
        x for x in seeds if (x.shape, x.dtype) == (output.shape, output.dtype)
    ):
        options = [known(softmax_gradient(_back(after, seed), x, last)) for x in (softmax, rounded)]
        of_scores = options[options[0] not in users]
        of_first, own = _back(before, of_scores), _query_position(first)
        nodes = [_Step(first, side).gradient(of_first) for side in (own, 1 - own)]
        nodes.append(_Step(output, 1 - after[0].through).gradient(seed))
        found.gradients[seed] = [*map(known, nodes), of_scores]
    return found


def _back(steps: Sequence[_Step], gradient: Node) -> Node:
    for step in steps:
        gradient = step.gradient(gradient)
    return gradient


def _labels(product: Node, side: int) -> tuple[str, ...]:
    return tuple(product.arg.right if side else product.arg.left)


def _query_position(product: Node) -> int:
    return int(product.arg.result[-2] not in product.arg.left)


def _query_and_key(product: Node) -> tuple[_Side, _Side] | None:
    *leading, row, column = product.arg.result
    batch, own = dict(zip(leading, product.shape, strict=False)), _query_position(product)
    summed = [label for label in product.arg.left if label not in product.arg.result]
    if len(summed) != 1:
        return None
    query, key = (
        _side(product.sources[side], _labels(product, side), batch, label, *summed)
        for side, label in ((own, row), (1 - own, column))
    )
    return (query, key) if query and key else None


def _value_and_output(step: _Step) -> tuple[_Side, _Side] | None:
    product, weights = step.node, _labels(step.node, step.through)
    *leading, row, column = weights
    batch = dict(zip(leading, step.source.shape, strict=False))
    own = [label for label in product.arg.result if label not in weights]
    if len(own) != 1 or not set(leading) <= set(product.arg.result):
        return None
    value = _side(step.other, _labels(product, 1 - step.through), batch, column, *own)
    output = _side(product, product.arg.result, batch, row, *own)
    return (value, output) if value and output else None


def _described(
    before: Sequence[_Step], after: Sequence[_Step], operands: Operands
) -> tuple[Scores, Operands] | None:
    """`before` leads up from the first product."""

    def term(x: Node) -> Node:
        return reshape(x.cast(float32), operands.pairs)

    zeros, ones = (const(n, operands.pairs, float32, operands.query.device) for n in (0, 1))
    scale, capped, keeps_peaks = 1.0, None, False  # `capped` is the scale inside a tanh
    bias = gates = factors = None
    for step in before:
        op = step.node.op
        if op is Op.TANH:
            if bias or gates or capped is not None:
                return None
            capped, scale = scale, 1.0
        elif op in (Op.MUL, Op.DIV):
            factor = term(step.other) if op is Op.MUL else 1 / term(step.other)
            if step.other.op is Op.CONST and 0 < step.other.arg < math.inf:
                scale *= step.other.arg if op is Op.MUL else 1 / step.other.arg
            else:
                gates = gates * factor if gates else factor
            bias = bias and bias * factor
        elif op in (Op.ADD, Op.SUB):
            added = term(step.other) if op is Op.ADD else -term(step.other)
            bias, keeps_peaks = bias + added if bias else added, True
        elif op is Op.WHERE:
            shows = reshape(step.node.sources[0], operands.pairs)
            shows = shows if step.through == 1 else ~shows
            bias = where(shows, bias or zeros, term(step.other))
            if step.other.op is not Op.CONST or step.other.arg != -math.inf:
                gates, keeps_peaks = where(shows, gates or ones, 0), True
    for step in after:
        if step.node.op is Op.MUL:
            factor = term(step.other)
            factors = factors * factor if factors else factor
    scores = Scores(scale) if capped is None else Scores(capped * scale, cap=scale)
    terms = operands._replace(bias=bias, gates=gates, factors=factors)
    return scores._replace(keeps_peaks=keeps_peaks), terms
