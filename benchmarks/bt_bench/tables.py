"""A report as terminal tables, Markdown, CSV or JSON."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, astuple, fields
from pathlib import Path
from typing import IO

from bt_bench.case import Record, Report, Row
from bt_runtime.support import aligned, csv_cell, printable


def _shown(row: Row) -> Record:
    def percent(share: float | None) -> float | None:
        return None if share is None else 100 * share

    return {
        "model": ": ".join(filter(None, (Path(row.model).name, row.peer))),
        "precision": row.precision,
        "weights": "random" if row.untrained else None,
        "engine": row.backend,
        "work": row.work,
        "batch": row.batch_size or "all",
        "engine batch": row.engine_batch,
        "threads": row.threads,
        "calls": row.calls,
        "min ms": row.latency_min_ms,
        "p50": row.latency_p50_ms,
        "p90": row.latency_p90_ms,
        "p99": row.latency_p99_ms,
        "ms/image": row.image_p50_ms,
        "images/s": row.images_per_second,
        "s/exam": row.seconds_per_exam,
        "exams/h": row.exams_per_hour,
        "peak MB": row.peak_memory_mb,
        "GPU MB": row.gpu_memory_mb,
        "W": row.power_w,
        "load ms": row.load_ms,
        "first ms": row.first_call_ms,
        "as FP32 %": percent(row.agreement_with_fp32),
        "right %": percent(row.accuracy),
        "budget": {True: "within", False: "OVER", None: None}[row.within_budget],
        "error": row.error,
        "skipped": row.skipped,
    }


def _tables(report: Report) -> Iterator[tuple[str, list[list[str]], list[int]]]:
    """Each table's title, its cells under a row of titles, and its columns of text. Empty columns are left out."""
    for title, records in ({"": list(map(_shown, report.rows))} | report.tables).items():
        keys = list(dict.fromkeys(key for record in records for key in record))
        keys = [key for key in keys if any(record.get(key) is not None for record in records)]
        text = [n for n, key in enumerate(keys) if not any(isinstance(r.get(key), int | float) for r in records)]
        if records:
            yield title, [keys, *([_cell(record.get(key)) for key in keys] for record in records)], text


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"
    return "-" if value is None else str(value)


def _write_table(report: Report, stream: IO[str]) -> None:
    stream.writelines(printable(f"{name}: {value}") + "\n" for name, value in report.header.items())
    for title, cells, text in _tables(report):
        stream.write("\n" + (printable(title) + "\n") * bool(title) + aligned(cells, text))


def _write_markdown(report: Report, stream: IO[str]) -> None:
    stream.writelines(f"- {_markdown(name)}: {_markdown(value)}\n" for name, value in report.header.items())
    for title, cells, text in _tables(report):
        titles, *body = (f"| {' | '.join(map(_markdown, row))} |\n" for row in cells)
        rules = "|".join("---" if column in text else "--:" for column in range(len(cells[0])))
        stream.write("\n" + f"{_markdown(title)}:\n\n" * bool(title) + f"{titles}|{rules}|\n" + "".join(body))


def _markdown(text: str) -> str:
    return re.sub(r"([\\|<>`*\[\]])", r"\\\1", printable(text))


def _write_csv(report: Report, stream: IO[str]) -> None:
    """One table only: the rows, or else the first of the others."""
    writer = csv.writer(stream)
    if report.rows or not report.tables:
        table = [[column.name for column in fields(Row)], *map(astuple, report.rows)]
    else:
        records = next(iter(report.tables.values()))
        table = [list(record) for record in records[:1]] + [list(record.values()) for record in records]
    writer.writerows(map(csv_cell, row) for row in table)


def _write_json(report: Report, stream: IO[str]) -> None:
    content = {**report.header, "rows": list(map(asdict, report.rows)), "tables": report.tables}
    stream.write(json.dumps(content, indent=2) + "\n")


FORMATS: dict[str, Callable[[Report, IO[str]], None]] = {
    "table": _write_table,
    "markdown": _write_markdown,
    "csv": _write_csv,
    "json": _write_json,
}
