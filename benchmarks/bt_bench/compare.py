"""Set the result files of several devices side by side."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from bt_bench.case import Record, Report, Row
from bt_runtime.errors import BtError, first_line

_MEASURES = {
    "images_per_second": "Images a second",
    "exams_per_hour": "Exams an hour",
    "latency_p99_ms": "p99 ms a call",
    "latency_p50_ms": "Median ms a call, where a device made too few calls for a p99",
    "peak_memory_mb": "Peak MB",
}


def compare(paths: Sequence[Path]) -> Report:
    """Where a file has several thread counts for a row, its fastest is shown."""
    report = Report({})
    names = [path.stem if [one.stem for one in paths].count(path.stem) == 1 else str(path) for path in paths]
    lines: defaultdict[tuple[str, str, str, str, float], dict[str, Row]] = defaultdict(dict)
    for name, path in zip(names, paths, strict=True):
        report.header[name], rows = _read(path)
        for row in sorted(rows, key=lambda row: row.images_per_second or 0):
            if row.images_per_second is not None:
                key = (row.peer or "", Path(row.model).name, row.backend, row.work, row.batch_size or math.inf)
                lines[key][name] = row
    tables: dict[str, list[Record]] = {title: [] for title in _MEASURES.values()}
    for (peer, model, engine, work, size), by_device in sorted(lines.items()):
        batch = "all" if size == math.inf else size
        labels: Record = {"model": f"{model} {peer}".strip(), "engine": engine, "work": work, "batch": batch}
        # A line holds one measure, as one device's p99 says nothing beside another's median.
        has_p99 = all(row.latency_p99_ms is not None for row in by_device.values())
        for measure in _MEASURES.keys() - {"latency_p50_ms" if has_p99 else "latency_p99_ms"}:
            values = {f" {name}": getattr(by_device[name], measure) if name in by_device else None for name in names}
            if any(value is not None for value in values.values()):
                tables[_MEASURES[measure]].append(labels | values)
    report.tables = tables
    return report


def _read(path: Path) -> tuple[str, list[Row]]:
    """A description of the device, and its rows."""
    try:
        stored = json.loads(path.read_bytes())
        rows = [Row(**row) for row in stored["rows"]]
        return ", ".join(filter(None, (stored["cpu"], stored.get("gpu"), stored["files"], stored.get("exams")))), rows
    except (KeyError, TypeError, ValueError) as error:
        raise BtError(f"{path} is not from `bt-bench --format json`: {first_line(error)}") from error
