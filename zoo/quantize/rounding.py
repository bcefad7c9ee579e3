"""Rounds a matrix to codes and scales, a group of neighbouring weights at a time.

With few bits, a group's scale is searched for: its weights are rounded in several ways, a scale is
fitted to each by weighted least squares, and the closest fit stays.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import engine
from engine import Tensor, nn

Parts = dict[str, Tensor]  # as `QuantizedMatrix.from_codes` names them

_PIECE = 2**24  # weights rounded at once, which bounds the search's memory


def by_square(groups: Tensor) -> Tensor:
    """Large weights matter more to a model than their share of the squared error says."""
    return groups * groups


def by_size(groups: Tensor) -> Tensor:
    return groups.abs() + groups.square().mean(-1, keepdim=True).sqrt()


@dataclass(frozen=True)
class Search:
    beyond: tuple[float, ...]  # how many levels further than the codes go, each try reaches
    weigh: Callable[[Tensor], Tensor]  # each weight's error
    largest: int = 127  # of the integers that stand for scales, with a span


def round_matrix(
    weight: Tensor,
    form: nn.BlockFormat,
    search: Search | None = None,
    importance: Tensor | None = None,
) -> nn.QuantizedMatrix:
    return nn.QuantizedMatrix.from_codes(form, **round_parts(weight, form, search, importance))


def round_parts(
    weight: Tensor,
    form: nn.BlockFormat,
    search: Search | None = None,
    importance: Tensor | None = None,
) -> Parts:
    """With no `search`, a scale fits the group's largest weight. `importance` has a factor for the
    errors of each input's weights."""
    pieces, inputs = [], weight.shape[1]
    factors = (
        weight.new_ones(inputs, dtype=engine.float32)
        if importance is None
        else importance.to(weight.device)
    )
    for rows in weight.detach().split(max(_PIECE // inputs, 1)):
        groups = rows.float().unflatten(1, (-1, form.group)).contiguous().realize()
        if search:
            errors = (search.weigh(groups) * factors.unflatten(0, (-1, form.group))).realize()
            found = (_search_both if form.offsets else _search_scales)(groups, errors, form, search)
        else:
            found = {"scale": groups.abs().amax(-1) / (1 if form.levels else form.zero - 1)}
        parts, values = Parts(), {"offset": groups.new_zeros(())}
        for kind, exact in found.items():
            stored, values[kind] = _stored(kind, exact, form, search.largest if search else 127)
            parts |= stored
        levels = _divide(groups - values["offset"][..., None], values["scale"][..., None])
        pieces.append(parts | {"codes": _nearest_codes(levels, form).flatten(1)})
        engine.realize(*pieces[-1].values())
    return {name: engine.cat([piece[name] for piece in pieces]) for name in pieces[0]}


def _stored(kind: str, exact: Tensor, form: nn.BlockFormat, largest: int) -> tuple[Parts, Tensor]:
    """The parts that hold the scales or the offsets, and the values that those stand for."""
    if not form.span:
        return {f"{kind}s": exact.half()}, exact.half().float()
    spans = exact.unflatten(1, (-1, form.span // form.group))
    factors = _extreme(spans) / (largest if form.offsets else -largest - 1)
    integers = _divide(spans, factors).round().clamp(-largest - 1, largest)
    parts = {f"{kind}s": integers.flatten(1).to(engine.int8)}
    parts[f"{kind}_factors"] = factors[..., 0].half()
    return parts, (integers * factors.half().float()).flatten(1)


def _search_scales(groups: Tensor, errors: Tensor, form: nn.BlockFormat, search: Search) -> Parts:
    """The group's largest weight takes the lowest level, as there is one more below zero."""
    scales = gains = groups.new_zeros(*groups.shape[:2], 1)
    for beyond in search.beyond:
        reach = groups.new_tensor(-form.zero - beyond)
        scales, gains = _try_scales(groups, errors, reach, form.zero, scales, gains)
    return {"scale": scales[..., 0]}


@engine.jit(pure=True)
def _try_scales(
    groups: Tensor, errors: Tensor, reach: Tensor, zero: int, scales: Tensor, gains: Tensor
) -> tuple[Tensor, Tensor]:
    levels = (groups * _divide(reach, _extreme(groups))).round().clamp(-zero, zero - 1)
    overlap = _total(errors * groups * levels)
    found = _divide(overlap, _total(errors * levels * levels))
    is_closer = found * overlap > gains
    return engine.where(is_closer, found, scales), engine.where(is_closer, found * overlap, gains)


def _search_both(groups: Tensor, errors: Tensor, form: nn.BlockFormat, search: Search) -> Parts:
    """Offsets are never above zero. Each try starts from the best offset so far."""
    top, offsets = 2**form.bits - 1, groups.amin(-1, keepdim=True).clamp(max=0)
    scales = (groups.amax(-1, keepdim=True) - offsets) / top
    levels = _divide(groups - offsets, scales).round()
    best = scales, offsets, _total(errors * (scales * levels + offsets - groups).square())
    for beyond in search.beyond:
        best = _try_both(groups, errors, groups.new_tensor(top + beyond), top, *best)
    return {"scale": best[0][..., 0], "offset": best[1][..., 0]}


@engine.jit(pure=True)
def _try_both(
    groups: Tensor, errors: Tensor, reach: Tensor, top: int, *best: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    inverses = _divide(reach, groups.amax(-1, keepdim=True) - best[1])
    levels = ((groups - best[1]) * inverses).round().clamp(0, top)
    ones, x, q, qq, qx = (
        _total(errors * each) for each in (1, groups, levels, levels * levels, levels * groups)
    )
    determinant = ones * qq - q * q
    offsets = _divide(qq * x - q * qx, determinant)
    scales = engine.where(offsets > 0, _divide(qx, qq), _divide(ones * qx - x * q, determinant))
    offsets = offsets.clamp(max=0)
    error = _total(errors * (scales * levels + offsets - groups).square())
    is_closer = (determinant > 0) & (error < best[2])
    found = zip((scales, offsets, error), best, strict=True)
    scales, offsets, error = (engine.where(is_closer, new, old) for new, old in found)
    return scales, offsets, error


def _nearest_codes(values: Tensor, form: nn.BlockFormat) -> Tensor:
    if not form.levels:
        return (values.round() + form.zero).clamp(0, 2**form.bits - 1).to(engine.uint8)
    codes = engine.zeros_like(values)
    for below, above in pairwise(form.levels):
        codes = codes + (values > (below + above) / 2)
    return codes.to(engine.uint8)


def _extreme(groups: Tensor) -> Tensor:
    """The one that is furthest from zero."""
    most, least = groups.amax(-1, keepdim=True), groups.amin(-1, keepdim=True)
    return engine.where(most > -least, most, least)


def _total(groups: Tensor) -> Tensor:
    return groups.sum(-1, keepdim=True)


def _divide(values: Tensor, by: Tensor) -> Tensor:
    """A group of zeros has a scale of zero."""
    return engine.where(by == 0, 0.0, values / by)
