"""Dropout of single elements, and of whole channels."""

from __future__ import annotations

from engine.base.errors import ShapeError
from engine.frontend.ops.random import quick_bits
from engine.frontend.recorded import recorded
from engine.frontend.tensor import Tensor
from engine.graph.movement import expand
from engine.graph.node import const, where
from engine.nn.functional.operands import floating, result, wide


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ShapeError(f"the dropout probability is {p}; use a value from 0 to 1")


@recorded
def _drop(input: Tensor, p: float, training: bool, inplace: bool, drawn: int) -> Tensor:
    """One draw for each index of the first `drawn` dimensions."""
    check_probability(p)
    if not training or p == 0:
        return input
    x = wide(floating(input, "dropout"))
    shape = x.shape[:drawn] + (1,) * (x.ndim - drawn)
    kept = quick_bits(shape, x.device) >= min(round(p * 2**32), 2**32 - 1)
    scale = const(1 / (1 - p) if p < 1 else 0, x.shape, x.dtype, x.device)
    return result(input, (x * where(expand(kept, x.shape), scale, 0)).cast(input.dtype), inplace)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _drop(input, p, training, inplace, input.ndim)


def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if input.ndim not in (2, 3):
        raise ShapeError(
            "dropout1d expects [batch, channels, length] or [channels, length], "
            f"but got shape {list(input.shape)}"
        )
    return _drop(input, p, training, inplace, input.ndim - 1)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """As in PyTorch, the first dimension is the batch even where there are only three."""
    return _drop(input, p, training, inplace, 2)


def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    return _drop(input, p, training, inplace, 2 if input.ndim == 5 else 1)
