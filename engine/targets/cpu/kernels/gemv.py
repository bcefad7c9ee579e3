"""A linear layer on a few rows, on a CPU: each weight is read once, from where it lies.

The time goes to memory, so a task takes one stretch of the weights and fetches ahead along it.
It fetches nothing past its end, as another core would need that.
"""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence

from engine.base.dtypes import DType, bfloat16, float32, uint32, widened
from engine.base.expr import ceil_div
from engine.base.quantized import PANEL, STEP
from engine.graph.node import Node
from engine.ir.builder import Builder
from engine.ir.program import Array, Value
from engine.ir.target import Target
from engine.kernels.gemm.groups import Groups
from engine.kernels.gemm.template import GROUP, Epilogue, Product, Template
from engine.kernels.unpacking import Lazy, Unpacker
from engine.targets.cpu.kernels.blocking import evenly

_TASK_BYTES = 96 << 10  # of weights, for one row
_MOST_TASKS, _MOST_ROWS = 128, 128
_LINE = 64  # bytes


class Streaming(Template):
    """A task computes `width` columns of `block` rows into its scratch space, [row, column].

    In a grouped product a block is one row, and `columns` runs through all the groups' matrices.
    """

    name = "gemv"

    def __init__(
        self, product: Product, target: Target, nbytes: int, most_height: int, unit: int = PANEL
    ) -> None:
        """`nbytes` is the weights', and `unit` divides the width."""
        groups = product.rows, product.columns, product.depth
        self.rows, self._results, self.depth = map(product.size, groups)
        self._product, matrices = product, product.sizes[GROUP] if product.bounds else 1
        self.columns = matrices * self._results
        self.dtype: DType = widened(product.dtype)
        self.lanes = target.vector_bytes // self.dtype.itemsize
        self.block = 1 if product.bounds else evenly(self.rows, _MOST_ROWS)
        self.height = evenly(self.block, most_height)  # of a register tile
        work = nbytes // matrices * ceil_div(self.block, 4)
        tasks = 4 * ceil_div(work, 4 * _TASK_BYTES) if 2 * work > _TASK_BYTES else 1  # an even load
        tasks = min(tasks, _MOST_TASKS)
        self.width = unit * min(ceil_div(ceil_div(self._results, unit), tasks), 64)

    def provide(self, *operands: Node) -> None:
        bounds = self._product.bounds
        self.operands = (*operands, bounds) if bounds else operands

    @abstractmethod
    def multiply(
        self, k: Builder, operands: Sequence[Array], top: Value, first: Value, sums: Array
    ) -> None:
        """Fill `sums` for the task that starts at the row `top` and the column `first`."""

    @contextlib.contextmanager
    def tiles(self, k: Builder, first: Value, across: int) -> Iterator[tuple[Value, Value]]:
        """Loops over each tile's row and column in the task. The last rows move back."""
        with (
            k.loop(0, k.minimum(self.columns - first, self.width), across) as column,
            k.loop(0, self.block, self.height) as row,
        ):
            yield k.minimum(row, self.block - self.height), column

    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        strips, lanes = ceil_div(self._results, self.width), self.lanes
        task = k.grid(ceil_div(self.rows, self.block) * strips)
        wanted, first = task // strips * self.block, task % strips * self.width
        top = k.minimum(wanted, self.rows - self.block)
        sums = k.shared(self.dtype, self.block * self.width)
        if self._product.bounds:
            group, *_, real = Groups(k, self._product, operands[-1]).of_row(top)
            with k.when(real):
                self.multiply(k, operands[:-1], top, group * self._results + first, sums)
            with k.otherwise(), k.loop(0, self.width) as at:
                k.store(sums, at, 0)
        else:
            self.multiply(k, operands, top, first, sums)
        whole = self._results - self._results % lanes
        with k.loop(wanted, top + self.block) as row:
            line = (row - top) * self.width - first
            if whole:
                with k.loop(first, k.minimum(first + self.width, whole), lanes) as column:
                    epilogue(row, column, k.load(sums, line + column, lanes), lanes)
            if rest := self._results - whole:
                with k.when(first + self.width >= self._results):
                    epilogue(row, k.const(whole, k.index), k.load(sums, line + whole, rest), rest)


class Gemv(Streaming):
    """Vectors lie along the depth, and are summed across their lanes at the end."""

    def __init__(self, product: Product, target: Target) -> None:
        weights, left = product.stored_right, product.left_rows()
        self._across = 8 if target.registers > 16 and left.shape[0] <= 2 else 4  # a tile's columns
        super().__init__(product, target, weights.nbytes, (target.registers - 5) // 4)
        can_pair = product.dtype is bfloat16 and target.has("avx512bf16")
        self._paired = can_pair and self.depth % 2 == 0
        self.provide(left if self._paired else left.cast(self.dtype), weights)

    def multiply(
        self, k: Builder, operands: Sequence[Array], top: Value, first: Value, sums: Array
    ) -> None:
        left, right = (x.viewed_as(uint32) for x in operands) if self._paired else operands
        length, lanes, across = self.depth // (1 + self._paired), self.lanes, self._across
        passes = ceil_div(self.block, self.height)
        with self.tiles(k, first, across) as (row, column):
            zero = k.const(0, self.dtype, lanes)
            totals = [[k.variable(zero) for _ in range(across)] for _ in range(self.height)]
            starts = [
                k.minimum(first + column + n, self.columns - 1) * length for n in range(across)
            ]

            def load(array: Array, at: Value, count: int) -> Value:
                part = k.load(array, at, count)
                return k.filled_up(part if self._paired else part.cast(self.dtype), lanes)

            def step(at: Value, count: int) -> None:
                weights = [load(right, start + at, count) for start in starts]
                for n, line in enumerate(totals):
                    x = load(left, (top + row + n) * length + at, count)
                    for weight, total in zip(weights, line, strict=True):
                        old = total.get()
                        new = k.dot_pairs(old, x, weight) if self._paired else k.fma(x, weight, old)
                        total.set(new)

            with k.loop(0, length - length % lanes, lanes) as at:
                # The next columns arrive evenly over all the passes that these take.
                done = ((row + self.height - 1) // self.height * length + at) * across // passes
                last = (first + self.width) * length - across * lanes
                following = k.minimum(starts[0] + length * across + done, last)
                for ahead in range(0, across * lanes, passes * _LINE // right.dtype.itemsize):
                    k.prefetch(right, following + ahead)
                step(at, lanes)
            if rest := length % lanes:
                step(k.const(length - rest, k.index), rest)
            for n, line in enumerate(totals):
                total = k.sum_each([each.get() for each in line])
                k.store(sums, (row + n) * self.width + column, total)


class QuantizedGemv(Streaming):
    """Vectors lie along the columns, and the weights are unpacked into registers."""

    def __init__(self, product: Product, target: Target) -> None:
        assert product.packed
        words, self._form = product.packed
        super().__init__(product, target, words.nbytes, (target.registers - 8) // 2)
        self.provide(product.left_rows().cast(float32), words)

    def multiply(
        self, k: Builder, operands: Sequence[Array], top: Value, first: Value, sums: Array
    ) -> None:
        (left, words), lanes = operands, self.lanes
        unpacker, steps = Unpacker(k, words, self._form, self.depth, lanes), self.depth // STEP
        with self.tiles(k, first, lanes) as (row, column):
            totals = [k.variable(k.const(0, float32, lanes)) for _ in range(self.height)]
            with k.loop(0, steps) as step:
                with k.when(column + PANEL < self.width):
                    unpacker.prefetch(first + column, step)
                starts = ((top + row + n) * self.depth + step * STEP for n in range(self.height))
                found = unpacker.step(first + column, step).multiply(
                    [total.get() for total in totals],
                    [Lazy(k, left, start) for start in starts],
                    chains=ceil_div(4, self.height),
                )
                for total, new in zip(totals, found, strict=True):
                    total.set(new)
            for n, total in enumerate(totals):
                k.store(sums, (row + n) * self.width + column, total.get(), lanes)
