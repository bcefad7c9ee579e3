"""Putting a routine's kernels into the graph, with each operand where it lies or as a copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from engine.base import expr
from engine.base.dtypes import int32
from engine.base.opcodes import MOVEMENT, Op
from engine.graph.movement import pad, permute, take
from engine.graph.node import Node
from engine.kernels.routine import Collective, Launched, Prebuilt, Routine, Strided
from engine.passes.layout import Layouts, source_index


class Launcher:
    """See `kernels.routine.Launcher`."""

    def __init__(self, layouts: Layouts, add: Callable[[Node], Node], node: Node) -> None:
        self._layouts, self._add = layouts, add
        operands = [(x.shape, x.dtype) for x in node.sources]
        self._facts: list[object] = [node.arg, node.shape, *operands]

    def strided(self, node: Node, aligned: int = 1) -> Strided:
        found = self._in_place(self._add(node))
        if not found or any(n % aligned for n in (found.offset, *found.strides[:-1])):
            length = node.shape[-1]
            wide = pad(node, node.ndim - 1, 0, -length % aligned)
            copy = take(wide.copy(), node.ndim - 1, 0, length)
            found = self._in_place(self._add(copy))
        assert found
        self._facts.append((found.base.shape, found.offset, found.strides))
        return found

    def _in_place(self, node: Node) -> Strided | None:
        variables = [expr.variable(f"d{dim}", size) for dim, size in enumerate(node.shape)]
        index, base = variables, node
        while base.op in MOVEMENT:
            index, base = source_index(base, index), base.sources[0]
            if any(x.low < 0 or x.high >= n for x, n in zip(index, base.shape, strict=True)):
                return None
        offset = self._layouts.offset(base, index)
        strides = tuple(sum(offset.terms.get(atom, 0) for atom in x.terms) for x in variables)
        affine = all(atom.kind == "variable" for atom in offset.terms)
        if not affine or min(strides) < 0 or (strides[-1] != 1 and node.shape[-1] > 1):
            return None
        return Strided(permute(base, self._layouts.order[base]), offset.constant, strides)

    def launch(
        self,
        routine: Routine | Prebuilt | Collective,
        operands: Sequence[Node],
        formulas: Sequence[Node] = (),
    ) -> list[Node]:
        dense = [self._layouts.dense(self._add(operand)) for operand in operands]
        sources = (*dense, *formulas)
        self._facts.append(routine.name)
        launched = Launched(routine, len(dense), tuple(self._facts))
        kernel = Node(Op.KERNEL, sources, launched, (), int32, "")
        return [
            Node(Op.RESULT, (kernel,), position, shape, dtype, "")
            for position, (shape, dtype) in enumerate(routine.results)
        ]
