"""What a function under `jit` can tell its tracer: run-time scalars and guarded values."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from engine.base.dtypes import DType, Scalar
from engine.base.errors import JitError
from engine.base.opcodes import Op
from engine.graph.node import Node

if TYPE_CHECKING:
    from engine.frontend.tracer import Tracer

T = TypeVar("T")


class _State(threading.local):
    tracer: Tracer | None = None


state = _State()


def is_tracing() -> bool:
    """Whether `jit` is recording, so that Python's side effects here will not be repeated."""
    return state.tracer is not None


def guard(read: Callable[[], T]) -> T:
    """Return `read()`. A jitted function is traced again when that value changes."""
    if not (tracer := state.tracer):
        return read()
    tracer.guards.append((read, value := tracer.unobserved(read)))
    return value


def steady(read: Callable[[], T]) -> Callable[[], T]:
    """`read`, for a run-time scalar. Replays read it first, so the trace must not change it."""
    if (tracer := state.tracer) and tracer.draws:
        tracer.steady.append((read, tracer.unobserved(read)))
    return read


def scalar_node(read: Callable[[], Scalar], dtype: DType, device: str) -> Node:
    """A node that holds `read()` and is no part of any kernel. Each replay calls `read` once."""
    if not (tracer := state.tracer):
        return Node(Op.SCALAR, (), Slot(read()), (), dtype, device)
    node = Node(Op.SCALAR, (), Slot(tracer.draws and tracer.unobserved(read)), (), dtype, device)
    tracer.scalars.append((read, node))
    return node


class Slot:
    def __init__(self, value: Scalar) -> None:
        self.value = value


def forbid(action: str, remedy: str) -> None:
    """Refuse, inside `jit`, what a replay would not repeat."""
    if tracer := state.tracer:
        tracer.refusal = f"{action} cannot be replayed inside a jitted function; {remedy}"
        raise JitError(tracer.refusal)
