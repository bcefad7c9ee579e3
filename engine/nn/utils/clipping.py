"""Gradient clipping. It reads no value unless asked to, so it works inside `jit`.

`foreach` changes nothing here: the compiler decides what shares a kernel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from engine.autograd import no_grad
from engine.base.dtypes import promote_types, widened
from engine.base.errors import GradientError
from engine.frontend.jit import can_replay, jit
from engine.frontend.ops.creation import zeros
from engine.frontend.tensor import Tensor


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [gradient for p in _listed(parameters) if (gradient := p.grad) is not None]


def _norm(tensors: list[Tensor], order: float) -> Tensor:
    """In float32 or wider. The parts are combined one by one, so that this fuses."""
    wide = [tensor.to(widened(tensor.dtype)) for tensor in tensors]
    norms = [tensor.norm(order).to(tensors[0].device) for tensor in wide]
    if math.isinf(order):
        return functools.reduce(Tensor.maximum if order > 0 else Tensor.minimum, norms)
    if order == 0:
        return functools.reduce(Tensor.add, [(norm != 0).to(norm.dtype) for norm in norms])
    return functools.reduce(Tensor.add, [norm**order for norm in norms]) ** (1 / order)


def _checked_norm(tensors: list[Tensor], norm_type: float, error_if_nonfinite: bool) -> Tensor:
    total = _norm(tensors, float(norm_type)) if tensors else zeros(())
    if error_if_nonfinite and not math.isfinite(value := total.item()):
        raise GradientError(
            f"the gradients' norm is {value}, so they cannot be clipped; skip this step, "
            "or lower the learning rate"
        )
    return total


def _narrowed(total: Tensor, tensors: list[Tensor]) -> Tensor:
    dtypes = [tensor.dtype for tensor in tensors] or [total.dtype]
    return total.to(functools.reduce(promote_types, dtypes))


def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of all the tensors' elements, as if they were one vector."""
    tensors = _listed(tensors)
    with no_grad():
        return _narrowed(_checked_norm(tensors, norm_type, error_if_nonfinite), tensors)


def _clip(gradients: list[Tensor], max_norm: float, norm_type: float, checks: bool) -> Tensor:
    total = _checked_norm(gradients, norm_type, checks)
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        gradient.copy_(gradient.to(widened(gradient.dtype)) * factor.to(gradient.device))
    return _narrowed(total, gradients)


_replayed_clip = jit(_clip, pure=True)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients so that their joint norm is at most `max_norm`. Returns the old norm."""
    gradients = _gradients(parameters)
    is_usual = not error_if_nonfinite and isinstance(max_norm, int | float)
    clip = _replayed_clip if is_usual and can_replay(gradients) else _clip
    with no_grad():
        return clip(gradients, max_norm, norm_type, error_if_nonfinite)


def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    with no_grad():
        for gradient in _gradients(parameters):
            gradient.clamp_(-clip_value, clip_value)
