"""Transcendental functions as polynomials in the IR."""

from engine.ir.program import Value
from engine.opcodes import Op


def expand(op: Op, *args: Value) -> Value:
    raise NotImplementedError(op)
