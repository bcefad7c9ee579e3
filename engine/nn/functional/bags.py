"""Sums, means and maxima of bags of embeddings."""

from __future__ import annotations

import math

from engine.base.errors import ShapeError
from engine.base.requirements import Requirement
from engine.frontend.checks import required
from engine.frontend.ops.creation import arange
from engine.frontend.ops.operands import wrap
from engine.frontend.ops.sorting import searchsorted
from engine.frontend.recorded import recorded
from engine.frontend.tensor import Tensor
from engine.nn.functional.dense import embedding, integer_indices, padding_row
from engine.nn.functional.operands import one_of


def _bags(input: Tensor, offsets: Tensor | None, has_end: bool) -> tuple[Tensor, int]:
    """Each index's bag, and the number of bags. One past the last offset is in none of them."""
    places = arange(input.numel(), device=input.device)
    if input.ndim == 2 and offsets is None:
        return places // max(input.shape[1], 1), len(input)
    if input.ndim != 1 or offsets is None or offsets.ndim != 1 or not len(offsets):
        raise ShapeError("embedding_bag expects [bags, indices], or a vector with its offsets")
    starts = wrap(integer_indices(offsets, "embedding_bag")).long()
    is_sound = (starts[0] == 0) & (starts.diff() >= 0).all() & (starts[-1] <= len(input))
    starts = wrap(required(starts._node, is_sound._node, Requirement.BAGS))
    return searchsorted(starts, places, right=True).clamp_min(1) - 1, len(starts) - has_end


def _maxima(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    """The first of equal values takes the gradient, and an empty bag gives zeros."""
    shape, index = (count, rows.shape[1]), bags.unsqueeze(1).expand(rows.shape)
    peaks = rows.new_full(shape, -math.inf).scatter_reduce(0, index, rows.detach(), "amax")
    places = arange(len(rows), device=rows.device).unsqueeze(1)
    places = places.where((rows == peaks.gather(0, index)) | rows.isnan(), len(rows))
    first = bags.new_full(shape, len(rows)).scatter_reduce(0, index, places, "amin")
    return rows.gather(0, first.clamp_max(len(rows) - 1)).where(first < len(rows), 0)


@recorded
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    one_of(mode, ("sum", "mean", "max"), "mode")
    bags, count = _bags(input, offsets, include_last_offset)
    indices = input.flatten()
    rows = embedding(indices, weight, None, max_norm, norm_type, scale_grad_by_freq, sparse)
    if per_sample_weights is not None:
        if mode != "sum" or per_sample_weights.shape != input.shape:
            raise ShapeError('per_sample_weights need mode="sum", and the shape of the input')
        rows = rows * per_sample_weights.reshape(-1, 1)
    if padding_idx is not None:  # they go to one more bag, which is dropped
        bags = bags.where(indices != padding_row(padding_idx, len(weight)), count)
    if mode == "max" and len(rows):
        return _maxima(rows, bags, count + 1)[:count]
    totals = rows.new_zeros((count + 1, rows.shape[1])).index_add(0, bags, rows)
    if mode == "mean":
        sizes = bags.new_zeros(count + 1).index_add(0, bags, bags.new_ones(bags.shape))
        totals = totals / sizes.clamp_min(1).unsqueeze(1)
    return totals[:count]
