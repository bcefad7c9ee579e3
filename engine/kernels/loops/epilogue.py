"""Running a template, with the nest's members as its epilogue."""

from __future__ import annotations

from engine.base import expr
from engine.base.expr import ceil_div
from engine.ir.builder import Builder
from engine.ir.program import Value
from engine.kernels.loops.addressing import known, lane
from engine.kernels.loops.evaluate import Buffers, Evaluator
from engine.kernels.loops.nest import Nest, bind


def emit_template(k: Builder, nest: Nest, buffers: Buffers) -> None:
    head = nest.head
    assert head
    template, product = head.arg
    columns = product.size(product.columns)
    first_column_axis = len(nest.axes) - len(product.columns)
    row_axes = nest.collapse(nest.axes[:first_column_axis])
    column_axes = nest.collapse(nest.axes[first_column_axis:])

    def epilogue(row: Value, column: Value, sums: Value, aligned: int) -> None:
        starts = ceil_div(columns - sums.lanes + 1, aligned)
        start = known(column // aligned, starts) * aligned
        at = (start if column.literal is None else expr.constant(column.literal)) + lane(sums.lanes)
        bindings = bind(row_axes, known(row, head.numel // columns)) | bind(column_axes, at)
        Evaluator(k, buffers, nest, bindings, sums.lanes, {head: sums}).store_all(nest.members)

    k.kernel.name = template.name
    template.emit(k, [buffers[source] for source in head.sources], epilogue)
