"""Throughput, latency and memory against batch size, as SVG."""

# By hand, so that the plain install can plot: matplotlib would add 60 MB to every device.

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from bt_bench.case import Row
from bt_runtime.support import printable

Lines = dict[str, list[Row]]  # by their names in the legend

_COLOURS = ("#1f77b4", "#d62728", "#2ca02c", "#9467bd", "#ff7f0e", "#17becf", "#8c564b", "#555555")
_PANELS = {"images a second": "images_per_second", "median ms a call": "latency_p50_ms", "peak MB": "peak_memory_mb"}
_WIDTH, _HEIGHT, _MARGIN, _LINE, _LETTER = 260, 180, 60, 18, 7  # in pixels
_STRIP_HEIGHT = _HEIGHT + 100
_MOST_TICKS = 8
_NOTE = "The axes are logarithmic. At a hollow point, the engine ran smaller batches than the call held."


def plot(rows: Sequence[Row]) -> str:
    """A strip of three panels for each model and kind of work, with a line for each precision and engine."""
    strips = list(_strips(rows))
    parts = [_text(_MARGIN, 20, _NOTE if strips else "No row with a batch size was measured.", "start")]
    for index, (title, lines) in enumerate(strips):
        parts.append(_moved(_MARGIN, 80 + index * _STRIP_HEIGHT, "".join(_strip(title, lines))))
    longest = max((len(name) for _, lines in strips for name in lines), default=0)
    width = len(_PANELS) * (_WIDTH + _MARGIN) + 2 * _MARGIN + longest * _LETTER
    size = f'width="{width}" height="{40 + len(strips) * _STRIP_HEIGHT}"'
    style = 'font-family="sans-serif" font-size="12" style="background:#fff"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>{"".join(parts)}</svg>\n'


def _strips(rows: Sequence[Row]) -> Iterator[tuple[str, Lines]]:
    """No strip has more lines than there are colours."""
    groups: defaultdict[str, defaultdict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if row.batch_size and row.latency_p50_ms:
            model = row.model.removesuffix(".onnx").removesuffix(f"-{row.precision}")
            name = f"{row.peer or row.precision} on {row.backend}, {row.threads or 'all'} threads"
            groups[f"{model}: {row.work}"][name].append(row)
    short_titles = [Path(title).name for title in groups]
    for (title, lines), short in zip(groups.items(), short_titles, strict=True):
        names = list(lines)
        for start in range(0, len(names), len(_COLOURS)):
            some = {name: lines[name] for name in names[start : start + len(_COLOURS)]}
            yield short if short_titles.count(short) == 1 else title, some


def _strip(title: str, lines: Lines) -> Iterator[str]:
    yield f'<g font-weight="bold" font-size="14">{_text(0, -32, title, "start")}</g>'
    for index, (name, measure) in enumerate(_PANELS.items()):
        yield _moved(index * (_WIDTH + _MARGIN), 0, "".join(_panel(name, measure, lines)))
    for index, (name, colour) in enumerate(zip(lines, _COLOURS, strict=False)):
        key = f'<path d="M0 0h24" stroke-width="2" stroke="{colour}"/>{_text(30, 4, name, "start")}'
        yield _moved(len(_PANELS) * (_WIDTH + _MARGIN) - _MARGIN // 2, 6 + index * _LINE, key)


def _panel(title: str, measure: str, lines: Lines) -> Iterator[str]:
    curves = [[row for row in line if getattr(row, measure)] for line in lines.values()]
    if not any(curves):
        return
    sizes = sorted({row.batch_size or 1 for curve in curves for row in curve})
    ticks = _ticks([getattr(row, measure) for curve in curves for row in curve])

    def x_of(size: int) -> float:
        return round(_WIDTH * math.log2(size / sizes[0]) / max(math.log2(sizes[-1] / sizes[0]), 1), 1)

    def y_of(value: float) -> float:
        return round(_HEIGHT * math.log(ticks[-1] / value) / math.log(ticks[-1] / ticks[0]), 1)

    yield _text(_WIDTH / 2, -12, title) + _text(_WIDTH / 2, _HEIGHT + 36, "batch size")
    for value in ticks:
        yield f'<path d="M0 {y_of(value)}h{_WIDTH}" stroke="#ddd"/>' + _text(-8, y_of(value) + 4, f"{value:g}", "end")
    yield from (_text(x_of(size), _HEIGHT + 18, str(size)) for size in sizes)
    for curve, colour in zip(curves, _COLOURS, strict=False):
        curve.sort(key=lambda row: row.batch_size or 1)
        points = [(x_of(row.batch_size or 1), y_of(getattr(row, measure))) for row in curve]
        path = " ".join(f"{x},{y}" for x, y in points)
        yield f'<polyline fill="none" stroke-width="2" stroke="{colour}" points="{path}"/>'
        for (x, y), row in zip(points, curve, strict=True):
            fill = "#fff" if (row.engine_batch or 0) < (row.batch_size or 1) else colour
            yield f'<circle cx="{x}" cy="{y}" r="3" fill="{fill}" stroke="{colour}"/>'


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers that just enclose the values: 1, 2, 5, 10 and so on, or powers of ten if those are too many."""
    powers = range(math.floor(math.log10(min(values))) - 1, math.floor(math.log10(max(values))) + 2)
    for steps in ((1, 2, 5), (1,)):
        marks = [step * 10.0**power for power in powers for step in steps]
        low = max(mark for mark in marks if mark <= min(values))
        high = min(mark for mark in marks if mark > max(values))
        ticks = [mark for mark in marks if low <= mark <= high]
        if len(ticks) <= _MOST_TICKS:
            break
    return ticks


def _moved(x: float, y: float, content: str) -> str:
    return f'<g transform="translate({x} {y})">{content}</g>'


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(printable(text))}</text>'
