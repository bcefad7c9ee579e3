"""Running a template, with the nest's members as its epilogue."""

from __future__ import annotations

from functools import partial

from engine.base import expr
from engine.base.expr import ceil_div
from engine.base.opcodes import neutral
from engine.ir.builder import Builder
from engine.ir.butterfly import Butterfly
from engine.ir.program import Array, Value
from engine.kernels.loops.addressing import known, lane
from engine.kernels.loops.evaluate import Buffers, Evaluator
from engine.kernels.loops.nest import Member, Nest, bind
from engine.kernels.loops.rows import emit_lead


def emit_template(k: Builder, nest: Nest, buffers: Buffers) -> None:
    head = nest.head
    assert head
    template, product = head.arg
    columns = product.size(product.columns)
    first_column_axis = len(nest.axes) - len(product.columns)
    row_axes = nest.collapse(nest.axes[:first_column_axis])
    column_axes = nest.collapse(nest.axes[first_column_axis:])
    totals = [
        k.variable(k.const(neutral(m.combine, m.node.dtype), m.node.dtype)) for m in nest.crossing
    ]

    def epilogue(row: Value, column: Value, sums: Value, aligned: int) -> None:
        starts = ceil_div(columns - sums.lanes + 1, aligned)
        start = known(column // aligned, starts) * aligned
        at = (start if column.literal is None else expr.constant(column.literal)) + lane(sums.lanes)
        bindings = bind(row_axes, known(row, head.numel // columns)) | bind(column_axes, at)
        evaluator = Evaluator(k, buffers, nest, bindings, sums.lanes, {head: sums})
        for member, total in zip(nest.crossing, totals, strict=True):
            own = k.fold(member.combine, evaluator.vector(member.term))
            total.set(k.apply(member.combine, total.get(), own))
        evaluator.store_all(member for member in nest.members if member.role == "full")

    k.kernel.name = template.name
    template = template.within(nest.cores) if nest.cores else template
    if nest.lead:
        fill = partial(emit_lead, k, nest.lead, buffers)
        template.emit_filled(k, fill, buffers[head.sources[1]], epilogue)
    else:
        template.emit(k, [buffers[source] for source in head.sources], epilogue)
    for member, total in zip(nest.crossing, totals, strict=True):
        _store_total(k, member, buffers[member.node], total.get())


def _store_total(k: Builder, member: Member, parts: Array, own: Value) -> None:
    """Each warp's is one of the parts. Any parts beyond the warps count for nothing."""
    size, blocks, threads = k.target.warp, k.kernel.blocks, k.kernel.threads
    thread, warps = k.grid(blocks, threads) * threads + k.thread(), blocks * threads // size
    total, filler = Butterfly(k, 1, size)(member.combine, own), neutral(member.combine, own.dtype)
    with k.loop(thread % size * warps + thread // size, member.node.numel, size * warps) as part:
        k.store(parts, part, k.where(part < warps, total, filler))
