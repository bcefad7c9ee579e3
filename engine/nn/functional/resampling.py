"""Resizing of the spatial dimensions, one after the other."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from engine.base.dtypes import float32, int64
from engine.base.errors import ShapeError
from engine.base.opcodes import Op
from engine.frontend.history import distinct
from engine.frontend.ops.operands import keeps_channels_last, unwrap, wide_dtype, wrap
from engine.frontend.recorded import recorded
from engine.frontend.tensor import Tensor
from engine.graph.movement import expand, replaced, reshape
from engine.graph.node import Node, apply, iota
from engine.nn.functional import pooling
from engine.nn.functional.operands import (
    Sizes,
    floating,
    one_of,
    per_dimension,
    select,
    spread,
    wide,
)

_NEAREST = {"nearest": 0.0, "nearest-exact": 0.5}  # where in an output pixel it is sampled
_SMOOTH = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}  # the spatial dimensions
_AREA = pooling.adaptive_avg_pool1d, pooling.adaptive_avg_pool2d, pooling.adaptive_avg_pool3d
_CUBIC = -0.75  # the parameter of Keys' kernel


def _nearest(x: Node, dim: int, count: int, step: float, offset: float) -> Node:
    size = x.shape[dim]
    if count % size == 0 and step == size / count:
        repeated = expand(
            reshape(x, replaced(x.shape, dim, size, 1)), replaced(x.shape, dim, size, count // size)
        )
        return reshape(repeated, replaced(x.shape, dim, count))
    source = (iota([count], 0, x.device).cast(float32) + offset) * step
    return select(x, dim, apply(Op.MIN, source.cast(int64), size - 1))


def _cubic_weights(fraction: Node) -> dict[int, Node]:
    def near(distance: Node) -> Node:
        return (distance * (_CUBIC + 2) - (_CUBIC + 3)) * distance * distance + 1

    def far(distance: Node) -> Node:
        return (((distance - 5) * distance + 8) * distance - 4) * _CUBIC

    return {-1: far(fraction + 1), 0: near(fraction), 1: near(1 - fraction), 2: far(2 - fraction)}


def _smooth(x: Node, dim: int, count: int, step: float, align_corners: bool, cubic: bool) -> Node:
    size, shape = x.shape[dim], replaced(x.shape, dim, count)
    position = iota([count], 0, x.device).cast(x.dtype)
    if align_corners:
        source = position * ((size - 1) / max(count - 1, 1))
    else:
        source = (position + 0.5) * step - 0.5
    below = apply(Op.FLOOR, source)
    fraction = source - below
    weights = _cubic_weights(fraction) if cubic else {0: 1 - fraction, 1: fraction}
    terms = []
    for offset, weight in weights.items():
        index = apply(Op.MIN, apply(Op.MAX, below.cast(int64) + offset, 0), size - 1)
        terms.append(select(x, dim, index) * spread(weight, dim, shape))
    return functools.reduce(operator.add, terms)


def _targets(
    sizes: Sequence[int],
    size: Sizes | None,
    scale_factor: float | Sequence[float] | None,
    recompute: bool,
) -> list[tuple[int, float]]:
    """For each spatial dimension: its new size, and the input pixels to an output pixel."""
    rank = len(sizes)
    if size is not None and scale_factor is None:
        counts = per_dimension(size, rank, "size")
    elif size is None and scale_factor is not None:
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * rank
        if len(factors) != rank:
            raise ShapeError(f"scale_factor is {scale_factor}; give one number, or {rank}")
        scaled = [math.floor(old * factor) for old, factor in zip(sizes, factors, strict=True)]
        counts = per_dimension(scaled, rank, "the scaled size")
        if not recompute:
            return [(count, 1 / factor) for count, factor in zip(counts, factors, strict=True)]
    else:
        raise ShapeError("interpolate expects either size or scale_factor; give exactly one")
    return [(count, old / count) for count, old in zip(counts, sizes, strict=True)]


@recorded
@keeps_channels_last
def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    x = unwrap(input)
    one_of(mode, (*_NEAREST, *_SMOOTH, "area"), "mode")
    rank = x.ndim - 2
    if rank not in ([_SMOOTH[mode]] if mode in _SMOOTH else (1, 2, 3)) or 0 in x.shape[2:]:
        raise ShapeError(
            f"{mode} interpolation expects [batch, channels] and {_SMOOTH.get(mode, '1 to 3')} "
            f"spatial dimensions that are not empty, but got shape {list(x.shape)}"
        )
    if align_corners is not None and mode not in _SMOOTH:
        raise ShapeError(f"align_corners does not apply to {mode} interpolation; leave it out")
    targets = _targets(x.shape[2:], size, scale_factor, bool(recompute_scale_factor))
    if mode == "area":
        return _AREA[rank - 1](input, [count for count, _ in targets])
    x = wide(floating(input, f"{mode} interpolation") if mode in _SMOOTH else x)
    for dim, (count, step) in enumerate(targets, start=2):
        if mode in _NEAREST:
            x = _nearest(x, dim, count, step, _NEAREST[mode])
        elif count != x.shape[dim] or (mode == "bicubic" and step != 1):
            x = _smooth(x, dim, count, step, bool(align_corners), mode == "bicubic")
    return wrap(distinct(x.cast(wide_dtype(input._node) if mode in _SMOOTH else input.dtype)))


def upsample_nearest(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    return interpolate(input, size, scale_factor, "nearest")


def upsample_bilinear(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    return interpolate(input, size, scale_factor, "bilinear", align_corners=True)
