"""Users' functions that see, and may replace, a tensor's gradient during a backward pass.

A leaf keeps its own, as it gets a new node with each write. Any other tensor's are on its node.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

from engine.base.errors import GradientError
from engine.base.opcodes import Op
from engine.frontend.cell import Cell
from engine.frontend.history import distinct
from engine.graph.gradients import history
from engine.graph.node import Node

Hook = Callable[[Any], Any]
_keys = itertools.count()
_alive: weakref.WeakSet[Hooks] = weakref.WeakSet()


class Handle:
    """Takes a hook off its tensor, on `remove` or at the end of a `with` block."""

    def __init__(self, table: dict[int, Hook], hook: Hook) -> None:
        self._table, self.id = table, next(_keys)
        table[self.id] = hook

    def remove(self) -> None:
        self._table.pop(self.id, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class Hooks:
    """One tensor's hooks, as a function from its gradient to the one that they leave."""

    def __init__(self) -> None:
        self.of_gradient: dict[int, Hook] = {}
        self.after_accumulating: dict[int, Hook] = {}
        _alive.add(self)

    def __bool__(self) -> bool:
        return bool(self.of_gradient or self.after_accumulating)

    def __call__(self, gradient: Node) -> Node:
        for hook in tuple(self.of_gradient.values()):
            returned = hook(given := Cell._tensor_type._of(distinct(gradient)))
            gradient = replacement(gradient, given if returned is None else returned)
        return gradient


def replacement(gradient: Node, returned: object) -> Node:
    """What a hook returned, which must be like the gradient that it was given."""
    if not isinstance(returned, Cell):
        raise TypeError(f"a hook must return a tensor or None, not {type(returned).__name__}")
    old, new = (f"{x.dtype} {list(x.shape)} on {x.device}" for x in (gradient, returned._node))
    if new != old:
        raise GradientError(f"a hook returned {new} for a gradient of {old}; return one like it")
    return returned._node


def _of(tensor: Cell) -> Hooks:
    if not (node := tensor._node).requires_grad:
        raise GradientError("this tensor does not require grad, so a hook on it would never run")
    holder, slot = (tensor, "_hooks") if node.op is Op.LEAF else (node, "hook")
    if getattr(holder, slot) is None:
        setattr(holder, slot, Hooks())
    hooks: Hooks = getattr(holder, slot)
    return hooks


def register_hook(tensor: Cell, hook: Hook) -> Handle:
    """`hook(gradient)` runs in each backward pass, and may return another gradient."""
    return Handle(_of(tensor).of_gradient, hook)


def register_post_accumulate_grad_hook(tensor: Cell, hook: Hook) -> Handle:
    """`hook(tensor)` runs whenever a backward pass has added to this leaf's `.grad`."""
    if tensor._root is not None or tensor._node.op is not Op.LEAF:
        raise GradientError("only a leaf that requires grad accumulates one; use register_hook")
    return Handle(_of(tensor).after_accumulating, hook)


def of_leaf(node: Node) -> Hooks | None:
    return cell._hooks if node.op is Op.LEAF and (cell := node.arg()) is not None else None


def any_behind(roots: Sequence[Node]) -> bool:
    return any(_alive) and any(node.hook or of_leaf(node) for node in history(roots))


def fingerprint(leaf: Node) -> tuple[int, ...]:
    """It changes when the leaf gains or loses a hook, and `jit` then traces again."""
    return (*own.of_gradient, *own.after_accumulating) if (own := of_leaf(leaf)) else ()
