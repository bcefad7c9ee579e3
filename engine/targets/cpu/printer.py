"""LLVM IR for CPUs. A kernel is `void (arguments, task, scratch)`, called once for each task."""

from __future__ import annotations

from collections.abc import Sequence

from engine.base.dtypes import float32
from engine.base.errors import CompileError
from engine.base.opcodes import Op
from engine.ir.program import Array, Instruction, Kind, Value
from engine.runtime.plan import ENTRY
from engine.targets.llvm.printer import Printer, name, type_of, typed, vector


class CpuPrinter(Printer):
    def signature(self) -> str:
        """The body takes each buffer as a parameter of its own, to say that none overlap."""
        buffers, constants = range(len(self.kernel.buffers)), range(len(self.kernel.constants))
        unpacked = [*(("ptr", f"%b{n}") for n in buffers), *(("i64", f"%c{n}") for n in constants)]
        width = 8 * self.target.vector_bytes
        attributes = f'nounwind "prefer-vector-width"="{width}" "min-legal-vector-width"="{width}"'
        entry = [f"define void @{ENTRY}(ptr %arguments, i32 %task, ptr %scratch) {attributes} {{"]
        for position, (kind, value) in enumerate(unpacked):
            entry.append(f"{value}.at = getelementptr i64, ptr %arguments, i32 {position}")
            entry.append(f"{value} = load {kind}, ptr {value}.at")
        unpacked += [("i32", "%task"), ("ptr", "%scratch")]
        passed = ", ".join(f"{kind} {value}" for kind, value in unpacked)
        self.declarations["\n".join([*entry, f"call void @body({passed})", "ret void", "}"])] = None
        parameters = passed.replace("ptr ", "ptr noalias ")
        return f"define internal void @body({parameters}) noinline {attributes}"

    def base(self, array: Array) -> tuple[str, str]:
        return "ptr", f"%b{array.position}" if array.space == "global" else "%scratch"

    def special(self, instruction: Instruction) -> str | None:
        match instruction.op:
            case Kind.BLOCK:
                return "add i32 %task, 0"
            case Kind.THREAD:
                return "add i32 0, 0"
            case Kind.PARAMETER:
                return f"add i64 %c{instruction.detail}, 0"
            case Kind.BARRIER:
                return None
            case Kind.PREFETCH | Kind.PREFETCH_FAR:
                locality = "i32 3" if instruction.op is Kind.PREFETCH else "i32 2"
                place = self.pointer(instruction.detail, instruction.args[0])
                return self.call("llvm.prefetch.p0", "void", [place, "i32 0", locality, "i32 1"])
            case Kind.DOT_PAIRS if self.target.has("avx2"):
                return self.dot_pairs(*instruction.args)
            case Kind.LOOKUP if self.target.has("avx2"):
                return self.lookup(instruction.args[0], instruction.detail)
        raise CompileError(f"{self.target.processor} has no instruction for {instruction.op}")

    def dot_pairs(self, sums: Value, *pairs: Value) -> str:
        """LLVM joins the integer form's two steps into one where the processor has VNNI."""
        halves = vector("bfloat" if sums.dtype is float32 else "i16", 2 * sums.lanes)
        viewed = [f"{halves} {self.let(f'bitcast {typed(x)} to {halves}')}" for x in pairs]
        if sums.dtype is float32:
            function = f"llvm.x86.avx512bf16.dpbf16ps.{32 * sums.lanes}"
            return self.call(function, type_of(sums), [typed(sums), *viewed])
        function = "avx512.pmaddw.d.512" if sums.lanes == 16 else "avx2.pmadd.wd"
        products = self.let(self.call(f"llvm.x86.{function}", type_of(sums), viewed))
        total = f"{type_of(sums)} {self.let(f'add {typed(sums)}, {products}')}"
        # No instruction, but it keeps LLVM from regrouping a long sum until the registers spill.
        return f'call {type_of(sums)} asm "", "=v,0"({total}) nounwind memory(none)'

    def lookup(self, index: Value, table: Sequence[float]) -> str:
        """`index` fills one register. AVX2 permutes each half of the table, and picks by bit 3."""
        kind = vector("float", index.lanes)
        function = "avx512.permvar.sf.512" if index.lanes == 16 else "avx2.permps"
        parts = (table[n : n + index.lanes] for n in range(0, len(table), index.lanes))
        constants = (typed(index.builder.const(tuple(part), float32)) for part in parts)
        found = [self.call(f"llvm.x86.{function}", kind, [x, typed(index)]) for x in constants]
        if len(found) == 1:
            return found[0]
        low, high = map(self.let, found)
        moved = self.let(f"shl {typed(index)}, splat (i32 28)")
        is_high = self.let(f"icmp slt {type_of(index)} {moved}, zeroinitializer")
        return f"select {vector('i1', index.lanes)} {is_high}, {kind} {high}, {kind} {low}"

    def float_arithmetic(self, op: Op, args: Sequence[Value]) -> str:
        if op not in (Op.MAX, Op.MIN):
            return super().float_arithmetic(op, args)
        # x86 has no maximum that keeps NaN, and LLVM's also orders the zeros, at twice the cost.
        a, b = args if args[1].literal is None else args[::-1]
        mask = vector("i1", a.lanes)
        wins = self.let(f"fcmp {'ogt' if op is Op.MAX else 'olt'} {typed(a)}, {name(b)}")
        best = self.let(f"select {mask} {wins}, {typed(a)}, {typed(b)}")
        is_nan = self.let(f"fcmp uno {typed(a)}, {name(a)}")
        return f"select {mask} {is_nan}, {typed(a)}, {type_of(a)} {best}"

    def convert_half(self, value: Value, element: str, narrowing: bool) -> str:
        """Without F16C, LLVM would call functions of a C compiler's library."""
        if self.target.triple.startswith("x86") and not self.target.has("f16c"):
            raise CompileError(
                f"this processor ({self.target.processor}) lacks F16C, which float16 needs; use "
                "bfloat16 or float32, or give a virtual machine the host's type of processor"
            )
        return super().convert_half(value, element, narrowing)

    def convert_bfloat16(self, value: Value, narrowing: bool) -> str:
        """With integers: the processors' own conversion flushes tiny values to zero."""
        lanes = value.lanes
        wide, narrow = vector("i32", lanes), vector("i16", lanes)

        def number(x: int) -> str:
            return str(x) if lanes == 1 else f"splat (i32 {x})"

        if not narrowing:
            bits = self.let(f"zext {typed(value)} to {wide}")
            shifted = self.let(f"shl {wide} {bits}, {number(16)}")
            return f"bitcast {wide} {shifted} to {vector('float', lanes)}"
        bits = self.let(f"bitcast {typed(value)} to {wide}")
        odd = self.let(f"and {wide} {self.let(f'lshr {wide} {bits}, {number(16)}')}, {number(1)}")
        rounded = self.let(f"add {wide} {self.let(f'add {wide} {bits}, {number(0x7FFF)}')}, {odd}")
        is_nan = f"{vector('i1', lanes)} " + self.let(f"fcmp uno {typed(value)}, {name(value)}")
        chosen = self.let(f"select {is_nan}, {wide} {number(0x7FC00000)}, {wide} {rounded}")
        return f"trunc {wide} {self.let(f'lshr {wide} {chosen}, {number(16)}')} to {narrow}"
