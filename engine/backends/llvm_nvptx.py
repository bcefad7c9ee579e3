"""LLVM IR for NVIDIA GPUs."""

from __future__ import annotations

from collections.abc import Sequence

from engine.backends.llvm_text import Printer, name, type_of, typed
from engine.dtypes import float32, float64
from engine.errors import CompileError
from engine.ir.program import Array, Instruction, Kind, Value
from engine.opcodes import Op
from engine.plan import ENTRY

_GLOBAL, _SHARED = "ptr addrspace(1)", "ptr addrspace(3)"
_TENSOR_MAP = 'ptr byval([128 x i8]) align 64 "nvvm.grid_constant"'


def _register_class(value: Value) -> str:
    floats = {float32: "f", float64: "d"}
    return floats.get(value.dtype) or {1: "b", 2: "h", 4: "r", 8: "l"}[value.dtype.itemsize]


class NvptxPrinter(Printer):
    def signature(self) -> str:
        kernel = self.kernel
        parameters = [
            *(f"{_GLOBAL} noalias %b{n}" for n in range(len(kernel.buffers))),
            *(f"i64 %c{n}" for n in range(len(kernel.constants))),
            *(f"{_TENSOR_MAP} %m{n}" for n in range(len(kernel.tensor_maps))),
        ]
        attributes = f'nounwind convergent "nvvm.maxntid"="{kernel.threads}"'
        if kernel.resident_blocks:
            attributes += f' "nvvm.minctasm"="{kernel.resident_blocks}"'
        if kernel.cluster > 1:
            attributes += f' "nvvm.cluster_dim"="{kernel.cluster},1,1"'
        self.declarations["@shared = external addrspace(3) global [0 x i8], align 1024"] = None
        return f"define ptx_kernel void @{ENTRY}({', '.join(parameters)}) {attributes}"

    def base(self, array: Array) -> tuple[str, str]:
        return (_GLOBAL, f"%b{array.position}") if array.space == "global" else (_SHARED, "@shared")

    def special(self, instruction: Instruction) -> str | None:
        detail = instruction.detail
        match instruction.op:
            case Kind.BLOCK:
                return self.call("llvm.nvvm.read.ptx.sreg.ctaid.x", "i32", [])
            case Kind.THREAD:
                return self.call("llvm.nvvm.read.ptx.sreg.tid.x", "i32", [])
            case Kind.PARAMETER:
                return f"add i64 %c{detail}, 0"
            case Kind.BARRIER:
                return self.call("llvm.nvvm.barrier.cta.sync.aligned.all", "void", ["i32 0"])
            case Kind.PREFETCH:
                return None
            case Kind.EXCHANGE:
                args = ["i32 -1", typed(instruction.args[0]), f"i32 {detail}", "i32 31"]
                return self.call("llvm.nvvm.shfl.sync.bfly.i32", "i32", args)
            case Kind.ADDRESS:
                place = self.pointer(detail) if isinstance(detail, Array) else f"ptr %m{detail}"
                return f"ptrtoint {place} to {type_of(instruction.results[0])}"
            case Kind.ASSEMBLY:
                self.assembly(instruction)
                return None
        raise CompileError(f"{self.target.processor} has no instruction for {instruction.op}")

    def assembly(self, instruction: Instruction) -> None:
        (text, tied, pure), results = instruction.detail, instruction.results
        constraints = [
            *(f"={_register_class(result)}" for result in results),
            *(str(n) if n < tied else _register_class(x) for n, x in enumerate(instruction.args)),
            *([] if pure else ["~{memory}"]),
        ]
        types = ", ".join(map(type_of, results))
        returns = f"{{{types}}}" if len(results) > 1 else types or "void"
        code = f'"{text}", "{",".join(constraints)}"({", ".join(map(typed, instruction.args))})'
        call = f"call {returns} asm {code} nounwind memory(none)"
        if not pure:
            call = f"call {returns} asm sideeffect {code} nounwind convergent"
        if len(results) <= 1:
            self.lines.append(f"{name(results[0])} = {call}" if results else call)
            return
        joined = self.let(call)
        for position, result in enumerate(results):
            self.lines.append(f"{name(result)} = extractvalue {returns} {joined}, {position}")

    def float_arithmetic(self, op: Op, args: Sequence[Value]) -> str:
        if op in (Op.MAX, Op.MIN) and args[0].dtype is float64:  # max.NaN is for float32 alone
            a, b = args
            mask = type_of(a).replace("double", "i1")
            wins = self.let(f"fcmp {'ugt' if op is Op.MAX else 'ult'} {typed(a)}, {name(b)}")
            best = self.let(f"select {mask} {wins}, {typed(a)}, {typed(b)}")
            is_nan = self.let(f"fcmp uno {typed(b)}, {name(b)}")
            return f"select {mask} {is_nan}, {typed(b)}, {type_of(a)} {best}"
        return super().float_arithmetic(op, args)

    def convert_bfloat16(self, value: Value, narrowing: bool) -> str:
        return self.convert_half(value, "bfloat", narrowing)
