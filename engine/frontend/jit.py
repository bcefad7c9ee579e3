"""`jit`: trace a function once for each kind of call, and replay it as one plan."""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from engine.frontend import modes, tracing, tree
from engine.frontend.cell import Cell
from engine.frontend.guards import Guards, static_key, watch_key
from engine.frontend.replay import Replay
from engine.frontend.tracer import Tracer

P = ParamSpec("P")
R = TypeVar("R")
MAX_TRACES = 64  # kept for one function; the one unused for longest goes first
_ESCAPES_BEFORE_WARNING = 3


class Jitted(Generic[P, R]):
    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._guards = Guards(function)
        self._traces: list[tuple[object, Replay, object]] = []  # latest use first
        self._escapes = 0

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method it keeps its traces in the instance, so that they end with it."""
        if instance is None:
            return self
        table, name = getattr(instance, "__dict__", {}), f"_traces_of_{id(self)}"
        if table.get(name) is None and hasattr(instance, "__dict__"):
            table[name] = _Unshared(self._function)
        return types.MethodType(table.get(name) or self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if tracing.state.tracer:
            return self._function(*args, **kwargs)
        leaves: list[Any] = []
        structure = tree.flatten((args, kwargs), leaves)
        tensors = list({id(leaf): leaf for leaf in leaves if isinstance(leaf, Cell)}.values())
        position = {id(tensor): n for n, tensor in enumerate(tensors)}
        pattern = [position[id(x)] if isinstance(x, Cell) else static_key(x) for x in leaves]
        variables = self._guards.values(x for x in leaves if not isinstance(x, Cell))
        strides = [tensor._strides for tensor in tensors]  # they decide what a reshape aliases
        key = structure, pattern, strides, modes.snapshot(), list(map(watch_key, variables))
        result: R
        for index, (known, replay, _) in enumerate(self._traces):
            if known == key and replay.fits(tensors):
                self._traces.insert(0, self._traces.pop(index))
                replay.refresh_scalars()
                result = replay(tensors)
                return result

        def call(stand_ins: list[Cell]) -> R:
            swapped = (stand_ins[position[id(x)]] if isinstance(x, Cell) else x for x in leaves)
            positional, named = tree.unflatten(structure, swapped)
            return self._function(*positional, **named)

        recording = Tracer().record(call, tensors)
        replay = Replay(recording)
        if recording.escaped:
            self._note_escape()
        else:
            self._escapes = 0
            self._traces = [(key, replay, variables), *self._traces[: MAX_TRACES - 1]]
        result = replay(tensors)
        return result

    def _note_escape(self) -> None:
        self._escapes += 1
        if self._escapes == _ESCAPES_BEFORE_WARNING:
            warnings.warn(
                f"{getattr(self, '__name__', 'a jitted function')} stores new tensors outside "
                "itself, so it is traced again on every call; return them, or write into an "
                "existing tensor with copy_",
                stacklevel=3,
            )


class _Unshared(Jitted[P, R]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the instance starts with no traces."""
        return type(None), ()


def jit(function: Callable[P, R]) -> Jitted[P, R]:
    """Give the same results as `function`, by replaying one compiled plan for each call.

    The function may run a whole training step. It is traced again when shapes, dtypes, Python
    arguments, modes or guarded values change. Its Python side effects happen only while tracing.
    """
    return Jitted(function)
