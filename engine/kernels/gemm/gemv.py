"""A linear layer on a few rows, on any GPU: each weight is read once, from where it lies.

The time goes to memory, so the threads of a block share a few columns and split the depth. That
makes many blocks, with many loads in flight.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from engine.base.dtypes import float32, widened
from engine.base.expr import ceil_div
from engine.base.quantized import PANEL, STEP
from engine.graph.node import Node
from engine.ir.builder import Builder
from engine.ir.functions import float8
from engine.ir.launch import block_size, power_of_two
from engine.ir.program import Array, Operand, Value
from engine.ir.target import Target
from engine.kernels.gemm.groups import Groups
from engine.kernels.gemm.template import Epilogue, Product, Template
from engine.kernels.unpacking import Lazy, Unpacker

_FEW_ROWS = 8
_ACCESS = 16  # bytes that a thread loads at once
_LANES = 4  # columns of a quantized panel for one thread


def for_few_rows(product: Product, target: Target, most: int = _FEW_ROWS) -> list[Template]:
    """A linear layer on at most `most` rows is bound by reading its weights."""
    rows = product.size(product.rows)
    if product.packed and rows <= _FEW_ROWS:
        return [QuantizedGemv(product, target)]
    return [Gemv(product, target)] if product.is_linear and rows <= most else []


class _Share(NamedTuple):
    """A block's."""

    column: Value
    row: Operand = 0
    skipped: Operand = 0  # rows of the weights, which are other groups'
    real: Value | bool = True  # whether the row has a group


class _Gemv(Template):
    """A block takes some columns of all rows, or in a grouped product of one."""

    name, is_brief = "gemv", True
    _resident = 768  # threads on a multiprocessor, for one row; more rows need more registers

    def __init__(self, product: Product, weights: Node) -> None:
        self._product, self.rows = product, 1 if product.bounds else product.size(product.rows)
        self.columns, self.depth = product.size(product.columns), product.size(product.depth)
        self.operands = product.left_rows(), weights, *filter(None, [product.bounds])

    def share(self, k: Builder, operands: Sequence[Array], width: int, threads: int) -> _Share:
        product, strips = self._product, ceil_div(self.columns, width)
        if not product.bounds:
            return _Share(k.grid(strips, threads) * width)
        block = k.grid(product.size(product.rows) * strips, threads)
        group, row, _, real = Groups(k, product, operands[2]).of_row(block // strips)
        return _Share(block % strips * width, row, group * self.columns, real)

    def finish(
        self, k: Builder, share: _Share, sums: Sequence[Value], gap: int, epilogue: Epilogue
    ) -> None:
        """Add up the sums of the threads that are `gap` apart, and give them to the epilogue.

        A thread has a vector for each row, of the share's columns from its place in the gap on.
        """
        thread, threads, lanes = k.thread(), k.kernel.threads, sums[0].lanes
        k.kernel.resident_blocks = min(max(self._resident // self.rows, 256) // threads, 16)
        width, together = gap * lanes, max(min(k.target.warp, threads), gap)
        distance = gap
        while distance < together:
            others = ([k.exchange(x[lane], distance) for lane in range(lanes)] for x in sums)
            sums = [x + k.pack(other) for x, other in zip(sums, others, strict=True)]
            distance *= 2
        parts, area = threads // together, self.rows * width
        board = k.shared(sums[0].dtype, parts * area)
        with k.when(thread % together < gap):
            for row, total in enumerate(sums):
                at = thread // together * area + row * width + thread % together * lanes
                k.store(board, at, total, lanes)
        k.barrier()
        with k.loop(thread, area, threads) as place:
            whole, column = k.variable(k.load(board, place)), share.column + place % width
            with k.loop(1, parts, unroll=8) as part:
                whole.set(whole.get() + k.load(board, part * area + place))
            with k.when(column < self.columns):
                epilogue(place // width + share.row, column, k.where(share.real, whole.get(), 0), 1)


def _most_threads(target: Target) -> int:
    """Without warps, every thread's sums go through shared memory."""
    return block_size(target) if target.warp else min(block_size(target), 64)


class Gemv(_Gemv):
    def __init__(self, product: Product, target: Target) -> None:
        super().__init__(product, product.stored_right)
        self._lanes = min(_ACCESS // product.stored_right.dtype.itemsize, self.depth & -self.depth)
        wanted = power_of_two(ceil_div(self.depth, 2 * self._lanes))
        self._threads = min(max(wanted, target.warp), _most_threads(target))
        self._width = 4 if self.columns >= 4 * target.cores or self.rows > 1 else 2
        is_shallow = self.rows == 1 and self.depth <= 4 * self._threads * self._lanes
        if is_shallow and target.early_launches:
            self._resident = 1024  # so that all of a small matrix's blocks can start early

    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        (left, right, *_), lanes, width = operands, self._lanes, self._width
        first, top, skipped, _ = share = self.share(k, operands, width, self._threads)
        dtype, formats = widened(self._product.dtype), self._product.formats
        # Measured on Hopper alone. A grouped product's rows may share their weights.
        right = replace(right, read_once=k.target.early_launches and not self._product.bounds)
        columns = (k.minimum(first + n, self.columns - 1) + skipped for n in range(width))
        starts = [column * self.depth for column in columns]
        totals = [k.variable(k.const(0, dtype, width)) for _ in range(self.rows)]
        stride, unroll = self._threads * lanes, 4 if self.rows * width <= 4 else 2

        def widen(stored: Value, side: int) -> Value:
            return float8.decode(stored, formats[side]) if formats else stored.cast(dtype)

        def fetch(turn: Operand) -> tuple[Value, Value, list[Value]]:
            """Past the end a thread repeats the last loads: a branch would keep them in order."""
            wanted = k.thread() * lanes + turn * stride
            at = k.minimum(wanted, self.depth - lanes) if self.depth % stride else wanted
            return wanted, at, [k.load(right, start + at, lanes, lanes) for start in starts]

        def add(wanted: Value, at: Value, stored: Sequence[Value]) -> None:
            weights = [widen(each, 1) for each in stored]
            for row, total in enumerate(totals):
                x = widen(k.load(left, (top + row) * self.depth + at, lanes, lanes), 0)
                new = total.get()
                for lane in range(lanes):
                    new = k.fma(x[lane], k.pack([weight[lane] for weight in weights]), new)
                total.set(k.where(at is wanted or wanted < self.depth, new, total.get()))

        # The first weights come before any input, so they can arrive while earlier launches end.
        turns = ceil_div(self.depth, stride)
        early = [fetch(turn) for turn in range(min(turns, 2) if k.target.early_launches else 0)]
        for fetched in early:
            add(*fetched)
        with k.loop(len(early), turns, unroll=unroll) as turn:
            add(*fetch(turn))
        self.finish(k, share, [total.get() for total in totals], 1, epilogue)


class QuantizedGemv(_Gemv):
    """A block takes one panel. Neighbouring threads load neighbouring words of it."""

    def __init__(self, product: Product, target: Target) -> None:
        assert product.packed
        words, self._form = product.packed
        super().__init__(product, words)
        along = power_of_two(self.depth // STEP)
        self._threads = min(max(PANEL // _LANES * along, target.warp), _most_threads(target))

    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        (left, words, *_), gap = operands, PANEL // _LANES
        first, top, skipped, _ = share = self.share(k, operands, PANEL, self._threads)
        unpacker, thread = Unpacker(k, words, self._form, self.depth, _LANES), k.thread()
        totals = [k.variable(k.const(0, float32, _LANES)) for _ in range(self.rows)]
        with k.loop(thread // gap, self.depth // STEP, self._threads // gap) as step:
            starts = ((top + row) * self.depth + step * STEP for row in range(self.rows))
            found = unpacker.step(first + skipped + thread % gap * _LANES, step).multiply(
                [total.get() for total in totals],
                [Lazy(k, left, start, _ACCESS // left.dtype.itemsize) for start in starts],
            )
            for total, new in zip(totals, found, strict=True):
                total.set(new)
        self.finish(k, share, [total.get() for total in totals], gap, epilogue)
