"""Sharing tensors' memory with other libraries by DLPack, on the CPU and on NVIDIA GPUs.

NumPy makes and consumes the capsules, and so owns their lifetimes and works out the strides of
views. Its arrays here only describe memory, which may be a GPU's: they are never read. A device
or a type that NumPy lacks is changed in the capsule on the way.
"""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from engine.base import dtypes
from engine.base.errors import GradientError
from engine.frontend import arrays, borrowed
from engine.frontend.cell import Cell
from engine.frontend.links import Link
from engine.frontend.ops.operands import wrap
from engine.frontend.ops.shape import viewed
from engine.frontend.realize import realize
from engine.frontend.tracing import forbid
from engine.frontend.views import Expand, Permute, Reshape, Slice, Step, Unfold, dense_strides
from engine.graph.movement import inverse
from engine.graph.node import Node, Shape, buffer_node, const
from engine.runtime.device import BORROWED_ALIGNMENT, Borrowed, Buffer, Memory, Span
from engine.targets import registry

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor

_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13  # DLDeviceType
_KINDS = {_CPU: "cpu", _PINNED: "cpu", _CUDA: "cuda", _MANAGED: "cuda"}
_UNSIGNED = 1  # a DLDataTypeCode
_CODES = {dtypes.bfloat16: 4, dtypes.float8_e4m3fn: 10, dtypes.float8_e5m2: 12}
_PREAMBLE = 32  # bytes of a DLManagedTensorVersioned, before its DLTensor
_NO_STREAM = -1  # from a consumer that wants no ordering
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Header(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        *(("data", ctypes.c_void_p), ("kind", ctypes.c_int32), ("index", ctypes.c_int32)),
        *(("ndim", ctypes.c_int32), ("code", ctypes.c_uint8)),
    )


def _header(capsule: object, has_version: bool = False) -> _Header:
    if has_version:
        return _Header.from_address(_contents(capsule, b"dltensor_versioned") + _PREAMBLE)
    return _Header.from_address(_contents(capsule, b"dltensor"))


class _Region:
    """What NumPy makes an array of. The array keeps it, and so the `owner`, alive."""

    def __init__(self, address: int, shape: Shape, dtype: Any, owner: Any, strides: Any = None):
        layout = {"shape": shape, "strides": strides, "typestr": np.dtype(dtype).str}
        self.__array_interface__, self.owner = layout | {"data": (address, False)}, owner


class MemoryLink(Link):
    """Ties a root to a block that holds the truth, and that kernels read in place."""

    def __init__(self, memory: Borrowed, like: Node, is_ours: bool, skipped: int = 0) -> None:
        """The first `skipped` bytes are there only for alignment, and are never written."""
        self._memory, self._is_ours, self._skipped = memory, is_ours, skipped
        self._shape, self._dtype = like.shape, like.dtype
        self._buffer = Buffer(memory)
        self._regions: weakref.WeakSet[_Region] = weakref.WeakSet()  # that others hold

    def as_array(self) -> NDArray[Any]:
        address = self._memory.device.address_of(self._memory)
        self._regions.add(
            region := _Region(address, self._shape, self._dtype.storage, self._memory)
        )
        return np.asarray(region)

    def pull(self, cell: Cell) -> None:
        """The node is a new one each time, so that no view keeps an earlier reading."""
        buffer = self._buffer
        if not self.is_needed():
            cell._link, buffer = None, Buffer(self._memory.copy())
        cell._take(buffer_node(buffer, self._shape, self._dtype, cell._device))

    def push(self, node: Node) -> None:
        realize([node])
        memory, part = self._memory, (self._skipped, node.nbytes - self._skipped)
        # A backward pass may still need the old value.
        self._buffer.memory, self._buffer = memory.copy(), Buffer(memory)
        memory.device.copy(Span(memory, *part), Span(node.buffer.memory, *part))

    def is_needed(self) -> bool:
        return not self._is_ours or bool(self._regions)


def _lend(root: Cell) -> NDArray[Any]:
    """Share the root's own memory. Whatever else has the same value moves to a copy."""
    realize([root._node])
    like, old = root._value.full_like(0), weakref.ref(root._value.buffer)
    memory: Memory = root._value.buffer.memory
    block = borrowed.block(memory.device, memory.device.address_of(memory), like.nbytes, memory)
    root._link = link = MemoryLink(block, like, is_ours=True)
    array = link.as_array()
    link.pull(root)
    root._reread_views()
    if (buffer := old()) is not None:
        buffer.memory = memory.copy()
    return array


def device_of(input: Tensor) -> tuple[int, int]:
    if input.device.type not in ("cpu", "cuda") or "," in input._device:
        raise BufferError(
            f"DLPack shares tensors on the CPU or on one NVIDIA GPU, not on {input._device}; "
            "use .cpu()"
        )
    return (_CUDA, input.device.index or 0) if input.is_cuda else (_CPU, 0)


def capsule_of(
    input: Tensor,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> object:
    forbid("sharing a tensor's memory", "return the tensor and share it outside")
    if input.requires_grad:
        raise GradientError("DLPack cannot carry a gradient; use tensor.detach()")
    if dl_device == (_CPU, 0) and copy is not False:
        input = input.cpu()
    if dl_device not in (None, place := device_of(input)):
        raise BufferError(f"a tensor on {input._device} cannot be shared with device {dl_device}")
    root, path = (wrap(input._node) if copy else input)._storage()
    whole = root._link.as_array() if root._link and root._link.is_needed() else None
    if (part := arrays.part_of(_lend(root) if whole is None else whole, path)) is None:
        if copy is False:
            raise BufferError("no strides describe this view, so it can only be copied")
        part = _lend(wrap(input._node))
    if not isinstance(root._link, arrays.ArrayLink):  # NumPy takes an expanded view for read-only.
        part = np.asarray(_Region(part.ctypes.data, part.shape, part.dtype, part, part.strides))
    capsule = part.__dlpack__(max_version=max_version)
    header = _header(capsule, has_version=max_version is not None and max_version[0] >= 1)
    header.kind, header.index = place
    header.code = _CODES.get(input._dtype, header.code)
    if stream not in (None, _NO_STREAM):
        registry.get(input._device).hold_up(stream)
    return capsule


def _device_named(kind: int, index: int) -> str:
    if kind not in _KINDS:
        raise BufferError(
            f"DLPack shares tensors on the CPU or on an NVIDIA GPU, not on a device of type "
            f"{kind}; move it first"
        )
    return "cpu" if _KINDS[kind] == "cpu" else f"cuda:{index}"


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor that shares the memory of another library's, or of a capsule."""
    forbid("sharing a tensor's memory", "do it outside, and pass the tensor")
    capsule = ext_tensor
    if hasattr(ext_tensor, "__dlpack__"):
        stream = registry.get(_device_named(*ext_tensor.__dlpack_device__())).stream
        capsule = ext_tensor.__dlpack__(**{"stream": stream} if stream else {})
    elif type(capsule).__name__ != "PyCapsule":
        raise TypeError(
            f"from_dlpack takes an object with __dlpack__, not {type(capsule).__name__}"
        )
    header = _header(capsule)
    name, header.kind, header.index = _device_named(header.kind, header.index), _CPU, 0
    if foreign := next((dtype for dtype, code in _CODES.items() if code == header.code), None):
        header.code = _UNSIGNED
    given: Any = SimpleNamespace(__dlpack__=lambda **_: capsule)
    array = np.from_dlpack(given)
    return _borrow(array, foreign or dtypes.named(array.dtype.name), name)


def _borrow(array: NDArray[Any], dtype: dtypes.DType, device: str) -> Tensor:
    """Unless it is dense and aligned, it is a view of all that lies from its start to its end."""
    if not array.size:
        return wrap(const(0, array.shape, dtype, device))
    shape, address = array.shape, array.ctypes.data
    strides = [x // array.itemsize * (n > 1) for x, n in zip(array.strides, shape, strict=True)]
    if min(strides, default=0) < 0 or address % array.itemsize:
        raise BufferError("a reversed or misaligned array cannot be shared; copy it first")
    skipped = address % BORROWED_ALIGNMENT
    start, length = skipped // array.itemsize, _extent(shape, strides)
    is_whole = array.flags.c_contiguous and not start
    root = wrap(like := const(0, shape if is_whole else (start + length,), dtype, device))
    block = borrowed.block(registry.get(device), address - skipped, like.nbytes, array)
    root._link = MemoryLink(block, like, is_ours=False, skipped=skipped)
    return root if is_whole else viewed(root, Slice(0, start, length), *_strided(shape, strides))


def _extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _strided(shape: Shape, strides: Sequence[int]) -> list[Step]:
    """From the elements between the first and the last, to the view that has these strides."""
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    sizes = tuple(shape[dim] if strides[dim] else 1 for dim in order)
    pitches = tuple(strides[dim] for dim in order if strides[dim])
    steps: list[Step] = []
    if pitches != dense_strides(moving := sizes[: len(pitches)]):
        for dim, pitch in enumerate(pitches):
            steps.append(Unfold(dim, _extent(moving[dim + 1 :], pitches[dim + 1 :]), pitch))
    steps += Reshape(sizes), Permute(inverse(order))
    return steps if math.prod(sizes) == math.prod(shape) else [*steps, Expand(shape)]
