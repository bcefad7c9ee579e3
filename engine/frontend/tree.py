"""Flattening nested lists, tuples, dicts and dataclasses into their leaves, and back."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any

from engine.base.dtypes import DType
from engine.base.errors import JitError

MAX_DEPTH = 64
Structure = tuple[Any, ...] | None  # (type, keys, children); None stands for a leaf


def _parts(tree: Any) -> tuple[tuple[Any, ...] | None, list[Any]] | None:
    """A container's keys, unless it has only positions, and its children."""
    if isinstance(tree, list | tuple):
        return None, list(tree)
    if isinstance(tree, dict):
        return tuple(tree), list(tree.values())
    if not dataclasses.is_dataclass(tree) or isinstance(tree, type | DType):
        return None
    keys = tuple(getattr(tree, "__dict__", None) or (x.name for x in dataclasses.fields(tree)))
    return keys, [getattr(tree, key) for key in keys]


def flatten(tree: Any, leaves: list[Any], depth: int = 0) -> Structure:
    """Append the tree's leaves to `leaves` and return its hashable structure."""
    if depth > MAX_DEPTH:
        raise JitError(f"containers nest more than {MAX_DEPTH} deep; does one hold itself?")
    if (parts := _parts(tree)) is None:
        leaves.append(tree)
        return None
    return type(tree), parts[0], tuple(flatten(child, leaves, depth + 1) for child in parts[1])


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, parts = structure
    return _made(kind, keys, [unflatten(part, leaves) for part in parts])


def replaced(tree: Any, replace: Callable[[Any], Any], done: dict[int, Any]) -> Any:
    """With other leaves. A plain container is copied only if one of its own changes, and once."""
    if (parts := _parts(tree)) is None:
        return replace(tree)
    if id(tree) not in done:
        keys, old = parts
        new = [replaced(child, replace, done) for child in old]
        has_attributes = isinstance(tree, list | tuple | dict) and getattr(tree, "__dict__", None)
        is_same = not has_attributes and all(map(operator.is_, new, old))
        done[id(tree)] = made = tree if is_same else _made(type(tree), keys, new)
        if getattr(tree, "__dict__", None) is tree:  # its entries are its attributes
            made.__dict__ = made
    return done[id(tree)]


def _made(kind: Any, keys: tuple[Any, ...] | None, children: list[Any]) -> Any:
    if keys is None:
        return kind(*children) if hasattr(kind, "_fields") else kind(children)
    _fill(tree := kind.__new__(kind), keys, children)
    return tree


def classes(tree: Any) -> set[type]:
    """Of its containers."""
    return {type(part) for part in _walk(tree) if _parts(part)}


def _fill(tree: Any, keys: tuple[Any, ...] | None, children: list[Any]) -> None:
    if keys is None:
        tree[:] = children
        return
    assign: Any = operator.setitem if isinstance(tree, dict) else object.__setattr__
    (tree if isinstance(tree, dict) else getattr(tree, "__dict__", {})).clear()
    for key, child in zip(keys, children, strict=True):
        assign(tree, key, child)


def _walk(tree: Any) -> Iterator[Any]:
    yield tree
    for child in parts[1] if (parts := _parts(tree)) else ():
        yield from _walk(child)


@contextlib.contextmanager
def writing_back(copy: Any, original: Any, changed: list[str]) -> Iterator[None]:
    """Repeat in `original` what is done to the containers of `copy`, and list their types."""
    pairs = list(zip(_walk(copy), _walk(original), strict=True))
    real = {id(ours): theirs for ours, theirs in pairs}
    containers = [(ours, parts) for ours, _ in pairs if (parts := _parts(ours))]
    for ours, theirs in pairs:
        if isinstance(ours, collections.defaultdict):
            ours.default_factory = theirs.default_factory
    yield
    for ours, (old_keys, old) in containers:
        keys, children = _parts(ours) or (old_keys, old)
        if keys != old_keys or list(map(id, children)) != list(map(id, old)):
            changed.append(type(ours).__name__)
            _fill(real[id(ours)], keys, [real.get(id(child), child) for child in children])
