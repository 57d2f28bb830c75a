"""Throughput and latency against batch size, as SVG."""

# By hand, so that the plain install can plot: matplotlib would add 60 MB to every device.

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape

from bt_bench.case import Row
from bt_runtime.support import printable

_COLOURS = ("#1f77b4", "#d62728", "#2ca02c", "#9467bd", "#ff7f0e", "#17becf", "#8c564b", "#7f7f7f")
_WIDTH, _HEIGHT, _MARGIN, _LINE = 340, 240, 60, 18


def plot(rows: Sequence[Row]) -> str:
    """Two panels, with a line for each model and engine."""
    lines: defaultdict[str, list[Row]] = defaultdict(list)
    for row in sorted(
        (row for row in rows if row.batch_size and row.latency_p50_ms), key=lambda row: row.batch_size or 0
    ):
        lines[f"{row.model} {row.peer or ''} on {row.backend}, {row.work}, {row.threads or 'all'} threads"].append(row)
    styles = [
        f'stroke="{_COLOURS[n % 8]}" stroke-dasharray="{("none", "6 3", "2 2")[n // 8 % 3]}"' for n in range(len(lines))
    ]
    parts = []
    for index, (title, measure) in enumerate(
        (("images a second", "images_per_second"), ("median ms a call", "latency_p50_ms"))
    ):
        curves = [[(row.batch_size or 1, getattr(row, measure)) for row in line] for line in lines.values()]
        panel = "".join(_panel(title, curves, styles)) if curves else ""
        parts.append(f'<g transform="translate({_MARGIN + index * (_WIDTH + _MARGIN)} 30)">{panel}</g>')
    for index, (name, style) in enumerate(zip(lines, styles, strict=True)):
        y = _HEIGHT + 90 + index * _LINE
        parts.append(
            f'<path d="M{_MARGIN} {y - 4}h30" stroke-width="2" {style}/>{_text(_MARGIN + 38, y, name, "start")}'
        )
    size = f'width="{2 * _WIDTH + 3 * _MARGIN}" height="{_HEIGHT + 90 + len(lines) * _LINE}"'
    style = 'font-family="sans-serif" font-size="12" style="background:#fff"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>{"".join(parts)}</svg>\n'


def _panel(title: str, curves: list[list[tuple[int, float]]], styles: list[str]) -> Iterator[str]:
    """Both axes are logarithmic."""
    sizes, values = zip(*(point for curve in curves for point in curve), strict=True)
    low, high = math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 1

    def place(size: float, value: float) -> tuple[float, float]:
        x = math.log2(size / min(sizes)) / max(math.log2(max(sizes) / min(sizes)), 1)
        return round(x * _WIDTH, 1), round((high - math.log10(value)) / (high - low) * _HEIGHT, 1)

    yield _text(_WIDTH / 2, -12, title) + _text(_WIDTH / 2, _HEIGHT + 36, "batch size")
    for value in [step * 10.0**power for power in range(low, high) for step in (1, 2, 5)] + [10.0**high]:
        y = place(min(sizes), value)[1]
        yield f'<path d="M0 {y}h{_WIDTH}" stroke="#ddd"/>' + _text(-8, y + 4, f"{value:g}", "end")
    for size in set(sizes):
        yield _text(place(size, 1)[0], _HEIGHT + 18, str(size))
    for curve, style in zip(curves, styles, strict=True):
        points = [place(*point) for point in curve]
        path = " ".join(f"{x},{y}" for x, y in points)
        yield f'<polyline fill="none" stroke-width="2" {style} points="{path}"/>'
        yield from (f'<circle cx="{x}" cy="{y}" r="2.5" fill="#fff" {style}/>' for x, y in points)


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(printable(text))}</text>'
