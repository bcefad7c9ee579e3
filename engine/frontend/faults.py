"""Keeping state clean of a check that fails in a kernel, later than PyTorch would have raised.

This is for the host, where to look at the fault record after each plan costs no wait. A plan that
fails there gives no results, so what depends on the failure stays uncomputed and can never be read.
A jitted function overwrites its state in place, so there each write asks whether all went well.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence

from engine.base.dtypes import int32
from engine.base.errors import OutOfRangeError, ShapeError
from engine.base.opcodes import Op, neutral
from engine.frontend.tracing import state
from engine.graph.flat import storage_of, uncomputed
from engine.graph.movement import expand, reshape
from engine.graph.node import Node, where
from engine.graph.primitives import gather, join_indices, reduce
from engine.targets import registry

ERRORS = (OutOfRangeError, ShapeError)  # what a check raises


class _Checks(threading.local):
    def __init__(self) -> None:
        self.open: weakref.WeakSet[Node] = weakref.WeakSet()  # left to a kernel that has not run
        self.failed: weakref.WeakSet[Node] = weakref.WeakSet()
        # What each write replaced, of those since a check was opened.
        self.replaced: weakref.WeakKeyDictionary[Node, Node] = weakref.WeakKeyDictionary()


_own = _Checks()
# For each trace under way, by device: whether any check so far fails.
_traced: weakref.WeakKeyDictionary[object, dict[str, Node]] = weakref.WeakKeyDictionary()


def defer(check: Node) -> None:
    if not (check.numel and registry.holder(device := check.device).is_host):
        return
    if state.tracer:
        flags, fails = _traced.setdefault(state.tracer, {}), _fails(check)
        flags[device] = flags[device] | fails if device in flags else fails
    else:
        _own.open.add(check)


def open_checks(nodes: Sequence[Node]) -> list[Node]:
    """Those that the nodes depend on, oldest first."""
    if not _own.open:
        return []
    known = set(_own.open)
    return [node for node in uncomputed(nodes, across_devices=True) if node in known]


def note_write(old: Node, new: Node) -> None:
    if _own.open and new.buffer is None and new is not old:
        _own.replaced[new] = old


def forget_writes() -> None:
    _own.replaced.clear()


def raise_at_once(device: str, computed: Iterable[Node] = ()) -> None:
    """Called after a plan. If it returns, the checks among `computed` have passed."""
    if (holder := registry.holder(device)).is_host:
        holder.raise_faults()
        if _own.open:
            _own.open -= set(_own.open).intersection(computed)


def is_spoiled(node: Node) -> bool:
    """Whether it depends on a check whose error has been raised."""
    return bool(_own.failed) and any(x in _own.failed for x in uncomputed([node], True))


def recover(wanted: Sequence[Node], compute: Callable[[list[Node]], None]) -> None:
    """Find which checks failed, and undo each tensor's last write if it alone is spoiled.

    A tensor with more writes since the failure stays spoiled: they may be a sound batch's.
    """
    for check in open_checks(wanted):
        try:
            compute([check])
        except ERRORS:
            _own.open.discard(check)
            _own.failed.add(check)
    for new, old in list(_own.replaced.items()):
        cell = new.holder() if new.holder else None
        if cell is not None and cell._value is new and is_spoiled(new) and not is_spoiled(old):
            cell._bind(old)


def anywhere(mask: Node) -> Node:
    return reshape(reduce(mask.cast(int32), Op.MAX, range(mask.ndim)), ()).ne(0)


def guarded(old: Node, new: Node) -> Node:
    """What a jitted function's write leaves: the old value, if an earlier check has failed."""
    failed = _traced.get(state.tracer, {}).get(new.device)
    if failed is None or (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
        return new
    return _unless(failed, new, old)


def _fails(check: Node) -> Node:
    """It reads the check itself too, so that no write is dropped without the error."""
    (index,), (size, wrap) = check.sources, check.arg
    return anywhere((index < -size * wrap) | (index >= size) | (check < 0))


def _unless(failed: Node, new: Node, old: Node) -> Node:
    """A scatter stays one, so that it still writes only a few elements, in place."""
    stored = storage_of(new)
    if stored is storage_of(old):
        return new
    if stored.op is not Op.SCATTER or new.requires_grad:
        return where(expand(failed, new.shape), old, new)
    (base, values, *indices), (axes, combine) = stored.sources, stored.arg
    if combine is Op.ANY:  # a paged cache, whose slots count only once their step has succeeded
        return new
    base = _unless(failed, base, reshape(old, base.shape))
    # The old elements are copied first, as a scatter that reads its base cannot work in place.
    places = join_indices(axes, indices)
    idle = neutral(combine, base.dtype) if combine else gather(base, places).copy()
    values = where(expand(failed, values.shape), idle, values)
    return reshape(stored.over([base, values, *indices]), new.shape)
