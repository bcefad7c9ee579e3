"""Combining a value among the threads of a GPU block."""

from __future__ import annotations

from engine.base.dtypes import uint8
from engine.base.opcodes import Op
from engine.ir.builder import Builder
from engine.ir.program import Array, Value

_ROUNDS_AT_ONCE = 3  # between two barriers, where all rounds go through shared memory


class Butterfly:
    """Combines a value among `count` threads that are `gap` apart. Each gets the same total."""

    def __init__(self, k: Builder, gap: int, count: int) -> None:
        self._k, self._distances = k, [gap << n for n in range(count.bit_length() - 1)]
        self._boards: dict[int, Array] = {}  # shared memory, by bytes for each thread

    def __call__(self, combine: Op, value: Value) -> Value:
        k, warp, thread = self._k, self._k.target.warp, self._k.thread()
        near = [distance for distance in self._distances if distance < warp]
        far = self._distances[len(near) :]
        value = self._in_warp(combine, value, near)
        if 1 < len(far) <= len(near) and near[0] == 1:
            # Each lane fetches the total of another warp, and the lanes combine again.
            warps = 1 << len(far)
            source = thread // (warps * warp) * warps * warp + thread % warps * warp
            return self._in_warp(combine, self._fetch(value, [source])[0], near[: len(far)])
        at_once = 1 if warp else _ROUNDS_AT_ONCE
        for first in range(0, len(far), at_once):
            masks = range(0, far[first : first + at_once][-1] * 2, far[first])
            values = [value, *self._fetch(value, [thread ^ mask for mask in masks[1:]])]
            while len(values) > 1:
                values = [k.apply(combine, *values[n : n + 2]) for n in range(0, len(values), 2)]
            (value,) = values
        return value

    def _in_warp(self, combine: Op, value: Value, distances: list[int]) -> Value:
        k = self._k
        for distance in distances:
            other = k.pack([k.exchange(value[n], distance) for n in range(value.lanes)])
            value = k.apply(combine, value, other)
        return value

    def _fetch(self, value: Value, sources: list[Value]) -> list[Value]:
        """Other threads' values, through shared memory."""
        k, lanes, width = self._k, value.lanes, value.lanes * value.dtype.itemsize
        if width not in self._boards:
            self._boards[width] = k.shared(uint8, k.kernel.threads * width)
        board = self._boards[width].viewed_as(value.dtype)
        k.store(board, k.thread() * lanes, value, lanes)
        k.barrier()
        others = [k.load(board, source * lanes, lanes, lanes) for source in sources]
        k.barrier()
        return others
