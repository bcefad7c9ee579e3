"""Packing a quantized matrix into words, and the node that unpacks it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from engine.base.dtypes import UNSIGNED, DType, int32
from engine.base.expr import ceil_div
from engine.base.opcodes import Op
from engine.base.quantized import PANEL, BlockFormat, sections
from engine.graph.movement import concatenate, expand, permute, reshape, take
from engine.graph.node import Node, iota, where
from engine.graph.primitives import reduce


class Unpacking(NamedTuple):
    form: BlockFormat
    backward: bool  # keeps the two passes' nodes apart, or the first would be kept for the second


def unpack(
    words: Node, form: BlockFormat, shape: tuple[int, int], dtype: DType, backward: bool = False
) -> Node:
    """The matrix. A product reads the words instead wherever it has a template for them."""
    return Node(Op.UNPACK, (words,), Unpacking(form, backward), shape, dtype, words.device)


def unpack_rows(words: Node, form: BlockFormat, rows: Node, inputs: int, dtype: DType) -> Node:
    """`rows` is a vector of checked indices."""
    shape = rows.numel, inputs
    return Node(Op.UNPACK, (words, rows), Unpacking(form, False), shape, dtype, words.device)


def pack(form: BlockFormat, parts: Mapping[str, Node]) -> Node:
    """`parts` has each section's entries [rows, entries] in its dtype, but the codes in uint8."""
    rows, inputs = parts["codes"].shape
    panels, packed = ceil_div(rows, PANEL), []
    for name, section in sections(form, inputs).items():
        x = parts[name].bitcast(UNSIGNED[parts[name].dtype.itemsize]).cast(int32)
        x = take(x, 0, 0, panels * PANEL)
        if name == "codes":
            low, high = (take(x, 1, n, inputs // 2, 2) & (1 << form.bits) - 1 for n in (0, 1))
            x = _joined(low, form.bits, 16) | _joined(high, form.bits, 16) << 16
        x = permute(reshape(x, (panels, PANEL, x.shape[1])), (0, 2, 1))
        x = reshape(x, (panels, x.shape[1] * PANEL))
        if name != "codes":
            bits = section.dtype.bits
            x = _joined(take(x, 1, 0, section.words * 32 // bits), bits, 32)
        packed.append(x.copy())
    return concatenate(packed, 1)


def _joined(fields: Node, bits: int, width: int) -> Node:
    """Each row's fields of `bits` bits laid end to end, in pieces of `width` bits."""
    rows, length = fields.shape
    period = width // math.gcd(bits, width)  # fields that end with a piece
    shape = rows, length // period, period * bits // width, period
    x = expand(reshape(fields, (*shape[:2], 1, period)), shape)
    piece, field = (iota(shape, dim, x.device, int32) for dim in (2, 3))
    shift = field * bits - piece * width
    parts = where((shift > -bits) & (shift < width), where(shift < 0, x >> -shift, x << shift), 0)
    return reshape(reduce(parts, Op.ADD, [3]) & (1 << width) - 1, (rows, length * bits // width))
