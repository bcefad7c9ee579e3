"""Tensors that share their memory with a NumPy array.

The array holds the truth. A read copies what it needs, unless the last copy still matches, so an
operation that runs later sees the values of the time of its call. A write is computed at once.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.base.dtypes import int32, int64
from engine.base.errors import EngineError, OutOfRangeError
from engine.frontend.cell import Cell
from engine.frontend.links import Link
from engine.frontend.realize import from_storage, realize, to_storage
from engine.frontend.tracing import forbid, state
from engine.frontend.views import Detach, Step
from engine.graph.movement import reshape
from engine.graph.node import Node, buffer_node, iota

_PIECE_BYTES = 128 << 10  # compared at a time. An array of one piece is always read whole.


class ArrayLink(Link):
    def __init__(self, array: NDArray[Any], copy: Node | None) -> None:
        self.array = array  # nobody else has this object, though they may have its memory
        self._copy = copy

    def pull(self, cell: Cell) -> None:
        is_last = not self.is_needed()
        if self._copy is None or not _matches(self._copy, self.array):
            self._copy = from_storage(self.array, cell._dtype, "cpu")
            cell._take(self._copy)
        if is_last:
            cell._link = None

    def push(self, node: Node) -> None:
        _store(node, self.array)
        self._copy = _computed(node)

    def is_needed(self) -> bool:
        owner: Any = self.array
        unshared = object()
        while sys.getrefcount(owner) == sys.getrefcount(unshared) + 1:
            if not isinstance(owner, np.ndarray):
                return not isinstance(owner, bytes)  # a file or another's memory may change
            if owner.base is None:
                return not owner.flags.owndata
            owner = owner.base
        return True

    def as_array(self) -> NDArray[Any]:
        return self.array

    def can_wait(self, cell: Cell) -> bool:
        return self.array.nbytes > _PIECE_BYTES and _is_plain(cell)

    def read_part(self, view: Cell) -> Node | None:
        part = part_of(self.array, view._path) if self.can_wait(view) else None
        if part is None or part.size >= self.array.size:
            return None
        last = view._value
        if last.buffer is None or last.requires_grad or not _matches(last, part):
            view._value, view._read_from = from_storage(part, last.dtype, "cpu"), None
        return view._value

    def write_part(self, view: Cell, node: Node) -> bool:
        if node.requires_grad or view._value.numel == self.array.size or not _is_plain(view):
            return False
        if self.array.nbytes <= _PIECE_BYTES and not self.is_needed():
            return False
        part = part_of(self.array, view._path)
        if part is None or not part.flags.writeable:
            return False
        _store(node, part)
        return True


def share(cell: Cell, array: NDArray[Any]) -> None:
    """Make a new tensor, of the array's shape and dtype, an alias of it. Nothing is read yet."""
    cell._link = ArrayLink(array.view(np.ndarray), None)
    if not array.flags.c_contiguous:
        cell._strides = tuple(stride // array.itemsize for stride in array.strides)


def array_of(cell: Cell) -> NDArray[Any]:
    """An alias of a CPU tensor."""
    forbid("reading a tensor's values", "return the tensor and read it outside")
    root, path = cell._storage()
    if (array := root._link.as_array() if root._link else None) is None:
        array = to_storage(node := root._node)
        if root._strides is not None:
            array = _laid_out(array, root._strides)
        root._link = ArrayLink(array, _computed(node))
    part = part_of(array, path)
    if part is None:  # a view that no strides describe, which PyTorch refuses to make
        part = to_storage(cell._node)
        part.flags.writeable = False
    return part


def rows_of(cell: Cell, dim: int, index: Node, wrap: bool = False) -> tuple[Node, Node]:
    """A value and an index that select what `index` does along `dim` of the tensor.

    Of a large array, only the selected rows are copied. With `wrap`, indices may be negative.
    """
    link, size = cell._whole._link, cell._shape[dim]
    if not isinstance(link, ArrayLink) or not link.can_wait(cell) or not 0 < index.numel < size:
        return cell._node, index
    array = part_of(link.array, cell._path)
    if array is None or index.device != "cpu" or index.dtype not in (int32, int64):
        return cell._node, index
    rows = to_storage(index).reshape(-1)
    if (wrong := rows[(rows >= size) | (rows < (-size if wrap else 0))]).size:
        raise OutOfRangeError(f"index {wrong[0]} is out of range for a dimension of size {size}")
    key: Any = (*[slice(None)] * dim, rows)
    chosen = from_storage(array[key], cell._dtype, "cpu")
    return chosen, reshape(iota((index.numel,), 0, "cpu"), index.shape)


def overlaps_another(cell: Cell, others: Sequence[Cell]) -> bool:
    """Whether it shares an array's memory with one of them by a different link."""
    if not (own := cell._storage()[0]._link) or (array := own.as_array()) is None:
        return False
    links = (other._storage()[0]._link for other in others)
    arrays = (x.as_array() for x in links if x and x is not own)
    return any(x is not None and np.shares_memory(array, x) for x in arrays)


def _is_plain(cell: Cell) -> bool:
    """Whether its values are all there is to it: no gradient, and no trace."""
    root = cell._whole
    return not state.tracer and (not root._value.requires_grad or Detach() in cell._path)


def part_of(array: NDArray[Any], path: Sequence[Step]) -> NDArray[Any] | None:
    part = array.view()
    for step in path:
        if (found := step.of_array(part)) is None:
            return None
        part = found
    return part


def _laid_out(array: NDArray[Any], strides: Sequence[int]) -> NDArray[Any]:
    """A copy whose dimensions lie in memory in the order of these strides."""
    order = sorted(range(array.ndim), key=lambda dim: -strides[dim])
    return array.transpose(order).copy().transpose(np.argsort(order))


def _computed(node: Node) -> Node:
    realize([node])
    return buffer_node(node.buffer, node.shape, node.dtype, node.device)


def _store(node: Node, array: NDArray[Any]) -> None:
    forbid("writing to a tensor that shares a NumPy array", "make it with engine.tensor")
    if not array.flags.writeable:
        raise EngineError(
            "cannot write in place to a tensor that shares a read-only NumPy array; "
            "clone the tensor first, or make it with engine.tensor"
        )
    array[...] = to_storage(node)


def _matches(node: Node, array: NDArray[Any]) -> bool:
    """Whether a computed node has the array's bits."""
    memory, given = node.buffer.memory, np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    for start in range(0, given.size, _PIECE_BYTES):
        piece = given[start : start + _PIECE_BYTES]
        memory.device.read(memory, known := np.empty_like(piece), start)
        if not (known == piece).all():
            return False
    return True
