"""A quantized linear layer in 16-bit integers, of which x86 multiplies two pairs in one step.

Each group of inputs is rounded to 1/32,767 of its largest. The codes are used as they lie, so a
group's sum is exact until it is scaled.
"""

from __future__ import annotations

from collections.abc import Sequence

from engine.base.dtypes import float32, int16, int32, uint32
from engine.base.opcodes import Op
from engine.base.quantized import STEP
from engine.graph.movement import expand, permute, reshape
from engine.graph.node import Node, apply, where
from engine.graph.primitives import reduce
from engine.ir.builder import Builder
from engine.ir.program import Array, Operand, Value
from engine.ir.target import Target
from engine.kernels.gemm.template import Product
from engine.kernels.unpacking import Group, Unpacker
from engine.targets.cpu.kernels.gemv import Streaming

_VECTORS = 2  # across a register tile


def _rounded(x: Node, group: int) -> tuple[Node, Node, Node]:
    """The integers [groups, rows, group], and each group's scale and sum [groups, rows]."""
    x = permute(reshape(x.cast(float32), (x.shape[0], x.shape[1] // group, group)), (1, 0, 2))
    x = x.copy()
    peaks = reduce(apply(Op.ABS, x), Op.MAX, [2])
    shares = x / expand(where(peaks > 0, peaks, 1), x.shape)
    integers = apply(Op.ROUND, shares * int16.highest).cast(int32)
    return integers.cast(int16), peaks / int16.highest, reduce(integers, Op.ADD, [2])


class IntegerProduct(Streaming):
    """One row takes its codes from registers. More share them through the scratch space."""

    def __init__(self, product: Product, target: Target) -> None:
        assert product.packed
        words, self._form = product.packed
        unit = _VECTORS * target.vector_bytes // 4
        super().__init__(product, target, words.nbytes, (target.registers - 4) // _VECTORS, unit)
        self.name = "gemv" if self.block <= self.height else "gemm"
        self._group = min(self._form.group, STEP)
        self.provide(words, *_rounded(product.left_rows(), self._group))

    def multiply(
        self, k: Builder, operands: Sequence[Array], top: Value, first: Value, sums: Array
    ) -> None:
        lanes, across = self.lanes, _VECTORS * self.lanes
        unpacker = Unpacker(k, operands[0], self._form, self.depth, lanes)
        totals, codes = k.shared(float32, self.block * across), k.shared(uint32, STEP // 2 * across)
        with k.loop(0, k.minimum(self.columns - first, self.width), across) as column:
            last = (self.columns - 1) // lanes * lanes
            lefts = [k.minimum(first + column + n, last) for n in range(0, across, lanes)]
            with k.loop(0, self.block * across, lanes, unroll=_VECTORS) as at:
                k.store(totals, at, k.const(0, float32, lanes), lanes)
            with k.loop(0, self.depth // STEP) as number:
                with k.when(column + across < self.width):
                    unpacker.prefetch(lefts[0], number, across)
                steps = [unpacker.step(left, number) for left in lefts]
                for groups in zip(*(step.groups() for step in steps), strict=True):
                    pairs = [[x.pair(place // 2) for x in steps] for place in groups[0].places[::2]]
                    line = (number * STEP + groups[0].places[0]) // self._group * self.rows + top
                    self._add_group(k, operands, pairs, codes, groups, line, totals)
            with k.loop(0, self.block) as row:
                found = k.load(totals, row * across, across, across)
                k.store(sums, row * self.width + column, found, across)

    def _add_group(
        self,
        k: Builder,
        operands: Sequence[Array],
        pairs: Sequence[Sequence[Value]],
        codes: Array,
        groups: Sequence[Group],
        line: Value,
        totals: Array,
    ) -> None:
        """`line` is the position of the task's first row in the rounded inputs' [groups, rows]."""
        (_, integers, scales, counts), lanes = operands, self.lanes
        integers, zero = integers.viewed_as(uint32), self._form.zero

        def tile(row: Operand, height: int) -> None:
            lines = [line + row + n for n in range(height)]
            start = k.load(counts, lines[0]) * -zero if self.block == 1 else 0
            dots = [[k.variable(k.fit(start, int32, lanes)) for _ in groups] for _ in lines]

            def add(number: Operand, vectors: Sequence[Value]) -> None:
                for at, variables in zip(lines, dots, strict=True):
                    x = k.load(integers, at * len(pairs) + number)
                    for dot, vector in zip(variables, vectors, strict=True):
                        dot.set(k.dot_pairs(dot.get(), x, vector))

            if self.block == 1:
                for number, vectors in enumerate(pairs):
                    add(number, vectors)
            else:  # a loop, as LLVM would reorder straight code until it spilled
                with k.loop(0, len(pairs), unroll=4) as index:
                    places = ((index * _VECTORS + n) * lanes for n in range(_VECTORS))
                    add(index, [k.load(codes, place, lanes, lanes) for place in places])
            for n, (at, variables) in enumerate(zip(lines, dots, strict=True)):
                for vector, (dot, group) in enumerate(zip(variables, groups, strict=True)):
                    value = dot.get().cast(float32) * group.scale
                    if group.offset is not None:
                        value = k.fma(k.load(counts, at).cast(float32), group.offset, value)
                    place = ((row + n) * _VECTORS + vector) * lanes
                    old = k.load(totals, place, lanes, lanes)
                    k.store(totals, place, k.fma(value, k.load(scales, at), old), lanes)

        if self.block > 1:
            for n, vector in enumerate(vector for vectors in pairs for vector in vectors):
                k.store(codes, n * lanes, (vector.bitcast(int16) - zero).bitcast(uint32), lanes)
        rest = self.block % self.height
        with k.loop(0, self.block - rest, self.height) as row:
            tile(row, self.height)
        if rest:
            tile(self.block - rest, rest)
