"""Tensors that were written in place and not yet computed.

Every realization computes them too. Otherwise state that nobody reads, such as a batch norm's
running mean, would keep the whole past of a training loop alive.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Collection
from typing import TYPE_CHECKING

from engine.base.placement import spans_processes
from engine.graph.node import Node

if TYPE_CHECKING:
    from engine.frontend.cell import Cell


class _Pending(threading.local):
    """Each thread has its own, so that no other's writes enter its plans."""

    def __init__(self) -> None:
        self.written: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()
        self.counts: dict[int, int] = {}
        self.losses: list[Node] = []
        self.backward_passes = 0
        self.is_halfway = False


_own = _Pending()


def note_write(cell: Cell) -> int:
    """Returns how often the cell was written since it was last computed."""
    count = _own.counts[id(cell)] = _own.counts[id(cell)] + 1 if id(cell) in _own.written else 1
    _own.written[id(cell)] = cell
    return count


def note_loss(node: Node) -> None:
    """It is computed with its step even if its tensor is gone, as a total may still need it."""
    _own.losses.append(node)


def note_halfway() -> None:
    """A step's loss was computed early. To read it still ends the step, as it would have."""
    _own.is_halfway = True


def is_halfway() -> bool:
    return _own.is_halfway and bool(_own.written)


def waiting(device: str) -> list[Node]:
    """What `drain` would give of one device, and is not computed yet."""
    nodes = (*_own.losses, *(cell._value for cell in _own.written.values()))
    return [node for node in nodes if node.buffer is None and node.device == device]


def drain(devices: Collection[str]) -> list[Node]:
    """Those on a group of processes stay, unless it is among `devices`: the others must join in."""

    def is_due(node: Node) -> bool:
        return node.device in devices or not spans_processes(node.device)

    nodes, written = list(filter(is_due, _own.losses)), _own.written
    _own.losses = [node for node in _own.losses if not is_due(node)]
    for key, cell in list(written.items()):
        if is_due(cell._value):
            nodes.append(cell._value)
            del written[key]
    _own.counts, _own.backward_passes = {key: _own.counts[key] for key in written}, 0
    _own.is_halfway = False
    return nodes


def overdue() -> bool:
    """Called by each backward pass: whether a whole training step went by with nothing read."""
    _own.backward_passes += 1
    return _own.backward_passes > 1 and bool(_own.written or _own.losses)
