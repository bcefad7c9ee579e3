"""Functions by a GPU's approximating instructions, which cost a fifth of the exact ones or less.

    EXP   within 2 + 1.2 |x| units in the last place, and 0 below 2 ** -126
    DIV   within 2 units (5 on NVIDIA's Vulkan), for divisors from 2 ** -126 to 2 ** 126, then 0
    ERF   within 2 ** -22 of the true value, but not in proportion near 0
    tanh  within 2 ** -21, likewise

Other devices and types get the exact functions.
"""

import math

from engine.base.dtypes import float32
from engine.base.opcodes import Op
from engine.ir.functions.exponential import ERF_IS_ONE
from engine.ir.functions.floats import polynomial, times_sign
from engine.ir.program import Kind, Value


def _instruction(name: str, x: Value) -> Value:
    k = x.builder
    return k.pack([k.emit(Kind.APPROXIMATE, [x[n]], float32, 1, name) for n in range(x.lanes)])


def exp2(x: Value) -> Value:
    return _instruction("exp2", x) if x.builder.target.approximates else x.builder.apply(Op.EXP2, x)


def log2(x: Value) -> Value:
    return _instruction("log2", x) if x.builder.target.approximates else x.builder.apply(Op.LOG2, x)


def reciprocal(x: Value) -> Value:
    return _instruction("reciprocal", x) if x.builder.target.approximates else 1 / x


def tanh(x: Value) -> Value:
    k = x.builder
    if not k.target.approximates:
        return k.apply(Op.TANH, x)
    return k.fma(reciprocal(exp2(x * (2 * math.log2(math.e))) + 1.0), -2.0, 1.0)


def apply(op: Op, x: Value, *others: Value) -> Value:
    k = x.builder
    if not k.target.approximates or x.dtype is not float32:
        return k.apply(op, x, *others)
    if op is Op.EXP:
        return exp2(x * math.log2(math.e))
    if op is Op.DIV:
        return x * reciprocal(*others)
    size = k.minimum(abs(x), ERF_IS_ONE[x.dtype.itemsize])
    return times_sign(1.0 - exp2(size * polynomial("erf", size)), x)
