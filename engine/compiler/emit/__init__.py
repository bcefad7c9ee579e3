"""Writing the kernel of each loop nest in the kernel IR."""

from dataclasses import replace

from engine.compiler.emit import cpu, gpu, ordered
from engine.compiler.emit.epilogue import emit_template
from engine.compiler.emit.evaluate import Buffers
from engine.compiler.emit.routine import emit_routine
from engine.compiler.nest import Nest
from engine.ir.builder import Builder
from engine.opcodes import Op

_BY_HEAD = {
    Op.KERNEL: emit_routine,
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
