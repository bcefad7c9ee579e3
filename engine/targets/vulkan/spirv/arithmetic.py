"""The elementwise operations, lane by lane."""

from __future__ import annotations

from collections.abc import Sequence

from engine.base.dtypes import DType, bool_, float16, float32, float64, uint32
from engine.base.errors import CompileError
from engine.base.opcodes import Op
from engine.ir.program import Instruction, Value
from engine.targets.vulkan.spirv.lanes import Lane, Lanes, Part
from engine.targets.vulkan.spirv.module import Module

# An instruction, or with a dot before it one of GLSL's functions.
_FLOAT = {
    **{Op.ADD: "FAdd", Op.SUB: "FSub", Op.MUL: "FMul", Op.DIV: "FDiv", Op.NEG: "FNegate"},
    **{Op.LT: "FOrdLessThan", Op.LE: "FOrdLessThanEqual", Op.EQ: "FOrdEqual"},
    **{Op.NE: "FUnordNotEqual", Op.ABS: ".FAbs", Op.SQRT: ".Sqrt", Op.FMA: ".Fma"},
    **{Op.FLOOR: ".Floor", Op.CEIL: ".Ceil", Op.TRUNC: ".Trunc", Op.ROUND: ".RoundEven"},
}
_UNSIGNED = {
    **{Op.ADD: "IAdd", Op.SUB: "ISub", Op.MUL: "IMul", Op.DIV: "UDiv", Op.REM: "UMod"},
    **{Op.AND: "BitwiseAnd", Op.OR: "BitwiseOr", Op.XOR: "BitwiseXor", Op.NEG: "SNegate"},
    **{Op.SHL: "ShiftLeftLogical", Op.SHR: "ShiftRightLogical", Op.MAX: ".UMax", Op.MIN: ".UMin"},
    **{Op.LT: "ULessThan", Op.LE: "ULessThanEqual", Op.EQ: "IEqual", Op.NE: "INotEqual"},
}
_SIGNED = {
    **_UNSIGNED,
    **{Op.DIV: "SDiv", Op.SHR: "ShiftRightArithmetic", Op.MAX: ".SMax", Op.MIN: ".SMin"},
    **{Op.LT: "SLessThan", Op.LE: "SLessThanEqual", Op.ABS: ".SAbs"},
}
_LOGICAL = {
    **{Op.AND: "LogicalAnd", Op.OR: "LogicalOr", Op.XOR: "LogicalNotEqual"},
    **{Op.EQ: "LogicalEqual", Op.NE: "LogicalNotEqual"},
}
_TABLES = {"float": _FLOAT, "unsigned": _UNSIGNED, "signed": _SIGNED, "bool": _LOGICAL}
_ROUNDED = {"FAdd", "FSub", "FMul", "FDiv", ".Fma"}  # which a driver must not rearrange
_WRAPPING = {"IAdd", "ISub", "IMul"}


class Arithmetic:
    def __init__(self, module: Module, lanes: Lanes, zero: str) -> None:
        """`zero` is a word whose value the driver cannot know."""
        self._m, self._lanes, self._zero = module, lanes, zero

    def __call__(self, op: Op, instruction: Instruction) -> Sequence[Lane]:
        (result,), args, lanes = instruction.results, instruction.args, self._lanes
        if op is Op.BITCAST:
            return lanes.regrouped(lanes[args[0]], args[0].dtype, result.dtype)
        if op is Op.CAST:
            return self._cast(args[0], result.dtype)
        if op is Op.WHERE:
            return self._where(*args)
        kind, is_promised = self._m.type(result.dtype), instruction.detail is True
        operands = zip(*map(lanes.scalars, args), strict=True)
        return [self._apply(op, args[0].dtype, kind, is_promised, *lane) for lane in operands]

    def _apply(self, op: Op, dtype: DType, kind: str, is_promised: bool, *args: str) -> str:
        m = self._m
        if dtype.is_floating_point and op in (Op.MAX, Op.MIN):  # GLSL's may drop a NaN
            ordered = args if op is Op.MIN else args[::-1]
            wins = m.compute("FOrdLessThan", m.type(bool_), *ordered)
            is_nan = m.compute("FUnordNotEqual", "%bool", args[0], args[0])
            return m.compute("Select", kind, m.compute("LogicalOr", "%bool", wins, is_nan), *args)
        if dtype is bool_ and op in (Op.LT, Op.LE):
            is_false = m.compute("LogicalEqual", kind, args[0], m.constant(False, bool_))
            return m.compute("LogicalAnd" if op is Op.LT else "LogicalOr", kind, is_false, args[1])
        if dtype.kind == "signed" and op is Op.REM and not is_promised:
            # Vulkan leaves the remainder of a negative number undefined.
            whole = m.compute("IMul", kind, m.compute("SDiv", kind, *args), args[1])
            return m.compute("ISub", kind, args[0], whole)
        if not (name := (_UNSIGNED if is_promised else _TABLES[dtype.kind]).get(op)):
            raise CompileError(f"{op} is not defined on {dtype}")
        decoration = "NoContraction" if name in _ROUNDED else ""
        if is_promised and dtype.is_signed and name in _WRAPPING:
            decoration = "NoSignedWrap"
        if name[0] == ".":
            return m.compute("ExtInst", kind, "%glsl", name[1:], *args, decoration=decoration)
        return m.compute(name, kind, *args, decoration=decoration)

    def _where(self, condition: Value, *branches: Value) -> Sequence[Lane]:
        m, lanes, dtype, count = self._m, self._lanes, branches[0].dtype, branches[0].lanes
        has_parts = any(isinstance(lanes[x][0], Part) for x in branches)
        if has_parts and condition.lanes == 1 and not count * dtype.itemsize % 4:
            pairs = zip(*(lanes.regrouped(lanes[x], dtype, uint32) for x in branches), strict=True)
            words = [m.compute("Select", "%u32", lanes.scalar(condition), *x) for x in pairs]
            return lanes.regrouped(words, uint32, dtype)
        tests = lanes.scalars(condition) * (count // condition.lanes)
        triples = zip(tests, *map(lanes.scalars, branches), strict=True)
        return [m.compute("Select", m.type(dtype), *triple) for triple in triples]

    def _cast(self, value: Value, new: DType) -> Sequence[Lane]:
        m, lanes, old = self._m, self._lanes, value.dtype
        if old is float16:
            return [m.compute("FConvert", m.type(new), self._half(lane)) for lane in lanes[value]]
        if new is float16:
            return self._to_halves(lanes.scalars(value))
        if (old, new) == (float64, float32):
            singles = [m.compute("FConvert", m.type(new), x) for x in lanes.scalars(value)]
            words = [self._hidden(m.compute("Bitcast", "%u32", x)) for x in singles]
            return lanes.regrouped(words, uint32, new)
        if old is bool_:
            numbers = m.constant(1, new), m.constant(0, new)
            return [m.compute("Select", m.type(new), lane, *numbers) for lane in lanes[value]]
        if old.is_floating_point:
            op = {"float": "FConvert", "signed": "ConvertFToS", "unsigned": "ConvertFToU"}[new.kind]
        elif new.is_floating_point:
            op = "ConvertSToF" if old.is_signed else "ConvertUToF"
        elif old.bits == new.bits:
            return lanes[value]
        elif old.bits < new.bits == 32 and not old.is_signed:
            return [lanes.widened(lane, old) for lane in lanes[value]]
        else:
            op = "SConvert" if old.is_signed else "UConvert"
        return [m.compute(op, m.type(new), lane) for lane in lanes.scalars(value)]

    def _half(self, lane: Lane) -> str:
        m = self._m
        if isinstance(lane, str):
            return m.compute("Bitcast", m.scalar("%f16"), lane)
        pair = m.compute("Bitcast", m.vector("%f16", 2), lane.word)
        return m.compute("CompositeExtract", "%f16", pair, lane.start // 16)

    def _hidden(self, word: str) -> str:
        """NVIDIA's driver would drop a narrowing that a widening follows, and so its rounding."""
        return self._m.compute("BitwiseOr", "%u32", word, self._zero)

    def _to_halves(self, floats: Sequence[str]) -> Sequence[Lane]:
        """By pairs, each of which is one instruction."""
        m, words = self._m, []
        for pair in zip(floats[::2], [*floats[1::2], floats[-1]], strict=False):
            wide = m.compute("CompositeConstruct", m.vector("%f32", 2), *pair)
            narrow = m.compute("FConvert", m.vector("%f16", 2), wide)
            words.append(self._hidden(m.compute("Bitcast", m.type(uint32), narrow)))
        return self._lanes.regrouped(words, uint32, float16)[: len(floats)]
