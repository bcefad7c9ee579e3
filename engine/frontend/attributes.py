"""The small objects that describe tensors: sizes, devices, memory formats and number ranges."""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import dataclass
from typing import Any, SupportsIndex, overload

from engine.base import dtypes, settings
from engine.base.dtypes import DType
from engine.base.errors import DeviceError, ShapeError
from engine.base.placement import DRY, META, is_group
from engine.frontend.modes import modes
from engine.targets import registry


class Size(tuple[int, ...]):
    __slots__ = ()

    def __repr__(self) -> str:
        return f"engine.Size({list(self)})"

    @overload
    def __getitem__(self, key: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, key: slice) -> Size: ...
    def __getitem__(self, key: Any) -> Any:
        found = tuple.__getitem__(self, key)
        return Size(found) if isinstance(key, slice) else found

    def numel(self) -> int:
        return math.prod(self)


@dataclass(frozen=True, init=False, repr=False)
class device:
    """A kind of device, and which one of that kind. It need not exist.

    A sharded tensor's stands for its whole group, and has no index.
    """

    type: str
    index: int | None
    _name: str

    def __init__(self, type: str | int | device, index: int | None = None) -> None:
        name = f"cuda:{type}" if isinstance(type, int) else str(type)
        if index is not None:
            if ":" in name:
                raise DeviceError(f"{name!r} has an index already; leave out index={index}")
            name = f"{name}:{index}"
        spelled = registry.canonical(name)
        kind, _, number = (spelled if is_group(name) else name).partition(":")
        number = "" if is_group(name) else number.rstrip(DRY).partition(".")[0]
        object.__setattr__(self, "type", kind)
        object.__setattr__(self, "index", int(number) if number else None)
        object.__setattr__(self, "_name", name if spelled == "cpu" or name == kind else spelled)

    def __enter__(self) -> device:
        """New tensors go here, until the end of the block."""
        modes.outer_devices += (modes.default_device,)
        modes.default_device = device_name(self)
        return self

    def __exit__(self, *exception: object) -> None:
        *outer, modes.default_device = modes.outer_devices
        modes.outer_devices = tuple(outer)

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        if is_group(self._name) or "." in self._name or DRY in self._name:
            return f"device({self._name!r})"
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type={self.type!r}{index})"


DeviceLike = str | int | device | None
named_device = functools.cache(device)


def device_name(given: DeviceLike) -> str:
    """The one spelling of a device that exists. None is the default device."""
    if given is None:
        given = modes.default_device or settings.default_device()
    name = registry.canonical(f"cuda:{given}" if isinstance(given, int) else str(given))
    if name not in ("cpu", META):
        registry.holder(name)
    return name


def get_default_device() -> device:
    return named_device(device_name(None))


def set_default_device(device: DeviceLike) -> None:
    """Where this thread's new tensors go. None leaves it to ENGINE_DEVICE."""
    modes.default_device = None if device is None else device_name(device)


def get_default_dtype() -> DType:
    return modes.default_dtype


def set_default_dtype(d: DType) -> None:
    if not isinstance(d, DType) or not d.is_floating_point:
        raise ShapeError(f"the default dtype must be a floating-point dtype, not {d}")
    modes.default_dtype = d


class memory_format(enum.Enum):
    """Sets the strides that a tensor reports. The compiler chooses the real layouts."""

    contiguous_format = enum.auto()
    preserve_format = enum.auto()
    channels_last = enum.auto()
    channels_last_3d = enum.auto()


# Bits of the fraction and of the exponent
FLOAT_FORMATS = {
    dtypes.float8_e4m3fn: (3, 4),
    dtypes.float8_e5m2: (2, 5),
    dtypes.float16: (10, 5),
    dtypes.bfloat16: (7, 8),
    dtypes.float32: (23, 8),
    dtypes.float64: (52, 11),
}


class finfo:
    def __init__(self, type: DType | None = None) -> None:
        dtype = type or modes.default_dtype
        if dtype not in FLOAT_FORMATS:
            raise TypeError(f"finfo takes a floating-point dtype, not {dtype}; use iinfo")
        fraction, exponent = FLOAT_FORMATS[dtype]
        bias = (1 << exponent - 1) - 1
        self.dtype, self.bits = dtype.name, dtype.bits
        self.eps = math.ldexp(1, -fraction)
        is_finite = dtype is dtypes.float8_e4m3fn  # its top exponent has numbers too, and one NaN
        self.max = math.ldexp(2 - self.eps * (1 + is_finite), bias + is_finite)
        self.min = -self.max
        self.tiny = self.smallest_normal = math.ldexp(1, 1 - bias)
        self.resolution = 10.0 ** -int(fraction * math.log10(2))

    def __repr__(self) -> str:
        return f"finfo(min={self.min:g}, max={self.max:g}, eps={self.eps:g}, dtype={self.dtype})"


class iinfo:
    def __init__(self, type: DType) -> None:
        if not isinstance(type, DType) or not type.is_integer:
            raise TypeError(f"iinfo takes an integer dtype, not {type}; use finfo")
        self.dtype, self.bits = type.name, type.bits
        self.min, self.max = int(type.lowest), int(type.highest)

    def __repr__(self) -> str:
        return f"iinfo(min={self.min}, max={self.max}, dtype={self.dtype})"
