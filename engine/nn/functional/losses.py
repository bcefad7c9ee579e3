"""Losses over real-valued targets, and the reductions that all losses share.

They compute in float32 or wider, and return float32 under autocast.
"""

from __future__ import annotations

import warnings

from engine.base.dtypes import DType, promote_types, widened
from engine.base.errors import ShapeError
from engine.base.opcodes import Op
from engine.base.requirements import Requirement
from engine.frontend.checks import within
from engine.frontend.ops.operands import broadcast_shapes, unwrap, wrap
from engine.frontend.ops.precision import full_precision
from engine.frontend.recorded import recorded
from engine.frontend.tensor import Tensor
from engine.graph.movement import expand
from engine.graph.node import Node, apply, where
from engine.nn.functional.activations import log_logistic
from engine.nn.functional.operands import floating, one_of, total, with_gradient

_LEAST_LOG = -100.0  # PyTorch's bound, which keeps the loss of a certain mistake finite


def reduced(losses: Node, reduction: str, dtype: DType, divisor: Node | None = None) -> Tensor:
    """A mean of weighted losses has the sum of their weights as its `divisor`."""
    one_of(reduction, ("mean", "sum", "none"), "reduction")
    result = losses if reduction == "none" else total(losses)
    if reduction == "mean":
        result = result / (divisor or losses.numel)
    return wrap(result.cast(dtype))


def _pair(name: str, input: Tensor, target: Tensor) -> tuple[Node, Node, DType]:
    """The prediction and the target, widened and of one shape, and the result's dtype."""
    x, y = full_precision(floating(input, name), unwrap(target))
    shape = broadcast_shapes(x.shape, y.shape)
    dtype = promote_types(x.dtype, y.dtype)
    return expand(x.cast(widened(dtype)), shape), expand(y.cast(widened(dtype)), shape), dtype


def _mismatch(name: str, input: Tensor, target: Tensor) -> ShapeError:
    return ShapeError(
        f"{name} expects a target of the input's shape, {list(input.shape)}, "
        f"but got {list(target.shape)}"
    )


def _errors(name: str, input: Tensor, target: Tensor) -> tuple[Node, DType]:
    x, y, dtype = _pair(name, input, target)
    if input.shape != target.shape:
        warnings.warn(f"{_mismatch(name, input, target)}; they are broadcast", stacklevel=3)
    return x - y, dtype


def _like(weight: Tensor, losses: Node) -> Node:
    return expand(unwrap(weight).cast(losses.dtype), losses.shape)


def _weighted_mean(losses: Node, weight: Tensor | None, reduction: str, dtype: DType) -> Tensor:
    if weight is None:
        return reduced(losses, reduction, dtype)
    if weight.shape != losses.shape:
        raise ShapeError(f"the weight needs shape {list(losses.shape)}, not {list(weight.shape)}")
    weights = _like(weight, losses)
    return reduced(losses * weights, reduction, dtype, total(weights))


def _weighted(losses: Node, weight: Tensor | None) -> Node:
    return losses if weight is None else losses * _like(weight, losses)


def mse_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None
) -> Tensor:
    errors, dtype = _errors("mse_loss", input, target)
    return _weighted_mean(errors * errors, weight, reduction, dtype)


def l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None
) -> Tensor:
    errors, dtype = _errors("l1_loss", input, target)
    return _weighted_mean(apply(Op.ABS, errors), weight, reduction, dtype)


def _huber(errors: Node, delta: float) -> Node:
    size = apply(Op.ABS, errors)
    return where(size < delta, errors * errors * 0.5, (size - 0.5 * delta) * delta)


def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    if beta < 0:
        raise ShapeError(f"beta is {beta}; use 0 or more")
    errors, dtype = _errors("smooth_l1_loss", input, target)
    return reduced(_huber(errors, beta) / beta if beta else apply(Op.ABS, errors), reduction, dtype)


def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    if delta <= 0:
        raise ShapeError(f"delta is {delta}; use more than 0")
    errors, dtype = _errors("huber_loss", input, target)
    return reduced(_weighted(_huber(errors, delta), weight), reduction, dtype)


@recorded
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The input holds probabilities, and so does the target."""
    name = "binary_cross_entropy"
    x, y, dtype = _pair(name, input, target)
    if input.shape != target.shape:
        raise _mismatch(name, input, target)
    x, y = within(x, 0, 1, Requirement.BCE_INPUT), within(y, 0, 1, Requirement.BCE_TARGET)
    log_yes = apply(Op.MAX, apply(Op.LOG, x), _LEAST_LOG)
    log_no = apply(Op.MAX, apply(Op.LOG1P, -x), _LEAST_LOG)

    def backward(gradient: Node) -> list[Node]:
        slope = (x - y) / apply(Op.MAX, x * (1 - x), 1e-12)
        return [gradient * slope, gradient * (log_no - log_yes)]

    losses = with_gradient(name, [x, y], (y - 1) * log_no - y * log_yes, backward)
    return reduced(_weighted(losses, weight), reduction, dtype)


@recorded
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    name = "binary_cross_entropy_with_logits"
    x, y, dtype = _pair(name, input, target)
    if input.shape != target.shape:
        raise _mismatch(name, input, target)
    log_yes = log_logistic(x)
    if pos_weight is not None:
        log_yes = log_yes * ((_like(pos_weight, x) - 1) * y + 1)
    return reduced(_weighted((1 - y) * x - log_yes, weight), reduction, dtype)


@recorded
def kl_div(
    input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """The input holds log-probabilities. "batchmean" is the divergence as mathematics has it."""
    one_of(reduction, ("mean", "batchmean", "sum", "none"), "reduction")
    x, y, dtype = _pair("kl_div", input, target)
    if log_target:
        losses = apply(Op.EXP, y) * (y - x)
    else:
        losses = y * (apply(Op.LOG, where(y.eq(0), 1, y)) - x)
    if reduction == "batchmean":
        return wrap((total(losses) / (input.shape[0] if input.ndim else 1)).cast(dtype))
    return reduced(losses, reduction, dtype)
