"""Normalization. Statistics are float32 or wider, and the result has the input's dtype."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from engine.base.dtypes import bfloat16, float64, widened
from engine.base.errors import ShapeError
from engine.base.opcodes import Op
from engine.frontend.ops.operands import integers, keeps_channels_last, wide_dtype, wrap
from engine.frontend.recorded import recorded
from engine.frontend.tensor import Tensor
from engine.graph.movement import expand, replaced, reshape
from engine.graph.node import Node, Shape, apply, same_device, where
from engine.graph.primitives import reduce
from engine.nn.functional.operands import (
    Sizes,
    floating,
    placed,
    sum_to,
    wide,
    with_gradient,
)
from engine.nn.functional.padding import pad


class _Statistics:
    """The mean and the biased variance over `dims`. Uncentred, the mean is zero.

    Where a second pass would read memory again, `coarse` values do with one: the mean square less
    the squared mean loses no more in float32 than their rounding to bfloat16 already has.
    """

    def __init__(
        self, x: Node, dims: Iterable[int], centred: bool = True, coarse: bool = False
    ) -> None:
        self.x, self.dims, self.centred = x, tuple(dims), centred
        self.count = math.prod(x.shape[dim] for dim in self.dims)
        self.mean = self.average(self.sum(x))
        self.deviation = x - expand(self.mean, x.shape) if centred else x
        if coarse:
            difference = self.average(self.sum(x * x)) - self.mean * self.mean
            self.variance = where(difference < 0, 0, difference)
        else:
            self.variance = self.average(self.sum(self.deviation * self.deviation))

    def sum(self, values: Node) -> Node:
        return reduce(values, Op.ADD, self.dims)

    def average(self, sums: Node) -> Node:
        return sums / max(self.count, 1)


def _normalized(
    name: str, statistics: _Statistics, weight: Node | None, bias: Node | None, eps: float
) -> Node:
    """`weight` and `bias` broadcast to the input, and have as many dimensions."""
    deviation, shape = statistics.deviation, statistics.x.shape
    scale = inverse = 1 / apply(Op.SQRT, statistics.variance + eps)
    # A weight that is constant over the statistics' dimensions joins the factor at its small shape.
    varying = weight if weight and any(weight.shape[d] != 1 for d in statistics.dims) else None
    if weight and not varying:
        scale = inverse * expand(weight, inverse.shape)
    y = deviation * expand(scale, shape)
    y = y * expand(varying, shape) if varying else y
    y = y + expand(bias, shape) if bias else y

    def backward(gradient: Node) -> list[Node]:
        pulled = gradient * expand(varying, shape) if varying else gradient
        along = statistics.sum(pulled * deviation) * inverse  # the sum of gradient × normalized
        rest = pulled - deviation * expand(statistics.average(along) * inverse, shape)
        if statistics.centred:
            rest = rest - expand(statistics.average(statistics.sum(pulled)), shape)
        gradients = [rest * expand(scale, shape)]
        if weight:
            terms = gradient * (deviation * expand(inverse, shape)) if varying else along
            gradients.append(sum_to(terms, weight.shape))
        if bias:
            gradients.append(sum_to(gradient, bias.shape))
        return gradients

    return with_gradient(name, [node for node in (statistics.x, weight, bias) if node], y, backward)


def _factor(name: str, tensor: Tensor | None, x: Node, dim: int, shape: Shape) -> Node | None:
    """A weight, bias or statistic of `shape`, ready to broadcast along `x` from `dim` on."""
    if tensor is None:
        return None
    node = floating(tensor, name)
    same_device(x, node)
    if node.shape != shape:
        raise ShapeError(
            f"{name} of an input {list(x.shape)} expects parameters and statistics of shape "
            f"{list(shape)}, but got {list(node.shape)}"
        )
    return placed(node.cast(widened(x.dtype)), dim, x.ndim)


def _per_channel(name: str, x: Node, *tensors: Tensor | None) -> list[Node | None]:
    if x.ndim < 2:
        raise ShapeError(f"{name} expects [batch, channels, ...], but got shape {list(x.shape)}")
    return [_factor(name, tensor, x, 1, x.shape[1:2]) for tensor in tensors]


def _track(running: Tensor | None, observed: Node, momentum: float | Tensor) -> None:
    """Move a running statistic towards the batch's mean of the observed one."""
    if running is None:
        return
    observed = observed.detach()
    if (batch := observed.shape[0]) > 1:
        observed = reduce(observed, Op.ADD, [0]) / batch
    old = wide(running._node.detach())
    new = reshape(observed, old.shape).cast(old.dtype)
    rate = (
        expand(momentum._node.cast(old.dtype), old.shape)
        if isinstance(momentum, Tensor)
        else momentum
    )
    running._write((old * (1 - rate) + new * rate).cast(running.dtype))


def _channel_norm(
    name: str,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dims: Sequence[int] | None,
    momentum: float | Tensor,
    eps: float,
) -> Tensor:
    """Normalize by the statistics over `dims`, or by the running ones if that is None."""
    x = wide(floating(input, name))
    mean, variance, scale, shift = _per_channel(name, x, running_mean, running_var, weight, bias)
    if dims is None:
        if mean is None or variance is None:
            raise ShapeError(f"{name} needs running_mean and running_var outside of training")
        factor = 1 / apply(Op.SQRT, variance.detach() + eps)
        y = (x - expand(mean.detach(), x.shape)) * expand(
            factor * scale if scale else factor, x.shape
        )
        return wrap((y + expand(shift, x.shape) if shift else y).cast(input.dtype))
    statistics = _Statistics(x, dims, coarse=input.dtype is bfloat16)
    if statistics.count == 1:
        raise ShapeError(
            f"{name} needs more than one value per channel to train, but got shape "
            f"{list(x.shape)}; use a larger input, or call .eval()"
        )
    y = _normalized(name, statistics, scale, shift, eps)
    if x.numel:
        unbiased = statistics.variance * (statistics.count / (statistics.count - 1))
        _track(running_mean, statistics.mean, momentum)
        _track(running_var, unbiased, momentum)
    return wrap(y.cast(input.dtype))


@recorded
@keeps_channels_last
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if eps < 0 or (training and eps == 0):
        raise ShapeError(f"eps is {eps}; batch_norm needs more than 0 to train, and else 0 or more")
    dims = [0, *range(2, input.ndim)] if training else None
    tensors = input, running_mean, running_var, weight, bias
    return _channel_norm("batch_norm", *tensors, dims, momentum, eps)


@recorded
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    dims = range(2, input.ndim) if use_input_stats else None
    tensors = input, running_mean, running_var, weight, bias
    return _channel_norm("instance_norm", *tensors, dims, momentum, eps)


@recorded
@keeps_channels_last
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    x = wide(floating(input, "group_norm"))
    factors = _per_channel("group_norm", x, weight, bias)
    check_groups(x.shape[1], num_groups)
    if x.numel == num_groups:
        raise ShapeError(f"group_norm needs more than one value per group, but got {list(x.shape)}")

    def grouped(node: Node) -> Node:
        return reshape(node, replaced(node.shape, 1, num_groups, x.shape[1] // num_groups))

    scale, shift = (factor and grouped(factor) for factor in factors)
    statistics = _Statistics(grouped(x), range(2, x.ndim + 1), coarse=input.dtype is bfloat16)
    y = _normalized("group_norm", statistics, scale, shift, eps)
    return wrap(reshape(y.cast(wide_dtype(input._node)), x.shape))


def check_groups(channels: int, groups: int) -> None:
    if groups < 1 or channels % groups:
        raise ShapeError(f"{channels} channels do not split into {groups} groups; choose a divisor")


def _trailing_norm(
    name: str,
    x: Node,
    normalized_shape: Sizes,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centred: bool,
) -> Tensor:
    shape = integers([normalized_shape])
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(
            f"{name} expects an input whose shape ends with {list(shape)}, but got {list(x.shape)}"
        )
    first = x.ndim - len(shape)
    scale, shift = (_factor(name, tensor, x, first, shape) for tensor in (weight, bias))
    statistics = _Statistics(wide(x), range(first, x.ndim), centred)
    return wrap(_normalized(name, statistics, scale, shift, eps).cast(wide_dtype(x)))


@recorded
def layer_norm(
    input: Tensor,
    normalized_shape: Sizes,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    x = floating(input, "layer_norm")
    return _trailing_norm("layer_norm", x, normalized_shape, weight, bias, eps, centred=True)


@recorded
def rms_norm(
    input: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`eps` defaults to the machine epsilon of the type that the statistics have."""
    x = floating(input, "rms_norm")
    if eps is None:
        eps = 2.0**-52 if x.dtype is float64 else 2.0**-23
    return _trailing_norm("rms_norm", x, normalized_shape, weight, None, eps, centred=False)


@recorded
def normalize(input: Tensor, p: float = 2.0, dim: Sizes = 1, eps: float = 1e-12) -> Tensor:
    """Divide by the p-norm along `dim`, or by `eps` where that is larger."""
    x = input.to(widened(floating(input, "normalize").dtype))
    return (x / x.norm(p, dim=dim, keepdim=True).clamp(min=eps)).to(wide_dtype(input._node))


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    if input.ndim < 3:
        raise ShapeError(f"expected [batch, channels, ...], but got {list(input.shape)}")
    squares = pad((input * input).movedim(1, -1), (size // 2, (size - 1) // 2))
    if not input.numel():
        return input.clone()
    rounding = None if input.is_floating_point() else "trunc"
    means = squares.unfold(-1, size, 1).sum(-1).div(size, rounding_mode=rounding)
    return input / (means.movedim(-1, 1) * alpha + k) ** beta
