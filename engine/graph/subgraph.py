"""The graph of one call, kept once and used by every node that stands for such a call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from engine.base.opcodes import Op
from engine.graph.node import Node, ancestors, needs


class Subgraph:
    """Its inputs are placeholders. A gradient has those of its `base`, and then its seeds."""

    def __init__(
        self, inputs: Sequence[Node], outputs: Sequence[Node], base: Subgraph | None = None
    ) -> None:
        self.inputs, self.outputs, self.base = inputs, outputs, base
        ends = set(inputs)
        reached = ancestors(outputs, lambda node: () if node in ends else needs(node))
        self.steps = [node for node in reached if node not in ends]
        first = inputs[len(base.inputs)].serial if base else 0
        self.borrowed = [node for node in self.steps if node.serial < first]  # from the base
        self.results = [Recorded(self, n) for n in range(len(outputs))]
        self.gradients: dict[object, tuple[Subgraph, list[int]]] = {}  # and the inputs they are of

    def called(self, sources: tuple[Node, ...]) -> list[Node]:
        nodes = []
        for result, like in zip(self.results, self.outputs, strict=True):
            node = Node(Op.RECORDED, sources, result, like.shape, like.dtype, like.device)
            node.requires_grad = like.requires_grad
            nodes.append(node)
        return nodes


class Recorded(NamedTuple):
    """The arg of a node that is one output of a subgraph. Its sources are the inputs."""

    graph: Subgraph
    output: int
