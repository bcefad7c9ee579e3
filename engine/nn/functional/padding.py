"""Padding with a constant, or with the tensor's own edges. All of it is movement."""

from __future__ import annotations

from collections.abc import Sequence

from engine.base.errors import ShapeError
from engine.frontend.history import distinct
from engine.frontend.ops.operands import keeps_channels_last, require_in_range, unwrap, wrap
from engine.frontend.tensor import Tensor
from engine.graph import movement
from engine.graph.movement import concatenate, expand, replaced, take
from engine.graph.node import Node
from engine.nn.functional.operands import one_of


def _reflected(x: Node, dim: int, before: int, after: int) -> tuple[Node, Node]:
    return take(x, dim, before, before, -1), take(x, dim, x.shape[dim] - 2, after, -1)


def _replicated(x: Node, dim: int, before: int, after: int) -> tuple[Node, Node]:
    first, last = take(x, dim, 0, 1), take(x, dim, x.shape[dim] - 1, 1)
    return expand(first, replaced(x.shape, dim, before)), expand(
        last, replaced(x.shape, dim, after)
    )


def _wrapped(x: Node, dim: int, before: int, after: int) -> tuple[Node, Node]:
    return take(x, dim, x.shape[dim] - before, before), take(x, dim, 0, after)


# For each mode: what goes before and after a dimension, and the least size that an amount needs.
_BORDERS = {
    "reflect": (_reflected, lambda amount: amount + 1),
    "replicate": (_replicated, lambda amount: 1),
    "circular": (_wrapped, lambda amount: amount),
}


def _bordered(x: Node, dim: int, before: int, after: int, mode: str) -> Node:
    borders, least_size = _BORDERS[mode]
    inner = movement.pad(x, dim, min(before, 0), min(after, 0))
    source = inner if mode == "circular" else x  # only a circle closes after the cut
    if source.shape[dim] < (needed := least_size(max(before, after))):
        raise ShapeError(
            f"{mode} padding by ({before}, {after}) needs a size of {needed} or more, "
            f"but dimension {dim} has {source.shape[dim]}; pad less"
        )
    front, back = borders(source, dim, max(before, 0), max(after, 0))
    return concatenate([part for part in (front, inner, back) if part.shape[dim]] or [inner], dim)


@keeps_channels_last
def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """`pad` holds (before, after) for the last dimension, then the one before it. Negatives cut."""
    x = unwrap(input)
    one_of(mode, ("constant", *_BORDERS), "mode")
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ShapeError(
            f"pad expects two amounts for each of up to {x.ndim} dimensions, but got {list(pad)}"
        )
    if mode != "constant" and value:
        raise ShapeError(f"{mode} padding takes no value, but got {value}; use mode='constant'")
    require_in_range(value or 0, x.dtype)
    for position, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        dim = x.ndim - 1 - position
        if mode == "constant":
            x = movement.pad(x, dim, before, after, 0 if value is None else value)
        else:
            x = _bordered(x, dim, before, after, mode)
    return wrap(distinct(x))
