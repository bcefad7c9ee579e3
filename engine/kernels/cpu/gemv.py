"""A linear layer on a few rows, on a CPU: each weight is read once, from where it lies.

The time goes to memory, so a task takes one stretch of the weights and fetches ahead along it.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

from engine.dtypes import DType, bfloat16, float32, uint32, widened
from engine.expr import ceil_div
from engine.ir.builder import Builder
from engine.ir.program import Array, Value
from engine.kernels.cpu.blocking import evenly
from engine.kernels.template import Epilogue, Product, Template
from engine.kernels.unpacking import Lazy, Unpacker
from engine.quantized import PANEL, STEP
from engine.target import Target

_TASK_BYTES = 48 << 10  # of weights, for one row
_MOST_TASKS = 128
_LINE = 64  # bytes


class _Gemv(Template):
    """A task computes `width` columns of all rows into its scratch space, [row, column]."""

    name = "gemv"

    def __init__(self, product: Product, target: Target, nbytes: int, most_height: int) -> None:
        groups = product.rows, product.columns, product.depth
        self.rows, self.columns, self.depth = map(product.size, groups)
        self.dtype: DType = widened(product.dtype)
        self.lanes = target.vector_bytes // self.dtype.itemsize
        self.height = evenly(self.rows, most_height)  # of a register tile
        tasks = min(ceil_div(nbytes * ceil_div(self.rows, 4), _TASK_BYTES), _MOST_TASKS)
        self.width = PANEL * min(ceil_div(ceil_div(self.columns, PANEL), tasks), 64)

    @abstractmethod
    def multiply(self, k: Builder, operands: Sequence[Array], first: Value, sums: Array) -> None:
        """Fill `sums` for the task that starts at the column `first`."""

    def first_row(self, k: Builder, wanted: Value) -> Value:
        """The last tile moves back, so that none is partial."""
        return k.minimum(wanted, self.rows - self.height)

    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        first = k.grid(ceil_div(self.columns, self.width)) * self.width
        sums, lanes = k.shared(self.dtype, self.rows * self.width), self.lanes
        self.multiply(k, operands, first, sums)
        whole = self.columns - self.columns % lanes
        with k.loop(0, self.rows) as row:
            line = row * self.width - first
            if whole:
                with k.loop(first, k.minimum(first + self.width, whole), lanes) as column:
                    epilogue(row, column, k.load(sums, line + column, lanes), lanes)
            if rest := self.columns - whole:
                with k.when(first + self.width >= self.columns):
                    epilogue(row, k.const(whole, k.index), k.load(sums, line + whole, rest), rest)


class Gemv(_Gemv):
    """Vectors lie along the depth, and are summed across their lanes at the end."""

    def __init__(self, product: Product, target: Target) -> None:
        weights, left = product.stored_right, product.left_rows()
        self._across = 8 if target.registers > 16 and left.shape[0] <= 2 else 4  # a tile's columns
        super().__init__(product, target, weights.nbytes, (target.registers - 5) // 4)
        can_pair = product.dtype is bfloat16 and target.has("avx512bf16")
        self._paired = can_pair and self.depth % 2 == 0
        self.operands = left if self._paired else left.cast(self.dtype), weights

    def multiply(self, k: Builder, operands: Sequence[Array], first: Value, sums: Array) -> None:
        left, right = (x.viewed_as(uint32) for x in operands) if self._paired else operands
        length, lanes, across = self.depth // (1 + self._paired), self.lanes, self._across
        with (
            k.loop(0, k.minimum(self.columns - first, self.width), across) as column,
            k.loop(0, self.rows, self.height) as wanted,
        ):
            row, zero = self.first_row(k, wanted), k.const(0, self.dtype, lanes)
            totals = [[k.variable(zero) for _ in range(across)] for _ in range(self.height)]
            starts = [
                k.minimum(first + column + n, self.columns - 1) * length for n in range(across)
            ]

            def load(array: Array, at: Value, count: int) -> Value:
                part = k.load(array, at, count)
                part = part if self._paired else part.cast(self.dtype)
                zeros = k.const(0, part.dtype, count)
                padded = [min(lane, count) for lane in range(lanes)]
                return part if count == lanes else k.select([part, zeros], padded)

            def step(at: Value, count: int) -> None:
                weights = [load(right, start + at, count) for start in starts]
                for n, line in enumerate(totals):
                    x = load(left, (row + n) * length + at, count)
                    for weight, total in zip(weights, line, strict=True):
                        old = total.get()
                        new = k.dot_pairs(old, x, weight) if self._paired else k.fma(x, weight, old)
                        total.set(new)

            with k.loop(0, length - length % lanes, lanes) as at:
                following = starts[0] + (length + at) * across  # the next tile, from its start on
                for ahead in range(0, across * lanes, _LINE // right.dtype.itemsize):
                    k.prefetch(right, following + ahead)
                step(at, lanes)
            if rest := length % lanes:
                step(k.const(length - rest, k.index), rest)
            for n, line in enumerate(totals):
                total = k.sum_each([each.get() for each in line])
                k.store(sums, (row + n) * self.width + column, total)


class QuantizedGemv(_Gemv):
    """Vectors lie along the columns, and the weights are unpacked into registers."""

    def __init__(self, product: Product, target: Target) -> None:
        assert product.packed
        words, self._form = product.packed
        super().__init__(product, target, words.nbytes, (target.registers - 8) // 2)
        self.operands = product.left_rows().cast(float32), words

    def multiply(self, k: Builder, operands: Sequence[Array], first: Value, sums: Array) -> None:
        (left, words), lanes = operands, self.lanes
        unpacker, steps = Unpacker(k, words, self._form, self.depth, lanes), self.depth // STEP
        with (
            k.loop(0, k.minimum(self.columns - first, self.width), lanes) as column,
            k.loop(0, self.rows, self.height) as wanted,
        ):
            row = self.first_row(k, wanted)
            totals = [k.variable(k.const(0, float32, lanes)) for _ in range(self.height)]
            with k.loop(0, steps) as step:
                unpacker.prefetch(first + column, step)
                starts = ((row + n) * self.depth + step * STEP for n in range(self.height))
                found = unpacker.step(first + column, step).multiply(
                    [total.get() for total in totals],
                    [Lazy(k, left, start) for start in starts],
                    chains=ceil_div(4, self.height),
                )
                for total, new in zip(totals, found, strict=True):
                    total.set(new)
            for n, total in enumerate(totals):
                k.store(sums, (row + n) * self.width + column, total.get(), lanes)
