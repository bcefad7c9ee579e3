"""Memory that another library can write at any time.

Kernels read it where it lies. So an operation on it cannot wait: it is computed when it is called.
"""

from __future__ import annotations

import weakref
from typing import Any

from engine.frontend.realize import compute_alone
from engine.graph.flat import storage_of
from engine.graph.node import Node, ancestors, needs, tracking
from engine.runtime.device import Borrowed, Device

blocks: set[int] = set()  # the ids of the live ones; while there is none, nothing is checked
_clear: weakref.WeakSet[Node] = weakref.WeakSet()  # nodes known to read none


def block(device: Device, address: int, nbytes: int, owner: Any) -> Borrowed:
    blocks.add(id(memory := device.borrow(address, nbytes, owner)))
    weakref.finalize(memory, blocks.discard, id(memory))
    return memory


def _is_borrowed(node: Node) -> bool:
    return node.buffer is not None and id(node.buffer.memory) in blocks


def snapshot(node: Node) -> Node:
    """The same value, which no later write by another library changes."""
    unseen = ancestors([node], lambda x: () if x in _clear else needs(x))
    if not any(map(_is_borrowed, unseen)):
        _clear.update(unseen)
        return node
    if _is_borrowed(storage_of(node)):
        with tracking(True):
            node = node.copy()
    compute_alone([node])
    return node
