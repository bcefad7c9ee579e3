"""Winograd's minimal filters: m outputs of a filter of r taps, from m + r - 1 multiplications.

The taps and the outputs are polynomials, which are evaluated at a few points and at infinity.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

Rows = tuple[tuple[float, ...], ...]

MOST_POINTS = 6  # with more, float32 loses too many digits
_FEW_POINTS = (0, 1, -1, 0.5)
_SIX_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # a third of the error of 0, ±1 and ±2


class Filter(NamedTuple):
    """The outputs are `outputs` × ((`taps` × the taps) ⊙ (`inputs` × the inputs))."""

    inputs: Rows
    taps: Rows
    outputs: Rows


def _with_roots(roots: list[float], length: int) -> tuple[float, ...]:
    """A monic polynomial's coefficients, the lowest first."""
    coefficients = [1.0] + [0.0] * (length - 1)
    for root in roots:
        raised = [0.0, *coefficients[:-1]]
        coefficients = [a - root * b for a, b in zip(raised, coefficients, strict=True)]
    return tuple(coefficients)


@functools.cache
def minimal_filter(outputs: int, taps: int) -> Filter:
    count = outputs + taps - 1
    points = list[float](_SIX_POINTS if count == MOST_POINTS else _FEW_POINTS[: count - 1])
    others = [[other for other in points if other != point] for point in points]
    scales = [math.prod(p - x for x in rest) for p, rest in zip(points, others, strict=True)]

    def powers(length: int, divisors: list[float]) -> Rows:
        pairs = zip(points, divisors, strict=True)
        finite = (tuple(point**n / divisor for n in range(length)) for point, divisor in pairs)
        return (*finite, (0.0,) * (length - 1) + (1.0,))

    return Filter(
        inputs=tuple(_with_roots(roots, count) for roots in (*others, points)),
        taps=powers(taps, scales),
        outputs=tuple(zip(*powers(outputs, [1.0] * len(points)), strict=True)),
    )
