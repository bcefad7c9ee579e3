"""A nested state, such as a model's and an optimizer's with an epoch, as named tensors and JSON."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from engine.frontend.tensor import Tensor
from engine.frontend.tree import MAX_DEPTH

Convert = Callable[[Any], Any]  # describes or rebuilds a part of a value of another kind


def describe(
    value: Any,
    tensors: dict[str, Tensor],
    other: Callable[[Any, Convert], dict[str, Any] | None],
    path: tuple[object, ...] = (),
) -> Any:
    """JSON for the value. Its tensors go into `tensors`, named by their paths."""
    name = ".".join(map(str, path))
    if len(path) > MAX_DEPTH:
        raise TypeError(f"the state nests more than {MAX_DEPTH} deep; does a part hold itself?")
    if isinstance(value, Tensor):
        while name in tensors or not name:
            name += "_"
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, Mapping) and all(isinstance(key, str | int) for key in value):
        return {
            "dict": [[key, describe(x, tensors, other, (*path, key))] for key, x in value.items()]
        }
    if isinstance(value, list | tuple):
        parts = [describe(x, tensors, other, (*path, n)) for n, x in enumerate(value)]
        return {"tuple" if isinstance(value, tuple) else "list": parts}
    if isinstance(value, np.integer | np.floating | np.bool_):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if described := other(value, lambda part: describe(part, tensors, other, path)):
        return described
    if hasattr(value, "state_dict"):
        raise TypeError(f"{name or 'the state'} is a {type(value).__name__}; save its state_dict()")
    if isinstance(value, int | float | str):
        return value
    raise TypeError(
        f"{name or 'the state'} is a {type(value).__name__}; save tensors, numbers, strings and "
        "None, in lists, tuples and dicts with string or integer keys"
    )


def rebuild(
    description: Any, tensors: Mapping[str, Tensor], other: Callable[[str, Any, Convert], Any]
) -> Any:
    if not isinstance(description, dict):
        return description
    ((kind, content),) = description.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {key: rebuild(part, tensors, other) for key, part in content}
    if kind not in ("list", "tuple"):
        return other(kind, content, lambda part: rebuild(part, tensors, other))
    return {"list": list, "tuple": tuple}[kind](rebuild(part, tensors, other) for part in content)
