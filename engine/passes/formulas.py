"""From nodes to the terms that compute one element.

Movement disappears here, into the loads' offsets. Equal terms are one object.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence, Set
from typing import Any

from engine.base import expr
from engine.base.dtypes import DType, Scalar, bool_, float32, represent
from engine.base.expr import Expr
from engine.base.opcodes import COMPARISONS, MOVEMENT, Op
from engine.graph.movement import affine_rows
from engine.graph.node import Node
from engine.graph.primitives import join_indices
from engine.kernels.loops.terms import Computed, Index, Load, Term, TermKind, computed_in
from engine.passes.layout import Layouts, source_index

_computed_numbers = itertools.count(10**9)  # of equal length, so that they sort as they were made


class Formulas:
    def __init__(self, layouts: Layouts, stored: Set[Node]) -> None:
        self.layouts, self._stored = layouts, stored
        self._terms: dict[object, Term] = {}
        self._values: dict[tuple[Node, Index], Term] = {}
        self._names: dict[Term, Computed] = {}

    def without(self, nodes: Set[Node]) -> Formulas:
        """The same, but that these nodes are computed and not loaded. Equal terms stay one."""
        other = Formulas(self.layouts, self._stored - nodes)
        other._terms, other._names = self._terms, self._names
        return other

    def _term(
        self, op: Op | TermKind, dtype: DType, sources: Sequence[Term] = (), arg: Any = None
    ) -> Term:
        key = op, dtype, tuple(sources), repr(arg) if op is Op.CONST else arg
        if key not in self._terms:
            self._terms[key] = Term(op, dtype, tuple(sources), arg)
        return self._terms[key]

    def _const(self, value: Scalar, dtype: DType) -> Term:
        return self._term(Op.CONST, dtype, (), represent(value, dtype))

    def bundle(self, terms: Sequence[Term]) -> Term:
        return self._term(TermKind.BUNDLE, terms[0].dtype, terms)

    def value(self, node: Node, index: Index) -> Term:
        """The element at `index`: a load if the node is stored."""
        if (term := self._values.get((node, index))) is None:
            if node in self._stored:
                offset = self.layouts.offset(node, index)
                unsure = tuple(part for part, _ in _out_of_range(index, node.shape))
                load = Load(node, offset, unsure)
                term = self._term(TermKind.LOAD, node.dtype, computed_in(offset), load)
            else:
                term = self.definition(node, index)
            self._values[node, index] = term
        return term

    def definition(self, node: Node, index: Index) -> Term:
        """The element at `index`, computed from the node's sources."""
        match node.op:
            case Op.CONST:
                return self._const(node.arg, node.dtype)
            case Op.IOTA:
                part = index[node.arg]
                if not part.terms:
                    return self._const(part.constant, node.dtype)
                return self._term(TermKind.INDEX, node.dtype, computed_in(part), (part, None))
            case Op.DENSE:
                return self.value(node.sources[0], index)
            case Op.GATHER:
                source, *indices = node.sources
                return self.value(source, self.indexed(source, node.arg, indices, index))
            case Op.REDUCE:
                return self._unrolled(node, index)
            case op if op in MOVEMENT:
                return self._moved(node, index)
        sources = []
        for source in node.sources:  # no comprehension, which would deepen the stack
            sources.append(self.value(source, index))
        if node.op is Op.WHERE and sources[0].op is Op.CONST:
            return sources[1] if sources[0].arg else sources[2]
        if node.op is Op.CAST and node.dtype is float32:
            return self._widened(sources[0])
        if node.op in COMPARISONS and any(map(_is_choice, sources)):
            sources = list(map(self._widened, sources))
        return self._term(node.op, node.dtype, sources, node.arg)

    def _widened(self, term: Term) -> Term:
        """A choice among 16-bit floats is made in float32, and not packed only to be unpacked."""
        if term.op is Op.CONST and term.dtype.is_half:
            return self._const(term.arg, float32)
        if not _is_choice(term):
            return self._term(Op.CAST, float32, (term,))
        if (key := (term, float32)) not in self._terms:
            sources = [self._widened(x) if x.dtype.is_half else x for x in term.sources]
            self._terms[key] = self._term(term.op, float32, sources)
        return self._terms[key]

    def indexed(
        self, base: Node, axes: Sequence[int | None], indices: Sequence[Node], index: Index
    ) -> Index:
        """Where in `base` a gather reads, or a scatter writes, the element at `index`."""
        parts = []
        for source, size in zip(join_indices(axes, indices), base.shape, strict=True):
            if isinstance(source, int):
                parts.append(index[source])
            elif (term := self.value(source, index)).op is TermKind.INDEX:
                parts.append(term.arg[0])
            else:
                if term not in self._names:
                    self._names[term] = Computed(next(_computed_numbers), term)
                parts.append(expr.variable(self._names[term], size))
        return tuple(parts)

    def _unrolled(self, node: Node, index: Index) -> Term:
        (combine, axes), (source,) = node.arg, node.sources
        choices = [
            [expr.constant(n) for n in range(size)] if dim in axes else [index[dim]]
            for dim, size in enumerate(source.shape)
        ]
        terms = [self.value(source, at) for at in itertools.product(*choices)]
        return functools.reduce(lambda a, b: self._term(combine, node.dtype, (a, b)), terms)

    def _moved(self, node: Node, index: Index) -> Term:
        (source,) = node.sources
        inner = tuple(source_index(node, index))
        zero = self._const(0, node.dtype)
        fills = node.op in (Op.SLICE, Op.SKEW, Op.VIEW)
        limits = _out_of_range(inner, source.shape) if fills else []
        if fills:  # where this node's own index is out of range, no one uses the value
            rows = zip(affine_rows(node), inner, source.shape, strict=True)
            padded = [part for row, part, size in rows if not _within(row.bounds(node.shape), size)]
            limits = [(part, size) for part, size in limits if part in padded]
        if any(part.high < 0 or part.low >= size for part, size in limits):
            return zero
        term = self.value(source, inner)
        for limit in limits:
            inside = self._term(TermKind.INDEX, bool_, computed_in(limit[0]), limit)
            term = self._term(Op.WHERE, node.dtype, (inside, term, zero))
        return term


def _is_choice(term: Term) -> bool:
    return term.dtype.is_half and term.op in (Op.WHERE, Op.MAX, Op.MIN)


def _within(bounds: tuple[int, int], size: int) -> bool:
    return bounds[0] >= 0 and bounds[1] < size


def _out_of_range(index: Sequence[Expr], shape: Sequence[int]) -> list[tuple[Expr, int]]:
    pairs = zip(index, shape, strict=True)
    return [(part, size) for part, size in pairs if not _within((part.low, part.high), size)]
