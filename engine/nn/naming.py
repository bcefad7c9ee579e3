"""Naming the module at work, so that profiles can say where each kernel came from."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from engine.graph.node import label

if TYPE_CHECKING:
    from engine.nn.module import Module


class _Paths(threading.local):
    by_module: dict[int, str] | None = None  # under the outermost module that is running


_paths = _Paths()


@contextlib.contextmanager
def running(module: Module) -> Iterator[None]:
    """A module's name is its path, as in a state dict, after the outermost module's class."""
    outer = known = _paths.by_module
    if known is None or id(module) not in known:
        found = module.named_modules(prefix=type(module).__name__)
        known = {id(child): path for path, child in found}
    _paths.by_module = known
    try:
        with label(known[id(module)]):
            yield
    finally:
        _paths.by_module = outer
