"""Element types, their promotion, and their form in host memory."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from engine.base.errors import ShapeError

Scalar = bool | int | float


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    name: str
    kind: Literal["bool", "unsigned", "signed", "float"]
    itemsize: int

    def __repr__(self) -> str:
        return f"engine.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)

    @property
    def bits(self) -> int:
        return 8 * self.itemsize

    @functools.cached_property
    def is_floating_point(self) -> bool:
        return self.kind == "float"

    @functools.cached_property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_signed(self) -> bool:
        return self.kind in ("signed", "float")

    @functools.cached_property
    def is_half(self) -> bool:
        """A 16-bit float: stored as such, computed in float32."""
        return self.kind == "float" and self.itemsize == 2

    @functools.cached_property
    def is_float8(self) -> bool:
        return self.kind == "float" and self.itemsize == 1

    @property
    def is_foreign(self) -> bool:
        """Whether NumPy lacks it."""
        return self is bfloat16 or self.is_float8

    @property
    def lowest(self) -> Scalar:
        if self.kind == "float":
            return -math.inf
        return -(1 << self.bits - 1) if self.kind == "signed" else 0

    @property
    def highest(self) -> Scalar:
        if self.kind == "float":
            return math.inf
        return 1 if self.kind == "bool" else (1 << self.bits - self.is_signed) - 1

    @property
    def storage(self) -> np.dtype[Any]:
        """The NumPy type with the same bytes. Where it has none, that is an unsigned integer."""
        return np.dtype(f"uint{self.bits}" if self.is_foreign else self.name)


bool_ = DType("bool", "bool", 1)
uint8, uint16 = DType("uint8", "unsigned", 1), DType("uint16", "unsigned", 2)
uint32, uint64 = DType("uint32", "unsigned", 4), DType("uint64", "unsigned", 8)
int8, int16 = DType("int8", "signed", 1), DType("int16", "signed", 2)
int32, int64 = DType("int32", "signed", 4), DType("int64", "signed", 8)
float8_e4m3fn, float8_e5m2 = DType("float8_e4m3fn", "float", 1), DType("float8_e5m2", "float", 1)
float16, bfloat16 = DType("float16", "float", 2), DType("bfloat16", "float", 2)
float32, float64 = DType("float32", "float", 4), DType("float64", "float", 8)
# No tensor's, but what matrix units make of a float32: they drop its last 13 bits.
tfloat32 = DType("tfloat32", "float", 4)

SIGNED = {t.itemsize: t for t in (int8, int16, int32, int64)}
UNSIGNED = {t.itemsize: t for t in (uint8, uint16, uint32, uint64)}
FLOATS = float8_e4m3fn, float8_e5m2, float16, bfloat16, float32, float64
ALL = (bool_, *UNSIGNED.values(), *SIGNED.values(), *FLOATS)
_LARGEST_E4M3 = 448  # it has no infinity, and as in PyTorch anything larger becomes this
_BY_NAME = {t.name: t for t in ALL}


def named(name: str) -> DType:
    if name not in _BY_NAME:
        raise ShapeError(f"{name} is not a supported dtype; use one of {', '.join(_BY_NAME)}")
    return _BY_NAME[name]


def widened(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is carried out."""
    return float32 if dtype.is_half or dtype.is_float8 else dtype


def carrier(dtype: DType) -> DType:
    """What the passes and the kernels see in its place."""
    return uint8 if dtype.is_float8 else float32 if dtype is tfloat32 else dtype


def promote_types(a: DType, b: DType) -> DType:
    if a is b or b is bool_:
        return a
    if a is bool_:
        return b
    if a.is_floating_point != b.is_floating_point:
        return a if a.is_floating_point else b
    if a.kind == b.kind:
        return float32 if a.itemsize == b.itemsize else max(a, b, key=lambda t: t.itemsize)
    signed, unsigned = (a, b) if a.is_signed else (b, a)
    if unsigned is uint64:
        raise ShapeError(f"no integer type holds both {a} and {b}; cast one of them")
    return SIGNED[max(signed.itemsize, 2 * unsigned.itemsize)]


def encode(values: Any, dtype: DType) -> NDArray[Any]:
    """A new row-major array of `dtype.storage` that holds `values`, rounded to nearest even."""
    with np.errstate(over="ignore", invalid="ignore"):
        if not dtype.is_foreign:
            return np.asarray(values).astype(dtype.storage, order="C")
        wide = np.asarray(values).astype(np.float32, copy=False)  # as PyTorch rounds a double
        wide = (
            np.asarray(wide.clip(-_LARGEST_E4M3, _LARGEST_E4M3)) if dtype is float8_e4m3fn else wide
        )
        return wide.astype(getattr(ml_dtypes, dtype.name), order="C").view(dtype.storage)


def decode(stored: NDArray[Any], dtype: DType) -> NDArray[Any]:
    """The values of an array of `dtype.storage`; a type that NumPy lacks comes as float32."""
    if not dtype.is_foreign:
        return stored
    return stored.view(getattr(ml_dtypes, dtype.name)).astype(np.float32)


def represent(value: Scalar, dtype: DType) -> Scalar:
    """The Python number that `dtype` holds for `value`: floats round and integers wrap."""
    if dtype is bool_:
        return bool(value)
    if dtype.is_integer:
        if isinstance(value, float) and not math.isfinite(value):
            raise ShapeError(f"{value} has no value in {dtype}; use a floating-point dtype")
        lowest = int(dtype.lowest)
        return (int(value) - lowest) % (1 << dtype.bits) + lowest
    if dtype is float64 or value in (0, 1):
        return float(value)
    return _rounded(float(value), dtype)


@functools.lru_cache(1024)
def _rounded(value: float, dtype: DType) -> float:
    return float(decode(encode(value, dtype), dtype))
