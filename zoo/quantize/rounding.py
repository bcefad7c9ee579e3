"""Rounds a matrix to codes and scales, a group of neighbouring weights at a time."""

from dataclasses import replace
from itertools import pairwise

import engine
from engine import Tensor, nn

# Quantiles of the normal distribution, from QLoRA (Dettmers et al., 2023).
NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
FORMATS = {
    "int8": nn.BlockFormat(8, group=32, zero=128),
    "int4": nn.BlockFormat(4, group=32, zero=8),
    "nf4": nn.BlockFormat(4, group=64, levels=NF4_LEVELS),
}
SMALLEST_GROUP = 32

# Where int4 tries to put a group's largest weight. Its levels end at -8, so beyond that it clips.
_REACHES = tuple(-7 - step / 6 for step in range(16))
_PIECE = 2**24  # weights rounded at once, which bounds the search's memory


def choose_format(kind: str, inputs: int) -> nn.BlockFormat | None:
    """With smaller groups if the rows need them, and None if no group divides a row."""
    if inputs % SMALLEST_GROUP:
        return None
    usual = FORMATS[kind]
    return replace(usual, group=SMALLEST_GROUP) if inputs % usual.group else usual


def round_matrix(weight: Tensor, form: nn.BlockFormat) -> nn.QuantizedMatrix:
    """`form` is one of `choose_format`'s."""
    pieces = []
    for rows in weight.detach().split(max(_PIECE // weight.shape[1], 1)):
        groups = rows.float().unflatten(1, (-1, form.group))
        scales = _find_scales(groups, form).half()
        codes = _nearest_codes(_divide(groups, scales.float()[..., None]), form)
        pieces.append((codes.flatten(1), scales))
        engine.realize(*pieces[-1])
    codes, scales = (engine.cat(parts) for parts in zip(*pieces, strict=True))
    return nn.QuantizedMatrix.from_codes(form, codes, scales)


def _find_scales(groups: Tensor, form: nn.BlockFormat) -> Tensor:
    if form.levels:
        return groups.abs().amax(-1)
    if form.bits == 8:
        return groups.abs().amax(-1) / (form.zero - 1)
    return _search_scales(groups, form)


def _search_scales(groups: Tensor, form: nn.BlockFormat) -> Tensor:
    """Rounds each group in several ways, fits a scale to each, and keeps the closest fit."""
    most, least = groups.amax(-1, keepdim=True), groups.amin(-1, keepdim=True)
    inverses = _divide(groups.new_tensor(_REACHES), engine.where(most > -least, most, least))
    weights = groups[..., None, :]
    levels = (weights * inverses[..., None]).round().clamp(-form.zero, form.zero - 1)
    # Large weights matter more to a model than their share of the squared error says.
    importance = weights * weights
    overlap = (importance * weights * levels).sum(-1)
    scales = _divide(overlap, (importance * levels * levels).sum(-1))
    return scales.gather(-1, (scales * overlap).argmax(-1, keepdim=True)).squeeze(-1)


def _nearest_codes(values: Tensor, form: nn.BlockFormat) -> Tensor:
    if not form.levels:
        return (values.round() + form.zero).clamp(0, 2**form.bits - 1).to(engine.uint8)
    codes = engine.zeros_like(values)
    for below, above in pairwise(form.levels):
        codes = codes + (values > (below + above) / 2)
    return codes.to(engine.uint8)


def _divide(values: Tensor, by: Tensor) -> Tensor:
    """A group of zeros has a scale of zero."""
    return engine.where(by == 0, 0.0, values / by)
