"""The softmax and its gradient, spelt in one place so that a pass can know them again."""

from __future__ import annotations

from engine.base.opcodes import Op
from engine.graph.movement import expand
from engine.graph.node import Node, Shape, apply
from engine.graph.primitives import reduce


def spread(x: Node, combine: Op, dims: Shape) -> Node:
    """A reduction, repeated over the elements that went into it."""
    return expand(reduce(x, combine, dims), x.shape)


def less_maximum(x: Node, dims: Shape) -> Node:
    return x - spread(x, Op.MAX, dims)


def normalized(shifted: Node, dims: Shape) -> Node:
    """The softmax, from `less_maximum`."""
    weights = apply(Op.EXP, shifted)
    return weights / spread(weights, Op.ADD, dims)


def softmax_gradient(gradient: Node, softmax: Node, dims: Shape) -> Node:
    return softmax * (gradient - spread(gradient * softmax, Op.ADD, dims))
