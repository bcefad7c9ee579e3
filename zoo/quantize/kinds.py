"""What each `--quantize` does with each of a model's matrices."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from engine import Tensor, nn
from zoo.quantize import float8
from zoo.quantize.layers import Packed
from zoo.quantize.rounding import Search, by_size, by_square, round_matrix

# The head's errors go straight into the logits. A tied embedding is the head.
Role = Literal["head", "embedding", "values", "other"]

SMALLEST_GROUP = 32
# Quantiles of the normal distribution, from QLoRA (Dettmers et al., 2023).
NF4_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)

_SPAN = 256
_WITH_OFFSETS = Search((-1.0, -0.5, 0.0, 0.3, 0.6, 1.0, 1.5, 0.0), by_size)
_SIX_BITS = Search((0.0, -3.0, -2.0, -1.5, -1.0, -0.5, 0.5, 1.0), by_size)


class Rounding(NamedTuple):
    form: nn.BlockFormat
    search: Search | None = None
    is_probed: bool = False  # whether it asks for the importance of each input

    def apply(self, weight: Tensor, importance: Tensor | None = None) -> Packed:
        if self.form.floats:
            return float8.Float8Matrix(*float8.rounded(weight))
        return round_matrix(weight, self.form, self.search, importance)


INT8 = Rounding(nn.BlockFormat(8, zero=128))
_Q4_0 = Rounding(nn.BlockFormat(4, zero=8), Search(tuple(n / 6 - 1 for n in range(16)), by_square))


def _int4(role: Role, inputs: int) -> Rounding:
    span = None if inputs % _SPAN else _SPAN
    if role == "head":
        return Rounding(nn.BlockFormat(6, 16 if span else 32, 32, span=span), _SIX_BITS, True)
    bits = 6 if role == "values" else 4
    return Rounding(nn.BlockFormat(bits, offsets=True, span=span), _WITH_OFFSETS, True)


def _nf4(role: Role, inputs: int) -> Rounding:
    form = nn.BlockFormat(4, SMALLEST_GROUP if inputs % 64 else 64, levels=NF4_LEVELS)
    return INT8 if role == "head" else Rounding(form)


def _fp8(role: Role, inputs: int) -> Rounding | None:
    return None if role in ("head", "embedding") else Rounding(float8.format_for(inputs))


# From a matrix's role and the length of its rows, which SMALLEST_GROUP divides. None leaves it.
KINDS: dict[str, Callable[[Role, int], Rounding | None]] = {
    "int8": lambda role, inputs: INT8,
    "int4": _int4,
    "nf4": _nf4,
    "fp8": _fp8,
    "q4_0": lambda role, inputs: INT8 if role == "head" else _Q4_0,
}
