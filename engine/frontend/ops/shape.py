"""Views: tensors that show another's elements in a new arrangement, and write through to it."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from engine.base.dtypes import DType
from engine.base.errors import OutOfRangeError, ShapeError
from engine.base.expr import ceil_div
from engine.frontend.cell import Cell
from engine.frontend.ops.operands import (
    Dims,
    axes,
    axis,
    broadcast_shapes,
    integers,
    numpy_spellings,
    tensor_type,
    unwrap,
)
from engine.frontend.views import (
    Detach,
    Expand,
    Permute,
    Reshape,
    Slice,
    Step,
    Unfold,
    dense_strides,
)
from engine.graph.movement import replaced
from engine.graph.node import Node, Shape

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor


@dataclass(frozen=True)
class Regroup(Reshape):
    """A reshape that is an alias even where PyTorch's strides could not express it."""

    def strides(self, shape: Shape, strides: Shape) -> Shape:
        return super().strides(shape, strides) or dense_strides(self.shape)


@dataclass(frozen=True)
class Reinterpret(Step):
    dtype: DType

    def read(self, base: Node) -> Node:
        return base.bitcast(self.dtype)

    def write(self, base: Node, new: Node) -> Node:
        return new.bitcast(base.dtype)

    def of_array(self, array: NDArray[Any]) -> NDArray[Any]:
        return array.view(self.dtype.storage)


@dataclass(frozen=True)
class Diagonal(Step):
    """Of the last two dimensions. Flattened, it is a slice with a step of a row and a column."""

    offset: int

    def _steps(self, shape: Shape) -> tuple[Reshape, Slice]:
        *batch, rows, columns = shape
        length = max(min(rows + min(self.offset, 0), columns - max(self.offset, 0)), 0)
        start = max(self.offset, -self.offset * columns) if length else 0
        return Reshape((*batch, rows * columns)), Slice(len(batch), start, length, columns + 1)

    def read(self, base: Node) -> Node:
        flatten, pick = self._steps(base.shape)
        return pick.read(flatten.read(base))

    def write(self, base: Node, new: Node) -> Node:
        flatten, pick = self._steps(base.shape)
        return flatten.write(base, pick.write(flatten.read(base), new))

    def strides(self, shape: Shape, strides: Shape) -> Shape:
        return (*strides[:-2], strides[-2] + strides[-1])

    def of_array(self, array: NDArray[Any]) -> NDArray[Any]:
        diagonal = array.diagonal(self.offset, -2, -1)
        diagonal.flags.writeable = array.flags.writeable
        return diagonal


def viewed(input: Tensor, *steps: Step) -> Tensor:
    if not isinstance(input, Cell):
        unwrap(input)
    result = object.__new__(tensor_type())
    input._view_into(result, *steps)
    return result


def detach(input: Tensor) -> Tensor:
    return viewed(input, Detach())


def _inferred(sizes: Shape, count: int) -> Shape:
    """`sizes` with its -1, if any, replaced so that it holds `count` elements."""
    known = math.prod(size for size in sizes if size != -1)
    result = sizes
    if sizes.count(-1) == 1 and known:
        result = replaced(sizes, sizes.index(-1), count // known)
    if math.prod(result) != count or min(result, default=0) < 0:
        raise ShapeError(f"shape {list(sizes)} is invalid for {count} elements")
    return result


def reshape(input: Tensor, *sizes: Any, shape: Sequence[int] | None = None) -> Tensor:
    wanted = integers(sizes if shape is None else shape)
    return viewed(input, Reshape(_inferred(wanted, input.numel())))


def view(input: Tensor, *sizes: Any, dtype: DType | None = None) -> Tensor:
    """An alias with a new shape, or with its bits read as another dtype of the same width."""
    if len(sizes) == 1 and isinstance(sizes[0], DType):
        dtype = sizes[0]
    if dtype is not None:
        return viewed(input, Reinterpret(dtype))
    return viewed(input, Regroup(_inferred(integers(sizes), input.numel())))


def view_as(input: Tensor, other: Tensor) -> Tensor:
    return view(input, other._shape)


def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    return reshape(input, other._shape)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape = input._shape
    start, end = axis(start_dim, len(shape)), axis(end_dim, len(shape)) + 1
    if start >= end:
        raise ShapeError(f"start_dim {start_dim} must not come after end_dim {end_dim}")
    return viewed(input, Reshape((*shape[:start], math.prod(shape[start:end]), *shape[end:])))


def ravel(input: Tensor) -> Tensor:
    return flatten(input.contiguous())


def _dim_and_size(name: str, input: Tensor, dim: int) -> tuple[int, int]:
    if not input._shape:
        raise OutOfRangeError(f"{name} needs a tensor with a dimension, but got a 0-d one")
    dim = axis(dim, input.ndim)
    return dim, input._shape[dim]


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    dim, size = _dim_and_size("unflatten", input, dim)
    return viewed(input, Reshape(replaced(input._shape, dim, *_inferred(integers(sizes), size))))


@numpy_spellings
def squeeze(input: Tensor, *dims: Any, dim: Dims = None) -> Tensor:
    given = integers(dims if dim is None else [dim])
    chosen = axes(given, input.ndim) if given or not (dims or dim is not None) else ()
    kept = (size for d, size in enumerate(input._shape) if size != 1 or d not in chosen)
    return viewed(input, Reshape(tuple(kept)))


@numpy_spellings
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    shape, dim = input._shape, axis(dim, input.ndim + 1)
    return viewed(input, Reshape((*shape[:dim], 1, *shape[dim:])))


def permute(input: Tensor, *order: Any, dims: Sequence[int] | None = None) -> Tensor:
    given = integers(order if dims is None else dims)
    return viewed(input, Permute(tuple(axis(dim, input.ndim) for dim in given)))


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    first, second = axis(dim0, input.ndim), axis(dim1, input.ndim)
    swapped = {first: second, second: first}
    return viewed(input, Permute(tuple(swapped.get(dim, dim) for dim in range(input.ndim))))


def t(input: Tensor) -> Tensor:
    if input.ndim > 2:
        raise ShapeError(f"t() takes up to 2 dimensions, not {input.ndim}; use transpose or mT")
    return transpose(input, 0, -1)


def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    sources, destinations = axes(source, input.ndim), axes(destination, input.ndim)
    if len(sources) != len(destinations):
        raise ShapeError(f"source {source} and destination {destination} differ in length")
    order = [dim for dim in range(input.ndim) if dim not in sources]
    for place, dim in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, dim)
    return viewed(input, Permute(tuple(order)))


def expand(input: Tensor, *sizes: Any, size: Sequence[int] | None = None) -> Tensor:
    wanted = integers(sizes if size is None else size)
    added = len(wanted) - input.ndim
    shape = tuple(
        input._shape[dim - added] if length == -1 and dim >= added >= 0 else length
        for dim, length in enumerate(wanted)
    )
    return viewed(input, Expand(shape))


def expand_as(input: Tensor, other: Tensor) -> Tensor:
    return expand(input, other._shape)


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = broadcast_shapes(*(tensor._shape for tensor in tensors))
    return tuple(expand(tensor, shape) for tensor in tensors)


def atleast_1d(input: Tensor) -> Tensor:
    return input if input.ndim else unsqueeze(input, 0)


def atleast_2d(input: Tensor) -> Tensor:
    return input if input.ndim > 1 else unsqueeze(atleast_1d(input), 0)


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    dim, size = _dim_and_size("narrow", input, dim)
    start, length = operator.index(start), operator.index(length)
    first = start + size if start < 0 else start
    if first < 0 or length < 0 or first + length > size:
        raise OutOfRangeError(f"{length} elements from {start} do not fit in a size of {size}")
    return viewed(input, Slice(dim, first, length))


def position_in(index: int, dim: int, size: int) -> int:
    """An index counted from zero."""
    if not -size <= (index := operator.index(index)) < size:
        raise OutOfRangeError(f"index {index} is out of range for dimension {dim} of size {size}")
    return index % size


def select(input: Tensor, dim: int, index: int) -> Tensor:
    dim, size = _dim_and_size("select", input, dim)
    row = Slice(dim, position_in(index, dim, size), 1)
    return viewed(input, row, Reshape(replaced(input._shape, dim)))


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    dim, size = _dim_and_size("unbind", input, dim)
    return tuple(select(input, dim, index) for index in range(size))


def split(tensor: Tensor, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    dim, size = _dim_and_size("split", tensor, dim)
    if isinstance(split_size, Sequence):
        lengths = list(integers(split_size))
    elif size and split_size > 0:
        lengths = [min(split_size, size - start) for start in range(0, size, split_size)]
    else:
        lengths = [min(split_size, 0)]
    if sum(lengths) != size or min(lengths, default=0) < 0:
        raise ShapeError(f"cannot split a size of {size} into parts of {split_size}")
    starts = itertools.accumulate(lengths, initial=0)
    return tuple(narrow(tensor, dim, *part) for part in zip(starts, lengths, strict=False))


def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    dim, size = _dim_and_size("chunk", input, dim)
    if chunks < 1:
        raise ShapeError(f"chunks must be 1 or more, not {chunks}")
    return split(input, ceil_div(size, chunks) if size else [0] * chunks, dim)


def tensor_split(
    input: Tensor, indices_or_sections: int | Sequence[int] | Tensor, dim: int = 0
) -> tuple[Tensor, ...]:
    dim, size = _dim_and_size("tensor_split", input, dim)
    if isinstance(indices_or_sections, Cell):
        return tensor_split(input, indices_or_sections.tolist(), dim)
    if isinstance(indices_or_sections, Sequence):
        cuts = itertools.pairwise([0, *indices_or_sections, size])
        spans = [range(size)[start:end] for start, end in cuts]
        return tuple(narrow(input, dim, span.start, len(span)) for span in spans)
    if indices_or_sections < 1:
        raise ShapeError(f"the number of sections must be 1 or more, not {indices_or_sections}")
    length, longer = divmod(size, indices_or_sections)
    return split(input, [length + (part < longer) for part in range(indices_or_sections)], dim)


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    dim = axis(dimension, input.ndim)
    if not input.ndim:
        return select(unfold(unsqueeze(input, 0), 0, size, step), 0, 0)
    return movedim(viewed(input, Unfold(dim, size, step)), dim + 1, -1)


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return viewed(movedim(input, (dim1, dim2), (-2, -1)), Diagonal(offset))


def meshgrid(*tensors: Any, indexing: str = "ij") -> tuple[Tensor, ...]:
    vectors = list(tensors[0] if isinstance(tensors[0], list | tuple) else tensors)
    if indexing not in ("ij", "xy") or any(vector.ndim > 1 for vector in vectors):
        raise ShapeError('meshgrid takes vectors, and indexing="ij" or "xy"')
    dims = list(range(len(vectors)))
    if indexing == "xy" and len(dims) > 1:
        dims[:2] = 1, 0
    ones = (1,) * len(dims)
    lines = (reshape(v, replaced(ones, d, v.numel())) for v, d in zip(vectors, dims, strict=True))
    return broadcast_tensors(*lines)
