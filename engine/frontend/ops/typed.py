"""PyTorch's old constructors, which are named for a dtype and take either data or sizes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from engine.base import dtypes
from engine.base.dtypes import DType
from engine.frontend.attributes import DeviceLike, Size
from engine.frontend.cell import Cell
from engine.frontend.ops import conversion, creation

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor


def of_data_or_sizes(data: tuple[Any, ...], dtype: DType | None, device: DeviceLike) -> Tensor:
    if all(isinstance(size, int) for size in data) or isinstance(data[0], Size):
        return creation.empty(*data or (0,), dtype=dtype, device=device)
    (values,) = data
    return creation.as_tensor(values, creation.chosen(dtype), device)


@dataclass(frozen=True)
class TensorType:
    dtype: DType

    def __call__(self, *data: Any) -> Tensor:
        return of_data_or_sizes(data, self.dtype, "cpu")

    def __or__(self, other: Any) -> Any:
        """For annotations, such as `FloatTensor | None`."""
        return Cell._tensor_type | (Cell._tensor_type if isinstance(other, TensorType) else other)

    __ror__ = __or__

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, Cell) and (value._dtype, value._device) == (self.dtype, "cpu")


BoolTensor, ByteTensor = TensorType(dtypes.bool_), TensorType(dtypes.uint8)
IntTensor, LongTensor = TensorType(dtypes.int32), TensorType(dtypes.int64)
FloatTensor, DoubleTensor = TensorType(dtypes.float32), TensorType(dtypes.float64)


def new(input: Tensor, *data: Any) -> Tensor:
    return of_data_or_sizes(data, input._dtype, input._device)


def as_type(input: Tensor, dtype: DType | TensorType) -> Tensor:
    if isinstance(dtype, TensorType):
        return conversion.to(input, "cpu", dtype.dtype)
    return conversion.to(input, dtype=dtype)
