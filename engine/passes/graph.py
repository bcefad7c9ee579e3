"""The graph that goes from pass to pass, and the means to build the next one from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from engine.base.opcodes import Op
from engine.graph.node import Node, ancestors
from engine.kernels.loops.nest import Nest
from engine.passes.layout import Layouts
from engine.passes.options import Options
from engine.passes.simplify import simplified

DEVICE = ""  # a plan runs on any device of its target


@dataclass(frozen=True)
class Graph:
    """No pass changes one, nor any of its nodes."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    effects: tuple[Node, ...]  # checks and collectives, which run even if unused
    scalars: bool  # whether the last input holds the run-time scalars
    layouts: Layouts = field(default_factory=Layouts)  # from `lower` on
    stored: frozenset[Node] = frozenset()  # from `choose_storage` on
    nests: tuple[Nest, ...] = ()  # from `fuse` on, in the order in which they run
    aliases: Mapping[Node, Node] = field(default_factory=dict)  # from `share_memory` on

    @cached_property
    def nodes(self) -> list[Node]:
        """Those that are needed, in the order of work."""
        return ancestors([*self.outputs, *self.effects])

    def donations(self, options: Options) -> dict[Node, Node]:
        """For some outputs, the input that they may overwrite."""
        return {self.outputs[output]: self.inputs[source] for output, source in options.donations}

    def replacing(self, replacements: Mapping[Node, Node]) -> Graph:
        """Each replacement is computed where its node was, from this graph's nodes."""
        return Rewriter().graph(self, replacements) if replacements else self


class Rewriter:
    """Makes nodes anew, simplified and with common subexpressions merged (CSE).

    `rule` may give a replacement for a node whose sources are done, and `kept` hears of the rest.
    """

    def __init__(
        self,
        rule: Callable[[Node], Node | None] = lambda node: None,
        kept: Callable[[Node], None] = lambda node: None,
    ) -> None:
        self.made: dict[Node, Node] = {}
        self.origin: str | int = ""  # for the new nodes
        self._rule, self._kept = rule, kept
        self._by_content: dict[object, Node] = {}

    def graph(self, old: Graph, replacements: Mapping[Node, Node] = {}) -> Graph:
        inputs = tuple(map(self.add, old.inputs))
        for node in old.nodes:
            self.origin = node.origin
            if node in replacements:
                self.made[node] = self.add(replacements[node])
            else:
                self.enter(node)
        outputs, effects = (tuple(map(self.add, nodes)) for nodes in (old.outputs, old.effects))
        return Graph(inputs, outputs, effects, old.scalars)

    def enter(self, node: Node) -> None:
        """As `add`, for a node whose sources have been through."""
        self.made[node] = self._make(node)

    def add(self, root: Node) -> Node:
        """The new graph's node for `root`. Its serial is its place in the order of work."""
        made = self.made
        if root not in made:
            for node in ancestors([root], lambda node: () if node in made else node.sources):
                if node not in made:
                    self.enter(node)
        return made[root]

    def _make(self, old: Node) -> Node:
        sources = tuple([self.made[source] for source in old.sources])
        arg = repr(old.arg) if old.op is Op.CONST else old.arg
        content = old.op, sources, arg, old.shape, old.dtype
        if (found := self._by_content.get(content)) is None:
            node = Node(old.op, sources, old.arg, old.shape, old.dtype, DEVICE, self.origin)
            if better := simplified(node) or self._rule(node):
                found = self.add(better)
            else:
                self.made[node] = found = node
                self._kept(node)
            self._by_content[content] = found
        return found
