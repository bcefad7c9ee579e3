"""How GGUF states rotary scalings: by keys, or by tensors that divide each frequency."""

import reprlib
from dataclasses import replace

import numpy as np

from zoo.models.decoders.gguf.description import Description, decimal
from zoo.models.decoders.rotary import LongRope, Proportional, Rope, RopeScaling, Scaling, Yarn

FACTORS, SHORT, LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"

_LLAMA_3_CONTEXT = 8192
_STILL = 1e30  # the factor of a pair that does not turn
_ORIGINAL, _GAIN = "rope.scaling.original_context_length", "rope.scaling.attn_factor"


def describe_rope(rope: Rope, into: Description, takes_factors: bool) -> None:
    """A scaling that the architecture has no place for is left out."""
    keys, scaling = into.keys, rope.scaling
    keys |= {"rope.dimension_count": rope.size, "rope.freq_base": float(rope.theta)}
    if isinstance(scaling, Yarn):
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": float(scaling.factor)}
        keys[_ORIGINAL] = scaling.original_context
    elif isinstance(scaling, RopeScaling) and not scaling.original_context:
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(scaling.factor)}
    elif isinstance(scaling, LongRope) and takes_factors:
        keys |= {"rope.scaling.type": "longrope", _GAIN: scaling.gain}
        keys[_ORIGINAL] = scaling.original_context
        into.factors.update({SHORT: scaling.short, LONG: scaling.long})
    elif isinstance(scaling, RopeScaling | Proportional) and takes_factors:
        into.factors[FACTORS] = _factors(rope)


def read_rope(file: Description, head_size: int) -> Rope:
    plain = Rope(
        file.get("rope.dimension_count", int, head_size), file.get("rope.freq_base", float, 1e4)
    )
    return replace(plain, scaling=_read_scaling(file, plain))


def _read_scaling(file: Description, plain: Rope) -> Scaling | None:
    context, gain = file.get("context_length", int), file.get(_GAIN, float, 1.0)
    if LONG in file.factors:
        original = file.get(_ORIGINAL, int)
        short, long = (tuple(map(decimal, file.factors.get(each, ()))) for each in (SHORT, LONG))
        return LongRope(context / max(original, 1), original, short, long, gain)
    if gain != 1:
        raise ValueError(f"{file.architecture}.{_GAIN} is not supported")
    kind = file.get("rope.scaling.type", str, "linear")
    factor = file.get("rope.scaling.factor", float, file.get("rope.scale_linear", float, 1.0)) or 1
    is_scaled = kind != "none" and factor != 1
    if kind not in ("none", "linear", "yarn") or (is_scaled and FACTORS in file.factors):
        raise ValueError(f"its rotary scaling, {reprlib.repr(kind)}, is not supported")
    if FACTORS in file.factors:
        return _find_rule(np.array(file.factors[FACTORS]), plain)
    if not is_scaled:
        return None
    return (
        Yarn(factor, file.get(_ORIGINAL, int, context)) if kind == "yarn" else RopeScaling(factor)
    )


def _find_rule(factors: np.ndarray, rope: Rope) -> Scaling | None:
    """The file has only a rule's result, so the rule's settings are worked back."""
    if factors.shape != (rope.size // 2,) or not (factors > 0.999).all():
        raise ValueError(f"{FACTORS} must hold {rope.size // 2} float32 factors of at least 1")
    if (most := decimal(factors.max())) < 1.001:
        return None
    candidates: list[Scaling]
    if most > _STILL / 2:
        share, slowed = float((factors < _STILL / 2).mean()), decimal(factors[0])
        candidates = [Proportional(share, None if slowed == 1 else slowed)]
    else:
        candidates = [RopeScaling(most, _LLAMA_3_CONTEXT), RopeScaling(most)]
        candidates += _fitted_blend(factors, rope, most)
    for scaling in candidates:
        if np.allclose(_factors(replace(rope, scaling=scaling)), factors, rtol=1e-5):
            return scaling
    raise ValueError(f"{FACTORS} does not follow Llama 3.1's rule, the only one supported")


def _fitted_blend(factors: np.ndarray, rope: Rope, most: float) -> list[Scaling]:
    """Llama 3.1's rule, with the bounds that fit the pairs that it blends."""
    kept = (most / factors - 1) / (most - 1)
    turns = _LLAMA_3_CONTEXT * np.array(rope.plain()) / (2 * np.pi)
    blended = np.flatnonzero((kept > 1e-4) & (kept < 1 - 1e-4))
    if len(blended) > 1:
        width, low = np.polyfit(kept[blended], turns[blended], 1).tolist()
    elif len(blended) == 1 and len(turns) > 1:  # Any line fits that misses its neighbours.
        width = float(turns[blended[0]] * (1 - turns[1] / turns[0]))
        low = float(turns[blended[0]] - kept[blended[0]] * width)
    else:
        return []
    return [RopeScaling(most, _LLAMA_3_CONTEXT, low, low + width)] if min(low, width) > 0 else []


def _factors(rope: Rope) -> tuple[float, ...]:
    pairs = zip(rope.plain(), rope.frequencies(), strict=True)
    return tuple(plain / scaled if scaled else _STILL for plain, scaled in pairs)
