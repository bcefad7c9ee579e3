"""LLVM IR for NVIDIA GPUs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from engine.base.dtypes import bfloat16, float32, float64
from engine.base.errors import CompileError
from engine.base.opcodes import Op
from engine.ir.program import Array, Instruction, Kernel, Kind, Value, flattened
from engine.ir.target import Target
from engine.runtime.plan import ENTRY
from engine.targets.llvm.printer import Printer, name, type_of, typed, vector
from engine.targets.nvidia.ptx import is_turing

_GLOBAL, _SHARED = "ptr addrspace(1)", "ptr addrspace(3)"
_FLOAT_REGISTERS, _REGISTERS = {float32: "f", float64: "d"}, {1: "b", 2: "h", 4: "r", 8: "l"}
_APPROXIMATIONS = {"exp2": "ex2", "log2": "lg2", "reciprocal": "rcp"}
_ORDERED = "nounwind convergent"
_TENSOR_MAP = 'ptr byval([128 x i8]) align 64 "nvvm.grid_constant"'
_START_NEXT = Instruction(Kind.ASSEMBLY, (), (), ("griddepcontrol.launch_dependents;", 0, False))
# The operands of a × b + c on pairs of bfloat16, with a pair of ones, of minus ones, or of -0.
_PAIRED: dict[Op | Kind, Callable[[str, str], tuple[object, object, object]]] = {
    Op.ADD: lambda a, b: (a, 0x3F803F80, b),
    Op.SUB: lambda a, b: (b, 0xBF80BF80, a),
    Op.MUL: lambda a, b: (a, b, 0x80008000),
}
_LOAD_ONCE = '"ld.global.L1::no_allocate.v4.b32 {$0,$1,$2,$3}, [$4];", "=r,=r,=r,=r,l,~{memory}"'
_WAIT = "griddepcontrol.wait; mov.u64 $0, %clock64;", 0, False


def _with_wait(body: Sequence[Instruction], settled: frozenset[int]) -> list[Instruction]:
    """The wait for earlier launches comes as late as it may. Every thread reaches it, so a launch
    that has ended stands for all before it."""

    def needs_them(instruction: Instruction) -> bool:
        """Assembly reaches memory by an address, of an array or of a tensor map."""
        if instruction.op not in (Kind.LOAD, Kind.STORE, Kind.ADDRESS):
            return False
        array = instruction.detail if instruction.op is Kind.ADDRESS else instruction.detail[0]
        if not isinstance(array, Array):
            return True
        return array.space == "global" and (
            instruction.op is Kind.STORE or array.position not in settled
        )

    needy = (n for n, each in enumerate(body) if any(map(needs_them, flattened([each]))))
    place = next(needy, len(body))
    return [*body[:place], Instruction(Kind.ASSEMBLY, (), (), _WAIT), *body[place:]]


def _starting_early(kernel: Kernel, settled: frozenset[int]) -> Kernel:
    if kernel.has_parts:
        body = [replace(x, bodies=[_with_wait(y, settled) for y in x.bodies]) for x in kernel.body]
    else:
        body = _with_wait(kernel.body, settled)
    return replace(kernel, body=[_START_NEXT, *body])


def _loads_a_vector(instruction: Instruction) -> bool:
    array, alignment = instruction.detail
    return alignment >= 16 and [x.lanes * array.dtype.itemsize for x in instruction.results] == [16]


def _register_class(value: Value) -> str:
    return _FLOAT_REGISTERS.get(value.dtype) or _REGISTERS[value.dtype.itemsize]


class NvptxPrinter(Printer):
    def __init__(self, kernel: Kernel, target: Target) -> None:
        target.check_block(kernel.threads, kernel.shared_bytes)
        if kernel.settled is not None:
            kernel = _starting_early(kernel, kernel.settled)
        super().__init__(kernel, target)
        self._widened: dict[str, Value] = {}  # the bfloat16 value behind a float32 one
        self._on_widened: dict[str, Instruction] = {}  # the arithmetic on two such, by its result

    def signature(self) -> str:
        kernel = self.kernel
        # Loads from a buffer that is known to be read-only would sink below the wait.
        marks = (
            "" if n in (kernel.settled or ()) else "noalias " for n in range(len(kernel.buffers))
        )
        parameters = [
            *(f"{_GLOBAL} {mark}%b{n}" for n, mark in enumerate(marks)),
            *(f"i64 %c{n}" for n in range(len(kernel.constants))),
            *(f"{_TENSOR_MAP} %m{n}" for n in range(len(kernel.tensor_maps))),
        ]
        attributes = f'nounwind convergent "nvvm.maxntid"="{kernel.threads}"'
        if kernel.resident_blocks:
            attributes += f' "nvvm.minctasm"="{kernel.resident_blocks}"'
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
            case Kind.WARP_BARRIER:
                return f'call void asm sideeffect "bar.warp.sync -1;", "~{{memory}}"() {_ORDERED}'
            case Kind.UNIFORM:
                code = '"shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r,~{memory}"'
                return f"call i32 asm sideeffect {code}({typed(instruction.args[0])}) {_ORDERED}"
            case Kind.PREFETCH:
                place = self.pointer(detail, instruction.args[0])
                return f'call void asm sideeffect "prefetch.global.L2 [$0];", "l"({place}) nounwind'
            case Kind.EXCHANGE:
                args = ["i32 -1", typed(instruction.args[0]), f"i32 {detail}", "i32 31"]
                return self.call("llvm.nvvm.shfl.sync.bfly.i32", "i32", args)
            case Kind.APPROXIMATE:
                code = f'"{_APPROXIMATIONS[detail]}.approx.ftz.f32 $0, $1;", "=f,f"'
                return f"call float asm {code}({typed(instruction.args[0])}) nounwind memory(none)"
            case Kind.ADDRESS:
                place = self.pointer(detail) if isinstance(detail, Array) else f"ptr %m{detail}"
                return f"ptrtoint {place} to {type_of(instruction.results[0])}"
            case Kind.ASSEMBLY:
                (self.wait if detail is _WAIT else self.assembly)(instruction)
                return None
        raise CompileError(f"{self.target.processor} has no instruction for {instruction.op}")

    def access(self, instruction: Instruction) -> str:
        array = instruction.detail[0]
        if not (array.read_once and _loads_a_vector(instruction)):
            return super().access(instruction)
        kind, place = "{i32, i32, i32, i32}", self.pointer(array, instruction.args[0])
        loaded = self.let(f"call {kind} asm sideeffect {_LOAD_ONCE}({place}) nounwind")
        words = [self.let(f"extractvalue {kind} {loaded}, {n}") for n in range(4)]
        return self.joined(words, type_of(instruction.results[0]))

    def wait(self, instruction: Instruction) -> None:
        """LLVM and ptxas would both move loads of read-only buffers above it. Neither moves one
        above a branch, so one follows that the clock decides, and that is never taken."""
        code = f'"{instruction.detail[0]}", "=l,~{{memory}}"()'
        clock = self.let(f"call i64 asm sideeffect {code} {_ORDERED}")
        never, label = self.let(f"icmp eq i64 {clock}, -1"), f"wait{next(self._numbers)}"
        self.lines += [
            f"br i1 {never}, label %{label}.never, label %{label}",
            f"{label}.never:\nret void\n{label}:",
        ]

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
        effects = f"{code} nounwind memory(none)" if pure else f"sideeffect {code} {_ORDERED}"
        call = f"call {returns} asm {effects}"
        if len(results) <= 1:
            self.lines.append(f"{name(results[0])} = {call}" if results else call)
            return
        joined = self.let(call)
        for position, result in enumerate(results):
            self.lines.append(f"{name(result)} = extractvalue {returns} {joined}, {position}")

    def expression(self, instruction: Instruction) -> str | None:
        args = instruction.args
        has_pairs = instruction.op in _PAIRED and not (args[0].lanes % 2 or is_turing(self.target))
        if has_pairs and all(name(x) in self._widened for x in args):
            self._on_widened[name(instruction.results[0])] = instruction
        return super().expression(instruction)

    def float_arithmetic(self, op: Op, args: Sequence[Value]) -> str:
        if op in (Op.MAX, Op.MIN) and args[0].dtype is float64:  # max.NaN is for float32 alone
            a, b = args
            mask = type_of(a).replace("double", "i1")
            wins = self.let(f"fcmp {'ugt' if op is Op.MAX else 'ult'} {typed(a)}, {name(b)}")
            best = self.let(f"select {mask} {wins}, {typed(a)}, {typed(b)}")
            is_nan = self.let(f"fcmp uno {typed(b)}, {name(b)}")
            return f"select {mask} {is_nan}, {typed(b)}, {type_of(a)} {best}"
        return super().float_arithmetic(op, args)

    def cast(self, value: Value, result: Value) -> str:
        """Widening and then narrowing changes nothing, which LLVM cannot see through assembly."""
        if value.dtype is bfloat16:
            self._widened[name(result)] = value
        elif result.dtype is bfloat16 and name(value) in self._widened:
            return f"bitcast {typed(self._widened[name(value)])} to {type_of(result)}"
        elif result.dtype is bfloat16 and name(value) in self._on_widened:
            return self.paired(self._on_widened[name(value)])
        return super().cast(value, result)

    def paired(self, instruction: Instruction) -> str:
        """Arithmetic on pairs of bfloat16. Float32 has so many more bits that it rounds alike."""
        a, b = (self.words(self._widened[name(x)]) for x in instruction.args)
        code = 'call i32 asm "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r"'
        calls = (_PAIRED[instruction.op](*pair) for pair in zip(a, b, strict=True))
        words = [
            self.let(f"{code}(i32 {x}, i32 {y}, i32 {z}) nounwind memory(none)")
            for x, y, z in calls
        ]
        return self.joined(words, vector("i16", 2 * len(words)))

    def words(self, value: Value) -> list[str]:
        """Of a vector of 16-bit lanes."""
        kind = f"<{value.lanes // 2} x i32>"
        packed = self.let(f"bitcast {typed(value)} to {kind}")
        return [
            self.let(f"extractelement {kind} {packed}, i32 {n}") for n in range(value.lanes // 2)
        ]

    def joined(self, words: Sequence[str], result: str) -> str:
        kind, joined = f"<{len(words)} x i32>", "poison"
        for position, word in enumerate(words):
            joined = self.let(f"insertelement {kind} {joined}, i32 {word}, i32 {position}")
        return f"bitcast {kind} {joined} to {result}"

    def convert_bfloat16(self, value: Value, narrowing: bool) -> str:
        """By pairs. LLVM would often take single lanes, which round at an eighth of the rate."""
        if value.lanes % 2 or (narrowing and is_turing(self.target)):  # which has none
            return self.convert_half(value, "bfloat", narrowing)
        if narrowing:
            lanes = [
                self.let(f"extractelement {typed(value)}, i32 {n}") for n in range(value.lanes)
            ]
            rounding = 'call i32 asm "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f"'
            words = [
                self.let(f"{rounding}(float {low}, float {high}) nounwind memory(none)")
                for low, high in zip(lanes[::2], lanes[1::2], strict=True)
            ]
        else:
            words = []
            for word in self.words(value):
                words += [self.let(f"shl i32 {word}, 16"), self.let(f"and i32 {word}, -65536")]
        return self.joined(words, vector("i16" if narrowing else "float", value.lanes))
