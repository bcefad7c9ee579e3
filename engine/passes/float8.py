"""8-bit floats as bytes, so that no printer knows of them. Only products take them unwidened."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from engine.base.dtypes import DType, bfloat16, carrier, encode, float32, uint8
from engine.base.opcodes import ELEMENTWISE, MOVEMENT, Op
from engine.graph.node import Node, const

_ON_BYTES = MOVEMENT | {Op.GATHER, Op.SCATTER, Op.WHERE, Op.DENSE, Op.BITCAST, Op.COLLECTIVE}


def on_bytes(like: Node, dtypes: Sequence[DType]) -> Node:
    """The node in carriers alone. Its sources are so already, and stand for values of `dtypes`."""
    op, arg, shape, dtype = like.op, like.arg, like.shape, like.dtype

    def made(sources: Sequence[Node], dtype: DType) -> Node:
        return Node(op, tuple(sources), arg, shape, dtype, like.device)

    if op is Op.COLLECTIVE:
        arg = arg._replace(results=tuple((sizes, carrier(kind)) for sizes, kind in arg.results))
    if op is Op.CONST:
        return const(int(encode(arg, dtype)), shape, uint8, like.device)
    if op is Op.BITCAST and like.sources[0].dtype is carrier(dtype):
        return like.sources[0]
    if op in _ON_BYTES or (op is Op.RESULT and like.sources[0].op is Op.COLLECTIVE):
        return made(like.sources, carrier(dtype))
    wide = float32 if op in ELEMENTWISE else bfloat16  # which holds each of them exactly
    if op is Op.CONTRACT:
        arg, sources = replace(arg, formats=tuple(dtypes)), list(like.sources)
    else:
        pairs = zip(like.sources, dtypes, strict=True)
        sources = [decoded(x, kind).cast(wide) if kind.is_float8 else x for x, kind in pairs]
    if op is Op.CAST:
        result = sources[0].cast(float32 if dtype.is_float8 else dtype)
    else:
        result = made(sources, wide if dtype.is_float8 else dtype)
    if not dtype.is_float8:
        return result
    return Node(Op.ENCODE, (result.cast(float32),), dtype, shape, uint8, like.device)


def decoded(byte: Node, dtype: DType) -> Node:
    return Node(Op.DECODE, (byte,), dtype, byte.shape, float32, byte.device)
