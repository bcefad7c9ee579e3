"""Draws a line chart as inline SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

from zoo.report.markup import as_html

WIDTH, HEIGHT = 420, 240
LEFT, RIGHT, TOP, BOTTOM = 68, 26, 12, 40  # The left holds labels as long as 0.00025.
MAX_POINTS = 500
MAX_MARKED_POINTS = 30
COLOURS = 6  # that the page has. Further series take them again, dashed.
WIDE_RANGE = 100  # Values that differ by more than this factor may get a logarithmic scale.
_LARGEST = 1e300  # So that no sum overflows.

Points = Sequence[tuple[float, float]]


def line_chart(
    title: str,
    series: Mapping[str, Points],
    caption: str = "",
    percent: bool = False,
    may_be_logarithmic: bool = False,
) -> str:
    """A figure of values by step, or nothing if there are no points.

    A series has its colour by its place, also where those before it are empty.
    """
    drawn = {name: _thin(points) for name, points in series.items() if points}
    if not drawn:
        return ""
    steps, values = zip(*(point for points in drawn.values() for point in points), strict=True)
    last, low, high = max(*steps, 1), min(values), max(values)
    is_logarithmic = may_be_logarithmic and 0 < WIDE_RANGE * low < high
    scale: Callable[[float], float] = math.log10 if is_logarithmic else float
    y_ticks = _ticks(scale(low), scale(high))

    def x(step: float) -> float:
        return round(LEFT + step / last * (WIDTH - LEFT - RIGHT), 1)

    def y(scaled: float) -> float:
        share = (scaled - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return round(HEIGHT - BOTTOM - share * (HEIGHT - TOP - BOTTOM), 1)

    parts, legend = [], ""
    for tick in (tick for tick in y_ticks if not is_logarithmic or tick == int(tick)):
        label = _power(tick) if is_logarithmic else _label(tick, percent)
        parts.append(f'<path class="grid" d="M{LEFT} {y(tick)}H{WIDTH - RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{y(tick) + 4}" text-anchor="end">{label}</text>')
    for tick in (tick for tick in _ticks(0, last) if tick <= last and tick == int(tick)):
        parts.append(f'<text x="{x(tick)}" y="{HEIGHT - BOTTOM + 18}">{_label(tick)}</text>')
    parts.append(f'<text x="{x(last / 2)}" y="{HEIGHT - 4}">step</text>')
    for index, name in enumerate(series):
        if points := drawn.get(name):
            style = f"series{index % COLOURS}" + " dashed" * (index // COLOURS % 2)
            places = [(x(step), y(scale(value))) for step, value in points]
            parts.append(f'<g class="{style}">{_line(points, places)}</g>')
            legend += f'<span class="{style}">{as_html(name)}</span>'
    notes = [
        caption,
        "The scale is logarithmic." * is_logarithmic,
        "Neighbouring steps are averaged." * any(len(s) > MAX_POINTS for s in series.values()),
    ]
    return (
        f"<figure><figcaption><b>{as_html(title)}</b>{legend}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{as_html(title)} by step" '
        f'text-anchor="middle">{"".join(parts)}</svg>'
        f"<p>{as_html(' '.join(filter(None, notes)))}</p></figure>"
    )


def _line(points: Points, places: Points) -> str:
    path = " ".join(f"{x},{y}" for x, y in places)
    marks = (
        f'<circle cx="{x}" cy="{y}" r="3"><title>step {step:,.0f}: {value:.4g}</title></circle>'
        for (step, value), (x, y) in zip(points, places, strict=True)
    )
    return f'<polyline points="{path}"/>' + "".join(marks) * (len(points) <= MAX_MARKED_POINTS)


def _label(value: float, percent: bool = False) -> str:
    if percent and abs(value) < 100:
        return f"{100 * value:.4g}%"
    for size, letter in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e15:
            return f"{value / size:.4g}{letter}"
    return f"{value:,.5g}".replace("e-0", "e-").replace("e+", "e")


def _power(exponent: float) -> str:
    return _label(10.0**exponent) if abs(exponent) < 15 else f"1e{exponent:.0f}"


def _thin(points: Points) -> Points:
    """Averages neighbours, so that a long run makes no larger a page than a short one."""
    size = math.ceil(len(points) / MAX_POINTS)
    bunches = (points[start : start + size] for start in range(0, len(points), size))
    return [
        (bunch[-1][0], fmean(min(max(value, -_LARGEST), _LARGEST) for _, value in bunch))
        for bunch in bunches
    ]


def _ticks(low: float, high: float) -> list[float]:
    """About five round numbers that enclose the range."""
    if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-30):
        low, high = min(0.0, low), max(0.0, high)
        high = high if high - low > 1e-30 else 1.0
    unit = 10.0 ** math.floor(math.log10((high - low) / 6))
    gap = next(unit * each for each in (1, 2, 5, 10, 20) if unit * each * 6 >= high - low)
    return [gap * count for count in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
