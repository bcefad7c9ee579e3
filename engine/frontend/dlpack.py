"""Sharing CPU tensors with other libraries by DLPack.

NumPy makes and consumes the capsules, and so owns their lifetimes. For a type that it lacks, the
capsule's type code is changed on the way.
"""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.base import dtypes
from engine.base.errors import GradientError
from engine.frontend import arrays
from engine.frontend.ops.operands import wrap
from engine.graph.node import const

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor

_CPU, _UNSIGNED = 1, 1  # a DLDeviceType, and a DLDataTypeCode
_CODES = {dtypes.bfloat16: 4, dtypes.float8_e4m3fn: 10, dtypes.float8_e5m2: 12}
_CODE_OFFSET = ctypes.sizeof(ctypes.c_void_p) + 12  # in a DLTensor: after data, device and ndim
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _code(capsule: object) -> ctypes.c_uint8:
    return ctypes.c_uint8.from_address(_contents(capsule, b"dltensor") + _CODE_OFFSET)


def device_of(input: Tensor) -> tuple[int, int]:
    if input._device != "cpu":
        raise BufferError(f"DLPack shares only CPU tensors, not one on {input._device}; use .cpu()")
    return _CPU, 0


def capsule_of(
    input: Tensor,
    *,
    stream: object = None,
    max_version: object = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> object:
    if dl_device not in (None, device_of(input)):
        raise BufferError(f"a CPU tensor cannot be shared with the device {dl_device}")
    if input.requires_grad:
        raise GradientError("DLPack cannot carry a gradient; use tensor.detach()")
    capsule = arrays.array_of(input.clone() if copy else input).__dlpack__()
    if input._dtype in _CODES:
        _code(capsule).value = _CODES[input._dtype]
    return capsule


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor that shares the memory of another library's, on the CPU."""
    if (place := tuple(ext_tensor.__dlpack_device__()))[0] != _CPU:
        raise BufferError(f"DLPack shares only CPU tensors, not one on {place}; move it first")
    code = _code(capsule := ext_tensor.__dlpack__())
    if foreign := next((dtype for dtype, known in _CODES.items() if known == code.value), None):
        code.value = _UNSIGNED
    given: Any = SimpleNamespace(__dlpack__=lambda **_: capsule)
    array = np.from_dlpack(given)
    # NumPy takes a capsule with no version for read-only, which other libraries do not.
    facts = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    shared = np.asarray(SimpleNamespace(__array_interface__=facts, owner=array))
    tensor = wrap(const(0, array.shape, foreign or dtypes.named(array.dtype.name), "cpu"))
    arrays.share(tensor, shared)
    return tensor
