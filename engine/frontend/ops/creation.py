"""New tensors: from data, filled with a constant, or counting. Constants and counts stay lazy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from engine.base import dtypes
from engine.base.dtypes import DType, Scalar, float32, float64, int64
from engine.base.errors import ShapeError
from engine.base.placement import is_group
from engine.frontend import arrays, attributes, strides, tracing
from engine.frontend.attributes import DeviceLike, device_name
from engine.frontend.cell import Cell
from engine.frontend.history import detached
from engine.frontend.modes import modes
from engine.frontend.ops.operands import (
    Operand,
    fitted,
    integers,
    number,
    number_dtype,
    require_in_range,
    unwrap,
    wrap,
)
from engine.frontend.realize import from_values
from engine.graph import movement
from engine.graph.node import Node, Shape, const, iota, where
from engine.graph.placing import placed, placement_of
from engine.graph.primitives import transfer

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor

_PYTHON_TYPES = {bool: dtypes.bool_, int: int64, float: float64}
PRESERVING = None, attributes.memory_format.preserve_format


def created(node: Node, requires_grad: bool = False) -> Tensor:
    result = wrap(node)
    if requires_grad:
        result._set_requires_grad(True)
    return result


def formatted(new: Tensor, model: Cell, format: attributes.memory_format | None) -> Tensor:
    """Give a new tensor the strides of a memory format, or else the order of the model's."""
    if format not in PRESERVING:
        new._strides = strides.of_format(new._shape, format)
    elif model._strides is not None:
        new._strides = strides.elementwise(new._shape, (model._shape, model._strides))
    return new


def chosen(dtype: DType | None, otherwise: DType | None = None) -> DType:
    """The dtype that was asked for, or else `otherwise`, or else the default."""
    if isinstance(dtype, type):
        dtype = _PYTHON_TYPES.get(dtype, dtype)
    if dtype is not None and not isinstance(dtype, DType):
        raise TypeError(f"expected a dtype such as engine.float32, but got {dtype!r}")
    return dtype or otherwise or modes.default_dtype


def new_shape(sizes: Sequence[Any], size: Sequence[int] | None = None) -> Shape:
    """A shape given one size at a time, as one sequence, or by keyword."""
    if sizes and size is not None:
        raise TypeError("the size is given twice, by position and by keyword")
    shape = integers(sizes if size is None else size)
    if min(shape, default=0) < 0:
        raise ShapeError(f"a size cannot be negative, but got {list(shape)}")
    return shape


def filled(value: Operand, shape: Shape, dtype: DType, device: str) -> Node:
    """A number or a 0-d tensor at every position."""
    if isinstance(value, Cell):
        if value._shape:
            raise ShapeError(f"expected a number or a 0-d tensor, not shape {list(value._shape)}")
    elif dtype.is_integer:
        lowest = dtype.lowest if dtype.is_signed else -dtype.highest  # -1 is all ones, as in C
        if not lowest <= number(value) <= dtype.highest:
            raise ShapeError(f"{value} does not fit in {dtype}; use a wider dtype")
    elif math.prod(shape) > 1:  # PyTorch lets a single element overflow
        require_in_range(value, dtype)
    return fitted(value, shape, dtype, device)


def _holds(data: Any, kind: Any) -> bool:
    """Whether nested lists start with a value of `kind`."""
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return isinstance(data, kind)


def _from_data(data: Any, dtype: DType | None, device: DeviceLike) -> Node:
    if isinstance(data, Cell):
        node = detached(data._node)
        node = node if device is None else transfer(node, device_name(device))
        return node.cast(dtype or node.dtype)
    if _holds(data, Cell) and all(isinstance(part, Cell | list | tuple) for part in data):
        parts = [_from_data(part, dtype, device_name(device)) for part in data]
        if len({part.shape for part in parts}) > 1:
            raise ShapeError("the tensors in the list differ in shape; pad them to one shape")
        for part in parts:
            dtype = dtypes.promote_types(dtype or part.dtype, part.dtype)
        rows = [movement.reshape(p.cast(dtype or p.dtype), (1, *p.shape)) for p in parts]
        return movement.concatenate(rows, 0)
    try:
        array = np.asarray(data)
    except ValueError:
        raise ShapeError("the nested lists differ in length; pad them to one shape") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"a tensor holds real numbers of up to 64 bits, but got {array.dtype} data")
    if dtype is None:
        from_python = array.dtype.kind == "f" and not _holds(data, np.ndarray | np.generic)
        dtype = modes.default_dtype if from_python else dtypes.named(array.dtype.name)
    elif dtype.is_integer and array.size and not isinstance(data, np.ndarray):
        for extreme in (array.min(), array.max()):
            filled(extreme, (), dtype, "cpu")
    return from_values(array, dtype, device_name(device))


def tensor(
    data: Any,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A copy of a number, nested lists, an array or a tensor."""
    result = created(_from_data(data, dtype and chosen(dtype), device), requires_grad)
    if isinstance(data, np.ndarray) and not data.flags.c_contiguous:
        result._strides = strides.elementwise(data.shape, (data.shape, data.strides))
    return formatted(result, data, None) if isinstance(data, Cell) else result


def as_tensor(data: Any, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    if isinstance(data, Cell):
        given: Any = data
        result: Tensor = given.to(device=device, dtype=dtype)
        return result
    if not _can_share(data, dtype, device):
        return tensor(data, dtype=dtype, device=device)
    result = wrap(const(0, data.shape, dtypes.named(data.dtype.name), "cpu"))
    arrays.share(result, data)
    return result


def _can_share(data: Any, dtype: DType | None, device: DeviceLike) -> bool:
    if not isinstance(data, np.ndarray) or data.dtype.kind not in "biuf" or not data.dtype.isnative:
        return False
    own = dtypes.named(data.dtype.name)
    return chosen(dtype, own) is own and device_name(device) == "cpu"


def asarray(
    obj: Any,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    copy: bool | None = None,
    requires_grad: bool | None = None,
) -> Tensor:
    """As `as_tensor`, but `copy` may demand a copy or forbid one."""
    result = as_tensor(obj, dtype, device)
    if copy is False and result is not obj and result._link is None:
        raise ValueError("a tensor of this dtype and device cannot share the data; allow a copy")
    result = result.clone() if copy else result
    if requires_grad is None or requires_grad == result.requires_grad:
        return result
    return result.requires_grad_() if requires_grad else result.detach()


def from_numpy(array: NDArray[Any]) -> Tensor:
    """A CPU tensor that shares the array's memory."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"expected a NumPy array, but got {type(array).__name__}")
    return as_tensor(array, device="cpu")


def runtime_scalar(
    read: Callable[[], Scalar], dtype: DType = float32, device: DeviceLike = None
) -> Tensor:
    """A 0-d tensor that holds `read()`. A jitted function reads it anew, with no compile."""
    return wrap(tracing.scalar_node(read, dtype, device_name(device)))


def _example(value: Operand) -> Scalar:
    """A Python number of the value's kind, without reading a tensor."""
    return dtypes.represent(0, value._dtype) if isinstance(value, Cell) else number(value)


def full(
    size: Sequence[int],
    fill_value: Operand,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    dtype = chosen(dtype, number_dtype(_example(fill_value)))
    node = filled(fill_value, new_shape([size]), dtype, device_name(device))
    return created(node.detach(), requires_grad)


def zeros(
    *sizes: Any, size: Sequence[int] | None = None, dtype: DType | None = None, **options: Any
) -> Tensor:
    return full(new_shape(sizes, size), 0.0, dtype=dtype, **options)


def ones(
    *sizes: Any, size: Sequence[int] | None = None, dtype: DType | None = None, **options: Any
) -> Tensor:
    return full(new_shape(sizes, size), 1.0, dtype=dtype, **options)


def empty(
    *sizes: Any, memory_format: attributes.memory_format | None = None, **options: Any
) -> Tensor:
    """Zeros, which cost nothing until they are read."""
    result = zeros(*sizes, **options)
    return formatted(result, result, memory_format)


def like(
    model: Tensor,
    dtype: DType | None = None,
    device: DeviceLike = None,
    memory_format: attributes.memory_format | None = None,
    **options: Any,
) -> dict[str, Any]:
    """The options of a new tensor, with the model's dtype and device unless others are given."""
    if not isinstance(model, Cell):
        unwrap(model)
    device = model._device if device is None else device
    return {"dtype": dtype or model._dtype, "device": device, **options}


def full_like(input: Tensor, fill_value: Operand, **options: Any) -> Tensor:
    """On a sharded input's devices, it is sharded alike."""
    requires_grad = options.pop("requires_grad", False)
    node = new_full(input, input.shape, fill_value, **options)._node
    is_sharded = is_group(node.device) and node.device == input._device
    node = placed(node, placement_of(input._node) if is_sharded else None)
    return formatted(created(node, requires_grad), input, options.get("memory_format"))


def zeros_like(input: Tensor, **options: Any) -> Tensor:
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Any) -> Tensor:
    return full_like(input, 1, **options)


def new_full(input: Tensor, size: Sequence[int], fill_value: Operand, **options: Any) -> Tensor:
    return full(size, fill_value, **like(input, **options))


def new_zeros(input: Tensor, *sizes: Any, **options: Any) -> Tensor:
    return zeros(*sizes, **like(input, **options))


def new_ones(input: Tensor, *sizes: Any, **options: Any) -> Tensor:
    return ones(*sizes, **like(input, **options))


def new_tensor(input: Tensor, data: Any, **options: Any) -> Tensor:
    return tensor(data, **like(input, **options))


empty_like, new_empty = zeros_like, new_zeros


def arange(
    start: Operand = 0,
    end: Operand | None = None,
    step: Operand = 1,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    first, last, stride = map(number, (0, start, step) if end is None else (start, end, step))
    if stride == 0 or not math.isfinite(last - first) or (last - first) * stride < 0:
        raise ShapeError(f"a step of {stride} does not lead from {first} to {last}")
    whole = not any(isinstance(value, float) for value in (first, last, stride))
    count = -int((first - last) // stride) if whole else math.ceil((last - first) / stride)
    if dtype is not None and chosen(dtype).is_integer:  # as in PyTorch, the count stays
        first, stride, whole = int(first), int(stride), True
    values = iota((count,), 0, device_name(device)).cast(int64 if whole else float64)
    values = values if stride == 1 else values * stride
    values = values if first == 0 else values + first
    return created(values.cast(chosen(dtype, int64 if whole else None)), requires_grad)


def _spaced(start: Operand, end: Operand, steps: int, dtype: DType, device: DeviceLike) -> Node:
    """Counted from the nearer end, so that both ends are exact."""
    first, last = number(start), number(end)
    if dtype.is_integer:
        first, last = int(first), int(last)
    index = iota(new_shape([steps]), 0, device_name(device)).cast(float64)
    step = (last - first) / max(steps - 1, 1)
    return where(
        index < max(steps // 2, 1), index * step + first, (index - (steps - 1)) * step + last
    )


def linspace(
    start: Operand,
    end: Operand,
    steps: int,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    values = _spaced(start, end, steps, chosen(dtype), device)
    return created(values.cast(chosen(dtype)), requires_grad)


def logspace(
    start: Operand,
    end: Operand,
    steps: int,
    base: float = 10.0,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    values = base ** wrap(_spaced(start, end, steps, chosen(dtype), device))
    return created(values._node.cast(chosen(dtype)), requires_grad)


def eye(
    n: int,
    m: int | None = None,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    shape, name = new_shape([n, n if m is None else m]), device_name(device)
    diagonal = iota(shape, 0, name).eq(iota(shape, 1, name))
    return created(diagonal.cast(chosen(dtype)), requires_grad)


def scalar_tensor(value: Scalar, *, dtype: DType | None = None, **options: Any) -> Tensor:
    return full((), value, dtype=chosen(dtype), **options)
