"""Letting a late copy compute its source again, so that the source need not live until then.

A backward pass copies a norm's output into a template's layout. The norm's input is kept for its
own gradient anyway, and to normalize it again costs less than the copy does.
"""

from __future__ import annotations

from collections.abc import Sequence, Set

from engine.base.opcodes import ELEMENTWISE, TRANSCENDENTAL, Op
from engine.graph.node import Node
from engine.kernels.loops.nest import axes_of
from engine.kernels.loops.terms import Index, Term, loads, reachable
from engine.passes.formulas import Formulas

_LARGE, _CHEAP = 1 << 16, 16  # elements, and terms


class Rematerializer:
    def __init__(self, nodes: Sequence[Node], stored: Set[Node], formulas: Formulas) -> None:
        self._stored, self._formulas = stored, formulas
        self._last_use: dict[Node, int] = {}  # the serial of the last stored node that needs it
        for node in reversed(nodes):
            when = node.serial if node in stored else self._last_use.get(node, 0)
            for source in node.sources:
                self._last_use[source] = max(when, self._last_use.get(source, 0))

    def definition(self, node: Node, index: Index) -> Term:
        term = self._formulas.definition(node, index)
        if node.op is not Op.DENSE or node.numel < _LARGE:
            return term
        spared = {x.node for x in loads([term]) if self._is_spared(x.node, node.serial)}
        if not spared:
            return term
        return Formulas(self._formulas.layouts, self._stored - spared).definition(node, index)

    def lives_on(self, source: Node, user: Node) -> bool:
        return self._last_use[source] > user.serial

    def _is_spared(self, source: Node, now: int) -> bool:
        """Whether this is its last use, and all that it is cheaply made from lives on."""
        if source.op not in ELEMENTWISE - {Op.CHECK} or self._last_use[source] > now:
            return False
        layouts = self._formulas.layouts
        index = layouts.index(source, [axis.variable for axis in axes_of(layouts.shape(source))])
        terms = reachable([self._formulas.definition(source, index)])
        large = [x.node for x in loads(terms[:1]) if x.node.numel >= source.numel]
        cheap = len(terms) <= _CHEAP and not any(term.op in TRANSCENDENTAL for term in terms)
        return cheap and len(large) == 1 and self._last_use[large[0]] > now
