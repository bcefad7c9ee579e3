"""Fit the polynomials of engine/ir/functions and rewrite its coefficients.py.

Each is a weighted minimax fit (Lawson's iteration, on residuals computed by mpmath). Coefficients
are rounded to the format one at a time, lowest first, and the higher ones refitted to make up.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mpmath as mp
import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from numpy.typing import NDArray

OUTPUT = Path(__file__).parent.parent / "engine" / "ir" / "functions" / "coefficients.py"
POINTS = 300
TWO_OVER_PI_BITS = 1216  # enough for the largest float64


@dataclass(frozen=True)
class Fit:
    """`weight` turns the polynomial's error into the relative error of the function it serves."""

    function: Callable[[Any], Any]
    weight: Callable[[Any], Any]
    interval: tuple[float, float]
    terms: int


def of_root(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda square: function(mp.sqrt(square))


def fits(single: bool) -> dict[str, Fit]:
    def terms(for_float32: int, for_float64: int) -> int:
        return for_float32 if single else for_float64

    ln2, quarter_turn = (-0.3468, 0.3468), (0.0, 0.63)
    least_erfc = 1e-7 if single else 1e-11  # keeps the tail tight enough to round to 1
    return {
        "exp": Fit(lambda r: mp.expm1(r) / r, lambda r: r / mp.exp(r), ln2, terms(5, 11)),
        "exp2": Fit(lambda r: (2**r - 1) / r, lambda r: r / 2**r, (-0.5, 0.5), terms(5, 11)),
        "exp2m1": Fit(
            lambda r: (2**r - 1) / r, lambda r: r / (2**r - 1), (-0.5, 0.5), terms(6, 11)
        ),
        "expm1": Fit(
            lambda r: (mp.expm1(r) - r) / r**2, lambda r: r**2 / mp.expm1(r), ln2, terms(5, 10)
        ),
        "erf": Fit(
            lambda x: mp.log(mp.erfc(x), 2) / x,
            lambda x: x * mp.ln2 * (mp.erfc(x) + least_erfc) / mp.erf(x),
            (0.0, 4.0 if single else 6.0),
            terms(8, 26),
        ),
        "log": Fit(
            lambda f: (mp.log1p(f) - f) / f**2,
            lambda f: f**2 / mp.log1p(f),
            (-0.293, 0.4143),
            terms(8, 19),
        ),
        "long_log": Fit(
            of_root(
                lambda s: 2 * (mp.atanh(s) - s) / s**3 - rounded(mp.mpf(2) / 3, single),
            ),
            lambda square: square / 2,
            (0.0, 0.0295),
            terms(4, 8),
        ),
        "sin": Fit(
            of_root(lambda r: (mp.sin(r) - r) / r**3),
            of_root(lambda r: r**3 / mp.sin(r)),
            quarter_turn,
            terms(3, 6),
        ),
        "cos": Fit(
            of_root(lambda r: (mp.cos(r) - 1) / r**2),
            of_root(lambda r: r**2 / mp.cos(r)),
            quarter_turn,
            terms(3, 7),
        ),
        "atan": Fit(
            of_root(lambda t: (mp.atan(t) - t) / t**3),
            of_root(lambda t: t**3 / mp.atan(t)),
            (0.0, 1.0),
            terms(8, 18),
        ),
    }


def rounded(value: Any, single: bool) -> float:
    return float(np.float32(float(value))) if single else float(value)


def minimax(columns: NDArray[Any], goal: NDArray[Any]) -> NDArray[Any]:
    emphasis = np.ones(len(goal))
    for _ in range(60):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(columns * root[:, None], goal * root, rcond=None)[0]
        emphasis *= np.abs(columns @ solution - goal) + 1e-300
        emphasis /= emphasis.max()
    return np.asarray(solution)


def solve(fit: Fit, single: bool) -> tuple[list[float], float]:
    """The coefficients, lowest first, and the greatest weighted error."""
    low, high = fit.interval
    grid = low + (high - low) * (1 - np.cos(np.pi * (np.arange(POINTS) + 0.5) / POINTS)) / 2
    goals = [fit.function(mp.mpf(x)) for x in grid]
    weights = np.array([abs(float(fit.weight(mp.mpf(x)))) for x in grid])
    found = [mp.mpf(0)] * fit.terms

    def errors() -> NDArray[Any]:
        pairs = zip(grid, goals, strict=True)
        return weights * [float(goal - mp.polyval(found[::-1], x)) for x, goal in pairs]

    for first in [0, 0, *range(fit.terms)]:  # the extra rounds get below float64's own precision
        basis = [Chebyshev.basis(n, domain=fit.interval) for n in range(fit.terms - first)]
        columns = np.stack([weights * grid**first * member(grid) for member in basis], axis=1)
        change = Chebyshev(minimax(columns, errors()), domain=fit.interval).convert(kind=Polynomial)
        for n, amount in enumerate(change.coef, start=first):
            found[n] += amount
        found[first] = mp.mpf(rounded(found[first], single))
    return [float(coefficient) for coefficient in found], float(np.abs(errors()).max())


def parts(value: Any, count: int, single: bool) -> list[float]:
    """Floats that add up to `value`."""
    first = rounded(value, single)
    return [first, *(parts(value - first, count - 1, single) if count > 1 else [])]


def table(single: bool) -> list[str]:
    grain = 2 ** (15 if single else 40)  # so that a multiple by any exponent is exact
    ln2 = float(mp.nint(mp.ln2 * grain) / grain)
    rows = {
        "ln2": ([ln2, rounded(mp.ln2 - ln2, single)], "a sum"),
        "half_pi": (parts(mp.pi / 2, 3, single), "a sum"),
    }
    for name, fit in fits(single).items():
        coefficients, error = solve(fit, single)
        rows[name] = coefficients, f"relative error {error:.1e}"
    lines = [f"FLOAT{32 if single else 64}: dict[str, tuple[float, ...]] = {{"]
    for name, (numbers, remark) in rows.items():
        texts = [f"{np.float32(x) if single else x!s}," for x in numbers]
        across = 5 if single else 3
        lines.append(f'    "{name}": (  # {remark}')
        lines += [" " * 8 + " ".join(texts[n : n + across]) for n in range(0, len(texts), across)]
        lines.append("    ),")
    return [*lines, "}"]


def main() -> None:
    with mp.workprec(TWO_OVER_PI_BITS + 64):
        digits = f"{int(mp.ldexp(2 / mp.pi, TWO_OVER_PI_BITS)):x}"
    mp.mp.prec = 200
    lines = [
        '"""Polynomials, lowest power first, and constants, from scripts/fit_functions.py."""',
        "",
        "# fmt: off",
        f"TWO_OVER_PI_BITS = {TWO_OVER_PI_BITS}",
        "TWO_OVER_PI = int(",
        *(f'    "{digits[n : n + 76]}"' for n in range(0, len(digits), 76)),
        "    , 16",
        ")",
        *table(single=True),
        *table(single=False),
    ]
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
