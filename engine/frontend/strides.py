"""The strides that PyTorch gives results. They decide what `contiguous` and `reshape` alias.

The compiler chooses the real layouts. None stands for row-major.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from engine.base.errors import ShapeError
from engine.frontend.attributes import memory_format
from engine.frontend.views import dense_strides
from engine.graph.node import Node, Shape

_RANKS = {memory_format.channels_last: 4, memory_format.channels_last_3d: 5}


def _dense(shape: Shape, order: Sequence[int]) -> Shape | None:
    """With the dimensions in this order, innermost first."""
    strides = tuple(math.prod(shape[d] for d in order[: order.index(n)]) for n in range(len(shape)))
    return None if are_alike(shape, strides, None) else strides


def are_alike(shape: Shape, first: Shape | None, second: Shape | None) -> bool:
    triples = zip(shape, first or dense_strides(shape), second or dense_strides(shape), strict=True)
    return 0 in shape or all(size == 1 or a == b for size, a, b in triples)


def of_format(shape: Shape, format: memory_format | None) -> Shape | None:
    if format not in _RANKS:
        return None
    if len(shape) != _RANKS[format]:
        raise ShapeError(f"{format.name} needs {_RANKS[format]} dimensions, but got {list(shape)}")
    return channels_last(shape)


def fits(shape: Shape, strides: Shape | None, format: memory_format | None) -> bool:
    if format in _RANKS and len(shape) != _RANKS[format]:
        return False
    return are_alike(shape, strides, of_format(shape, format))


def channels_last(shape: Shape) -> Shape | None:
    return _dense(shape, [1, *range(len(shape) - 1, 1, -1), 0])


def is_channels_last(shape: Shape, strides: Shape | None) -> bool:
    """Whether a batch of images or volumes has its dimensions in that order, gaps or not."""
    if strides is None or len(shape) not in _RANKS.values():
        return False
    spanned = strides[1]  # as in PyTorch, dimensions of size 1 must be in order too
    for dim in (1, *range(len(shape) - 1, 1, -1), 0):
        if not (shape[dim] and 0 < spanned <= strides[dim]) or (not dim and spanned == strides[1]):
            return False
        spanned = strides[dim] * shape[dim]
    return True


@functools.lru_cache(maxsize=4096)
def elementwise(shape: Shape, *operands: tuple[Shape, Shape]) -> Shape | None:
    """Of a result whose operands have these shapes and strides. The first to tell decides."""
    broadcast = [
        (0,) * (len(shape) - len(sizes))
        + tuple(0 if size == 1 else abs(stride) for size, stride in zip(sizes, own, strict=True))
        for sizes, own in operands
        if len(sizes) <= len(shape)
    ]

    def outside(a: int, b: int) -> int:
        """Positive if dimension `a` belongs outside `b`, negative if inside, 0 if unknown."""
        for own in broadcast:
            if own[a] and own[b] and (own[a] != own[b] or shape[a] > shape[b]):
                return own[a] - own[b] or 1
        return 0

    order = list(reversed(range(len(shape))))
    for last in range(1, len(order)):  # an insertion sort, which passes over the unknown
        moving = last
        for place in reversed(range(last)):
            if (verdict := outside(order[place], order[moving])) < 0:
                break
            if verdict:
                order[place], order[moving], moving = order[moving], order[place], place
    return _dense(shape, order)


def gathered(shape: Shape, indices: Sequence[Node | int], source: Shape) -> Shape | None:
    """Of `gather`'s result: the dimensions that no index replaces keep their order."""
    kept = {at: stride for at, stride in zip(indices, source, strict=True) if isinstance(at, int)}
    return elementwise(shape, (shape, tuple(kept.get(dim, 0) for dim in range(len(shape)))))
