"""Checking the arguments of the functional operations, and shaping their nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from engine.base.dtypes import widened
from engine.base.errors import ShapeError
from engine.base.opcodes import Op
from engine.frontend.ops.operands import require_floating, unwrap, wrap_like
from engine.frontend.tensor import Tensor
from engine.graph.movement import expand, replaced, reshape
from engine.graph.node import Node, Shape
from engine.graph.primitives import call, gather, reduce

Sizes = int | Sequence[int]  # one number for all spatial dimensions, or one for each


def floating(tensor: Tensor, name: str) -> Node:
    require_floating(name, unwrap(tensor).dtype)
    return tensor._node


def result(input: Tensor, node: Node, inplace: bool) -> Tensor:
    if not inplace:
        return wrap_like(node, input)
    input._write(node)
    return input


def named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    return function


def one_of(value: Any, choices: Iterable[Any], name: str) -> None:
    if value not in choices:
        raise ShapeError(f"{name} is {value!r}; use one of {', '.join(map(repr, choices))}")


def per_dimension(sizes: Sizes, rank: int, name: str, least: int = 1) -> Shape:
    """One whole number, `least` or more, for each of `rank` spatial dimensions."""
    values: tuple[Any, ...] = tuple(sizes) if isinstance(sizes, Iterable) else (sizes,)
    values = values * rank if len(values) == 1 else values
    if len(values) != rank or any(not hasattr(v, "__index__") or v < least for v in values):
        raise ShapeError(
            f"{name} is {sizes!r}; give one whole number, {least} or more, "
            f"or one for each of the {rank} spatial dimensions"
        )
    return tuple(map(int, values))


def check_spatial(x: Node, rank: int, name: str) -> None:
    if x.ndim not in (rank + 1, rank + 2):
        raise ShapeError(
            f"{name} expects [batch, channels] or [channels] and then {rank} spatial dimensions, "
            f"but got shape {list(x.shape)}"
        )


def wide(x: Node) -> Node:
    return x.cast(widened(x.dtype))


def placed(x: Node, dim: int, ndim: int) -> Node:
    """`x` with `ndim` dimensions, among which its own start at `dim`."""
    return reshape(x, (1,) * dim + x.shape + (1,) * (ndim - dim - x.ndim))


def spread(x: Node, dim: int, shape: Shape) -> Node:
    """`x` broadcast to `shape`, with its own dimensions starting at `dim`."""
    return expand(placed(x, dim, len(shape)), shape)


def sum_to(x: Node, shape: Shape) -> Node:
    """The transpose of a broadcast from `shape`, which has as many dimensions as `x`."""
    return reduce(x, Op.ADD, [dim for dim, size in enumerate(shape) if size == 1])


def total(x: Node) -> Node:
    return reshape(reduce(x, Op.ADD, range(x.ndim)), ())


def select(x: Node, dim: int, index: Node) -> Node:
    """x[:, ..., index] for indices in range: the dimensions of `index` take the place of `dim`."""
    shape = replaced(x.shape, dim, *index.shape)
    return gather(x, [*range(dim), spread(index, dim, shape), *range(dim + index.ndim, len(shape))])


def with_gradient(
    name: str, inputs: Sequence[Node], output: Node, backward: Callable[[Node], Sequence[Node]]
) -> Node:
    """`output`, whose gradient `backward` turns into those of the inputs.

    Higher orders are right as long as `backward` uses no detached node that depends on an input.
    """
    if not output.requires_grad:
        return output

    def first(gradients: list[Node | None]) -> Sequence[Node]:
        assert gradients[0] is not None  # a lone output without a gradient is never visited
        return backward(gradients[0])

    return call(name, inputs, [output], first)[0]
