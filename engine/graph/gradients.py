"""Reverse-mode differentiation: one rule for each primitive, which builds more graph."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence

from engine.base.dtypes import int64
from engine.base.errors import GradientError
from engine.base.expr import ceil_div
from engine.base.opcodes import ROUNDINGS, Op
from engine.graph import grouped, movement
from engine.graph.contraction import left_gradient, right_gradient
from engine.graph.movement import expand, flip, inverse, replaced, reshape, take
from engine.graph.node import Node, ancestors, apply, grad_mode, label, placeholder, where
from engine.graph.primitives import gather, join_indices, reduce, scan, scatter, transfer
from engine.graph.subgraph import Subgraph

# From the result's gradient g, the result y and the sources, to one source's gradient.
Rule = Callable[..., Node]
# For each node, its users and the part of its gradient that each gave.
Trail = dict[Node, list[tuple[Node, Node]]]


def _tie(g: Node, mine: Node, other: Node, loses: Node) -> Node:
    return where(loses, 0, where(mine.eq(other), g * 0.5, g))


def _power_base(g: Node, y: Node, a: Node, b: Node) -> Node:
    return where(b.eq(0), 0, g * b * apply(Op.POW, a, b - 1))


def _power_exponent(g: Node, y: Node, a: Node, b: Node) -> Node:
    return where(a.eq(0) & (b >= 0), 0, g * y * apply(Op.LOG, a))


def _expand(g: Node, y: Node, x: Node) -> Node:
    return reduce(g, Op.ADD, [dim for dim, size in enumerate(x.shape) if size == 1])


def _slice(g: Node, y: Node, x: Node) -> Node:
    dim, start, step = y.arg
    return movement.untake(g, dim, start, x.shape[dim], step)


def _unfold(g: Node, y: Node, x: Node) -> Node:
    """Cut the windows into pieces of one step, which do not overlap; shift and add the pieces."""
    dim, step = y.arg
    count, pieces = g.shape[dim], ceil_div(g.shape[dim + 1], step)
    g = take(g, dim + 1, 0, pieces * step)
    if pieces > 1:
        g = movement.move_dim(reshape(g, replaced(x.shape, dim, count, pieces, step)), dim + 1, dim)
        g = reshape(g, replaced(x.shape, dim, pieces, count * step))
        return reshape(reduce(movement.skew(g, dim, step, x.shape[dim]), Op.ADD, [dim]), x.shape)
    return take(reshape(g, replaced(x.shape, dim, count * pieces * step)), dim, 0, x.shape[dim])


def _skew(g: Node, y: Node, x: Node) -> Node:
    dim, shift = y.arg
    return movement.skew(g, dim, -shift, x.shape[dim + 1])


def _reduce(g: Node, y: Node, x: Node) -> Node:
    combine, axes = y.arg
    if combine is Op.ADD:
        return expand(g, x.shape)
    if combine is Op.MUL:
        zero = x.eq(0)
        zeros = expand(reduce(zero.cast(int64), Op.ADD, axes), x.shape)
        others = expand(g * reduce(where(zero, 1, x), Op.MUL, axes), x.shape)
        at_zero = where(zeros.eq(1), others, 0)
        return where(zero, at_zero, expand(g * y, x.shape) / where(zero, 1, x))
    winners = x.eq(expand(y, x.shape)).cast(x.dtype)
    return winners * expand(g / reduce(winners, Op.ADD, axes), x.shape)


def _scan(g: Node, y: Node, x: Node) -> Node:
    combine, dim = y.arg
    if combine is not Op.ADD:
        raise GradientError(f"a running {combine} has no gradient")
    return flip(scan(flip(g, dim), Op.ADD, dim), dim)


def _gather(g: Node, y: Node, x: Node, *indices: Node) -> Node:
    return scatter(x.full_like(0), join_indices(y.arg, indices), g, Op.ADD)


def _scatter_base(g: Node, y: Node, base: Node, values: Node, *indices: Node) -> Node:
    axes, combine = y.arg
    if combine is None:
        return scatter(g, join_indices(axes, indices), values.full_like(0))
    if combine is not Op.ADD:
        raise GradientError(f"scattering with {combine} has no gradient")
    return g


def _scatter_values(g: Node, y: Node, base: Node, values: Node, *indices: Node) -> Node:
    axes, combine = y.arg
    if combine not in (None, Op.ADD):
        raise GradientError(f"scattering with {combine} has no gradient")
    return gather(g, join_indices(axes, indices))


def _same(g: Node, *_: Node) -> Node:
    return g


RULES: dict[Op, tuple[Rule | None, ...]] = {
    **{op: (lambda g, y, x: g.full_like(0),) for op in ROUNDINGS},
    Op.CAST: (lambda g, y, x: g.cast(x.dtype),),
    Op.NEG: (lambda g, y, x: -g,),
    Op.ABS: (lambda g, y, x: g * ((x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)),),
    Op.SQRT: (lambda g, y, x: g / (y * 2),),
    Op.EXP: (lambda g, y, x: g * y,),
    Op.EXP2: (lambda g, y, x: g * y * math.log(2),),
    Op.EXPM1: (lambda g, y, x: g * (y + 1),),
    Op.LOG: (lambda g, y, x: g / x,),
    Op.LOG2: (lambda g, y, x: g / (x * math.log(2)),),
    Op.LOG1P: (lambda g, y, x: g / (x + 1),),
    Op.SIN: (lambda g, y, x: g * apply(Op.COS, x),),
    Op.COS: (lambda g, y, x: -g * apply(Op.SIN, x),),
    Op.TANH: (lambda g, y, x: g * (1 - y * y),),
    Op.ATAN: (lambda g, y, x: g / (1 + x * x),),
    Op.ERF: (lambda g, y, x: g * apply(Op.EXP, -x * x) * (2 / math.sqrt(math.pi)),),
    Op.POW: (_power_base, _power_exponent),
    Op.ADD: (_same, _same),
    Op.SUB: (_same, lambda g, y, a, b: -g),
    Op.MUL: (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    Op.DIV: (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)),
    Op.REM: (_same, lambda g, y, a, b: -g * apply(Op.TRUNC, a / b)),
    Op.MAX: (lambda g, y, a, b: _tie(g, a, b, a < b), lambda g, y, a, b: _tie(g, b, a, b < a)),
    Op.MIN: (lambda g, y, a, b: _tie(g, a, b, a > b), lambda g, y, a, b: _tie(g, b, a, b > a)),
    Op.FMA: (lambda g, y, a, b, c: g * b, lambda g, y, a, b, c: g * a, _same),
    Op.WHERE: (None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)),
    Op.RESHAPE: (lambda g, y, x: reshape(g, x.shape),),
    Op.PERMUTE: (lambda g, y, x: movement.permute(g, inverse(y.arg)),),
    Op.EXPAND: (_expand,),
    Op.SLICE: (_slice,),
    Op.UNFOLD: (_unfold,),
    Op.SKEW: (_skew,),
    Op.REDUCE: (_reduce,),
    Op.SCAN: (_scan,),
    Op.GATHER: (_gather,),
    Op.SCATTER: (_scatter_base, _scatter_values),
    Op.CONTRACT: (lambda g, y, a, b: left_gradient(y, g), lambda g, y, a, b: right_gradient(y, g)),
    Op.GROUPED: (grouped.left_gradient, grouped.right_gradient),
    Op.SHARD: (_same,),
    Op.TRANSFER: (lambda g, y, x: transfer(g, x.device),),
}


def _of_call(
    call: tuple[Subgraph, tuple[Node, ...]], seeds: dict[int, Node], relevant: Collection[Node]
) -> Iterable[tuple[Node, Node]]:
    """From some outputs' gradients to the sources', which are the results of one more call."""
    (forward, sources), is_tracked = call, grad_mode.enabled
    needed = tuple(source in relevant for source in sources)
    key = needed, is_tracked, *((output, seed.requires_grad) for output, seed in seeds.items())
    if key not in forward.gradients:
        given = [placeholder(x.shape, x.dtype, x.device, x.requires_grad) for x in seeds.values()]
        targets = list(itertools.compress(forward.inputs, needed))
        found = differentiate([forward.outputs[output] for output in seeds], given, targets)
        parts = [x if is_tracked else x.detach() for x in found.values()]
        graph = Subgraph([*forward.inputs, *given], parts, forward)
        forward.gradients[key] = graph, list(map(forward.inputs.index, found))
    graph, places = forward.gradients[key]
    return zip((sources[n] for n in places), graph.called((*sources, *seeds.values())), strict=True)


def _ends(node: Node, ends: Collection[Node]) -> bool:
    return node.op is Op.DETACH or node in ends


def history(roots: Sequence[Node], ends: Collection[Node] = ()) -> list[Node]:
    """The nodes through which the roots' gradients flow, as far as the ends, oldest first."""
    return ancestors(
        roots, lambda node: [s for s in node.sources if s.requires_grad and not _ends(node, ends)]
    )


def differentiate(
    roots: Sequence[Node],
    seeds: Sequence[Node],
    targets: Collection[Node],
    stop: bool = False,
    trail: Trail | None = None,
) -> dict[Node, Node]:
    """The gradient of each target that the roots depend on, given the roots' own gradients.

    With `stop`, none flows on through a target to another. A `trail` is filled on the way.
    """
    wanted = set(targets)
    ends = wanted if stop else set()
    relevant = set(wanted)
    order = []
    for node in history(roots, ends):
        if node in relevant or any(source in relevant for source in node.sources):
            relevant.add(node)
            order.append(node)

    gradients: dict[Node, Node] = {}
    bundled: dict[Node, list[Node | None]] = {}

    # For each call, the result that is visited last, and the gradients of its outputs so far.
    calls = {
        (node.arg.graph, node.sources): (node, dict[int, Node]())
        for node in reversed(order)
        if node.op is Op.RECORDED and node not in ends
    }

    def add(node: Node, gradient: Node | None, user: Node | None = None) -> None:
        if gradient is not None and node in relevant:
            if trail is not None and user is not None:
                trail.setdefault(node, []).append((user, gradient))
            gradients[node] = gradients[node] + gradient if node in gradients else gradient

    def propagate(node: Node) -> None:
        if node in bundled:
            for source, part in zip(node.sources, node.arg.backward(bundled[node]), strict=True):
                add(source, part, node)
        elif node.op is Op.CALL and node in gradients:
            bundle = node.sources[1]
            bundled.setdefault(bundle, [None] * bundle.arg.outputs)[node.arg] = gradients[node]
            if trail is not None:
                trail.setdefault(bundle, []).append((node, gradients[node]))
        elif node.op is Op.RECORDED:
            first, known = calls[call := (node.arg.graph, node.sources)]
            if node in gradients:
                earlier = known.get(output := node.arg.output)
                known[output] = earlier + gradients[node] if earlier else gradients[node]
            for source, part in _of_call(call, known, relevant) if known and node is first else ():
                add(source, part, node)
        elif node in gradients and node.op is not Op.LEAF:
            for source, rule in zip(node.sources, RULES[node.op], strict=False):
                if rule and source in relevant:
                    add(source, rule(gradients[node], node, *node.sources), node)

    for root, seed in zip(roots, seeds, strict=True):
        add(root, seed)
    for node in reversed(order):
        if node.hook and node in gradients and node not in ends:
            gradients[node] = node.hook(gradients[node])
        if node not in ends and any(source in relevant for source in node.sources):
            with label(f"{node.origin} backward".lstrip()):
                propagate(node)
    return {node: gradient for node, gradient in gradients.items() if node in wanted}
