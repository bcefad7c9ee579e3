"""Constructors of reductions, scans, sorting, indexed reads and writes, calls and transfers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from engine.base.dtypes import int64, widened
from engine.base.errors import OutOfRangeError, ShapeError
from engine.base.opcodes import Op
from engine.base.placement import META, is_group, no_values, replicated
from engine.graph.arguments import Bounds, Reduction, Scanning, Scattering, Sorting
from engine.graph.movement import replaced
from engine.graph.node import Node, apply, const, iota, same_device, where
from engine.graph.placing import within_reach

# For each dimension of an indexed tensor: its index values, or the dimension of the selection that
# runs along it unchanged.
Indices = Sequence[Node | int]
Backward = Callable[[list[Node | None]], Sequence[Node | None]]


@dataclass(frozen=True)
class Call:
    """A named subgraph, with the function from its outputs' gradients to its inputs'."""

    name: str
    outputs: int
    backward: Backward


def reduce(x: Node, combine: Op, dims: Iterable[int]) -> Node:
    """Combine with ADD, MUL, MAX or MIN over `dims`, which stay with size 1.

    16-bit floats accumulate in float32. An empty reduction gives the neutral value.
    """
    axes = tuple(sorted({dim for dim in dims if x.shape[dim] != 1}))
    if not axes:
        return x
    shape = [1 if dim in axes else size for dim, size in enumerate(x.shape)]
    wide = x.cast(widened(x.dtype))
    return wide.derive(Op.REDUCE, Reduction(combine, axes), shape).cast(x.dtype)


def scan(x: Node, combine: Op, dim: int) -> Node:
    """The inclusive running ADD, MUL, MAX or MIN. Only ADD has a gradient."""
    if x.shape[dim] <= 1:
        return x
    return x.cast(widened(x.dtype)).derive(Op.SCAN, Scanning(combine, dim), x.shape).cast(x.dtype)


def argsort(x: Node, dim: int, descending: bool = False) -> Node:
    """A stable order, as int64, in which NaN is the largest value."""
    return Node(Op.ARGSORT, (x,), Sorting(dim, descending), x.shape, int64, x.device)


def checked(index: Node, size: int, wrap: bool = False) -> Node:
    """`index` as int64 in [0, size), counting from the end if `wrap` and negative.

    A value out of range becomes 0, and raises an error when a result is next read.
    Check before broadcasting: the result is kept in memory.
    """
    if size == 0 and index.numel:
        raise OutOfRangeError("an index is out of range for a dimension of size 0")
    return index.cast(int64).derive(Op.CHECK, Bounds(size, wrap), index.shape)


def _split(indices: Indices) -> tuple[tuple[int | None, ...], list[Node]]:
    axes = tuple(None if isinstance(index, Node) else index for index in indices)
    return axes, [index for index in indices if isinstance(index, Node)]


def join_indices(axes: Sequence[int | None], nodes: Sequence[Node]) -> list[Node | int]:
    """The `indices` argument with which a gather or scatter was made."""
    remaining = iter(nodes)
    return [next(remaining) if axis is None else axis for axis in axes]


def gather(x: Node, indices: Indices) -> Node:
    """result[i] = x[indices[0][i], indices[1][i], ...].

    There is at least one index node. They are int64, all of the result's shape, and in range
    (see `checked`).
    """
    axes, nodes = _split(indices)
    same_device(x, *nodes)
    if len(axes) != x.ndim or any(node.shape != nodes[0].shape for node in nodes):
        raise ShapeError(f"the indices {indices} do not fit {x}")
    return x.derive(Op.GATHER, axes, nodes[0].shape, *nodes)


def moving_slice(source: Node, start: Node, dim: int, step: int) -> Node:
    """A slice whose start is known only at run time. `start` has the slice's shape."""
    size = source.shape[dim]
    if not size:
        return const(0, start.shape, source.dtype, source.device)
    index = start + iota(start.shape, dim, source.device) * step
    indices: list[Node | int] = list(replaced(range(source.ndim), dim, 0))
    indices[dim] = apply(Op.MAX, index, 0)
    return where((index >= 0) & (index < size), gather(source, indices), 0)


def scatter(base: Node, indices: Indices, values: Node, combine: Op | None = None) -> Node:
    """`base` with `values` written where `gather` would read, or combined with what is there.

    Colliding writes happen in row-major order, but with ANY. Writing and ADD have gradients.
    """
    axes, nodes = _split(indices)
    same_device(base, values, *nodes)
    if len(axes) != base.ndim or any(node.shape != values.shape for node in nodes):
        raise ShapeError(f"the indices {indices} do not fit {base} and {values}")
    if values.dtype is not base.dtype:
        raise ShapeError(f"cannot write {values.dtype} into {base.dtype}; cast the values")
    wide = base.dtype if combine in (None, Op.ANY) else widened(base.dtype)
    result = base.cast(wide).derive(
        Op.SCATTER, Scattering(axes, combine), base.shape, values.cast(wide), *nodes
    )
    return result.cast(base.dtype)


def call(
    name: str, inputs: Sequence[Node], outputs: Sequence[Node], backward: Backward
) -> list[Node]:
    """`outputs`, with `backward` in place of their own gradient.

    `backward` gets a gradient or None for each output and returns one for each input. Where it
    builds on the inputs or on the returned nodes, higher orders work too.
    """
    tracked = next((node for node in inputs if node.requires_grad), outputs[0])
    about = Call(name, len(outputs), backward)
    bundle = Node(Op.BUNDLE, tuple(inputs), about, (), tracked.dtype, tracked.device)
    return [
        output.detach().derive(Op.CALL, position, output.shape, bundle)
        for position, output in enumerate(outputs)
    ]


def transfer(x: Node, device: str) -> Node:
    if device == x.device:
        return x
    if x.device == META:
        raise no_values()
    if device == META:
        return const(0, x.shape, x.dtype, META)
    if x.op is Op.CONST:
        return const(x.arg, x.shape, x.dtype, device)
    if x.op is Op.SCALAR:
        return Node(Op.SCALAR, (), x.arg, x.shape, x.dtype, device)
    placement = replicated(device) if is_group(device) else None
    return Node(Op.TRANSFER, (within_reach(x),), placement, x.shape, x.dtype, device)
