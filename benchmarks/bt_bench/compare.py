"""Set the result files of several devices side by side."""

import json
from collections.abc import Sequence
from pathlib import Path

from bt_bench.case import Record, Report, Row
from bt_runtime.errors import BtError, first_line

_MEASURES = {"Images a second": "images_per_second", "p99 ms a call": "latency_p99_ms", "Peak MB": "peak_memory_mb"}


def compare(paths: Sequence[Path]) -> Report:
    """Where a file has several thread counts for a row, its fastest is shown."""
    report = Report({})
    tables: dict[str, dict[tuple[object, ...], Record]] = {title: {} for title in _MEASURES}
    names = [path.stem if [one.stem for one in paths].count(path.stem) == 1 else str(path) for path in paths]
    for name, path in zip(names, paths, strict=True):
        try:
            stored = json.loads(path.read_bytes())
            rows = sorted((Row(**row) for row in stored["rows"]), key=lambda row: row.images_per_second or 0)
            report.header[name] = ", ".join(filter(None, (stored["cpu"], stored.get("gpu"), stored["files"])))
        except (KeyError, TypeError, ValueError) as error:
            raise BtError(f"{path} is not from `bt-bench --format json`: {first_line(error)}") from error
        for row in rows:
            key = (row.peer or "", Path(row.model).name, row.backend, row.work, row.batch_size or float("inf"))
            labels = {
                "model": " ".join(key[1::-1]).strip(),
                "engine": row.backend,
                "work": row.work,
                "batch": row.batch_size or "all",
            }
            for title, measure in _MEASURES.items():
                tables[title].setdefault(key, labels | {f" {one}": None for one in names})[f" {name}"] = getattr(
                    row, measure
                )
    report.tables = {title: [table[key] for key in sorted(table)] for title, table in tables.items()}
    return report
