"""Functions by NVIDIA's approximating instructions, which cost a fifth of the exact ones or less.

    EXP   within 2 + 1.2 |x| units in the last place, and 0 below 2 ** -126
    DIV   within 2 units, for divisors between 2 ** -126 and 2 ** 126; a larger one gives 0
    ERF   within 2 ** -22 of the true value, but not in proportion near 0

Other devices and types get the exact functions.
"""

import math

from engine.dtypes import float32
from engine.ir.functions.exponential import ERF_IS_ONE
from engine.ir.functions.floats import polynomial, times_sign
from engine.ir.program import Value
from engine.opcodes import Op


def _instruction(name: str, x: Value) -> Value:
    k, text = x.builder, f"{name}.approx.ftz.f32 $0, $1;"
    return k.pack([k.assembly(text, [x[n]], [float32], pure=True)[0] for n in range(x.lanes)])


def exp2(x: Value) -> Value:
    return _instruction("ex2", x)


def log2(x: Value) -> Value:
    return _instruction("lg2", x)


def reciprocal(x: Value) -> Value:
    return _instruction("rcp", x)


def apply(op: Op, x: Value, *others: Value) -> Value:
    k = x.builder
    if k.target.kind != "cuda" or x.dtype is not float32:
        return k.apply(op, x, *others)
    if op is Op.EXP:
        return exp2(x * math.log2(math.e))
    if op is Op.DIV:
        return x * reciprocal(*others)
    size = k.minimum(abs(x), ERF_IS_ONE[x.dtype.itemsize])
    return times_sign(1.0 - exp2(size * polynomial("erf", size)), x)
