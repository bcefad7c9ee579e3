"""Cross-entropy and the negative log-likelihood, over [batch, classes, ...] or [classes].

A label is compared with each class's number rather than used as an index, so that the loss and its
gradient fuse with the softmax and no float32 copy of the logits is made.
"""

from __future__ import annotations

from engine.base.dtypes import DType, int32, int64, promote_types, widened
from engine.base.errors import GradientError, ShapeError
from engine.base.opcodes import Op
from engine.frontend.checks import checked
from engine.frontend.ops.operands import unwrap
from engine.frontend.ops.precision import full_precision
from engine.frontend.recorded import recorded
from engine.frontend.tensor import Tensor
from engine.graph.movement import expand, replaced, reshape
from engine.graph.node import Node, Operand, apply, approximately, iota, same_device, where
from engine.graph.primitives import reduce
from engine.nn.functional.losses import reduced
from engine.nn.functional.operands import (
    floating,
    select,
    spread,
    total,
    wide,
    with_gradient,
)


class _Scores:
    """The input of a loss, with its class dimension and the classes' weights."""

    def __init__(self, name: str, x: Node, weight: Tensor | None) -> None:
        if x.ndim == 0:
            raise ShapeError(f"{name} expects [batch, classes, ...] or [classes], but got a scalar")
        self.name, self.x, self.dim = name, x, min(1, x.ndim - 1)
        self.classes = x.shape[self.dim]
        self.example_shape = replaced(x.shape, self.dim)
        self.weights = None if weight is None else floating(weight, name).cast(x.dtype)
        if self.weights and self.weights.shape != (self.classes,):
            raise ShapeError(
                f"{name} expects one weight for each of the {self.classes} classes, "
                f"but got shape {list(self.weights.shape)}"
            )

    def over_classes(self, values: Node, combine: Op = Op.ADD) -> Node:
        return reshape(reduce(values, combine, [self.dim]), self.example_shape)

    def for_each_class(self, values: Node) -> Node:
        return expand(reshape(values, replaced(self.x.shape, self.dim, 1)), self.x.shape)

    def weighted(self, values: Node) -> Node:
        return values * spread(self.weights, self.dim, self.x.shape) if self.weights else values

    def shifted(self) -> tuple[Node, Node, Node]:
        """The largest logit, the logits less it, and the log of the sum of their exponentials."""
        peak = self.over_classes(self.x.detach(), Op.MAX)
        shifted = self.x - self.for_each_class(peak)
        return peak, shifted, apply(Op.LOG, self.over_classes(approximately(Op.EXP, shifted)))


class _Labels:
    """Which class each example has, and how much the example counts."""

    def __init__(self, scores: _Scores, target: Node, ignore_index: int) -> None:
        x, name = scores.x, scores.name
        if x.ndim == 1 and target.shape == (1,):
            target = reshape(target, ())
        if not target.dtype.is_integer or target.shape != scores.example_shape:
            raise ShapeError(
                f"{name} of an input {list(x.shape)} expects integer labels of shape "
                f"{list(scores.example_shape)}, but got {target.dtype} {list(target.shape)}; "
                f"the classes are the input's dimension {scores.dim}"
            )
        if scores.weights and scores.weights.requires_grad:
            raise GradientError(f"{name} has no gradient for the class weights; detach them")
        same_device(x, target)
        target = target.cast(int64)
        self.kept = target.ne(ignore_index)
        label = checked(where(self.kept, target, 0), scores.classes)
        classes = iota(x.shape, scores.dim, x.device, int32)
        self.chosen = classes.eq(scores.for_each_class(label.cast(int32)))
        self.weights = select(scores.weights, 0, label) if scores.weights else None
        # A mean's divisor. Known before the scores are read, it lets the gradient share their pass.
        self.weight_in_all = total(where(self.kept, self.weights or self.kept.cast(x.dtype), 0))

    def weighted(self, values: Node) -> Node:
        return values * self.weights if self.weights else values

    def reduced(self, losses: Node, reduction: str, dtype: DType) -> Tensor:
        return reduced(where(self.kept, losses, 0), reduction, dtype, self.weight_in_all)


@recorded
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    (x,) = full_precision(floating(input, "nll_loss"))
    scores = _Scores("nll_loss", wide(x), weight)
    labels = _Labels(scores, unwrap(target), ignore_index)
    losses = labels.weighted(-scores.over_classes(where(labels.chosen, scores.x, 0)))
    return labels.reduced(losses, reduction, x.dtype)


@recorded
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The target holds labels, or has the input's shape and holds each class's probability."""
    name = "cross_entropy"
    if not 0 <= label_smoothing <= 1:
        raise ShapeError(f"label_smoothing is {label_smoothing}; use a value from 0 to 1")
    x, truth = full_precision(floating(input, name), unwrap(target))
    if truth.shape == x.shape and truth.dtype.is_floating_point:
        if ignore_index >= 0:
            raise ShapeError("ignore_index applies to labels, but the target holds probabilities")
        dtype = promote_types(x.dtype, truth.dtype)
        scores = _Scores(name, x.cast(widened(dtype)), weight)
        losses = _of_probabilities(scores, truth.cast(widened(dtype)), label_smoothing)
        return reduced(losses, reduction, dtype)
    scores = _Scores(name, wide(x), weight)
    labels = _Labels(scores, truth, ignore_index)
    # The compiler then sees that the ignored examples' logits and gradients need no computing.
    scores.x = wide(where(scores.for_each_class(labels.kept), x, 0))
    return labels.reduced(_of_labels(scores, labels, label_smoothing), reduction, x.dtype)


def _of_probabilities(scores: _Scores, probabilities: Node, smoothing: float) -> Node:
    if smoothing:
        probabilities = probabilities * (1 - smoothing) + smoothing / scores.classes
    _, shifted, log_sum = scores.shifted()
    surprise = scores.for_each_class(log_sum) - shifted
    return scores.over_classes(scores.weighted(probabilities) * surprise)


def _of_labels(scores: _Scores, labels: _Labels, smoothing: float) -> Node:
    peak, shifted, log_sum = scores.shifted()
    chosen = scores.over_classes(where(labels.chosen, scores.x, 0))  # need not wait for the peak
    losses = labels.weighted(log_sum - (chosen - peak))
    share = smoothing / max(scores.classes, 1)  # of the target's mass, for every class
    all_weights: Operand = scores.classes
    if scores.weights:
        all_weights = expand(total(scores.weights), losses.shape)
    if smoothing:
        everywhere = log_sum * all_weights - scores.over_classes(scores.weighted(shifted))
        losses = losses * (1 - smoothing) + everywhere * share

    def backward(gradient: Node) -> list[Node]:
        """The softmax times the target's whole mass, less the target."""
        mass = on_label = labels.weighted(gradient * (1 - smoothing))
        target = where(labels.chosen, scores.for_each_class(on_label), 0)
        if smoothing:
            mass = mass + gradient * share * all_weights
            target = target + scores.weighted(scores.for_each_class(gradient * share))
        factor = scores.for_each_class(mass * apply(Op.EXP, -log_sum))
        return [apply(Op.FMA, approximately(Op.EXP, shifted), factor, -target)]

    return with_gradient(scores.name, [scores.x], losses, backward)
