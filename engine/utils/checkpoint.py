"""Activation checkpointing: compute a function again in the backward pass, to save its memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from engine.frontend import tree
from engine.frontend.tensor import Tensor
from engine.graph.recompute import recomputed, watermark

R = TypeVar("R")
__all__ = ["checkpoint"]


def checkpoint(
    function: Callable[..., R],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> R:
    """`function(*args, **kwargs)`, with the same values and gradients, keeping only its inputs.

    The function runs once in Python. Its random numbers repeat and its writes do not.
    `use_reentrant` and `preserve_rng_state` are accepted for PyTorch's sake, and change nothing.
    """
    start = watermark()
    leaves: list[Any] = []
    structure = tree.flatten(function(*args, **kwargs), leaves)
    places = [n for n, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]
    if places:
        for n, node in zip(
            places, recomputed([leaves[n]._node for n in places], start), strict=True
        ):
            leaves[n] = Tensor._of(node)
    result: R = tree.unflatten(structure, iter(leaves))
    return result
