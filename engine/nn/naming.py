"""Naming the module at work, so that profiles can say where each kernel came from."""

from __future__ import annotations

import threading
import weakref
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.graph.node import current_origin

if TYPE_CHECKING:
    from engine.nn.module import Module
    from engine.nn.watch import Watch

_VERSION = attrgetter("version")


class _Tree(NamedTuple):
    """The modules under one, by their watches, as they were at these versions."""

    paths: dict[int, str]
    children: list[Watch]  # which keeps their ids theirs
    versions: list[int]


class _Naming(threading.local):
    def __init__(self) -> None:
        self.paths: dict[int, str] = {}  # under the outermost module that is running
        self.trees: weakref.WeakKeyDictionary[Watch, _Tree] = weakref.WeakKeyDictionary()


_own = _Naming()


def run(module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Its `forward`, named by its path, as in a state dict, after the outermost module's class."""
    outer, origin, key = _own.paths, current_origin.name, id(module._watch)
    paths = _own.paths = outer if key in outer else _paths(module)
    current_origin.name = paths[key]
    try:
        return module.forward(*args, **kwargs)
    finally:
        _own.paths, current_origin.name = outer, origin


def _paths(root: Module) -> dict[int, str]:
    tree = _own.trees.get(own := root._watch)
    if not tree or tree.versions != [own.version, *map(_VERSION, tree.children)]:
        found = {x._watch: path for path, x in root.named_modules(prefix=type(root).__name__)}
        children = [watch for watch in found if watch is not own]
        paths = {id(watch): path for watch, path in found.items()}
        tree = _own.trees[own] = _Tree(paths, children, list(map(_VERSION, (own, *children))))
    return tree.paths
