"""Writing the kernel of each loop nest in the kernel IR."""

from dataclasses import replace

from engine.base.opcodes import Op
from engine.ir.builder import Builder
from engine.kernels.loops import ordered, threaded, vectorized
from engine.kernels.loops.epilogue import emit_template
from engine.kernels.loops.evaluate import Buffers
from engine.kernels.loops.nest import Nest
from engine.kernels.loops.routine import emit_routine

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
        (threaded.emit if k.target.simt else vectorized.emit)(k, collapsed, buffers)
