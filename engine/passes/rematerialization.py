"""Computing a stored value again, from a source that is at hand anyway.

A backward pass keeps a norm's input for the norm's own gradient. So a copy of the norm's output
can be made from that input, and the output need not live until then. And an activation's gradient
can find its mask from that input, which its kernel loads anyway, and need not load the output.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set

from engine.base.opcodes import ELEMENTWISE, TRANSCENDENTAL, Op
from engine.graph.node import Node
from engine.kernels.loops.nest import axes_of
from engine.kernels.loops.terms import Index, Term, loads, reachable
from engine.passes.formulas import Formulas

_LARGE, _CHEAP = 1 << 16, 16  # elements, and terms


class Rematerializer:
    def __init__(self, nodes: Sequence[Node], stored: Set[Node], formulas: Formulas) -> None:
        self._formulas = formulas
        self._others: dict[frozenset[Node], Formulas] = {}
        self._origins: dict[Node, Node | None] = {}
        self._last_use: dict[Node, int] = {}  # the serial of the last stored node that needs it
        self._stretch: dict[int, int] = {}  # by serial, how many products come later
        products = 0
        for node in reversed(nodes):
            self._stretch[node.serial] = products = products + (node.op is Op.TEMPLATE)
            when = node.serial if node in stored else self._last_use.get(node, 0)
            for source in node.sources:
                self._last_use[source] = max(when, self._last_use.get(source, 0))

    def definition(self, node: Node, index: Index) -> Term:
        return self._term(node, lambda formulas: formulas.definition(node, index))

    def summand(self, node: Node, index: Index) -> Term:
        """Of a reduction, at an index of its source."""
        return self._term(node, lambda formulas: formulas.value(node.sources[0], index))

    def _term(self, node: Node, make: Callable[[Formulas], Term]) -> Term:
        term = make(self._formulas)
        if max(x.numel for x in (node, *node.sources)) < _LARGE:
            return term
        loaded = {x.node for x in loads([term])}
        if not (spared := frozenset(x for x in loaded if self._is_spared(x, node))):
            return term
        if spared not in self._others:
            self._others[spared] = self._formulas.without(spared)
        return make(self._others[spared])

    def lives_on(self, source: Node, user: Node) -> bool:
        return self._last_use[source] > user.serial

    def _is_spared(self, source: Node, user: Node) -> bool:
        if source.numel < _LARGE or not (origin := self._origin(source)):
            return False
        now, last = user.serial, self._last_use[origin]
        if user.op is Op.DENSE and self._last_use[source] <= now < last:
            return True
        # The origin is last read by the kernels around this one, long after the source was made.
        is_late = self._stretch[source.serial] > self._stretch[now] == self._stretch[last]
        return is_late and origin.dtype.itemsize <= source.dtype.itemsize

    def _origin(self, source: Node) -> Node | None:
        """The one large node from which it is cheaply made, if there is one."""
        if source not in self._origins and source.op in ELEMENTWISE - {Op.CHECK}:
            layouts = self._formulas.layouts
            index = layouts.index(source, [x.variable for x in axes_of(layouts.shape(source))])
            terms = reachable([self._formulas.definition(source, index)])
            large = [x.node for x in loads(terms[:1]) if x.node.numel >= source.numel]
            work = [x for x in terms if x.op is not Op.CONST]
            is_cheap = len(work) <= _CHEAP and not any(x.op in TRANSCENDENTAL for x in work)
            self._origins[source] = large[0] if is_cheap and len(large) == 1 else None
        return self._origins.get(source)
