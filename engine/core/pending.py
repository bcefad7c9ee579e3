"""Tensors that were written in place and not yet computed.

Every realization computes them too. Otherwise state that nobody reads, such as a batch norm's
running mean, would keep the whole past of a training loop alive.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection
from typing import TYPE_CHECKING

from engine.graph.node import Node
from engine.placement import spans_processes

if TYPE_CHECKING:
    from engine.core.cell import Cell

_written: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()
_counts: dict[int, int] = {}
_backward_passes = 0


def note_write(cell: Cell) -> int:
    """Returns how often the cell was written since it was last computed."""
    _counts[id(cell)] = _counts[id(cell)] + 1 if id(cell) in _written else 1
    _written[id(cell)] = cell
    return _counts[id(cell)]


def drain(devices: Collection[str]) -> list[Node]:
    """Those on a group of processes stay, unless it is among `devices`: the others must join in."""
    global _backward_passes
    nodes = []
    for key, cell in list(_written.items()):
        if cell._value.device in devices or not spans_processes(cell._value.device):
            nodes.append(cell._value)
            del _written[key]
    for key in _counts.keys() - set(_written):
        del _counts[key]
    _backward_passes = 0
    return nodes


def overdue() -> bool:
    """Called by each backward pass: whether a whole training step went by with nothing read."""
    global _backward_passes
    _backward_passes += 1
    return _backward_passes > 1 and bool(_written)
