"""Computing the tensors that are kept but not read, so that they hold no more than their values.

An uncomputed tensor holds its graph, and every buffer at the graph's edge. So whenever a thread has
allocated or recorded a good deal since it last looked, it computes the tensors that have waited all
that time and hold more than they would.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from engine.base.opcodes import ELEMENTWISE, MOVEMENT, Op
from engine.base.placement import spans_processes
from engine.frontend.views import Detach, Step
from engine.graph.flat import uncomputed
from engine.graph.node import Node
from engine.graph.recompute import watermark

if TYPE_CHECKING:
    from engine.frontend.cell import Cell

_PERIOD_BYTES, _PERIOD_TENSORS = 8 << 20, 8192
_LOOKS = 3  # that a tensor gets, after which it counts as one that the program means to keep lazy
_NODE_BYTES = 400
_TOTAL_BYTES = 64 << 10  # of the largest tensor that is taken for a running total
Realize = Callable[[list[Node]], None]


class _Backlog(threading.local):
    def __init__(self) -> None:
        self.generations: list[list[weakref.ref[Cell]]] = [[] for _ in range(_LOOKS)]
        self.born = self.generations[0]  # the newest
        self.dormant: list[weakref.ref[Cell]] = []  # only `everything` looks at these
        self.dormant_limit = _PERIOD_TENSORS
        self.marks = [0] * (_LOOKS - 1)  # the serials at the last looks, newest first
        self.allocated, self.is_looking = 0, False


_own = _Backlog()


def note_tensor(reference: weakref.ref[Cell]) -> bool:
    """Returns whether it is time to `flush`."""
    (born := _own.born).append(reference)
    return len(born) >= _PERIOD_TENSORS


def note_bytes(nbytes: int) -> bool:
    _own.allocated += nbytes
    return _own.allocated >= _PERIOD_BYTES


def _roots(references: Iterable[weakref.ref[Cell]]) -> Iterator[Cell]:
    """Those alive that hold more than a buffer. A view's work is its root's."""
    for reference in references:
        if (cell := reference()) is not None and cell._root is None and cell._value.sources:
            yield cell


def everything(device: str) -> list[Node]:
    """The values of this thread's tensors on a device that have work left to do."""
    values = (cell._value for some in (*_own.generations, _own.dormant) for cell in _roots(some))
    return [x for x in values if x.device == device and x.buffer is None and x.op not in MOVEMENT]


def flush(realize: Realize) -> None:
    """One tensor at a time, so that each step's leftovers find the same plan."""
    if _own.is_looking:
        return
    old, marks = _own.generations, _own.marks
    _own.born, _own.allocated, _own.is_looking = [], 0, True
    _own.generations, _own.marks = [_own.born, *old[:-1]], [watermark(), *marks[:-1]]
    try:
        for age, references in reversed(list(enumerate(old))):
            for reference in references:
                _drop_unreachable_history(reference)
            for cell in _roots(references):
                _relieve(cell._value, age > 0, marks[-1], realize)
            references[:] = (weakref.ref(cell) for cell in _roots(references))
    finally:
        _own.is_looking = False
    _own.dormant += old[-1]
    if len(_own.dormant) > _own.dormant_limit:
        _own.dormant = [weakref.ref(cell) for cell in _roots(_own.dormant)]
        _own.dormant_limit = 2 * len(_own.dormant) + _PERIOD_TENSORS


def _relieve(value: Node, has_waited: bool, long_ago: int, realize: Realize) -> None:
    if value.requires_grad or value.buffer is not None or spans_processes(value.device):
        return
    if not has_waited and value.nbytes > _TOTAL_BYTES:
        return
    nodes = uncomputed([value], across_devices=True)
    work = [node for node in nodes if node.buffer is None]
    if len(work) == len(nodes) or not (has_waited or work[0].serial < long_ago):
        return  # it holds no buffer, as a model's first weights do not; or its step is under way
    if _NODE_BYTES * len(work) + sum(x.nbytes for x in nodes if _is_orphan(x)) > value.nbytes:
        for link in _chain(value):
            realize([link])


def _is_orphan(node: Node) -> bool:
    """Whether it is computed, and no tensor has it for its value."""
    holder = node.holder() if node.holder else None
    return node.buffer is not None and (holder is None or holder._value is not node)


def _chain(value: Node) -> list[Node]:
    """The values that a running total has had, oldest first."""
    links = [value]
    while value.op in ELEMENTWISE and len(value.sources) == 2:
        earlier = min(value.sources, key=lambda source: source.serial)
        if earlier.buffer is not None or (earlier.op, earlier.holder is None) != (value.op, False):
            break
        links.append(value := earlier)
    return links[::-1]


def _paths(root: Cell) -> list[tuple[Step, ...]]:
    return [view._path for view in (root._views or {}).values() if view._root is root]


def _drop_unreachable_history(reference: weakref.ref[Cell]) -> None:
    """Of a tensor that the program has let go of, and reaches only through `detach`."""
    cell, unshared = reference(), object()
    if cell is None or not cell._views or not cell._value.requires_grad:
        return
    paths = _paths(cell)
    is_let_go = sys.getrefcount(cell) - len(paths) == sys.getrefcount(unshared)
    if is_let_go and cell._value.op is not Op.LEAF and all(Detach() in path for path in paths):
        cell._drop_history()
