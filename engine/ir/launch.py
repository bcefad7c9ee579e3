"""Spreading independent items over a launch's tasks or threads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from engine.base.expr import ceil_div
from engine.ir.builder import Builder
from engine.ir.program import Value
from engine.ir.target import Target

TASK_ELEMENTS = 1 << 15  # enough work to repay handing it to another core
_BLOCK = 256  # threads


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def block_size(target: Target) -> int:
    return min(_BLOCK, 1 << target.max_threads.bit_length() - 1)


@contextlib.contextmanager
def each(k: Builder, count: int, work: int) -> Iterator[Value]:
    """Run the block for 0 to count - 1, in parallel. `work` is the elements in each."""
    if k.target.simt:
        threads = min(block_size(k.target), power_of_two(count))
        item = k.grid(ceil_div(count, threads), threads) * threads + k.thread()
        with k.when(count % threads == 0 or item < count):
            yield item
    else:
        share = ceil_div(TASK_ELEMENTS, work)
        first = k.grid(ceil_div(count, share)) * share
        with k.loop(first, k.minimum(first + share, count)) as item:
            yield item
