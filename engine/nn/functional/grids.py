"""Sampling images and volumes at given coordinates, which run from -1 to 1."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from engine.base.dtypes import promote_types, widened
from engine.base.errors import ShapeError
from engine.frontend.ops.creation import arange
from engine.frontend.ops.operands import wrap
from engine.frontend.ops.precision import full_precision
from engine.frontend.recorded import recorded
from engine.frontend.tensor import Tensor
from engine.nn.functional.operands import floating, one_of

_CUBIC = -0.75  # the coefficient of PyTorch's cubic convolution


def _confined(x: Tensor, size: int, padding: str, align_corners: bool) -> Tensor:
    """Coordinates in pixels, brought inside as the padding has it."""
    if padding == "reflection" and size > 1:
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        turned = (x - low).abs().fmod(2 * span)
        x = turned.where(turned < span, 2 * span - turned) + low
    return x if padding == "zeros" else x.clamp(0, size - 1)


def _taps(
    x: Tensor, size: int, mode: str, padding: str, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """Along one dimension, the pixels that each point reads, and their weights."""
    x = (x + 1) / 2 * (size - 1) if align_corners else ((x + 1) * size - 1) / 2
    if mode != "bicubic":
        x = _confined(x, size, padding, align_corners)
    if mode == "nearest":
        return [(x.detach().round(), x * 0 + 1)]
    below = x.detach().floor()
    past = x - below
    if mode == "bilinear":
        return [(below, 1 - past), (below + 1, past)]
    near = [((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 for d in (past, 1 - past)]
    far = [(((d - 5) * d + 8) * d - 4) * _CUBIC for d in (past + 1, 2 - past)]
    weights = enumerate([far[0], *near, far[1]], -1)
    return [(_confined(below + n, size, padding, align_corners), weight) for n, weight in weights]


@recorded
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """The grid's last dimension has x, y and for a volume z."""
    rank, sides = input.ndim - 2, input.shape[2:]
    one_of(mode, ("bilinear", "nearest", "bicubic")[: 3 if rank == 2 else 2], "mode")
    one_of(padding_mode, ("zeros", "border", "reflection"), "padding_mode")
    if rank not in (2, 3) or (grid.ndim, grid.shape[:1], grid.shape[-1:]) != (
        input.ndim,
        input.shape[:1],
        (rank,),
    ):
        raise ShapeError(
            "grid_sample expects [batch, channels, height, width] and a grid [batch, rows, "
            f"columns, 2], or volumes, but got {list(input.shape)} and {list(grid.shape)}"
        )
    nodes = full_precision(floating(input, "grid_sample"), floating(grid, "grid_sample"))
    dtype = promote_types(*(node.dtype for node in nodes))
    pixels, points = (wrap(node.cast(widened(dtype))) for node in nodes)
    pixels, points = pixels.flatten(2), points.flatten(1, -2).unsqueeze(1)
    taps = [
        _taps(points[..., rank - 1 - dim], size, mode, padding_mode, bool(align_corners))
        for dim, size in enumerate(sides)
    ]
    total = pixels.new_zeros(())
    for corner in itertools.product(*taps):
        index, share = points.new_zeros(()).long(), points.new_ones(())
        for (place, weight), size in zip(corner, sides, strict=True):
            inside = (place >= 0) & (place < size)
            index, share = index * size + place.where(inside, 0).long(), share * weight * inside
        total = total + pixels.gather(2, index.expand(-1, input.shape[1], -1)) * share
    return total.unflatten(2, grid.shape[1:-1]).to(dtype)


@recorded
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    rank, dtype = len(size) - 2, floating(theta, "affine_grid").dtype
    if rank not in (2, 3) or theta.shape != (size[0], rank, rank + 1):
        raise ShapeError(
            "affine_grid expects theta [batch, 2, 3] for a size of four numbers, or [batch, 3, 4] "
            f"for five, but got {list(theta.shape)} for {list(size)}"
        )
    columns = theta.to(widened(dtype)).view(size[0], *[1] * rank, rank, rank + 1)
    grid = columns[..., -1]
    for dim, count in enumerate(reversed(size[2:])):
        steps = 2 * arange(count, dtype=grid.dtype, device=grid.device) - (count - 1)
        steps = steps / (max(count - 1, 1) if align_corners else count)
        grid = grid + columns[..., dim] * steps.view(count, *[1] * (dim + 1))
    return grid.to(dtype)
