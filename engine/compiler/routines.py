"""Nodes that become kernels of their own: attention, unpacking, and users' kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from engine import expr
from engine.compiler.layout import Layouts, source_index
from engine.dtypes import int32
from engine.graph.movement import pad, permute, take
from engine.graph.node import Node
from engine.kernels import paged
from engine.kernels.attention import Problem, Saved
from engine.kernels.routine import Collective, Prebuilt, Routine, Strided
from engine.kernels.selection import attention_family, paged_family
from engine.kernels.unpacking import unpacked
from engine.opcodes import MOVEMENT, Op
from engine.target import Target


class Launcher:
    """A KERNEL's arg is (routine, the count of its operands, all that the routine was made from).

    One more source is its formula.
    """

    def __init__(self, layouts: Layouts, add: Callable[[Node], Node], node: Node) -> None:
        self._layouts, self._add = layouts, add
        self._facts: list[object] = [
            node.arg,
            node.shape,
            *((x.shape, x.dtype) for x in node.sources),
        ]

    def strided(self, node: Node, aligned: int = 1) -> Strided:
        found = self._in_place(self._add(node))
        if not found or any(n % aligned for n in (found.offset, *found.strides[:-1])):
            length = node.shape[-1]
            wide = pad(node, node.ndim - 1, 0, -length % aligned)
            copy = take(wide.derive(Op.DENSE, None, wide.shape), node.ndim - 1, 0, length)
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
        formula: Node | None = None,
    ) -> list[Node]:
        dense = [self._layouts.dense(self._add(operand)) for operand in operands]
        sources = (*dense, *([formula] if formula else []))
        self._facts.append(routine.name)
        kernel = Node(Op.KERNEL, sources, (routine, len(dense), tuple(self._facts)), (), int32, "")
        return [
            Node(Op.RESULT, (kernel,), position, shape, dtype, "")
            for position, (shape, dtype) in enumerate(routine.results)
        ]


def result_of(node: Node, launcher: Launcher, target: Target) -> Node:
    """For an UNPACK or a PAGED."""
    if node.op is Op.UNPACK:
        return unpacked(node, launcher, target)
    return paged.attend(paged.Paged(*node.sources), paged_family(target), launcher, target)


def results_of(node: Node, launcher: Launcher, target: Target) -> Sequence[Node]:
    """For a CUSTOM, a COLLECTIVE or an ATTENTION."""
    if node.op is Op.COLLECTIVE:
        return launcher.launch(node.arg, node.sources)
    if node.op is Op.CUSTOM:
        return launcher.launch(node.arg.routine, node.sources)
    spec, family = node.arg, attention_family(target.kind)
    query, key, value, *bias = node.sources[3 if spec.backward else 0 :]
    problem = Problem(query, key, value, bias[0] if bias else None, spec.scale, spec.causal)
    if spec.backward:
        return list(family.backward(problem, Saved(*node.sources[:3]), launcher, target))
    return list(family.forward(problem, launcher, target))
