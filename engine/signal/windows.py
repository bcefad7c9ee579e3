"""Windows for the frames of a signal. Each takes `dtype`, `device` and `requires_grad` too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from engine.base.dtypes import DType, float64
from engine.base.errors import ShapeError
from engine.frontend.attributes import DeviceLike
from engine.frontend.ops.creation import arange, chosen
from engine.frontend.tensor import Tensor
from engine.special import i0

__all__ = [
    "bartlett",
    "blackman",
    "cosine",
    "exponential",
    "gaussian",
    "general_cosine",
    "general_hamming",
    "hamming",
    "hann",
    "kaiser",
    "nuttall",
]


def _window(
    size: int,
    formula: Callable[[Tensor, int], Tensor],
    *,
    sym: bool = True,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`formula` takes each point's place from the middle, and the window's span."""
    if size < 0:
        raise ShapeError(f"a window's length is {size}; use 0 or more")
    span = size - 1 if sym or size == 1 else size
    values = formula(arange(size, dtype=float64, device=device) - span / 2, span)
    return values.to(chosen(dtype)).requires_grad_(requires_grad)


def general_cosine(M: int, *, a: Sequence[float], **options: Any) -> Tensor:
    def formula(x: Tensor, span: int) -> Tensor:
        terms = (weight * (x * (2 * math.pi * k / span)).cos() for k, weight in enumerate(a))
        return sum(terms, x * 0) if span > 0 else x + 1

    return _window(M, formula, **options)


def general_hamming(M: int, *, alpha: float = 0.54, **options: Any) -> Tensor:
    return general_cosine(M, a=(alpha, 1 - alpha), **options)


def hamming(M: int, **options: Any) -> Tensor:
    return general_hamming(M, alpha=0.54, **options)


def hann(M: int, **options: Any) -> Tensor:
    return general_hamming(M, alpha=0.5, **options)


def blackman(M: int, **options: Any) -> Tensor:
    return general_cosine(M, a=(0.42, 0.5, 0.08), **options)


def nuttall(M: int, **options: Any) -> Tensor:
    return general_cosine(M, a=(0.3635819, 0.4891775, 0.1365995, 0.0106411), **options)


def bartlett(M: int, **options: Any) -> Tensor:
    return _window(M, lambda x, span: 1 - 2 * x.abs() / max(span, 1), **options)


def cosine(M: int, **options: Any) -> Tensor:
    return _window(M, lambda x, span: (x * math.pi / max(span + 1, 1)).cos(), **options)


def gaussian(M: int, *, std: float = 1.0, **options: Any) -> Tensor:
    if std <= 0:
        raise ShapeError(f"std is {std}; use more than 0")
    return _window(M, lambda x, span: (-((x / std) ** 2) / 2).exp(), **options)


def exponential(M: int, *, center: float | None = None, tau: float = 1.0, **options: Any) -> Tensor:
    if tau <= 0 or (center is not None and options.get("sym", True)):
        raise ShapeError("tau must be above 0, and a center needs sym=False")

    def formula(x: Tensor, span: int) -> Tensor:
        return (-(x if center is None else x + span / 2 - center).abs() / tau).exp()

    return _window(M, formula, **options)


def kaiser(M: int, *, beta: float = 12.0, **options: Any) -> Tensor:
    def formula(x: Tensor, span: int) -> Tensor:
        return i0(beta * (1 - (2 * x / max(span, 1)) ** 2).sqrt()) / i0(x.new_full((), beta))

    return _window(M, formula, **options)


def hann_window(window_length: int, periodic: bool = True, **options: Any) -> Tensor:
    return hann(window_length, sym=not periodic, **options)


def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    **options: Any,
) -> Tensor:
    return general_cosine(window_length, a=(alpha, beta), sym=not periodic, **options)
