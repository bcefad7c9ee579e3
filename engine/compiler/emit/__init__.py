"""Writing the kernel of each loop nest in the kernel IR."""

from dataclasses import replace

from engine.compiler.emit import cpu, gpu, ordered
from engine.compiler.emit.epilogue import emit_template
from engine.compiler.emit.evaluate import Buffers
from engine.compiler.nest import Nest
from engine.graph.node import Node
from engine.ir.builder import Builder
from engine.opcodes import Op


def _adopt_custom(k: Builder, nest: Nest, buffers: Buffers) -> None:
    """A user's kernel is written already. A result that nobody reads still needs memory."""
    assert nest.head
    custom = nest.head.arg
    results = (
        nest.results.get(position) or Node(Op.RESULT, (), position, shape, dtype, "")
        for position, (shape, dtype) in enumerate(custom.results)
    )
    k.kernel = custom.kernel
    buffers.nodes = [buffers.resolve(node) for node in (*nest.head.sources, *results)]
    buffers.nodes += [None] * custom.checks


_BY_HEAD = {
    Op.KERNEL: _adopt_custom,
    Op.TEMPLATE: emit_template,
    Op.SCAN: ordered.emit_scan,
    Op.SCATTER: ordered.emit_scatter,
    Op.MERGE: ordered.emit_merge,
}


def emit(k: Builder, nest: Nest, buffers: Buffers) -> None:
    if nest.head:
        _BY_HEAD[nest.head.op](k, nest, buffers)
    else:
        collapsed = replace(nest, axes=nest.collapse(nest.axes))
        (gpu.emit if k.target.is_gpu else cpu.emit)(k, collapsed, buffers)
