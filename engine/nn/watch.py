"""Counting a module's changes, so that `jit` knows when to trace again."""

from __future__ import annotations

import functools
from collections import OrderedDict
from typing import Any, Self

from engine.frontend import tracing


class Watch:
    """What a trace can depend on: a module's mode, and a count of all its other changes."""

    __slots__ = ("__weakref__", "guarded", "trace", "training", "version")

    def __init__(self) -> None:
        self.training, self.version = True, 0
        self.trace: object = None
        self.guarded: set[tuple[str, object]] = set()  # in that trace

    def guard(self, name: str) -> None:
        """Every replay runs every guard, so a trace gets each one only once."""
        if not (tracer := tracing.state.tracer):
            return
        if self.trace is not tracer.token:
            self.trace, self.guarded = tracer.token, set()
        if (key := (name, getattr(self, name))) not in self.guarded:
            self.guarded.add(key)
            tracing.guard(functools.partial(getattr, self, name))


class RemovableHandle:
    """Takes a hook off its module, on `remove` or at the end of a `with` block."""

    def __init__(self, hooks: OrderedDict[RemovableHandle, Any], watch: Watch) -> None:
        self._hooks, self._watch = hooks, watch

    def remove(self) -> None:
        if self._hooks.pop(self, None):
            self._watch.version += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def same(old: object, new: object) -> bool:
    """Whether to set an attribute from one to the other changes nothing."""
    if old is new or type(old) is not type(new):
        return old is new
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(same, old, new))
    return isinstance(old, int | float | str) and repr(old) == repr(new)
