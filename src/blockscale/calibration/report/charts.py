"""Small charts as inline SVG. Their colours come from the page's style sheet."""

import math
from collections.abc import Callable, Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 720, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 704, 12, 216
_TICKS = 5


class Series(NamedTuple):
    label: str
    points: Sequence[tuple[float, float]]
    dots: bool = True  # or else a dashed line


class _ChartAxis(NamedTuple):
    ticks: list[float]
    place: Callable[[float], float]


def chart(
    series: Sequence[Series], x_label: str, y_label: str, *, log_y: bool = False, whole_x: bool = False
) -> str:
    """With `log_y`, every value must be positive."""
    xs, ys = zip(*(point for own in series for point in own.points), strict=True)
    margin = 0.5 if whole_x else 0.03 * (max(xs) - min(xs) or max(xs))
    x = _linear(min(xs) - margin, max(xs) + margin, _LEFT, _RIGHT, 1 if whole_x else 0)
    y = _logarithmic(min(ys), max(ys)) if log_y else _linear(0, 1.1 * max(ys) or 1, _BOTTOM, _TOP)
    parts = [
        f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 6}">{escape(x_label)}</text>',
        f'<text transform="translate(12 {(_TOP + _BOTTOM) // 2}) rotate(-90)">{escape(y_label)}</text>',
        f'<path class="grid" d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}"/>',
        *(f'<text x="{x.place(tick):.1f}" y="{_BOTTOM + 18}">{tick:g}</text>' for tick in x.ticks),
    ]
    for tick in y.ticks:
        parts += [
            f'<path class="grid" d="M{_LEFT} {y.place(tick):.1f}H{_RIGHT}"/>',
            f'<text class="y" x="{_LEFT - 6}" y="{y.place(tick) + 4:.1f}">{tick:g}</text>',
        ]
    legend = []
    for number, own in enumerate(series):
        places = [(f"{x.place(a):.1f}", f"{y.place(b):.1f}") for a, b in own.points]
        line = (
            f'<polyline class="{"" if own.dots else "dashed"}" points="{" ".join(map(",".join, places))}"/>'
        )
        dots = "".join(f'<circle cx="{a}" cy="{b}" r="4"/>' for a, b in places) if own.dots else ""
        parts.append(f'<g class="series{number}">{line}{dots}</g>')
        legend.append(
            f'<span><b class="series{number}">{"●" if own.dots else "╌╌"}</b> {escape(own.label)}</span>'
        )
    return (
        f'<figure><svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(y_label)}">'
        f"{''.join(parts)}</svg><figcaption>{' '.join(legend)}</figcaption></figure>"
    )


def _linear(low: float, high: float, start: float, end: float, finest: float = 0) -> _ChartAxis:
    rough = max((high - low) / _TICKS, finest)
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    ticks = [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]
    return _ChartAxis(ticks, lambda value: start + (end - start) * (value - low) / (high - low))


def _logarithmic(least: float, most: float) -> _ChartAxis:
    low, high = math.log10(least / 2), math.log10(most * 2)
    factors = (1, 2, 5) if high - low < 3 else (1,)
    rounds = (factor * 10.0**power for power in range(math.floor(low), math.ceil(high)) for factor in factors)
    return _ChartAxis(
        [tick for tick in rounds if low <= math.log10(tick) <= high],
        lambda value: _BOTTOM + (_TOP - _BOTTOM) * (math.log10(value) - low) / (high - low),
    )
