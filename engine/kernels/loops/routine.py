"""Running a routine: giving it its buffers, and its formulas."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from engine.ir.builder import Builder
from engine.ir.program import Value
from engine.kernels.loops.addressing import known, lane
from engine.kernels.loops.evaluate import Buffers, Evaluator
from engine.kernels.loops.nest import Nest
from engine.kernels.loops.terms import Term
from engine.kernels.routine import Prebuilt


def emit_routine(k: Builder, nest: Nest, buffers: Buffers) -> None:
    assert nest.head
    routine, count, _ = nest.head.arg
    operands = nest.head.sources[:count]
    results = list(nest.results.values())
    if isinstance(routine, Prebuilt):
        k.kernel = routine.kernel
        buffers.nodes = [*map(buffers.resolve, (*operands, *results)), *[None] * routine.checks]
        return

    def formula(term: Term, index: Sequence[Value], along: int, lanes: int) -> Value:
        bindings = {}
        for dim, (axis, at) in enumerate(zip(nest.axes, index, strict=True)):
            width = lanes if dim == along else 1
            for atom in axis.variable.variables:
                bindings[atom] = known(at // width, axis.size // width) * width + lane(width)
        return Evaluator(k, buffers, nest, bindings, lanes).vector(term)

    arrays = [[buffers[node] for node in nodes] for nodes in (operands, results)]
    routine.emit(k, *arrays, [partial(formula, member.term) for member in nest.members])
