"""Negative log-likelihoods of counts, of real values, and of unaligned sequences."""

from __future__ import annotations

import math
from collections.abc import Sequence

from engine.base.errors import GradientError, ShapeError
from engine.base.requirements import Requirement
from engine.frontend.checks import checked, required, within
from engine.frontend.ops.creation import arange, as_tensor
from engine.frontend.ops.joining import stack
from engine.frontend.ops.operands import wrap
from engine.frontend.recorded import recorded
from engine.frontend.tensor import Tensor
from engine.graph.node import Node, grad_mode
from engine.graph.primitives import call
from engine.nn.functional.dense import integer_indices
from engine.nn.functional.losses import reduced
from engine.nn.functional.margins import widen
from engine.nn.functional.operands import select, with_gradient
from engine.nn.functional.padding import pad
from engine.nn.functional.recurrence import stacked_steps, step_numbers

Lengths = Tensor | Sequence[int] | int


@recorded
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Tensor:
    x, dtype = widen(input)
    losses = x.exp() - target * x if log_input else x - target * (x + eps).log()
    if full:
        count = target.to(x.dtype).where(target > 1, 1)
        stirling = count * count.log() - count + 0.5 * (2 * math.pi * count).log()
        losses = losses + stirling.where(target > 1, 0)
    return reduced(losses._node, reduction, dtype)


@recorded
def gaussian_nll_loss(
    input: Tensor,
    target: Tensor,
    var: Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    x, dtype = widen(input)
    var = var.to(x.dtype) if isinstance(var, Tensor) else x.new_full(x.shape, var)
    if var.shape != x.shape and var.shape == x.shape[:-1]:
        var = var.unsqueeze(-1)
    if var.ndim != x.ndim:
        raise ShapeError(f"a var of shape {list(var.shape)} does not fit {list(x.shape)}")
    given = required(var._node, ~(var._node < 0), Requirement.VARIANCE)
    var = wrap(with_gradient("floor", [given], wrap(given).clamp_min(eps)._node, lambda g: [g]))
    losses = 0.5 * (var.log() + (x - target) ** 2 / var + full * math.log(2 * math.pi))
    return reduced(losses._node, reduction, dtype)


def _lengths(given: Lengths, like: Tensor, most: int) -> Tensor:
    lengths = as_tensor(given, device=like.device).flatten()
    if len(lengths) != like.shape[1]:
        raise ShapeError(f"ctc_loss expects {like.shape[1]} lengths, but got {len(lengths)}")
    return wrap(within(integer_indices(lengths, "ctc_loss"), 0, most, Requirement.LENGTHS)).long()


def _shifted(x: Tensor, by: int, fill: float) -> Tensor:
    return pad(x, (by, 0), value=fill)[..., :-by]


def _log_sum(*terms: Tensor) -> Tensor:
    peak = terms[0].maximum(terms[1]).maximum(terms[2])
    peak = peak.where(peak != -math.inf, 0)
    first, second, third = ((term - peak).exp() for term in terms)
    return (first + second + third).log() + peak


@recorded
def _advance(paths: Tensor, emitted: Tensor, may_skip: Tensor) -> Tensor:
    skipping = _shifted(paths, 2, -math.inf).where(may_skip, -math.inf)
    return wrap((_log_sum(paths, _shifted(paths, 1, -math.inf), skipping) + emitted)._node.copy())


def _paths(emissions: Tensor, states: Tensor) -> Tensor:
    """The log-probability of being in each state, before the first step and after each."""
    place = arange(states.shape[1], device=states.device)
    may_skip = (place % 2 == 1) & (states != _shifted(states, 2, -1))
    steps = [emissions.new_zeros(states.shape).where(place == 0, -math.inf)]
    numbers = step_numbers(len(emissions) + 1, emissions._device)
    for number in numbers[:-1]:
        steps.append(_advance(steps[-1], wrap(select(emissions._node, 0, number)), may_skip))
    return wrap(stacked_steps([step._node for step in steps], numbers))


def _mirrored(x: Tensor, dim: int, lengths: Tensor) -> Tensor:
    """Each sequence of [time, batch, states] reversed within its own length."""
    place = arange(x.shape[dim], device=x.device).view((-1, 1, 1) if dim == 0 else (1, 1, -1))
    return x.gather(dim, (lengths.view(1, -1, 1) - 1 - place).clamp_min(0).expand(x.shape))


def _alignments(
    scores: Tensor, labels: Tensor, times: Tensor, counts: Tensor, blank: int, zero_infinity: bool
) -> Node:
    """Each sequence's loss. Its states are its labels, with a blank before, between and after."""
    x, blanks = scores.detach(), labels.new_full(labels.shape, blank)
    states = pad(stack([blanks, labels], 2).flatten(1), (0, 1), value=blank)
    index, sizes = states.expand(len(x), -1, -1), 2 * counts + 1
    emissions = x.gather(2, index)
    forward = _paths(emissions, states)
    last = forward.gather(0, times.view(1, -1, 1).expand(1, *states.shape))[0]
    place = arange(states.shape[1], device=x.device)
    to_end = sizes.unsqueeze(1) - place
    losses = -last.where((to_end == 1) | (to_end == 2), -math.inf).logsumexp(1)
    kept = losses != math.inf if zero_infinity else times >= 0

    def backward(gradient: Node) -> list[Node]:
        """As PyTorch's, it has the term that the gradient of a log-softmax takes away again."""
        if grad_mode.enabled:
            raise GradientError("ctc_loss has first-order gradients only")

        def turned(values: Tensor) -> Tensor:
            return _mirrored(_mirrored(values, 0, times), 2, sizes)

        backwards = turned(_paths(turned(emissions), _mirrored(states[None], 2, sizes)[0])[1:])
        through = (forward[1:] + backwards - emissions + losses.view(1, -1, 1)).exp()
        through = through.where((to_end > 0) & (emissions != -math.inf), 0)
        slopes = x.exp() - x.new_zeros(x.shape).scatter_add(2, index, through)
        counted = (arange(len(x), device=x.device).unsqueeze(1) < times) & kept
        return [(slopes * wrap(gradient).view(1, -1, 1)).where(counted.unsqueeze(2), 0)._node]

    value = losses.where(kept, 0)._node
    if not scores.requires_grad or not grad_mode.enabled:
        return value
    return call("ctc_loss", [scores._node], [value], lambda found: backward(*filter(None, found)))[
        0
    ]


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Targets that are joined end to end have their lengths read, which `jit` refuses."""
    x, dtype = widen(log_probs)
    if x.ndim not in (2, 3) or targets.ndim not in (1, 2) or not 0 <= blank < x.shape[-1]:
        raise ShapeError(
            "ctc_loss expects [time, batch, classes], targets of one or two dimensions and a blank "
            f"among the classes, but got {list(x.shape)}, {list(targets.shape)} and {blank}"
        )
    if x.ndim == 2:
        x, targets = x.unsqueeze(1), targets.reshape(1, -1)
    labels = wrap(integer_indices(targets.to(x.device), "ctc_loss")).long()
    times, counts = (
        _lengths(input_lengths, x, len(x)),
        _lengths(target_lengths, x, labels.shape[-1]),
    )
    if labels.ndim == 1:
        sizes = counts.tolist()
        if sum(sizes) != len(labels):
            raise ShapeError(f"the target lengths add up to {sum(sizes)}, not to {len(labels)}")
        places = (counts.cumsum(0) - counts).unsqueeze(1) + arange(max(sizes), device=x.device)
        labels = labels[places.clamp_max(len(labels) - 1)]
    labels = labels.where(arange(labels.shape[1], device=x.device) < counts.unsqueeze(1), blank)
    labels = wrap(checked(labels._node, x.shape[2]))
    losses = wrap(_alignments(x, labels, times, counts, blank, zero_infinity))
    losses = losses / counts.clamp_min(1) if reduction == "mean" else losses
    return reduced(losses.reshape(log_probs.shape[1:-1])._node, reduction, dtype)
