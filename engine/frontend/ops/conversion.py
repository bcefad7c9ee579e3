"""Copies of a tensor in another dtype, on another device, or on the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from engine.base import dtypes
from engine.base.dtypes import DType
from engine.base.errors import GradientError, ShapeError
from engine.frontend import arrays, attributes, strides
from engine.frontend.attributes import DeviceLike, device_name
from engine.frontend.backward import before_reading
from engine.frontend.cell import Cell
from engine.frontend.history import distinct
from engine.frontend.ops.creation import PRESERVING, chosen, formatted
from engine.frontend.ops.operands import unwrap, wrap, wrap_like
from engine.frontend.realize import to_values
from engine.frontend.tracing import state
from engine.graph.node import grad_mode
from engine.graph.primitives import transfer

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor


def clone(input: Tensor, *, memory_format: attributes.memory_format | None = None) -> Tensor:
    return formatted(wrap(distinct(unwrap(input))), input, memory_format)


def is_contiguous(input: Tensor, memory_format: attributes.memory_format | None = None) -> bool:
    """Whether PyTorch would call it contiguous."""
    return strides.fits(input._shape, input._strides, memory_format)


def contiguous(input: Tensor, memory_format: attributes.memory_format | None = None) -> Tensor:
    if is_contiguous(input, memory_format):
        return input
    return clone(input, memory_format=memory_format or attributes.memory_format.contiguous_format)


def to(
    input: Tensor,
    *targets: Any,
    device: DeviceLike = None,
    dtype: DType | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: attributes.memory_format | None = None,
) -> Tensor:
    """Takes a dtype, a device, both, or a tensor to match. Returns `input` if nothing changes."""
    flags = []
    for target in targets:
        if isinstance(target, Cell):
            device, dtype = target._device, target._dtype
        elif isinstance(target, DType | type):
            dtype = chosen(cast(DType, target))
        elif isinstance(target, bool):
            flags.append(target)
        elif target is not None:
            device = target
    name = input._device if device is None else device_name(device)
    dtype = chosen(dtype, input._dtype)
    if name == input._device and dtype is input._dtype:
        stays = memory_format in PRESERVING or is_contiguous(input, memory_format)
        if stays and not (copy or any(flags[1:])):
            return input
        return clone(input, memory_format=memory_format)
    return formatted(wrap(transfer(input._node, name).cast(dtype)), input, memory_format)


def caster(dtype: DType) -> Callable[..., Tensor]:
    """The method, such as `float`, that converts to `dtype`."""

    def convert(input: Tensor, memory_format: attributes.memory_format | None = None) -> Tensor:
        if memory_format is not None:
            return to(input, dtype, memory_format=memory_format)
        return input if input._dtype is dtype else wrap_like(input._node.cast(dtype), input)

    return convert


def type_as(input: Tensor, other: Tensor) -> Tensor:
    return to(input, other)


def cpu(input: Tensor) -> Tensor:
    return to(input, "cpu")


def cuda(input: Tensor, device: DeviceLike = None, non_blocking: bool = False) -> Tensor:
    if device is None:
        return input if input.is_cuda else to(input, "cuda")
    return to(input, device)


def is_shareable(input: Tensor) -> bool:
    return input._device == "cpu" and not input._dtype.is_foreign


def numpy(input: Tensor, *, force: bool = False) -> NDArray[Any]:
    """An alias of a CPU tensor. From another device it is a copy, as is bfloat16, in float32."""
    if input.requires_grad and grad_mode.enabled and not force:
        raise GradientError("an array cannot carry a gradient; use tensor.detach().numpy()")
    return arrays.array_of(input) if is_shareable(input) else to_values(input._node)


def tolist(input: Tensor) -> Any:
    return to_values(input._node).tolist()


def item(input: Tensor) -> Any:
    if input._value.numel != 1:
        raise ShapeError(
            f"only a tensor of one element is a number, but the shape is {list(input._shape)}; "
            "reduce it, as with .sum(), .any() or .all()"
        )
    before_reading(node := input._node)
    return to_values(node).item()


def describe(input: Tensor) -> str:
    """What `repr` shows. Under `jit` there are no values yet, so it gives the shape."""
    node, notes = input._node, []
    if state.tracer or not node.numel or input.is_meta:
        body = "<traced>" if state.tracer else "..." if node.numel else "[]"
        notes.append(f"size={node.shape}")
    else:
        options: dict[str, Any] = {"precision": 4, "floatmode": "maxprec_equal"}
        body = np.array2string(to_values(node), 80, separator=", ", prefix="tensor(", **options)
    if node.device != "cpu":
        notes.append(f"device={node.device!r}")
    if node.dtype not in (attributes.get_default_dtype(), dtypes.int64, dtypes.bool_):
        notes.append(f"dtype={node.dtype}")
    if node.requires_grad:
        notes.append("requires_grad=True")
    return f"tensor({', '.join([body, *notes])})"
