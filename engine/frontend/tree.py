"""Flattening nested lists, tuples, dicts and dataclasses into their leaves, and back."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from engine.base.errors import JitError

MAX_DEPTH = 64
Structure = tuple[Any, ...] | None  # (type, keys, children); None stands for a leaf


def flatten(tree: Any, leaves: list[Any], depth: int = 0) -> Structure:
    """Append the tree's leaves to `leaves` and return its hashable structure."""
    if depth > MAX_DEPTH:
        raise JitError(f"containers nest more than {MAX_DEPTH} deep; does one hold itself?")
    keys: tuple[Any, ...] | None
    if isinstance(tree, list | tuple):
        keys, children = None, list(tree)
    elif isinstance(tree, dict):
        keys, children = tuple(tree), list(tree.values())
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        keys = tuple(field.name for field in dataclasses.fields(tree))
        children = [getattr(tree, key) for key in keys]
    else:
        leaves.append(tree)
        return None
    return type(tree), keys, tuple(flatten(child, leaves, depth + 1) for child in children)


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, parts = structure
    children = [unflatten(part, leaves) for part in parts]
    if keys is None:
        return kind(*children) if hasattr(kind, "_fields") else kind(children)
    assign: Callable[..., None] = kind.__setitem__ if issubclass(kind, dict) else object.__setattr__
    tree = kind.__new__(kind)
    for key, child in zip(keys, children, strict=True):
        assign(tree, key, child)
    return tree
