"""Losses that ask for a margin between scores, or between distances."""

from __future__ import annotations

from collections.abc import Callable

from engine.base.dtypes import DType, widened
from engine.base.errors import ShapeError
from engine.frontend.checks import checked
from engine.frontend.ops.creation import arange
from engine.frontend.ops.operands import floating, wrap
from engine.frontend.ops.precision import full_precision
from engine.frontend.recorded import recorded
from engine.frontend.tensor import Tensor
from engine.nn.functional.activations import logsigmoid
from engine.nn.functional.dense import integer_indices
from engine.nn.functional.distances import pairwise_distance
from engine.nn.functional.losses import reduced
from engine.nn.functional.operands import one_of

_SQUARE_EPS = 1e-12  # PyTorch's, added to a vector's squared length


def widen(input: Tensor) -> tuple[Tensor, DType]:
    """The input in float32 or wider, and the dtype of its loss."""
    (x,) = full_precision(input._node.cast(floating(input.dtype)))
    return wrap(x.cast(widened(x.dtype))), x.dtype


def _require_one_rank(name: str, *tensors: Tensor) -> None:
    if len({x.ndim for x in tensors}) > 1:
        shapes = [list(x.shape) for x in tensors]
        raise ShapeError(f"{name} expects equal numbers of dimensions, but got {shapes}")


@recorded
def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, *, reduction: str = "mean"
) -> Tensor:
    _require_one_rank("margin_ranking_loss", input1, input2, target)
    x, dtype = widen(input1)
    return reduced((margin - target * (x - input2)).clamp_min(0)._node, reduction, dtype)


@recorded
def hinge_embedding_loss(
    input: Tensor, target: Tensor, margin: float = 1.0, *, reduction: str = "mean"
) -> Tensor:
    x, dtype = widen(input)
    losses = (margin - x).clamp_min(0).where(target != 1, 0) + x.where(target != -1, 0)
    return reduced(losses._node, reduction, dtype)


@recorded
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0, *, reduction: str = "mean"
) -> Tensor:
    if target.ndim > 1 or not input1.ndim == input2.ndim == target.ndim + 1:
        raise ShapeError(
            "cosine_embedding_loss expects two [batch, features] and a target [batch], but got "
            f"{list(input1.shape)}, {list(input2.shape)} and {list(target.shape)}"
        )
    (x, dtype), (y, _) = (widen(each) for each in (input1, input2))
    squares = ((x * x).sum(-1) + _SQUARE_EPS) * ((y * y).sum(-1) + _SQUARE_EPS)
    cosine = (x * y).sum(-1) / squares.sqrt()
    apart = (cosine - margin).clamp_min(0).where(target == -1, 0)
    return reduced(((1 - cosine).where(target == 1, 0) + apart)._node, reduction, dtype)


@recorded
def soft_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    x, dtype = widen(input)
    return reduced((-logsigmoid(x * target.expand_as(x)))._node, reduction, dtype)


@recorded
def multilabel_soft_margin_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    x, dtype = widen(input)
    losses = -(target * logsigmoid(x) + (1 - target) * logsigmoid(-x))
    losses = losses if weight is None else losses * weight
    return reduced(losses.mean(-1)._node, reduction, dtype)


def _rows(name: str, input: Tensor) -> tuple[Tensor, DType]:
    if input.ndim > 2:
        raise ShapeError(f"{name} expects [batch, classes] or [classes], not {list(input.shape)}")
    x, dtype = widen(input)
    return (x if x.ndim == 2 else x.reshape(1, -1)), dtype


@recorded
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    one_of(p, (1, 2), "p")
    x, dtype = _rows("multi_margin_loss", input)
    rows, classes = x.shape
    if target.numel() != rows or (weight is not None and weight.numel() != classes):
        raise ShapeError(f"multi_margin_loss expects {rows} labels, and {classes} weights if any")
    labels = target.reshape(rows, 1)
    shortfalls = (margin - x.gather(1, labels) + x).relu() ** p
    losses = shortfalls.where(arange(classes, device=x.device) != labels, 0).mean(1)
    losses = losses if weight is None else losses * weight.flatten()[labels.flatten()]
    return reduced(losses.reshape(target.shape)._node, reduction, dtype)


@recorded
def multilabel_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """Each row of the target lists its classes, up to the first negative number."""
    x, dtype = _rows("multilabel_margin_loss", input)
    if target.numel() != input.numel() or (input.ndim == 2 and target.shape != input.shape):
        raise ShapeError(f"the target needs shape {list(input.shape)}, not {list(target.shape)}")
    given, classes = target.reshape(x.shape), x.shape[1]
    listed = (given < 0).cumsum(1) == 0
    labels = wrap(checked(integer_indices(given.where(listed, 0), "the target"), classes))
    is_label = labels.new_zeros(x.shape).scatter_add(1, labels, listed.long()) > 0
    shortfalls = (1 - x.gather(1, labels).unsqueeze(2) + x.unsqueeze(1)).relu()
    losses = shortfalls.where(listed.unsqueeze(2) & ~is_label.unsqueeze(1), 0).sum((1, 2))
    return reduced((losses / classes).reshape(input.shape[:-1])._node, reduction, dtype)


def triplet_margin_with_distance_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    if margin <= 0:
        raise ShapeError(f"margin is {margin}; use more than 0")
    _require_one_rank("a triplet loss", anchor, positive, negative)
    distance = distance_function or pairwise_distance
    far = distance(anchor, negative)
    far = far.minimum(distance(positive, negative)) if swap else far
    near, dtype = widen(distance(anchor, positive))
    return reduced((margin + near - far).clamp_min(0)._node, reduction, dtype)


@recorded
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    def distance(x: Tensor, y: Tensor) -> Tensor:
        return pairwise_distance(x, y, p, eps)

    return triplet_margin_with_distance_loss(
        anchor,
        positive,
        negative,
        distance_function=distance,
        margin=margin,
        swap=swap,
        reduction=reduction,
    )
