"""PyTorch's functions over nested containers. They are private there, but widely used."""

from collections.abc import Callable, Iterable
from typing import Any

from engine.frontend import tree


def tree_flatten(nested: Any) -> tuple[list[Any], tree.Structure]:
    leaves: list[Any] = []
    return leaves, tree.flatten(nested, leaves)


def tree_leaves(nested: Any) -> list[Any]:
    return tree_flatten(nested)[0]


def tree_unflatten(leaves: Iterable[Any], structure: tree.Structure) -> Any:
    return tree.unflatten(structure, iter(leaves))


def tree_map(function: Callable[..., Any], nested: Any, *others: Any) -> Any:
    leaves, structure = tree_flatten(nested)
    rows = zip(leaves, *map(tree_leaves, others), strict=True)
    return tree_unflatten([function(*row) for row in rows], structure)
