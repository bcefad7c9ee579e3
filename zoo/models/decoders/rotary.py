"""Rotary positions (Su et al., 2021), and the ways to stretch them over a longer context."""

import math
import reprlib
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import engine
from engine import Tensor
from zoo.models.settings import check_settings, read_settings, refuse_variants, write_settings

SHARE = "partial_rotary_factor"
ORIGINAL = "original_max_position_embeddings"

Frequencies = tuple[float, ...]  # radians a position, for each pair of features that turns


@dataclass(frozen=True)
class Scaling:
    """One of transformers' `rope_type`s. This one changes nothing."""

    KIND: ClassVar[str] = "default"
    HUB: ClassVar[dict[str, str]] = {}  # the key of each field
    OTHER_KEYS: ClassVar[tuple[str, ...]] = ()  # that `from_hub` reads, or that change nothing

    def __post_init__(self) -> None:
        check_settings(self, self.HUB)

    @classmethod
    def from_hub(cls, table: Mapping[str, Any], context: int) -> Self:
        return cls(**read_settings({ORIGINAL: context, **table}, cls.HUB))

    def to_hub(self) -> dict[str, Any]:
        given = write_settings(self, self.HUB).items()
        keys = {k: list(v) if isinstance(v, tuple) else v for k, v in given if v is not None}
        return {"rope_type": self.KIND, **keys}

    @property
    def gain(self) -> float:
        """What the features that turn are also multiplied by."""
        return 1.0

    @property
    def reach(self) -> int:
        """The context that it is made for, where config.json may state only the original one."""
        return 0

    def stretch(self, plain: Frequencies, theta: float) -> Frequencies:
        return plain

    def at_length(self, frequencies: Tensor, plain: Frequencies, lengths: Tensor) -> Tensor:
        """For sequences of these lengths, where that matters."""
        return frequencies

    def regime(self, length: int) -> int:
        """Sequences whose lengths give the same number turn alike."""
        return 0


@dataclass(frozen=True)
class RopeScaling(Scaling):
    """Stretches the context by slowing the rotations `factor` times.

    With an `original_context` (Llama 3.1), only those that turn fewer than `low_turns` times in it
    are slowed. Those that turn more than `high_turns` times are kept, and the rest are blended.
    """

    factor: float
    original_context: int | None = None
    low_turns: float = 1.0
    high_turns: float = 4.0

    KIND = "llama3"
    HUB: ClassVar[dict[str, str]] = {
        "factor": "factor",
        "original_context": ORIGINAL,
        "low_turns": "low_freq_factor",
        "high_turns": "high_freq_factor",
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low_turns >= self.high_turns:
            raise ValueError("low_freq_factor must be below high_freq_factor")

    @classmethod
    def from_hub(cls, table: Mapping[str, Any], context: int) -> Self:
        if table["rope_type"] == "linear":
            _require(table, "factor")
            return cls(table["factor"])
        _require(table, "factor", "low_freq_factor", "high_freq_factor")
        return super().from_hub(table, context)

    def to_hub(self) -> dict[str, Any]:
        linear = {"rope_type": "linear", "factor": self.factor}
        return super().to_hub() if self.original_context else linear

    def stretch(self, plain: Frequencies, theta: float) -> Frequencies:
        def kept(frequency: float) -> float:
            turns = (self.original_context or 0) * frequency / math.tau
            return _ramp(turns, self.low_turns, self.high_turns)

        return tuple(each * (kept(each) + (1 - kept(each)) / self.factor) for each in plain)


@dataclass(frozen=True)
class Yarn(Scaling):
    """Peng et al. (2023): as Llama 3.1's, but blended by the pair's number, and with a gain."""

    factor: float
    original_context: int
    low_turns: float = 1.0
    high_turns: float = 32.0
    attention_factor: float | None = None  # None follows from `factor`
    truncate: bool = True  # whether the blend starts and ends at whole pairs

    KIND = "yarn"
    HUB: ClassVar[dict[str, str]] = {
        "factor": "factor",
        "original_context": ORIGINAL,
        "low_turns": "beta_slow",
        "high_turns": "beta_fast",
        "attention_factor": "attention_factor",
        "truncate": "truncate",
    }
    OTHER_KEYS = ("mscale", "mscale_all_dim", "finetuned")

    @classmethod
    def from_hub(cls, table: Mapping[str, Any], context: int) -> Self:
        table = _with_factor(table, context)
        scaling = super().from_hub(table, context)
        above, below = table.get("mscale"), table.get("mscale_all_dim")
        if scaling.attention_factor or not (above and below):
            return scaling
        if not all(type(each) in (int, float) and each > 0 for each in (above, below)):
            raise ValueError("mscale and mscale_all_dim must be above 0")
        gain = scaling._gain(above) / scaling._gain(below)
        return super().from_hub({**table, "attention_factor": gain}, context)

    @property
    def gain(self) -> float:
        return self.attention_factor or self._gain(1)

    @property
    def reach(self) -> int:
        return int(self.factor * self.original_context)

    def _gain(self, strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(self.factor, 1))

    def stretch(self, plain: Frequencies, theta: float) -> Frequencies:
        first, last = (
            len(plain) * math.log(self.original_context / (turns * math.tau), theta)
            for turns in (self.high_turns, self.low_turns)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * len(plain) - 1)
        slowed = (_ramp(pair, first, last + 1e-3 * (first == last)) for pair in range(len(plain)))
        return tuple(f * (1 - s + s / self.factor) for f, s in zip(plain, slowed, strict=True))


@dataclass(frozen=True)
class LongRope(Scaling):
    """Ding et al. (2024): a learned factor for each pair, and other ones for long sequences."""

    factor: float
    original_context: int
    short: tuple[float, ...]
    long: tuple[float, ...]
    attention_factor: float | None = None  # None follows from `factor`

    KIND = "longrope"
    HUB: ClassVar[dict[str, str]] = {
        "factor": "factor",
        "original_context": ORIGINAL,
        "short": "short_factor",
        "long": "long_factor",
        "attention_factor": "attention_factor",
    }

    @classmethod
    def from_hub(cls, table: Mapping[str, Any], context: int) -> Self:
        _require(table, "short_factor", "long_factor")
        return super().from_hub(_with_factor(table, context), context)

    @property
    def gain(self) -> float:
        usual = math.sqrt(1 + math.log(max(self.factor, 1), max(self.original_context, 2)))
        return self.attention_factor or usual

    def stretch(self, plain: Frequencies, theta: float) -> Frequencies:
        if {len(self.short), len(self.long)} != {len(plain)} or min(*self.short, *self.long) <= 0:
            raise ValueError(f"short_factor and long_factor must be {len(plain)} numbers above 0")
        return _divided(plain, self.short)

    def at_length(self, frequencies: Tensor, plain: Frequencies, lengths: Tensor) -> Tensor:
        long = frequencies.new_tensor(_divided(plain, self.long))
        return engine.where(lengths > self.original_context, long, frequencies)

    def regime(self, length: int) -> int:
        return int(length > self.original_context)


@dataclass(frozen=True)
class DynamicScaling(Scaling):
    """Beyond the original context, theta grows with the sequence ("dynamic NTK")."""

    factor: float
    original_context: int  # config.json's max_position_embeddings

    KIND = "dynamic"
    HUB: ClassVar[dict[str, str]] = {"factor": "factor"}

    @classmethod
    def from_hub(cls, table: Mapping[str, Any], context: int) -> Self:
        _require(table, "factor")
        return cls(table["factor"], context)

    @property
    def reach(self) -> int:
        return int(self.factor * self.original_context)

    def at_length(self, frequencies: Tensor, plain: Frequencies, lengths: Tensor) -> Tensor:
        growth = 1 + self.factor * (lengths / self.original_context - 1).clamp(min=0)
        pairs = engine.arange(len(plain), device=lengths.device)
        return frequencies / growth ** (pairs / max(len(plain) - 1, 1))

    def regime(self, length: int) -> int:
        return max(length - self.original_context, 0)


@dataclass(frozen=True)
class Proportional(Scaling):
    """Only the fastest `share` of the pairs turn (Barbero et al., 2024)."""

    share: float = 1.0
    factor: float | None = None  # that slows them

    KIND = "proportional"
    HUB: ClassVar[dict[str, str]] = {"share": SHARE, "factor": "factor"}

    def stretch(self, plain: Frequencies, theta: float) -> Frequencies:
        turning = int(self.share * len(plain) + 1e-9)
        return tuple(each / (self.factor or 1) * (n < turning) for n, each in enumerate(plain))


SCALINGS: dict[str, type[Scaling]] = {
    "linear": RopeScaling,
    **{each.KIND: each for each in (RopeScaling, Yarn, LongRope, DynamicScaling, Proportional)},
}


def read_rope(given: Any, outer: Mapping[str, Any], context: int) -> dict[str, Any]:
    """The "theta", "scaling" and "share" that a config.json's rotary settings state. Older files
    have some of those keys in the `outer` table."""
    if not isinstance(given, Mapping):
        raise ValueError(f"the rotary settings must be an object, not {reprlib.repr(given)}")
    kind = given.get("rope_type") or given.get("type") or "default"
    refuse_variants({"rope_type": kind}, {"rope_type": ("default", *SCALINGS)})
    own = {key: value for key, value in given.items() if value is not None}
    defaults = read_settings(outer, {key: key for key in ("rope_theta", SHARE)})
    table = defaults | own | read_settings(outer, {ORIGINAL: ORIGINAL}) | {"rope_type": kind}
    reader = SCALINGS.get(kind, RopeScaling)
    known = ("rope_type", "type", "rope_theta", SHARE, ORIGINAL, *reader.HUB.values())
    if unknown := [key for key in own if key not in (*known, *reader.OTHER_KEYS)]:
        raise ValueError(f"the rotary setting {reprlib.repr(unknown[0])} is not supported")
    found = read_settings(table, {"theta": "rope_theta", "share": SHARE})
    if reader is Proportional:  # There it means another thing.
        found.pop("share", None)
    return found | {"scaling": None if kind == "default" else reader.from_hub(table, context)}


class Rotation(NamedTuple):
    """Each is [batch or 1, time, 1, pairs], in float32."""

    cos: Tensor
    sin: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        """Turns feature i of each head with feature i + pairs. Any after those stay as they are."""
        pairs = self.cos.shape[-1]
        first, second = x[..., :pairs], x[..., pairs : 2 * pairs]
        turned = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        rest = [x[..., 2 * pairs :]] if x.shape[-1] > 2 * pairs else []
        return engine.cat([*turned, *rest], dim=-1).to(x.dtype)


@dataclass(frozen=True)
class Rope:
    size: int  # how many of a head's features turn
    theta: float
    scaling: Scaling | None = None

    def __post_init__(self) -> None:
        if self.size % 2 or not self.size:
            raise ValueError(f"a head's features turn in pairs, so {self.size} of them cannot")
        if self.theta == 1 and self.scaling:
            raise ValueError("rope_theta cannot be 1 with a rotary scaling")

    def plain(self) -> Frequencies:
        """Each step is rounded to float32, as it was when the published weights were trained: at
        position 100,000, the last bit of a fast frequency is a hundredth of a radian."""
        exponents = (_single(feature / self.size) for feature in range(0, self.size, 2))
        return tuple(_single(1 / _single(_single(self.theta) ** each)) for each in exponents)

    def frequencies(self) -> Frequencies:
        """For a short sequence."""
        return (self.scaling or Scaling()).stretch(self.plain(), self.theta)

    def rotation(self, positions: Tensor, lengths: Tensor) -> Rotation:
        """`lengths` [batch or 1, 1] are those of the whole sequences."""
        scaling = self.scaling or Scaling()
        frequencies = positions.new_tensor(self.frequencies(), dtype=engine.float32)
        frequencies = scaling.at_length(frequencies, self.plain(), lengths[:, :, None, None])
        angles = positions[:, :, None, None] * frequencies
        return Rotation(angles.cos() * scaling.gain, angles.sin() * scaling.gain)


def _require(table: Mapping[str, Any], *keys: str) -> None:
    if missing := ", ".join(key for key in keys if key not in table):
        raise ValueError(f"rotary scaling of the kind {table['rope_type']} needs {missing}")


def _with_factor(table: Mapping[str, Any], context: int) -> Mapping[str, Any]:
    original = table.get(ORIGINAL, context)
    return {"factor": context / original if type(original) is int and original else 1, **table}


def _ramp(value: float, start: float, end: float) -> float:
    return min(max((value - start) / (end - start), 0), 1)


def _divided(plain: Frequencies, factors: tuple[float, ...]) -> Frequencies:
    return tuple(each / factor for each, factor in zip(plain, factors, strict=True))


def _single(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])
