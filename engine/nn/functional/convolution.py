"""Convolutions and their transposes. Each is one contraction over sliding windows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from engine.base.errors import ShapeError
from engine.frontend.ops.operands import keeps_channels_last, unwrap, wrap
from engine.frontend.ops.precision import allows_tf32, lower_precision
from engine.frontend.recorded import recorded
from engine.frontend.tensor import Tensor
from engine.graph.contraction import Window, contract, left_gradient, right_gradient
from engine.graph.movement import replaced, reshape
from engine.graph.node import Node, Shape, const
from engine.nn.functional.dense import add_bias
from engine.nn.functional.operands import (
    Sizes,
    check_spatial,
    named,
    one_of,
    per_dimension,
    with_gradient,
)


@dataclass(frozen=True)
class _Geometry:
    stride: Shape
    dilation: Shape
    before: Shape  # zeros in front of each spatial dimension; those behind follow from the sizes
    groups: int

    def convolve(self, x: Node, filters: Node, sizes: Shape) -> Node:
        """Both operands and the result have their channels split by group, if there are groups."""
        steps = zip(self.stride, self.dilation, self.before, strict=True)
        windows = [
            Window(f"position{dim}", stride, f"tap{dim}", dilation, -before)
            for dim, (stride, dilation, before) in enumerate(steps)
        ]
        group = {"group": self.groups} if self.groups > 1 else {}
        batch = {"batch": x.shape[0]} if x.ndim > filters.ndim - 1 else {}
        positions = {window.outer: size for window, size in zip(windows, sizes, strict=True)}
        return contract(
            x,
            [*batch, *group, "in", *windows],
            filters,
            [*group, "out", "in", *(window.inner for window in windows)],
            {**batch, **group, "out": filters.shape[len(group)], **positions},
            allows_tf32(x),
        )

    def split(self, x: Node, dim: int) -> Node:
        if self.groups == 1:
            return x
        return reshape(x, replaced(x.shape, dim, self.groups, x.shape[dim] // self.groups))


def _operands(
    name: str, rank: int, input: Tensor, weight: Tensor, groups: int
) -> tuple[Node, Node]:
    x, filters = lower_precision(unwrap(input), unwrap(weight))
    check_spatial(x, rank, name)
    if filters.ndim != rank + 2 or 0 in filters.shape[2:]:
        raise ShapeError(
            f"{name} expects a weight with two dimensions of channels and {rank} of a kernel, "
            f"but got shape {list(filters.shape)}"
        )
    if groups < 1 or filters.shape[0] % groups:
        raise ShapeError(
            f"{name} cannot split the weight's first dimension, {filters.shape[0]}, into "
            f"{groups} groups; choose a divisor"
        )
    return x, filters


def _check_channels(
    name: str, x: Node, filters: Node, bias: Tensor | None, inputs: int, outputs: int
) -> None:
    given = x.shape[1 - filters.ndim]
    if given != inputs:
        raise ShapeError(
            f"{name} with a weight of shape {list(filters.shape)} expects {inputs} channels, but "
            f"the input {list(x.shape)} has {given}; channels come before the spatial dimensions"
        )
    if bias is not None and unwrap(bias).shape != (outputs,):
        raise ShapeError(f"{name} expects a bias of shape [{outputs}], but got {list(bias.shape)}")


def spans(kernel: Shape, dilation: Shape) -> Shape:
    """The extent of the dilated kernel along each spatial dimension."""
    return tuple(gap * (taps - 1) + 1 for taps, gap in zip(kernel, dilation, strict=True))


def padding_pairs(padding: Sizes | str, span: Shape, stride: Shape) -> list[tuple[int, int]]:
    """The padding before and after each spatial dimension."""
    if not isinstance(padding, str):
        return [(amount, amount) for amount in per_dimension(padding, len(span), "padding", 0)]
    one_of(padding, ("same", "valid"), "padding")
    if padding == "valid":
        return [(0, 0)] * len(span)
    if max(stride) > 1:
        raise ShapeError(f"padding='same' needs a stride of 1, but got {stride}; pad by a number")
    return [((extent - 1) // 2, extent // 2) for extent in span]


def _convolution(rank: int) -> Callable[..., Tensor]:
    name = f"conv{rank}d"

    @recorded
    @keeps_channels_last
    def convolution(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        """Correlate [batch, in, ...] with a weight [out, in / groups, ...]."""
        x, filters = _operands(name, rank, input, weight, groups)
        channel, outputs = x.ndim - rank - 1, filters.shape[0]
        _check_channels(name, x, filters, bias, filters.shape[1] * groups, outputs)
        stride = per_dimension(stride, rank, "stride")
        dilation = per_dimension(dilation, rank, "dilation")
        span = spans(filters.shape[2:], dilation)
        pairs = padding_pairs(padding, span, stride)
        padded = [size + sum(pair) for size, pair in zip(x.shape[-rank:], pairs, strict=True)]
        sizes = tuple((padded[dim] - span[dim]) // stride[dim] + 1 for dim in range(rank))
        if min(sizes) < 1:
            raise ShapeError(
                f"{name}'s kernel spans {list(span)}, more than the padded input, {padded}; "
                "pad more, or use a larger input"
            )
        geometry = _Geometry(stride, dilation, tuple(before for before, _ in pairs), groups)
        y = geometry.convolve(geometry.split(x, channel), geometry.split(filters, 0), sizes)
        y = reshape(y, (*x.shape[:channel], outputs, *sizes))
        return wrap(add_bias(y, bias, channel))

    return named(name, convolution)


def _transpose(geometry: _Geometry, x: Node, filters: Node, sizes: Shape) -> Node:
    """The input gradient of the convolution that takes `sizes` to the shape of `x`."""
    rank = len(sizes)
    shape = (*x.shape[: -rank - 1], filters.shape[-rank - 1], *sizes)

    def forward(y: Node) -> Node:
        return geometry.convolve(y, filters, x.shape[-rank:])

    def backward(gradient: Node) -> list[Node]:
        """Two whole contractions, where the rules would give two for each phase of the stride."""
        convolved = forward(gradient)
        return [convolved, right_gradient(convolved, x)]

    y = left_gradient(forward(const(0, shape, x.dtype, x.device)), x)
    return with_gradient("transposed convolution", [x, filters], y, backward)


def _transposed_convolution(rank: int) -> Callable[..., Tensor]:
    name = f"conv_transpose{rank}d"

    @recorded
    @keeps_channels_last
    def transposed_convolution(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        """Spread [batch, in, ...] with a weight [in, out / groups, ...]."""
        x, filters = _operands(name, rank, input, weight, groups)
        channel, outputs = x.ndim - rank - 1, filters.shape[1] * groups
        _check_channels(name, x, filters, bias, filters.shape[0], outputs)
        stride = per_dimension(stride, rank, "stride")
        dilation = per_dimension(dilation, rank, "dilation")
        padding = per_dimension(padding, rank, "padding", 0)
        extra = per_dimension(output_padding, rank, "output_padding", 0)
        if any(extra[dim] >= max(stride[dim], dilation[dim]) for dim in range(rank)):
            raise ShapeError(
                f"output_padding is {extra}; keep it below the stride, {stride}, "
                f"or the dilation, {dilation}"
            )
        least = transposed_sizes(x.shape, spans(filters.shape[2:], dilation), stride, padding)
        sizes = tuple(size + more for size, more in zip(least, extra, strict=True))
        if min(sizes) < 1:
            raise ShapeError(f"{name} of {list(x.shape)} would have sizes {list(sizes)}; pad less")
        geometry = _Geometry(stride, dilation, padding, groups)
        y = _transpose(geometry, geometry.split(x, channel), geometry.split(filters, 0), sizes)
        y = reshape(y, (*x.shape[:channel], outputs, *sizes))
        return wrap(add_bias(y, bias, channel))

    return named(name, transposed_convolution)


def transposed_sizes(shape: Shape, span: Shape, stride: Shape, padding: Shape) -> Shape:
    """The spatial sizes of a transposed convolution of `shape`, without output padding."""
    return tuple(
        (size - 1) * stride[dim] + span[dim] - 2 * padding[dim]
        for dim, size in enumerate(shape[-len(span) :])
    )


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed_convolution, (1, 2, 3))
