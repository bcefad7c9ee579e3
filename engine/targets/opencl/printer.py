"""OpenCL C 1.2 from the kernel IR.

Each lane of a vector becomes a C scalar, which is how GPUs compute and allows any lane count; only
memory is accessed in vectors. 16-bit floats are carried as `ushort`, so no extension is needed.

A kernel's parameters are its buffers, its constants, and then where each buffer starts in its
allocation, in units of `ALIGNMENT` bytes. Sub-buffers would need the device's own alignment.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from engine.base.dtypes import (
    UNSIGNED,
    DType,
    Scalar,
    bool_,
    encode,
    float32,
    float64,
    uint32,
    uint64,
)
from engine.base.errors import CompileError, DeviceError
from engine.base.expr import ceil_div
from engine.base.opcodes import COMPARISONS, Op
from engine.ir.program import Array, Instruction, Kernel, Kind, Value, Variable
from engine.ir.target import Target
from engine.runtime.plan import ALIGNMENT, ENTRY

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}
_WIDEST_ACCESS = 16  # bytes
_OPERATORS = {
    **{Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.REM: "%"},
    **{Op.AND: "&", Op.OR: "|", Op.XOR: "^", Op.SHL: "<<", Op.SHR: ">>"},
    **{Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="},
}
_FLOAT_FORMS = {
    **{op: f"{{0}} {_OPERATORS[op]} {{1}}" for op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV)},
    **{op: f"{op.value}({{0}})" for op in (Op.SQRT, Op.FLOOR, Op.CEIL, Op.TRUNC)},
    Op.NEG: "-{0}",
    Op.ABS: "fabs({0})",
    Op.ROUND: "rint({0})",
    Op.FMA: "fma({0}, {1}, {2})",
    Op.MAX: "(({0} > {1}) | ({0} != {0})) ? {0} : {1}",
    Op.MIN: "(({0} < {1}) | ({0} != {0})) ? {0} : {1}",
}
_CONVERSIONS = {
    "from_float16": "float from_float16(ushort x) { return vload_half(0, (const half *)&x); }",
    "to_float16": (
        "ushort to_float16(float x) { ushort y; vstore_half_rte(x, 0, (half *)&y); return y; }"
    ),
    "from_bfloat16": "float from_bfloat16(ushort x) { return as_float((uint)x << 16); }",
    "to_bfloat16": (
        "ushort to_bfloat16(float x) {\n"
        "  uint bits = as_uint(x);\n"
        "  return x != x ? 0x7FC0u : (bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16;\n"
        "}"
    ),
}


def _type_name(dtype: DType, lanes: int = 1) -> str:
    names = {bool_: "bool", float32: "float", float64: "double"}
    element = names.get(dtype) or "u" * (dtype.kind != "signed") + _INTEGERS[dtype.itemsize]
    return element if lanes == 1 else f"{element}{lanes}"


def _raw_name(dtype: DType, lanes: int = 1) -> str:
    return _type_name(UNSIGNED[dtype.itemsize], lanes)


def _literal(number: Scalar, dtype: DType) -> str:
    if dtype.is_half:
        return f"(ushort){int(encode(number, dtype).view('uint16'))}"
    if dtype.is_floating_point and not math.isfinite(number):
        text = "NAN" if math.isnan(number) else "INFINITY"
        return f"({'-' * (number < 0)}({_type_name(dtype)}){text})"
    if dtype.is_floating_point:
        digits, exponent = float(number).hex().split("p")
        text = f"{digits.rstrip('0')}p{exponent}{'f' * (dtype is float32)}"
    elif dtype.itemsize < 4:
        return f"({_type_name(dtype)}){int(number)}"
    else:
        suffix = "u" * (not dtype.is_signed) + "L" * (dtype.itemsize == 8)
        is_least = dtype.is_signed and number == dtype.lowest  # whose magnitude does not fit
        text = f"{number + 1}{suffix} - 1" if is_least else f"{number}{suffix}"
    return f"({text})" if text.startswith("-") else text


def _to_bits(text: str, dtype: DType) -> str:
    name = _raw_name(dtype)
    return f"as_{name}({text})" if dtype in (float32, float64) else f"({name}){text}"


def _from_bits(text: str, dtype: DType) -> str:
    """`text` has the unsigned type of that width."""
    return f"as_{_type_name(dtype)}({text})" if dtype in (float32, float64) else text


def _integer_form(op: Op, dtype: DType, promised: bool) -> str:
    """Signed overflow is undefined in C, so arithmetic that may wrap is done unsigned."""
    wide = f"({_type_name(uint64 if dtype.itemsize == 8 else uint32)})"
    if op in (Op.MAX, Op.MIN):
        return f"{{0}} {'>' if op is Op.MAX else '<'} {{1}} ? {{0}} : {{1}}"
    if op is Op.NEG:
        return f"-{wide}{{0}}"
    if op is Op.ABS:
        return f"{{0}} < 0 ? -{wide}{{0}} : {wide}{{0}}"
    if op not in _OPERATORS:
        raise CompileError(f"{op} is not defined on {dtype}")
    wraps = op in (Op.ADD, Op.SUB, Op.MUL) and not (promised and dtype.is_signed)
    unsigned = wraps or op is Op.SHL or (promised and op in (Op.DIV, Op.REM))
    cast = wide * unsigned
    return f"{cast}{{0}} {_OPERATORS[op]} {cast}{{1}}"


def _pieces(lanes: int, array: Array, alignment: int) -> Iterator[tuple[int, int]]:
    """The first lane and the lane count of each aligned access that makes up a wider one."""
    start_bytes = array.position if array.space == "shared" else 0
    most = max(math.gcd(alignment, start_bytes, _WIDEST_ACCESS) // array.dtype.itemsize, 1)
    first = 0
    while first < lanes:
        count = min(most, 1 << (lanes - first).bit_length() - 1)
        yield first, count
        first += count


class OpenClPrinter:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target = kernel, target
        self.lines: list[str] = []
        self._depth = 1
        self._preamble = {"#pragma OPENCL FP_CONTRACT OFF": None}
        self._lanes: dict[int, list[str]] = {}  # each value's C scalars, by its number

    def module(self) -> str:
        kernel = self.kernel
        self.target.check_block(kernel.threads, kernel.shared_bytes)
        buffers = range(len(kernel.buffers))
        parameters = [
            *(f"__global uchar *restrict b{n}" for n in buffers),
            *(f"long c{n}" for n in range(len(kernel.constants))),
            *(f"uint start{n}" for n in buffers),
        ]
        if kernel.shared_bytes:
            self.add(f"__local uint4 scratch[{ceil_div(kernel.shared_bytes, _WIDEST_ACCESS)}];")
        for n in buffers:
            self.add(f"b{n} += (size_t)start{n} * {ALIGNMENT};")
        for variable in kernel.variables:
            self.add(f"{self.type_name(variable.dtype)} {', '.join(_names(variable))};")
        self.block(kernel.body)
        header = [
            f"__kernel __attribute__((reqd_work_group_size({kernel.threads}, 1, 1)))",
            f"void {ENTRY}({', '.join(parameters)}) {{",
        ]
        return "\n".join([*self._preamble, *header, *self.lines, "}", ""])

    def add(self, line: str) -> None:
        self.lines.append("  " * self._depth + line)

    def type_name(self, dtype: DType) -> str:
        if dtype is float64:
            if not self.target.has("fp64"):
                raise DeviceError(
                    f"{self.target.processor} has no float64; cast to float32, or use the CPU"
                )
            self._preamble["#pragma OPENCL EXTENSION cl_khr_fp64 : enable"] = None
        return _type_name(dtype)

    def lanes(self, value: Value) -> list[str]:
        if value.literal is None:
            return self._lanes[value.number]
        self.type_name(value.dtype)
        if isinstance(value.literal, tuple):
            return [_literal(number, value.dtype) for number in value.literal]
        return [_literal(value.literal, value.dtype)] * value.lanes

    def scalar(self, value: Value) -> str:
        return self.lanes(value)[0]

    def define(self, result: Value, expressions: Sequence[str]) -> None:
        names = self._lanes[result.number] = _names(result)
        kind = self.type_name(result.dtype)
        for name, expression in zip(names, expressions, strict=True):
            self.add(f"{kind} {name} = {expression};")

    def block(self, body: Sequence[Instruction]) -> None:
        for instruction in body:
            if isinstance(instruction.op, Op):
                self.define(instruction.results[0], self.arithmetic(instruction.op, instruction))
            else:
                self.statement(instruction)

    def nested(self, opening: str, body: Sequence[Instruction]) -> None:
        self.add(f"{opening} {{")
        self._depth += 1
        self.block(body)
        self._depth -= 1
        self.add("}")

    def statement(self, instruction: Instruction) -> None:
        results, args, detail = instruction.results, instruction.args, instruction.detail
        match instruction.op:
            case Kind.BLOCK:
                self.define(results[0], ["get_group_id(0)"])
            case Kind.THREAD:
                self.define(results[0], ["get_local_id(0)"])
            case Kind.PARAMETER:
                self.define(results[0], [f"c{detail}"])
            case Kind.LOAD:
                self.load(results[0], args[0], *detail)
            case Kind.STORE:
                self.store(args[1], args[0], *detail)
            case Kind.GET:
                self.define(results[0], _names(detail))
            case Kind.SET:
                for name, lane in zip(_names(detail), self.lanes(args[0]), strict=True):
                    self.add(f"{name} = {lane};")
            case Kind.SPLAT | Kind.PACK | Kind.SELECT:
                joined = [lane for arg in args for lane in self.lanes(arg)]
                chosen = detail or [n % len(joined) for n in range(results[0].lanes)]
                self._lanes[results[0].number] = [joined[n] for n in chosen]
            case Kind.LOOP:
                self.loop(instruction)
            case Kind.WHEN:
                openings = f"if ({self.scalar(args[0])})", "else"
                for opening, body in zip(openings, instruction.bodies, strict=False):
                    self.nested(opening, body)
            case Kind.BARRIER:
                self.add("barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);")
            case Kind.PREFETCH:
                pass
            case _:
                raise CompileError(f"OpenCL has no instruction for {instruction.op}")

    def loop(self, instruction: Instruction) -> None:
        (index,), (start, stop, step) = instruction.results, map(self.scalar, instruction.args)
        (name,) = self._lanes[index.number] = _names(index)
        # Compilers print a warning if asked to unroll where the count needs a division.
        can_unroll = int(instruction.args[2].literal or 0).bit_count() == 1
        self.add(f"#pragma unroll {instruction.detail if can_unroll else 1}")
        control = f"{_type_name(index.dtype)} {name} = {start}; {name} < {stop}; {name} += {step}"
        self.nested(f"for ({control})", instruction.bodies[0])

    def place(self, array: Array, offset: Value, first: int, count: int) -> str:
        """Memory is accessed as unsigned integers, so that views of it as other types may alias."""
        space, start = "__global", f"b{array.position}"
        if array.space == "shared":
            space, start = "__local", f"((__local uchar *)scratch + {array.position})"
        address = f"({space} {_raw_name(array.dtype)} *){start} + {self.scalar(offset)}"
        address += f" + {first}" * (first > 0)
        if count == 1:
            return f"*({address})"
        return f"*({space} {_carrier(array.dtype, count)} *)({address})"

    def load(self, result: Value, offset: Value, array: Array, alignment: int) -> None:
        words = []
        for first, count in _pieces(result.lanes, array, alignment):
            place = self.place(array, offset, first, count)
            if count == 1:
                words.append(place)
                continue
            kind, piece = _raw_name(array.dtype, count), f"piece{result.number}_{first}"
            self.add(f"{kind} {piece} = as_{kind}({place});")
            words += [f"{piece}.s{lane:x}" for lane in range(count)]
        self.define(result, [_from_bits(word, array.dtype) for word in words])

    def store(self, value: Value, offset: Value, array: Array, alignment: int) -> None:
        words = [_to_bits(lane, array.dtype) for lane in self.lanes(value)]
        for first, count in _pieces(value.lanes, array, alignment):
            piece = ", ".join(words[first : first + count])
            if count > 1:
                joined = f"({_raw_name(array.dtype, count)})({piece})"
                piece = f"as_{_carrier(array.dtype, count)}({joined})"
            self.add(f"{self.place(array, offset, first, count)} = {piece};")

    def arithmetic(self, op: Op, instruction: Instruction) -> list[str]:
        (result,), args = instruction.results, instruction.args
        dtype = args[0].dtype
        if op is Op.BITCAST:
            return self.bitcast(args[0], result)
        if op is Op.CAST:
            form = self.cast_form(dtype, result.dtype)
        elif op is Op.WHERE:
            form = "{0} ? {1} : {2}"
        elif op in COMPARISONS:
            form = f"{{0}} {_OPERATORS[op]} {{1}}"
        elif not dtype.is_floating_point:
            form = _integer_form(op, dtype, bool(instruction.detail))
        elif op in _FLOAT_FORMS:
            form = _FLOAT_FORMS[op]
        else:
            raise CompileError(f"{op} is not defined on {dtype}")
        operands = [self.lanes(arg) * (result.lanes // arg.lanes) for arg in args]
        return [form.format(*lane) for lane in zip(*operands, strict=True)]

    def cast_form(self, old: DType, new: DType) -> str:
        if old.is_half or new.is_half:
            function = f"to_{new.name}" if new.is_half else f"from_{old.name}"
            guard = function.upper()  # a program may hold several kernels
            self._preamble[
                f"#ifndef {guard}\n#define {guard}\n{_CONVERSIONS[function]}\n#endif"
            ] = None
            return f"{function}({{0}})"
        if old.is_floating_point and new.is_integer:  # C leaves numbers out of range undefined
            return f"convert_{_type_name(new)}_sat({{0}})"
        return f"({_type_name(new)}){{0}}"

    def bitcast(self, value: Value, result: Value) -> list[str]:
        """Lanes join and split in little-endian order."""
        old, new, raw = value.dtype.bits, result.dtype.bits, _raw_name(result.dtype)
        words = [_to_bits(lane, value.dtype) for lane in self.lanes(value)]
        if old > new:
            words = [f"({raw})({word} >> {at})" for word in words for at in range(0, old, new)]
        elif old < new:
            parts = [f"({raw}){word} << {n * old % new}" for n, word in enumerate(words)]
            step = new // old
            words = [" | ".join(parts[n : n + step]) for n in range(0, len(parts), step)]
        return [_from_bits(word, result.dtype) for word in words]


def _names(value: Value | Variable) -> list[str]:
    if value.lanes == 1:
        return [f"v{value.number}"]
    return [f"v{value.number}_{lane}" for lane in range(value.lanes)]


def _carrier(dtype: DType, lanes: int) -> str:
    """The vector type of an access. GPUs move at most four elements in one instruction."""
    return _raw_name(dtype, lanes) if lanes <= 4 else f"uint{lanes * dtype.itemsize // 4}"
