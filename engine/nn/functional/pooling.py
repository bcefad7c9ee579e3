"""Max and average pooling, as reductions over windows that copy nothing."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from engine.base.dtypes import Scalar, int32, int64, uint8
from engine.base.errors import ShapeError
from engine.base.expr import ceil_div
from engine.base.opcodes import Op
from engine.frontend.ops.operands import keeps_channels_last, unwrap, wrap
from engine.frontend.recorded import recorded
from engine.frontend.tensor import Tensor
from engine.graph.movement import expand, pad, reshape, take, unfold
from engine.graph.node import Node, Shape, apply, iota, where
from engine.graph.primitives import reduce
from engine.nn.functional.operands import (
    Sizes,
    check_spatial,
    floating,
    named,
    per_dimension,
    select,
    spread,
    wide,
    with_gradient,
)

OutputSize = int | None | Sequence[int | None]  # None keeps the input's size


@dataclass(frozen=True)
class _Sliding:
    """`count` windows of `taps` elements at a fixed stride, along a dimension of `size`."""

    size: int
    count: int
    taps: int
    stride: int
    padding: int = 0
    dilation: int = 1

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    @property
    def overhang(self) -> int:
        """How far the last window ends behind the input."""
        return (self.count - 1) * self.stride + self.span - self.padding - self.size

    def cut(self, x: Node, dim: int, fill: Scalar) -> Node:
        """`x` with `dim` replaced by [count, taps]."""
        padded = pad(x, dim, self.padding, max(self.overhang, 0), fill)
        windows = unfold(padded, dim, self.span, self.stride)
        return take(windows, dim + 1, 0, self.taps, self.dilation)

    def coordinates(self, device: str) -> Node:
        window, tap = (iota((self.count, self.taps), dim, device) for dim in (0, 1))
        return window * self.stride + tap * self.dilation - self.padding

    def inside(self, device: str, with_padding: bool = False) -> Node | None:
        """Which of the [count, taps] elements exist; None if all do."""
        margin = self.padding if with_padding else 0
        if max(self.padding, self.overhang) <= margin:
            return None
        coordinates = self.coordinates(device)
        return (coordinates >= -margin) & (coordinates < self.size + margin)


@dataclass(frozen=True)
class _Uneven:
    """`count` windows that cover a dimension whose `size` is no multiple of it."""

    size: int
    count: int

    @property
    def taps(self) -> int:
        size, count = self.size, self.count
        return max(
            ceil_div((window + 1) * size, count) - window * size // count for window in range(count)
        )

    def cut(self, x: Node, dim: int, fill: Scalar) -> Node:
        windows = select(x, dim, apply(Op.MIN, self.coordinates(x.device), self.size - 1))
        return where(spread(self.inside(x.device), dim, windows.shape), windows, fill)

    def coordinates(self, device: str) -> Node:
        window, tap = (iota((self.count, self.taps), dim, device) for dim in (0, 1))
        return window * self.size / self.count + tap

    def inside(self, device: str, with_padding: bool = False) -> Node:
        window = iota((self.count, self.taps), 0, device)
        return self.coordinates(device) * self.count < (window + 1) * self.size


_Axis = _Sliding | _Uneven


def _sliding_axes(
    name: str,
    sizes: Shape,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[_Axis]:
    rank = len(sizes)
    settings = zip(
        sizes,
        per_dimension(kernel_size, rank, "kernel_size"),
        per_dimension(
            kernel_size if stride is None or stride in ((), []) else stride, rank, "stride"
        ),
        per_dimension(padding, rank, "padding", 0),
        per_dimension(dilation, rank, "dilation"),
        strict=True,
    )
    axes: list[_Axis] = []
    for size, taps, step, margin, gap in settings:
        if margin > taps // 2:
            raise ShapeError(f"{name}'s padding is {margin}; use at most half the kernel, {taps}")
        room = size + 2 * margin - gap * (taps - 1) - 1
        count = (room + (step - 1) * ceil_mode) // step + 1
        if ceil_mode and (count - 1) * step >= size + margin:
            count -= 1  # no window starts in the padding behind the input
        if count < 1 or size < 1:
            raise ShapeError(
                f"{name}'s kernel, {kernel_size}, does not fit the spatial sizes {list(sizes)}; "
                "use a smaller kernel or a larger input"
            )
        axes.append(_Sliding(size, count, taps, step, margin, gap))
    return axes


def _adaptive_axes(name: str, sizes: Shape, output_size: OutputSize) -> list[_Axis]:
    wanted = output_size if isinstance(output_size, Sequence) else [output_size] * len(sizes)
    if len(wanted) != len(sizes) or 0 in sizes:
        raise ShapeError(f"{name} cannot pool the spatial sizes {list(sizes)} to {output_size}")
    filled = [size if count is None else count for size, count in zip(sizes, wanted, strict=True)]
    return [
        _Uneven(size, count)
        if size % count
        else _Sliding(size, count, size // count, size // count)
        for size, count in zip(sizes, per_dimension(filled, len(sizes), "output_size"), strict=True)
    ]


class _Windows:
    """The input with each spatial dimension replaced by two: its windows, and their taps."""

    def __init__(self, x: Node, axes: Sequence[_Axis], fill: Scalar) -> None:
        leading = x.shape[: -len(axes)]
        self.axes = {len(leading) + 2 * n: axis for n, axis in enumerate(axes)}
        self.tap_dims = [dim + 1 for dim in self.axes]
        self.pooled_shape = (*leading, *(axis.count for axis in axes))
        for dim, axis in self.axes.items():
            x = axis.cut(x, dim, fill)
        self.values = x

    def reduce(self, x: Node, combine: Op) -> Node:
        return reduce(x, combine, self.tap_dims)

    def pooled(self, reduced: Node) -> Tensor:
        return wrap(reshape(reduced, self.pooled_shape))

    def positions(self) -> Node:
        """Each element's row-major place in its window, in the narrowest type."""
        shape, device = self.values.shape, self.values.device
        places = [iota(shape, dim, device, int32) for dim in self.tap_dims]
        position = places[0]
        for dim, place in zip(self.tap_dims[1:], places[1:], strict=True):
            position = position * shape[dim] + place
        taps = math.prod(shape[dim] for dim in self.tap_dims)
        return position.cast(uint8 if taps <= 256 else int32)

    def indices(self) -> Node:
        """Each element's row-major place in the input's spatial dimensions."""
        index = self.values.full_like(0).cast(int64)
        for dim, axis in self.axes.items():
            index = index * axis.size + spread(axis.coordinates(index.device), dim, index.shape)
        return index

    def first_holder(self, peak: Node, places: Node) -> Node:
        """The least of the `places` at which each window has its `peak` or a NaN."""
        values = self.values
        holds = values.eq(expand(peak, values.shape)) | values.ne(values)
        for dim, axis in self.axes.items():
            if inside := axis.inside(values.device):
                holds = holds & spread(inside, dim, values.shape)
        return self.reduce(where(holds, places, places.dtype.highest), Op.MIN)


def _maximum(x: Node, axes: Sequence[_Axis], return_indices: bool) -> Any:
    # Where windows overlap, an element's gradients add, and the sum must round only once.
    overlap = any(isinstance(axis, _Uneven) or axis.span > axis.stride for axis in axes)
    windows = _Windows(wide(x) if overlap else x, axes, x.dtype.lowest)
    shape = windows.values.shape
    y = peak = windows.reduce(windows.values, Op.MAX)
    if peak.requires_grad:
        # Made now, so that it is computed beside the maximum and outlives the larger input.
        positions = windows.positions()
        winner = expand(windows.first_holder(peak, positions), shape)
        y = with_gradient(
            "max pool",
            [windows.values],
            peak,
            lambda gradient: [where(positions.eq(winner), expand(gradient, shape), 0)],
        )
    y = y.cast(x.dtype)
    if return_indices:
        return windows.pooled(y), windows.pooled(windows.first_holder(peak, windows.indices()))
    return windows.pooled(y)


def _average(
    x: Node, axes: Sequence[_Axis], count_padding: bool = False, divisor: int | None = None
) -> Tensor:
    windows = _Windows(wide(x), axes, 0)
    sums = windows.reduce(windows.values, Op.ADD)
    whole, partial = 1, []
    for dim, axis in windows.axes.items():
        if inside := axis.inside(x.device, count_padding):
            partial.append(spread(reduce(inside.cast(sums.dtype), Op.ADD, [1]), dim, sums.shape))
        else:
            whole *= axis.taps
    counts = functools.reduce(operator.mul, partial, sums.full_like(whole))
    return windows.pooled((sums / (divisor or counts)).cast(x.dtype))


def _max_pool(rank: int) -> Callable[..., Any]:
    name = f"max_pool{rank}d"

    @recorded
    @keeps_channels_last
    def max_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """Each window's maximum and, if asked, its index in the flattened spatial dimensions."""
        check_spatial(x := unwrap(input), rank, name)
        sizes = x.shape[-rank:]
        axes = _sliding_axes(name, sizes, kernel_size, stride, padding, dilation, ceil_mode)
        return _maximum(x, axes, return_indices)

    return named(name, max_pool)


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    name = f"avg_pool{rank}d"

    @recorded
    @keeps_channels_last
    def avg_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """Each window's mean. That of int64 is rounded toward zero."""
        x = unwrap(input)
        check_spatial(x if x.dtype is int64 else floating(input, name), rank, name)
        if divisor_override == 0:
            raise ShapeError("divisor_override is 0; give another number, or None")
        axes = _sliding_axes(name, x.shape[-rank:], kernel_size, stride, padding, 1, ceil_mode)
        return _average(x, axes, count_include_pad, divisor_override)

    return named(name, avg_pool)


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    name = f"adaptive_max_pool{rank}d"

    @recorded
    @keeps_channels_last
    def adaptive_max_pool(
        input: Tensor, output_size: OutputSize, return_indices: bool = False
    ) -> Any:
        """The maxima of `output_size` windows that cover the input."""
        check_spatial(x := unwrap(input), rank, name)
        return _maximum(x, _adaptive_axes(name, x.shape[-rank:], output_size), return_indices)

    return named(name, adaptive_max_pool)


def _adaptive_avg_pool(rank: int) -> Callable[..., Tensor]:
    name = f"adaptive_avg_pool{rank}d"

    @recorded
    @keeps_channels_last
    def adaptive_avg_pool(input: Tensor, output_size: OutputSize) -> Tensor:
        """The means of `output_size` windows that cover the input."""
        check_spatial(x := floating(input, name), rank, name)
        return _average(x, _adaptive_axes(name, x.shape[-rank:], output_size))

    return named(name, adaptive_avg_pool)


_RANKS = (1, 2, 3)
max_pool1d, max_pool2d, max_pool3d = map(_max_pool, _RANKS)
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, _RANKS)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, _RANKS)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, _RANKS)
