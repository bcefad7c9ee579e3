"""Each lane of a vector is a scalar of its own, which is how GPUs compute and allows any count.

Narrow lanes stay inside the 32-bit word in which they came, so that a copy never takes it apart.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from engine.base.dtypes import DType, bool_, float32, float64, uint8, uint32
from engine.ir.program import Value
from engine.targets.vulkan.spirv.module import Module


class Part(NamedTuple):
    """Some bits of a word."""

    word: str
    start: int


Lane = str | Part


class Lanes:
    """Those of a kernel's values."""

    def __init__(self, module: Module) -> None:
        self._m = module
        self._lanes: dict[int, Sequence[Lane]] = {}

    def __setitem__(self, value: Value, lanes: Sequence[Lane]) -> None:
        self._lanes[value.number] = lanes

    def __getitem__(self, value: Value) -> Sequence[Lane]:
        if value.literal is None:
            return self._lanes[value.number]
        if isinstance(value.literal, tuple):
            return [self._m.constant(number, value.dtype) for number in value.literal]
        return [self._m.constant(value.literal, value.dtype)] * value.lanes

    def scalars(self, value: Value) -> list[str]:
        return [self.alone(lane, value.dtype) for lane in self[value]]

    def scalar(self, value: Value) -> str:
        return self.alone(self[value][0], value.dtype)

    def alone(self, lane: Lane, dtype: DType) -> str:
        if isinstance(lane, str):
            return lane
        return self._m.compute("UConvert", self._m.type(dtype), self._shifted(*lane))

    def widened(self, lane: Lane, dtype: DType, start: int = 0) -> str:
        """A word that has a narrow lane's bits from `start` on, and zeros elsewhere."""
        m, word = self._m, self._m.type(uint32)
        if isinstance(lane, str):
            return self._shifted(m.compute("UConvert", word, lane), -start)
        mask = m.constant((1 << dtype.bits) - 1 << start)
        return m.compute("BitwiseAnd", word, self._shifted(lane.word, lane.start - start), mask)

    def _shifted(self, word: str, down: int) -> str:
        op = "ShiftRightLogical" if down > 0 else "ShiftLeftLogical"
        return self._m.compute(op, "%u32", word, self._m.constant(abs(down))) if down else word

    def regrouped(self, lanes: Sequence[Lane], old: DType, new: DType) -> Sequence[Lane]:
        """The same bytes as lanes of another type, in little-endian order."""
        m = self._m
        if old is bool_:
            bits = m.constant(1, uint8), m.constant(0, uint8)
            lanes = [m.compute("Select", "%u8", lane, *bits) for lane in lanes]
        elif old in (float32, float64):
            lanes = [m.compute("Bitcast", m.scalar(f"%u{old.bits}"), lane) for lane in lanes]
        if old.bits != new.bits:
            count = len(lanes) * old.bits // new.bits
            lanes = self._from_words(self._to_words(lanes, old), new)[:count]
        if new is bool_:
            zero = m.constant(0, uint8)
            return [m.compute("INotEqual", m.type(new), self.alone(x, uint8), zero) for x in lanes]
        if new in (float32, float64):
            return [m.compute("Bitcast", m.type(new), lane) for lane in lanes]
        return lanes

    def _to_words(self, lanes: Sequence[Lane], dtype: DType) -> Sequence[Lane]:
        """The last may be partly zeros."""
        m = self._m
        if dtype.bits == 64:
            pairs = [m.compute("Bitcast", m.vector("%u32", 2), lane) for lane in lanes]
            return [m.compute("CompositeExtract", "%u32", x, n) for x in pairs for n in (0, 1)]
        if dtype.bits == 32:
            return lanes
        count = 4 // dtype.itemsize
        return [self._word(lanes[n : n + count], dtype) for n in range(0, len(lanes), count)]

    def _word(self, lanes: Sequence[Lane], dtype: DType) -> str:
        first, starts = lanes[0], range(0, 32, dtype.bits)
        if isinstance(first, Part) and list(lanes) == [Part(first.word, n) for n in starts]:
            return first.word
        parts = (self.widened(x, dtype, start) for x, start in zip(lanes, starts, strict=False))
        return functools.reduce(functools.partial(self._m.compute, "BitwiseOr", "%u32"), parts)

    def _from_words(self, words: Sequence[Lane], dtype: DType) -> Sequence[Lane]:
        m = self._m
        if dtype.bits == 64:
            pairs = zip(words[::2], words[1::2], strict=True)
            vectors = [m.compute("CompositeConstruct", m.vector("%u32", 2), *x) for x in pairs]
            return [m.compute("Bitcast", m.scalar("%u64"), vector) for vector in vectors]
        if dtype.bits == 32:
            return words
        return [Part(str(word), start) for word in words for start in range(0, 32, dtype.bits)]
