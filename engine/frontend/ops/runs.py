"""Stacking many slices of one tensor, as when a batch is drawn from a data set, by one gather.

Joined one by one, every element would choose among all the slices, and their starts would be built
into the kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from engine.base.dtypes import int64
from engine.base.opcodes import Op
from engine.base.placement import is_group
from engine.frontend.realize import from_storage, from_values, to_storage
from engine.frontend.tracing import state
from engine.graph.movement import expand, reshape, unfold
from engine.graph.node import Node
from engine.graph.primitives import gather


def _run(node: Node) -> tuple[Node, int]:
    """The node of whose elements, in row-major order, this one is a run; and where that starts."""
    start = 0
    while node.op in (Op.RESHAPE, Op.SLICE):
        (source,) = node.sources
        if node.op is Op.SLICE:
            dim, first, step = node.arg
            if dim or step != 1 or not 0 <= first <= source.shape[0] - node.shape[0]:
                break
            start += first * math.prod(source.shape[1:])
        node = source
    return node, start


def _is_on_host(node: Node) -> bool:
    return node.buffer is not None and node.device == "cpu" and not node.requires_grad


def gathered_runs(parts: Sequence[Node]) -> Node | None:
    """The parts, all of one shape, stacked. None unless they are untracked runs of one node.

    Or else computed already on the CPU, as the rows of a shared array are.
    """
    first = parts[0]
    if not state.tracer and all(_is_on_host(x) and x.dtype is first.dtype for x in parts):
        return from_storage(np.stack([to_storage(x) for x in parts]), first.dtype, "cpu")
    bases, starts = zip(*map(_run, parts), strict=True)
    base = bases[0]
    if len(set(bases)) > 1 or base.requires_grad or is_group(base.device) or not first.numel:
        return None
    windows = unfold(reshape(base, (base.numel,)), 0, first.numel, 1)
    index = reshape(from_values(starts, int64, base.device), (len(parts), 1))
    rows = gather(windows, [expand(index, (len(parts), first.numel)), 1])
    return reshape(rows, (len(parts), *first.shape))
