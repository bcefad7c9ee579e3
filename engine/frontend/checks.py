"""Checks of values: at once where the values are at hand, and otherwise inside the kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from engine.base.dtypes import int64
from engine.base.errors import EngineError
from engine.base.requirements import Requirement, fault_error
from engine.frontend import faults
from engine.frontend.peeking import Array, Present, peek
from engine.frontend.tracing import guard, state
from engine.graph import primitives
from engine.graph.movement import expand
from engine.graph.node import Node, const, where

Fault = Callable[[Array], EngineError | None]
Check = tuple[Node, Fault]


def _is_settled(x: Node, fault: Fault) -> bool:
    """Raise the fault in `x`, if it is at hand. Returns whether no kernel need look for one."""
    values, tracer = peek(x, {}), state.tracer
    seen = peek(x, tracer.present) if values is None and tracer else values
    if seen is not None and (error := fault(seen)):
        if tracer and values is None:
            guard(object)  # never equal again: the trace holds for these values alone
        raise error
    if values is None and tracer:
        tracer.checks.append((x, fault))
    return values is not None


def repeat(checks: Sequence[Check], present: Present, outputs: Sequence[Node]) -> None:
    """Those of a recorded call, on the values that it is now given."""
    for x, fault in checks:
        if (values := peek(x, present)) is None:
            for output in outputs:
                faults.defer(output)
        elif error := fault(values):
            raise error


def checked(index: Node, size: int, wrap: bool = False) -> Node:
    """`index` as int64 in [0, size), counting from the end if `wrap` and negative."""

    def fault(values: Array) -> EngineError | None:
        wrong = [n for n in (int(values.max()), int(values.min())) if not -size * wrap <= n < size]
        return fault_error(wrong[0], size) if wrong else None

    check = primitives.checked(index, size, wrap)
    if not _is_settled(index, fault):
        faults.defer(check)
    return check


def demand(condition: Node, requirement: Requirement) -> list[Node]:
    """That the condition be true everywhere. Returns the checks, if any, that are left to run."""

    def fault(values: Array) -> EngineError | None:
        return None if values.all() else requirement.error()

    if not condition.numel or _is_settled(condition, fault):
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
