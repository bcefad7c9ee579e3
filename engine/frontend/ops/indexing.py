"""Square brackets, for reading and writing.

Integers, slices, None and ... make a view. So do 0-d tensors, which count as integers. Other
tensors, lists and masks then gather from that view, or scatter into it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from engine.base.dtypes import bool_, int64, uint8
from engine.base.errors import OutOfRangeError, ShapeError
from engine.base.opcodes import Op
from engine.frontend import arrays, strides
from engine.frontend.cell import Cell
from engine.frontend.checks import checked
from engine.frontend.ops import creation, selection, writes
from engine.frontend.ops.operands import Operand, broadcast_shapes, fitted, unwrap, wrap
from engine.frontend.ops.shape import broadcast_tensors, position_in, viewed
from engine.frontend.realize import to_storage, to_values
from engine.frontend.tracing import forbid
from engine.frontend.views import Reshape, Slice, Step
from engine.graph import primitives
from engine.graph.movement import concatenate, expand, replaced, reshape, take
from engine.graph.node import Node, Shape, apply, const, iota, where
from engine.graph.primitives import scan, transfer

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor

_MAX_KEY_LIST = 32


@dataclass(frozen=True)
class Pick(Step):
    """The view at one position along `dim`, which a checked 0-d index holds."""

    dim: int
    index: Node

    def _indices(self, base: Node) -> list[Node | int]:
        kept = list(range(base.ndim - 1))
        index = expand(self.index, replaced(base.shape, self.dim))
        return [*kept[: self.dim], index, *kept[self.dim :]]

    def read(self, base: Node) -> Node:
        return primitives.gather(base, self._indices(base))

    def write(self, base: Node, new: Node) -> Node:
        return primitives.scatter(base, self._indices(base), new)

    def strides(self, shape: Shape, strides: Shape) -> Shape:
        return replaced(strides, self.dim)

    def of_array(self, array: NDArray[Any]) -> NDArray[Any]:
        key: Any = (*[slice(None)] * self.dim, to_storage(self.index).item(), ...)
        part: NDArray[Any] = array[key]
        return part

    def with_index(self, convert: Callable[[Node], Any]) -> Step:
        return Pick(self.dim, convert(self.index))


def _true_positions(mask: Node) -> list[Node]:
    """For each dimension, the index of every true element, in row-major order."""
    forbid(
        "selecting by a mask, whose result's shape depends on its values,",
        "use where or masked_fill, which keep the shape",
    )
    size = mask.numel
    if not size:
        return [const(0, (0,), int64, mask.device)] * mask.ndim
    flat, own = reshape(mask, (size,)), iota((size,), 0, mask.device)
    seen = scan(flat.cast(int64), Op.ADD, 0)
    total = take(seen, 0, size - 1, 1)
    # The false elements go behind the true ones, so that no two writes collide.
    places = where(flat, seen - 1, expand(total, (size,)) + own - seen)
    found = take(primitives.scatter(own, [places], own), 0, 0, to_values(total).item())
    indices = []
    for length in reversed(mask.shape[1:]):
        indices.append(apply(Op.REM, found, length))
        found = found / length
    return [found, *reversed(indices)]


def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    mask = unwrap(input).cast(bool_)
    indices = _true_positions(reshape(mask, mask.shape or (1,)))
    if as_tuple:
        return tuple(map(wrap, indices))
    columns = concatenate([reshape(index, (index.numel, 1)) for index in indices], 1)
    return wrap(take(columns, 1, 0, mask.ndim))


def argwhere(input: Tensor) -> Tensor:
    found: Tensor = nonzero(input)
    return found


def _entry(entry: Any, device: str) -> Any:
    """One part of a key as None, ..., a slice, an int, or a node of int64 or bool."""
    if entry is None or entry is Ellipsis or isinstance(entry, slice):
        return entry
    if isinstance(entry, int | np.integer) and not isinstance(entry, bool):
        return int(entry)
    if isinstance(entry, bool | np.bool_ | list | tuple | range | np.ndarray):
        entry = creation.tensor(entry, device=device)
        entry = entry if entry.numel() or entry._dtype is bool_ else entry.long()
    if not isinstance(entry, Cell) or entry._dtype.is_floating_point:
        given = entry._dtype if isinstance(entry, Cell) else type(entry).__name__
        raise OutOfRangeError(
            f"cannot index with {given}; use integers, slices, None, ..., index tensors or masks"
        )
    node = transfer(entry._node, device)
    return node.cast(bool_ if node.dtype in (bool_, uint8) else int64)


def _width(entry: Any) -> int:
    """How many of the tensor's dimensions the entry indexes."""
    if isinstance(entry, Node) and entry.dtype is bool_:
        return entry.ndim
    return 0 if entry is None or entry is Ellipsis else 1


def _parts(key: Any) -> Sequence[Any]:
    """As in PyTorch, a short list of anything but numbers stands for a tuple."""
    if isinstance(key, list) and len(key) < _MAX_KEY_LIST and not all(map(np.isscalar, key)):
        return key
    return key if isinstance(key, tuple) else (key,)


def _entries(input: Tensor, key: Any) -> list[Any]:
    """The parts of the key, with slices for the dimensions that it leaves out."""
    entries = [_entry(entry, input._device) for entry in _parts(key)]
    spare = input.ndim - sum(map(_width, entries))
    if spare < 0:
        raise OutOfRangeError(f"too many indices for a tensor of shape {list(input._shape)}")
    gaps = [place for place, entry in enumerate(entries) if entry is Ellipsis] or [len(entries)]
    if len(gaps) > 1:
        raise OutOfRangeError("an index can have only one ellipsis (...)")
    return [*entries[: gaps[0]], *[slice(None)] * spare, *entries[gaps[0] + 1 :]]


def _parse(input: Tensor, key: Any) -> tuple[Tensor, dict[int, Node]]:
    """The view that the key selects, and its index tensors and masks by their dimension in it."""
    steps: list[Step] = []
    shape: list[int] = []
    tensors: dict[int, Node] = {}
    dim = 0
    for entry in _entries(input, key):
        sizes = input._shape[dim : dim + _width(entry)]
        if entry is None:
            shape.append(1)
        elif isinstance(entry, int):
            steps.append(Slice(dim, position_in(entry, dim, sizes[0]), 1))
        elif isinstance(entry, slice):
            if entry.step is not None and operator.index(entry.step) < 1:
                raise ShapeError(f"a slice's step must be positive, not {entry.step}; use flip")
            span = range(sizes[0])[entry]
            if len(span) != sizes[0]:
                steps.append(Slice(dim, span.start if span else 0, len(span), span.step))
            shape.append(len(span))
        else:
            if entry.dtype is bool_ and entry.shape != sizes:
                raise OutOfRangeError(
                    f"a mask of shape {list(entry.shape)} does not match shape "
                    f"{list(input._shape)} at dimension {dim}"
                )
            tensors[len(shape)] = entry if sizes else reshape(entry, (1,))
            shape += sizes or (1,)
        dim += len(sizes)
    return viewed(input, *steps, Reshape(tuple(shape))), tensors


def _selection(x: Node, tensors: dict[int, Node]) -> tuple[list[Node | int], Shape]:
    """The indices of a gather or scatter on `x`, and the shape of what they select."""
    given: dict[int, Node] = {}
    for dim, node in tensors.items():
        if node.dtype is bool_:
            given.update(enumerate(_true_positions(node), dim))
        else:
            given[dim] = checked(node, x.shape[dim], wrap=True)
    block = tuple(broadcast_shapes(*(node.shape for node in given.values())))
    kept = [dim for dim in range(x.ndim) if dim not in given]
    # Adjacent index tensors put their dimensions in their own place, and others in front.
    places = {sum(k < dim for k in kept) for dim, node in given.items() if node.ndim}
    place = places.pop() if len(places) == 1 else 0
    before, after = ([x.shape[dim] for dim in dims] for dims in (kept[:place], kept[place:]))
    shape = (*before, *block, *after)
    indices: dict[int, Node | int] = {
        dim: rank if rank < place else rank + len(block) for rank, dim in enumerate(kept)
    }
    for dim, node in given.items():
        indices[dim] = expand(reshape(node, node.shape + (1,) * len(after)), shape)
    return [indices[dim] for dim in range(x.ndim)], shape


def getitem(input: Tensor, key: Any) -> Tensor:
    view, tensors = _parse(input, key)
    if not tensors:
        return view
    if not any(index.ndim for index in tensors.values()):
        picks = (Pick(d, checked(i, view._shape[d], wrap=True)) for d, i in tensors.items())
        return viewed(view, *reversed(list(picks)))
    dim = min(tensors)
    x, tensors[dim] = arrays.rows_of(view, dim, tensors[dim], wrap=True)
    indices, shape = _selection(x, tensors)
    result = wrap(primitives.gather(x, indices))
    if input._strides is not None:
        result._strides = strides.gathered(shape, indices, view._torch_strides)
    return result


def _source(value: Any, into: Tensor) -> Tensor:
    """What is to be written, without the leading dimensions of size 1 that PyTorch ignores."""
    if isinstance(value, list | tuple | np.ndarray):
        value = creation.new_tensor(into, value)
    if not isinstance(value, Cell):
        return wrap(creation.filled(value, (), into._dtype, into._device))
    node = value._node
    while node.shape[:1] == (1,):
        node = reshape(node, node.shape[1:])
    return wrap(node)


def _written(x: Node, tensors: dict[int, Node], source: Tensor, accumulate: bool) -> Node:
    (dim, mask), *others = tensors.items()
    trailing = x.ndim - dim - mask.ndim
    if mask.dtype is bool_ and not others and source.ndim <= trailing:
        # Every selected position gets the same value, so their number does not matter.
        chosen = expand(reshape(mask, mask.shape + (1,) * trailing), x.shape)
        new = fitted(source, x.shape, x.dtype, x.device)
        return where(chosen, (wrap(x) + wrap(new))._node if accumulate else new, x)
    indices, shape = _selection(x, tensors)
    values = fitted(source, shape, x.dtype, x.device)
    if accumulate and x.dtype is bool_:
        return primitives.scatter(x.cast(uint8), indices, values.cast(uint8), Op.MAX).cast(bool_)
    return primitives.scatter(x, indices, values, Op.ADD if accumulate else None)


def _assign(input: Tensor, key: Any, value: Any, accumulate: bool) -> None:
    view, tensors = _parse(input, key)
    source = _source(value, input)
    if tensors:
        view._write(_written(view._node, tensors, source, accumulate))
    else:
        writes.copy_(view, view + source if accumulate else source)


def setitem(input: Tensor, key: Any, value: Any) -> None:
    _assign(input, key, value, accumulate=False)


def index_put(
    input: Tensor, indices: Sequence[Tensor], values: Operand, accumulate: bool = False
) -> Tensor:
    result = input.clone()
    _assign(result, tuple(indices), values, accumulate)
    return result


def _require_mask(mask: Tensor) -> None:
    if unwrap(mask).dtype is not bool_:
        raise ShapeError(f"the mask must be bool, not {mask._dtype}; compare it with 0")


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    _require_mask(mask)
    return getitem(*broadcast_tensors(input, mask))


def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """The true positions take the source's elements in order. It reads no count."""
    _require_mask(mask)
    input, mask = broadcast_tensors(input, mask)
    if source._dtype is not input._dtype:
        raise ShapeError(f"cannot write {source._dtype} into {input._dtype}; cast the source")
    ranks = (mask.flatten().cumsum(0) - 1).clamp(min=0).reshape(mask._shape)
    supply = source if source.numel() else source.new_zeros(1)
    return selection.take(supply, ranks).where(mask, input)
