"""How a tensor shares values with what is no view of it.

A link to another tensor is here. NumPy's is in `arrays.py`, and DLPack's in `dlpack.py`.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from engine.frontend.history import detached
from engine.graph.node import Node

if TYPE_CHECKING:
    from engine.frontend.cell import Cell


class Link(ABC):
    """Ties a root to memory that others can write. It ends itself once nobody else can."""

    @abstractmethod
    def pull(self, cell: Cell) -> None:
        """Before a read: give the root what others wrote."""

    @abstractmethod
    def push(self, node: Node) -> None:
        """Before the root takes a written value: show it to the others."""

    @abstractmethod
    def is_needed(self) -> bool:
        """Whether anybody else can still reach the memory."""

    def as_array(self) -> NDArray[Any] | None:
        """The memory, if it is another library's too."""
        return None

    def can_wait(self, cell: Cell) -> bool:
        """Whether the root, or a view of it, is better left unread until its values are needed."""
        return False

    def read_part(self, view: Cell) -> Node | None:
        """The view's value, if that can be had without the whole root's."""
        return None

    def write_part(self, view: Cell, node: Node) -> bool:
        """Returns whether it wrote the view without reading the root."""
        return False


class TensorLink(Link):
    """To another tensor's values, but not to its gradient: `Parameter(y)`, or `x.data = y`."""

    def __init__(self, other: Cell) -> None:
        self.source = other._detached_view()
        self.seen = self.source._node

    def pull(self, cell: Cell) -> None:
        if (node := self.source._node) is not self.seen:
            self.seen = node
            cell._take(node)
        if not self.is_needed():
            cell._link = None

    def is_needed(self) -> bool:
        root, unshared = self.source._root, object()
        assert root is not None
        is_held = sys.getrefcount(root) > sys.getrefcount(unshared) + 1
        return is_held or (root._link is not None and root._link.is_needed())

    def push(self, node: Node) -> None:
        self.source._write(detached(node))
        self.seen = self.source._node
