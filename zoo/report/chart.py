"""Draws a line chart as inline SVG."""

import math
from collections.abc import Sequence
from html import escape
from statistics import fmean

WIDTH, HEIGHT = 480, 270
LEFT, RIGHT, TOP, BOTTOM = 72, 18, 12, 40  # The left holds labels as long as 0.00025.
MAX_POINTS = 500
MAX_MARKED_POINTS = 30

Points = Sequence[tuple[float, float]]


def line_chart(title: str, series: dict[str, Points], percent: bool = False) -> str:
    """A figure of values by step, or nothing if there are no points."""
    series = {name: _thin(points) for name, points in series.items() if points}
    if not series:
        return ""
    steps, values = zip(*(point for points in series.values() for point in points), strict=True)
    last, y_ticks = max(*steps, 1), _ticks(min(values), max(values))
    x_ticks = [tick for tick in _ticks(0, last) if tick <= last and tick == int(tick)]

    def x(step: float) -> float:
        return round(LEFT + step / last * (WIDTH - LEFT - RIGHT), 1)

    def y(value: float) -> float:
        share = (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return round(HEIGHT - BOTTOM - share * (HEIGHT - TOP - BOTTOM), 1)

    parts = []
    for tick in y_ticks:
        label = f"{100 * tick:.4g}%" if percent else f"{tick:.4g}"
        parts.append(f'<path class="grid" d="M{LEFT} {y(tick)}H{WIDTH - RIGHT}"/>')
        parts.append(f'<text x="{LEFT - 8}" y="{y(tick) + 4}" text-anchor="end">{label}</text>')
    for tick in x_ticks:
        parts.append(f'<text x="{x(tick)}" y="{HEIGHT - BOTTOM + 18}">{tick:,.0f}</text>')
    parts.append(f'<text x="{x(last / 2)}" y="{HEIGHT - 4}">step</text>')
    legend = ""
    for index, (name, points) in enumerate(series.items()):
        path = " ".join(f"{x(step)},{y(value)}" for step, value in points)
        parts.append(f'<g class="series{index}"><polyline points="{path}"/>')
        for step, value in points if len(points) <= MAX_MARKED_POINTS else []:
            tip = f"<title>step {step:,.0f}: {value:.4g}</title>"
            parts.append(f'<circle cx="{x(step)}" cy="{y(value)}" r="3">{tip}</circle>')
        parts.append("</g>")
        legend += f'<span class="series{index}">{escape(name)}</span>'
    return (
        f"<figure><figcaption><b>{escape(title)}</b>{legend}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)} by step" '
        f'text-anchor="middle">{"".join(parts)}</svg></figure>'
    )


def _thin(points: Points) -> Points:
    """Averages neighbours, so that a long run makes no larger a page than a short one."""
    size = math.ceil(len(points) / MAX_POINTS)
    bunches = (points[start : start + size] for start in range(0, len(points), size))
    return [(bunch[-1][0], fmean(value for _, value in bunch)) for bunch in bunches]


def _ticks(low: float, high: float) -> list[float]:
    """About five round numbers that enclose the range."""
    if math.isclose(low, high, rel_tol=1e-6, abs_tol=1e-30):
        low, high = min(0.0, low), max(0.0, high) or 1.0
    unit = 10 ** math.floor(math.log10((high - low) / 6))
    gap = next(unit * each for each in (1, 2, 5, 10, 20) if unit * each * 6 >= high - low)
    return [gap * count for count in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
