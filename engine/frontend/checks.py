"""Checks of values: at once where the values are at hand, and otherwise inside the kernels."""

from __future__ import annotations

from collections.abc import Sequence

from engine.base.dtypes import int64
from engine.base.requirements import Requirement, fault_error
from engine.frontend import faults
from engine.frontend.peeking import peek
from engine.graph import primitives
from engine.graph.movement import expand
from engine.graph.node import Node, const, where


def checked(index: Node, size: int, wrap: bool = False) -> Node:
    """`index` as int64 in [0, size), counting from the end if `wrap` and negative."""
    check = primitives.checked(index, size, wrap)
    if (values := peek(index)) is None:
        faults.defer(check)
        return check
    for extreme in (int(values.max()), int(values.min())):
        if not -size * wrap <= extreme < size:
            raise fault_error(extreme, size)
    return check


def demand(condition: Node, requirement: Requirement) -> list[Node]:
    """That the condition be true everywhere. Returns the checks, if any, that are left to run."""
    if not condition.numel:
        return []
    if (values := peek(condition)) is not None:
        if not values.all():
            raise requirement.error()
        return []
    code = const(requirement.code, (), int64, condition.device)
    faults.defer(check := primitives.checked(where(faults.anywhere(~condition), code, 0), 1))
    return [check]


def after(x: Node, checks: Sequence[Node]) -> Node:
    """`x`, which can be computed only if the checks pass."""
    for check in checks:  # the compiler drops a choice between equals, but never a check
        x = where(expand(primitives.transfer(check, x.device).eq(0), x.shape), x, x.detach())
    return x


def required(x: Node, condition: Node, requirement: Requirement) -> Node:
    return after(x, demand(condition, requirement))


def within(x: Node, low: float, high: float, requirement: Requirement) -> Node:
    """`x`, which must lie from `low` to `high`. NaN does not."""
    return required(x, (x >= low) & (x <= high), requirement)
