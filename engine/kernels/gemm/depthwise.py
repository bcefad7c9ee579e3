"""Depthwise convolutions and their gradients, on any target.

No element is shared between channels, so there is no matrix to tile. Vectors lie along the
channels instead, and each thread or task keeps a run of results along the last window. One step
takes a run of that window's depth, and so uses each element that it loads several times.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from engine.base.dtypes import widened
from engine.base.expr import ceil_div
from engine.graph.contraction import Window
from engine.graph.movement import move_dim
from engine.ir.builder import Builder
from engine.ir.launch import each
from engine.ir.program import Array, Value, Variable
from engine.ir.target import Target
from engine.kernels.gemm.problem import Axis, Operand
from engine.kernels.gemm.template import Epilogue, Product, Template

_FEW_TAPS = 8  # a sum of so few is elementwise code, which fuses with what follows
_LONG_RUN, _SHORT_RUN = 14, 8
_THREAD_LANES, _THREADS = 4, 512  # the second, for each multiprocessor
_LEAST_STEPS, _TASK_STEPS = 4, 64  # in one part of a split depth
_SPLIT = "(split)"


def as_depthwise(product: Product) -> Product | None:
    """The product with its channels as the columns, if it is one for this template."""
    if not product.windows or product.columns or len(product.batch) != 1:
        return None
    if product.size(product.depth) <= _FEW_TAPS or not product.dtype.is_floating_point:
        return None
    return replace(product, batch=(), columns=product.batch)


def _even_run(size: int, most: int) -> int:
    return ceil_div(size, ceil_div(size, most))


class Depthwise(Template):
    def __init__(self, product: Product, target: Target) -> None:
        (channel,), sizes = product.columns, dict(product.sizes)
        self._product, self._window = product, product.windows[-1]
        self._left, self._right = (
            Operand(
                move_dim(node, axes.index(channel), node.ndim - 1),
                (*(axis for axis in axes if axis != channel), channel),
            )
            for node, axes in (
                (product.left, product.left_axes),
                (product.right, product.right_labels),
            )
        )
        self.operands = self._left.node, self._right.node
        widest = target.vector_bytes // widened(product.dtype).itemsize
        self._lanes = math.gcd(sizes[channel], _THREAD_LANES if target.simt else widest)

        outer, inner = self._window.outer, self._window.inner
        longest = _LONG_RUN if target.simt or target.registers > 16 else _SHORT_RUN
        mosts = (longest, _SHORT_RUN) if sizes[outer] > sizes[inner] else (_SHORT_RUN, longest)
        self._units = {channel: self._lanes}  # of the labels that go in runs
        for label, most in zip((outer, inner), mosts, strict=True):
            self._units[label] = _even_run(sizes[label], most)
        sizes |= {label: ceil_div(sizes[label], unit) for label, unit in self._units.items()}

        def axis(*labels: str) -> Axis:
            return Axis(labels, tuple(sizes[label] for label in labels))

        self._depth = axis(*(label for label in product.depth if label != inner), inner)
        # Those that read the same lines of the left operand are neighbours.
        slid = [window.outer for window in reversed(product.windows)]
        items = [*(label for label in product.rows if label not in slid), *slid, channel]
        self._steps = _TASK_STEPS
        if target.simt:
            parts = max(target.cores * _THREADS // axis(*items).size, 1)
            self._steps = max(ceil_div(self._depth.size, parts), _LEAST_STEPS)
        self.splits = sizes[_SPLIT] = ceil_div(self._depth.size, self._steps)
        self._items = axis(_SPLIT, *items)
        self.name = f"depthwise_{self._units[outer]}x{self._units[inner]}"

    def emit(self, k: Builder, operands: Sequence[Array], epilogue: Epilogue) -> None:
        product, outer, steps = self._product, self._window.outer, self._depth.size
        rows = Axis((_SPLIT, *product.rows), (self.splits, *product.shape(product.rows)))
        work = min(self._steps, steps) * math.prod(self._units.values())
        with each(k, self._items.size, work) as item:
            at = self._starts(self._items, item)
            zero = k.const(0, widened(product.dtype), self._lanes)
            sums = [k.variable(zero) for _ in range(self._units[outer])]
            first = at[_SPLIT] * self._steps
            with k.loop(first, k.minimum(first + self._steps, steps)) as step:
                self._step(k, operands, at | self._starts(self._depth, step), sums)
            for move, total in enumerate(sums):
                with k.when(self._is_real(at, outer, move)):
                    row = rows.join(at | {outer: at[outer] + move})
                    epilogue(row, at[product.columns[0]], total.get(), self._lanes)

    def _starts(self, axis: Axis, position: Value) -> dict[str, Value]:
        indices = axis.split(position).items()
        return {label: index * self._units.get(label, 1) for label, index in indices}

    def _last_start(self, label: str) -> int:
        return (self._product.sizes[label] - 1) // self._units[label] * self._units[label]

    def _is_real(self, at: Mapping[str, Value], label: str, move: int) -> Value | bool:
        """Whether an element of a run is within its label."""
        size = self._product.sizes[label]
        return self._last_start(label) + move < size or at[label] + move < size

    def _step(
        self, k: Builder, arrays: Sequence[Array], at: Mapping[str, Value], sums: list[Variable]
    ) -> None:
        left, right, window = self._left, self._right, self._window
        places = {axis: _place(axis, at) for axis in (*left.axes, *right.axes)}

        def load(operand: Operand, along: str | Window, move: int, real: Value | bool) -> Value:
            offset = sum((places[x] * operand.stride(x) for x in operand.axes), k.const(0, k.index))
            offset = offset + move * operand.stride(along)
            offset = offset if real is True else k.where(real, offset, 0)
            value = k.load(arrays[operand is right], offset, self._lanes, self._lanes)
            return k.where(real, value.cast(sums[0].dtype), 0)

        # For each place along the window, the pairs of a result and an element of the depth.
        uses = defaultdict(list)
        for result, tap in itertools.product(range(len(sums)), range(self._units[window.inner])):
            uses[result * window.outer_step + tap * window.inner_step].append((result, tap))
        corners = [
            outer * window.outer_step + inner * window.inner_step + window.offset
            for outer in (0, self._last_start(window.outer))
            for inner in (0, self._last_start(window.inner))
        ]
        others = [k.below(places[x], left.size(x)) for x in self._product.windows[:-1]]
        with k.when(functools.reduce(operator.and_, others) if others else True):
            are_real = [
                self._is_real(at, window.inner, n) for n in range(self._units[window.inner])
            ]
            taps = [load(right, window.inner, *tap) for tap in enumerate(are_real)]
            for move, pairs in sorted(uses.items()):
                is_sure = min(corners) + move >= 0 and max(corners) + move < left.size(window)
                inside = is_sure or k.below(places[window] + move, left.size(window))
                value = load(left, window, move, inside)
                for result, tap in pairs:  # an infinity beyond the window must stay out of it
                    factor = k.where(are_real[tap], value, 0)
                    sums[result].set(k.fma(factor, taps[tap], sums[result].get()))


def _place(axis: str | Window, at: Mapping[str, Value]) -> Value:
    if isinstance(axis, str):
        return at[axis]
    return at[axis.outer] * axis.outer_step + at[axis.inner] * axis.inner_step + axis.offset
