"""The instructions whose result depends on their arguments alone, as functions of arrays."""

import numpy as np

from engine.base.dtypes import UNSIGNED, decode, encode, float32
from engine.base.opcodes import Op
from engine.ir.program import Kind

_UFUNCS = {
    **{Op.NEG: np.negative, Op.ABS: np.abs, Op.SQRT: np.sqrt, Op.WHERE: np.where},
    **{Op.FLOOR: np.floor, Op.CEIL: np.ceil, Op.TRUNC: np.trunc, Op.ROUND: np.rint},
    **{Op.ADD: np.add, Op.SUB: np.subtract, Op.MUL: np.multiply, Op.DIV: np.divide},
    **{Op.MAX: np.maximum, Op.MIN: np.minimum, Op.SHL: np.left_shift, Op.SHR: np.right_shift},
    **{Op.AND: np.bitwise_and, Op.OR: np.bitwise_or, Op.XOR: np.bitwise_xor},
    **{Op.LT: np.less, Op.LE: np.less_equal, Op.EQ: np.equal, Op.NE: np.not_equal},
}
_APPROXIMATED = {"exp2": np.exp2, "log2": np.log2, "reciprocal": np.reciprocal}
_LEAST_NORMAL = np.finfo(np.float32).tiny


def function_of(instruction):
    """None for an instruction of another sort."""
    op, detail = instruction.op, instruction.detail
    if not (instruction.results and instruction.args):
        return None
    old, new = instruction.args[0].dtype, instruction.results[0].dtype
    storage, lanes = new.storage, instruction.results[0].lanes
    match op:
        case Op.CAST if old.is_half or new.is_half:
            return lambda x: encode(decode(x, old), new)
        case Op.CAST:
            return lambda x: x.astype(storage)
        case Op.BITCAST:
            return lambda x: x.view(storage)
        case Op.FMA:
            wide = np.float64 if new is float32 else np.longdouble
            return lambda a, b, c: (a.astype(wide) * b + c).astype(storage)
        case Op.DIV | Op.REM if new.is_integer:
            return _division(op, new, promised=bool(detail))
        case Kind.SPLAT:
            return lambda x: x.repeat(lanes, 1)
        case Kind.PACK:
            return lambda *scalars: np.concatenate(scalars, 1)
        case Kind.SELECT:
            chosen = np.array(detail)
            if len(instruction.args) == 1:
                return lambda x: x.take(chosen, 1)
            return lambda *vectors: np.concatenate(vectors, 1).take(chosen, 1)
        case Kind.APPROXIMATE:
            exact = _APPROXIMATED[detail]
            return lambda x: _flushed(exact(_flushed(x)))
    return _UFUNCS.get(op)


def _division(op, dtype, promised):
    """With the promise of no negative numbers it is unsigned, as on the card."""
    if promised or not dtype.is_signed:
        function = np.floor_divide if op is Op.DIV else np.remainder
        unsigned, storage = UNSIGNED[dtype.itemsize].storage, dtype.storage
        return lambda a, b: function(a.view(unsigned), b.view(unsigned)).view(storage)
    return np.fmod if op is Op.REM else lambda a, b: (a - np.fmod(a, b)) // b


def _flushed(x):
    """Subnormal numbers become zeros."""
    return x * ~(np.abs(x) < _LEAST_NORMAL)
