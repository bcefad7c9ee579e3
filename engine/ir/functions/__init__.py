"""Transcendental functions as polynomials in the IR, so that they vectorize and devices agree.

float32 results are within 4 units in the last place over the whole range, and never use float64.
Special values are C's.
"""

from collections.abc import Callable

from engine.base.opcodes import Op
from engine.ir.functions import circular, exponential, logarithm, remainder
from engine.ir.program import Value

_FUNCTIONS: dict[Op, Callable[..., Value]] = {
    Op.EXP: exponential.exp,
    Op.EXP2: exponential.exp2,
    Op.EXPM1: exponential.expm1,
    Op.TANH: exponential.tanh,
    Op.ERF: exponential.erf,
    Op.LOG: logarithm.log,
    Op.LOG2: logarithm.log2,
    Op.LOG1P: logarithm.log1p,
    Op.POW: logarithm.power,
    Op.SIN: circular.sin,
    Op.COS: circular.cos,
    Op.ATAN: circular.atan,
    Op.REM: remainder.fmod,
}


def expand(op: Op, *args: Value) -> Value:
    """The operands are all float32 or all float64, with one lane count."""
    return _FUNCTIONS[op](*args)
