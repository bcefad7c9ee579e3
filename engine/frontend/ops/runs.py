"""Stacking many slices of one tensor, as when a batch is drawn from a data set, by one gather.

Joined one by one, every element would choose among all the slices, and their starts would be built
into the kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from engine.base.dtypes import int64
from engine.base.opcodes import Op
from engine.base.placement import is_group
from engine.frontend.realize import from_values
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


def gathered_runs(parts: Sequence[Node]) -> Node | None:
    """The parts, all of one shape, stacked. None unless they are untracked runs of one node."""
    first = parts[0]
    bases, starts = zip(*map(_run, parts), strict=True)
    base = bases[0]
    if len(set(bases)) > 1 or base.requires_grad or is_group(base.device) or not first.numel:
        return None
    windows = unfold(reshape(base, (base.numel,)), 0, first.numel, 1)
    index = reshape(from_values(starts, int64, base.device), (len(parts), 1))
    rows = gather(windows, [expand(index, (len(parts), first.numel)), 1])
    return reshape(rows, (len(parts), *first.shape))
