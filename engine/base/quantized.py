"""How a quantized matrix lies in memory.

It is int32 words [panels, words of a panel]. A panel holds 16 of the matrix's rows side by side, so
that a vector of results reads one stream. Its sections each start at a multiple of 64 bytes:

    scale factors, offset factors   float16 [inputs / span, 16]      if there is a span
    scales, offsets                 [inputs / group, 16]             int8 with a span, or float16
    codes                           uint32 [inputs / 32, bits, 16]   32 codes

The low halves of a step's words hold its even codes end to end, the lowest bits first, and the high
halves its odd ones. So one shift and one mask give a pair of 16-bit integers.

It is the same on every device. State dicts hold these words, so a change needs a migration.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from engine.base.dtypes import DType, float16, int8, uint32
from engine.base.errors import ShapeError
from engine.base.expr import ceil_div

PANEL = 16  # rows
STEP = 32  # codes of a row that fill a whole number of words


class Section(NamedTuple):
    start: int  # words from the panel's start
    words: int
    dtype: DType
    inputs: int  # that share one entry


@dataclass(frozen=True)
class BlockFormat:
    """A weight is `scale * (level - zero) + offset`, with a scale for each `group` inputs of a row.

    Its level is its unsigned code of `bits` bits, or that entry of `levels`. With a `span`, scales
    and offsets are themselves int8, times a float16 factor for each `span` inputs. With `floats`,
    a code is a float8_e4m3fn, and its level a 256th of that, which keeps scales in float16's range.
    """

    bits: int
    group: int = 32
    zero: int = 0
    levels: tuple[float, ...] | None = None
    offsets: bool = False
    span: int | None = None
    floats: bool = False

    def __post_init__(self) -> None:
        allowed = {"bits": (4, 5, 6, 8), "group": (16, 32, 64, 128), "span": (None, 256)}
        for name, choices in allowed.items():
            if getattr(self, name) not in choices:
                raise ShapeError(f"{name} is {getattr(self, name)!r}; use one of {choices}")
        if self.zero not in range(1 << self.bits):
            raise ShapeError(f"zero is {self.zero!r}; use a code, from 0 to {2**self.bits - 1}")
        if self.floats and (self.bits, self.zero, self.levels) != (8, 0, None):
            raise ShapeError("codes that are floats have 8 bits, and no zero or table of levels")
        if self.levels is not None:
            if (self.bits, len(self.levels)) != (4, 16):
                raise ShapeError("a table of levels has 16 entries, for codes of 4 bits")
            object.__setattr__(self, "levels", tuple(map(float, self.levels)))

    @property
    def is_uniform(self) -> bool:
        """Whether a level is its code."""
        return not (self.levels or self.floats)

    @property
    def multiple(self) -> int:
        """What must divide the length of a row."""
        return max(STEP, self.group, self.span or 0)

    def nbytes(self, shape: tuple[int, int]) -> int:
        """Of a matrix [rows, inputs] in this format."""
        return 4 * ceil_div(shape[0], PANEL) * panel_words(self, shape[1])


def sections(form: BlockFormat, inputs: int) -> dict[str, Section]:
    kinds = ["scale", "offset"] if form.offsets else ["scale"]
    parts = [(f"{kind}_factors", float16, form.span) for kind in kinds if form.span]
    parts += [(f"{kind}s", int8 if form.span else float16, form.group) for kind in kinds]
    found, start = {}, 0
    for name, dtype, shared in parts:
        words = ceil_div(inputs // shared * dtype.itemsize, 4) * PANEL
        found[name], start = Section(start, words, dtype, shared), start + words
    return found | {"codes": Section(start, inputs // STEP * form.bits * PANEL, uint32, 1)}


def panel_words(form: BlockFormat, inputs: int) -> int:
    return sum(section.words for section in sections(form, inputs).values())
