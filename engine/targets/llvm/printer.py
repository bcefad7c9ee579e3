"""Writing LLVM's textual IR: types, constants, arithmetic and control flow for any processor."""

from __future__ import annotations

import functools
import itertools
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence

from engine.base.dtypes import (
    DType,
    Scalar,
    bool_,
    encode,
    float16,
    float32,
    float64,
    uint8,
    uint16,
)
from engine.base.errors import CompileError
from engine.base.opcodes import COMPARISONS, Op
from engine.ir.program import Array, Instruction, Kernel, Kind, Value
from engine.ir.target import Target

_FLOAT_OPS = {Op.ADD: "fadd", Op.SUB: "fsub", Op.MUL: "fmul", Op.DIV: "fdiv"}
_FLOAT_CALLS = {
    **{Op.ABS: "fabs", Op.SQRT: "sqrt", Op.FLOOR: "floor", Op.CEIL: "ceil", Op.TRUNC: "trunc"},
    **{Op.ROUND: "rint", Op.FMA: "fma", Op.MAX: "maximum", Op.MIN: "minimum"},
}
_INTEGER_OPS = {  # signed, unsigned
    **{op: (op.value, op.value) for op in (Op.ADD, Op.SUB, Op.MUL, Op.AND, Op.OR, Op.XOR, Op.SHL)},
    **{Op.DIV: ("sdiv", "udiv"), Op.REM: ("srem", "urem"), Op.SHR: ("ashr", "lshr")},
}
_PREDICATES = {  # by the dtype's kind
    "float": {Op.LT: "fcmp olt", Op.LE: "fcmp ole", Op.EQ: "fcmp oeq", Op.NE: "fcmp une"},
    "signed": {Op.LT: "icmp slt", Op.LE: "icmp sle", Op.EQ: "icmp eq", Op.NE: "icmp ne"},
    "unsigned": {Op.LT: "icmp ult", Op.LE: "icmp ule", Op.EQ: "icmp eq", Op.NE: "icmp ne"},
}


def vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


@functools.cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    """16-bit floats are carried as integers."""
    names = {bool_: "i1", float32: "float", float64: "double"}
    return vector(names.get(dtype, f"i{dtype.bits}"), lanes)


def _number(value: Scalar, dtype: DType) -> str:
    if dtype.kind != "float":
        return str(int(value))
    if dtype.is_half:
        return str(int(encode(value, dtype).view(uint16.storage)))
    return "0x" + struct.pack(">d", value).hex().upper()


def name(value: Value) -> str:
    if value.literal is None:
        return f"%v{value.number}"
    if value.lanes == 1:
        return _number(value.literal, value.dtype)
    element = type_name(value.dtype)
    if isinstance(value.literal, tuple):
        return "<" + ", ".join(f"{element} {_number(x, value.dtype)}" for x in value.literal) + ">"
    return f"splat ({element} {_number(value.literal, value.dtype)})"


def type_of(value: Value) -> str:
    return type_name(value.dtype, value.lanes)


def typed(value: Value) -> str:
    return f"{type_of(value)} {name(value)}"


class Printer(ABC):
    """Prints one kernel. A subclass supplies what its processor does in its own way."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target = kernel, target
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self._numbers = itertools.count()
        self._loops: list[str] = []

    @abstractmethod
    def signature(self) -> str:
        """The function's first line. It may also add the lines that unpack the parameters."""

    @abstractmethod
    def base(self, array: Array) -> tuple[str, str]:
        """The pointer type and the pointer to the start of an array's buffer or shared memory."""

    @abstractmethod
    def special(self, instruction: Instruction) -> str | None:
        """An instruction about the launch, threads or a vendor's unit; as for `expression`."""

    @abstractmethod
    def convert_bfloat16(self, value: Value, narrowing: bool) -> str: ...

    def module(self) -> str:
        signature = self.signature()
        for variable in self.kernel.variables:
            self.lines.append(
                f"%v{variable.number} = alloca {type_name(variable.dtype, variable.lanes)}"
            )
        self.block(self.kernel.body)
        parts = [f'target triple = "{self.target.triple}"', signature + " {", *self.lines]
        return "\n".join([*parts, "ret void", "}", *self.declarations, *self._loops, ""])

    def let(self, expression: str) -> str:
        self.lines.append(f"{(temporary := f'%t{next(self._numbers)}')} = {expression}")
        return temporary

    def call(self, function: str, returns: str, args: Sequence[str]) -> str:
        """`args` each have their type in front."""
        types = ", ".join(arg[: _type_end(arg)] for arg in args)
        self.declarations[f"declare {returns} @{function}({types})"] = None
        return f"call {returns} @{function}({', '.join(args)})"

    def block(self, body: Sequence[Instruction]) -> None:
        for instruction in body:
            if instruction.op is Kind.LOOP:
                self.loop(instruction)
            elif instruction.op is Kind.WHEN:
                self.branch(instruction)
            elif text := self.expression(instruction):
                results = instruction.results
                self.lines.append(f"{name(results[0])} = {text}" if results else text)

    def loop(self, instruction: Instruction) -> None:
        (index,), (start, stop, step) = instruction.results, instruction.args
        label, kind, number = f"loop{index.number}", type_of(index), len(self._loops)
        count = instruction.detail
        unroll = f'"llvm.loop.unroll.count", i32 {count}'
        if count == 1:
            unroll = '"llvm.loop.unroll.disable"'
        self._loops.append(f"!{number} = distinct !{{!{number}, !{{!{unroll}}}}}")
        self.lines += [
            f"br label %{label}.before\n{label}.before:\nbr label %{label}\n{label}:",
            f"{name(index)} = phi {kind} [{name(start)}, %{label}.before], "
            f"[%{label}.next, %{label}.latch]",
            f"%{label}.more = icmp slt {typed(index)}, {name(stop)}",
            f"br i1 %{label}.more, label %{label}.body, label %{label}.after\n{label}.body:",
        ]
        self.block(instruction.bodies[0])
        self.lines += [
            f"br label %{label}.latch\n{label}.latch:",
            f"%{label}.next = add nsw {typed(index)}, {name(step)}",
            f"br label %{label}, !llvm.loop !{number}\n{label}.after:",
        ]

    def branch(self, instruction: Instruction) -> None:
        label = f"when{next(self._numbers)}"
        self.lines.append(f"br {typed(instruction.args[0])}, label %{label}.0, label %{label}.1")
        for side, body in enumerate([*instruction.bodies, []][:2]):
            self.lines.append(f"{label}.{side}:")
            self.block(body)
            self.lines.append(f"br label %{label}.after")
        self.lines.append(f"{label}.after:")

    def pointer(self, array: Array, offset: Value | None = None) -> str:
        kind, start = self.base(array)
        if array.space == "shared":
            start = self.let(f"getelementptr i8, {kind} {start}, i32 {array.position}")
        if offset is not None:
            element = f"i{array.dtype.bits}"
            start = self.let(f"getelementptr {element}, {kind} {start}, {typed(offset)}")
        return f"{kind} {start}"

    def expression(self, instruction: Instruction) -> str | None:
        """The text of an instruction's last line, after any that it needs have been added."""
        op, args, detail = instruction.op, instruction.args, instruction.detail
        if (
            isinstance(op, Op) and op in _INTEGER_OPS and args[0].dtype.kind != "float"
        ):  # the commonest by far
            return self.integer_arithmetic(op, args, bool(detail))
        match op:
            case Kind.LOAD | Kind.STORE:
                return self.access(instruction)
            case Kind.GET:
                return f"load {type_of(instruction.results[0])}, ptr %v{detail.number}"
            case Kind.SET:
                return f"store {typed(args[0])}, ptr %v{detail.number}"
            case Kind.SPLAT | Kind.PACK | Kind.SELECT:
                return self.shuffle(instruction)
            case Op.CAST:
                return self.cast(args[0], instruction.results[0])
            case Op.BITCAST:
                return f"bitcast {typed(args[0])} to {type_of(instruction.results[0])}"
            case Op.WHERE:
                return "select " + ", ".join(map(typed, args))
            case Op() if op in COMPARISONS:
                predicates = _PREDICATES.get(args[0].dtype.kind, _PREDICATES["unsigned"])
                return f"{predicates[op]} {typed(args[0])}, {name(args[1])}"
            case Op() if args[0].dtype.is_floating_point:
                return self.float_arithmetic(op, args)
            case Op():
                return self.integer_arithmetic(op, args, bool(detail))
        return self.special(instruction)

    def access(self, instruction: Instruction) -> str:
        array, alignment = instruction.detail
        place = f"{self.pointer(array, instruction.args[0])}, align {alignment}"
        value = instruction.results[0] if instruction.results else instruction.args[1]
        stored = type_name(uint8 if array.dtype is bool_ else array.dtype, value.lanes)
        if array.dtype is not bool_:
            verb = f"load {stored}" if instruction.results else f"store {typed(value)}"
            return f"{verb}, {place}"
        if instruction.results:
            return f"icmp ne {stored} {self.let(f'load {stored}, {place}')}, zeroinitializer"
        return f"store {stored} {self.let(f'zext {typed(value)} to {stored}')}, {place}"

    def shuffle(self, instruction: Instruction) -> str:
        (result,), args = instruction.results, instruction.args
        kind = type_of(result)
        if instruction.op is Kind.SELECT:
            if result.lanes == 1:
                which, lane = divmod(instruction.detail[0], args[0].lanes)
                return f"extractelement {typed(args[which])}, i32 {lane}"
            second = typed(args[1]) if len(args) > 1 else f"{type_of(args[0])} poison"
            mask = ", ".join(f"i32 {lane}" for lane in instruction.detail)
            return f"shufflevector {typed(args[0])}, {second}, <{result.lanes} x i32> <{mask}>"
        text = f"insertelement {kind} poison, {typed(args[0])}, i32 0"
        for lane, arg in enumerate(args[1:], start=1):
            text = f"insertelement {kind} {self.let(text)}, {typed(arg)}, i32 {lane}"
        if instruction.op is Kind.PACK:
            return text
        zeros = f"<{result.lanes} x i32> zeroinitializer"
        return f"shufflevector {kind} {self.let(text)}, {kind} poison, {zeros}"

    def cast(self, value: Value, result: Value) -> str:
        old, new, kind = value.dtype, result.dtype, type_of(result)
        if float16 in (old, new):
            return self.convert_half(value, "half", narrowing=new is float16)
        if old.is_half or new.is_half:
            return self.convert_bfloat16(value, narrowing=new.is_half)
        if old.is_floating_point and new.is_floating_point:
            return f"{'fpext' if new is float64 else 'fptrunc'} {typed(value)} to {kind}"
        if old.is_floating_point:  # frozen, as a number out of range must not poison what follows
            verb = "fptosi" if new.is_signed else "fptoui"
            return f"freeze {kind} {self.let(f'{verb} {typed(value)} to {kind}')}"
        if new.is_floating_point:
            verb = "sitofp" if old.is_signed else "uitofp"
        elif old is bool_ or old.itemsize < new.itemsize:
            verb = "sext" if old.is_signed else "zext"
        else:
            verb = "bitcast" if old.itemsize == new.itemsize else "trunc"
        return f"{verb} {typed(value)} to {kind}"

    def convert_half(self, value: Value, element: str, narrowing: bool) -> str:
        half = vector(element, value.lanes)
        if narrowing:
            rounded = self.let(f"fptrunc {typed(value)} to {half}")
            return f"bitcast {half} {rounded} to {vector('i16', value.lanes)}"
        viewed = self.let(f"bitcast {typed(value)} to {half}")
        return f"fpext {half} {viewed} to {vector('float', value.lanes)}"

    def intrinsic(self, function: str, args: Sequence[Value], *flags: str) -> str:
        """An intrinsic that is overloaded on its first argument's type."""
        first = args[0]
        element = f"{'f' if first.dtype.is_floating_point else 'i'}{first.dtype.bits}"
        suffix = element if first.lanes == 1 else f"v{first.lanes}{element}"
        return self.call(f"llvm.{function}.{suffix}", type_of(first), [*map(typed, args), *flags])

    def float_arithmetic(self, op: Op, args: Sequence[Value]) -> str:
        if op is Op.NEG:
            return f"fneg {typed(args[0])}"
        if op in _FLOAT_OPS:
            return f"{_FLOAT_OPS[op]} {typed(args[0])}, {name(args[1])}"
        if op not in _FLOAT_CALLS:
            raise CompileError(f"{op} is not defined on {args[0].dtype}")
        return self.intrinsic(_FLOAT_CALLS[op], args)

    def integer_arithmetic(self, op: Op, args: Sequence[Value], promised: bool) -> str:
        signed = args[0].dtype.is_signed
        if op is Op.NEG:
            return f"sub {type_of(args[0])} zeroinitializer, {name(args[0])}"
        if op is Op.ABS:
            return self.intrinsic("abs", args, "i1 false")
        if op in (Op.MAX, Op.MIN):
            return self.intrinsic(("s" if signed else "u") + op.value, args)
        if op not in _INTEGER_OPS:
            raise CompileError(f"{op} is not defined on {args[0].dtype}")
        verb = _INTEGER_OPS[op][promised or not signed]
        flag = " nsw" if promised and signed and op in (Op.ADD, Op.SUB, Op.MUL) else ""
        return f"{verb}{flag} {typed(args[0])}, {name(args[1])}"


def _type_end(argument: str) -> int:
    """Where the type ends in "type value"."""
    return argument.index(">") + 1 if argument.startswith("<") else argument.rindex(" ")
