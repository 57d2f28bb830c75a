"""Rows as a terminal table, Markdown, CSV or JSON, under a description of the machine."""

import csv
import json
import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, astuple, fields
from importlib.metadata import distributions
from pathlib import Path
from typing import IO

from bt_bench.case import Row
from bt_runtime.formats import csv_cell, printable
from bt_runtime.threads import usable_cores

Header = dict[str, str]

_TITLES = (
    "model",
    "precision",
    "engine",
    "work",
    "batch",
    "calls",
    "p50 ms",
    "p90 ms",
    "p99 ms",
    "images/s",
    "peak MB",
    "load ms",
    "",
)
_TEXT_COLUMNS = (0, 1, 2, 3, 12)
_LIBRARIES = re.compile(r"bt.edge|onnxruntime|openvino|opencv.*|tensorrt(.rtx)?")


def machine() -> Header:
    cpu = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = next(iter(re.findall(r"^model name\s*: (.*)", cpu, re.MULTILINE)), platform.machine())
    sets = sorted(set(re.findall(r"\b(avx2|avx512f|avx512_vnni|avx_vnni|amx_int8|asimd|asimddp|i8mm)\b", cpu)))
    versions = sorted({f"{one.name} {one.version}" for one in distributions() if _LIBRARIES.fullmatch(one.name or "")})
    return {
        "cpu": f"{name}, {usable_cores()} usable cores ({', '.join(sets) or platform.machine()})",
        "software": ", ".join([f"Python {platform.python_version()}", *versions]),
    }


def _cells(rows: Sequence[Row]) -> list[list[str]]:
    table = [list(_TITLES)]
    for row in rows:
        cells = [
            "-" if v is None else f"{v:.{2 if v < 100 else 0}f}" if isinstance(v, float) else printable(str(v))
            for v in astuple(row)
        ]
        cells[4], cells[-1] = str(row.batch_size or "all"), printable(row.error or "")
        table.append(cells)
    return table if any(row.error for row in rows) else [cells[:-1] for cells in table]


def _write_table(header: Header, rows: Sequence[Row], stream: IO[str]) -> None:
    table = _cells(rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    stream.writelines(f"{name}: {printable(value)}\n" for name, value in header.items())
    for cells in table:
        padded = ((cell.ljust if n in _TEXT_COLUMNS else cell.rjust)(widths[n]) for n, cell in enumerate(cells))
        stream.write("  ".join(padded).rstrip() + "\n")


def _write_markdown(header: Header, rows: Sequence[Row], stream: IO[str]) -> None:
    titles, *body = _cells(rows)
    stream.writelines(f"- {name}: {_markdown(value)}\n" for name, value in header.items())
    rules = ("---" if column in _TEXT_COLUMNS else "--:" for column in range(len(titles)))
    stream.write(f"\n| {' | '.join(titles)} |\n|{'|'.join(rules)}|\n")
    stream.writelines(f"| {' | '.join(map(_markdown, cells))} |\n" for cells in body)


def _markdown(text: str) -> str:
    return re.sub(r"([\\|<>`*\[\]])", r"\\\1", printable(text))


def _write_csv(_header: Header, rows: Sequence[Row], stream: IO[str]) -> None:
    writer = csv.writer(stream)
    writer.writerow(column.name for column in fields(Row))
    writer.writerows(map(csv_cell, astuple(row)) for row in rows)


def _write_json(header: Header, rows: Sequence[Row], stream: IO[str]) -> None:
    stream.write(json.dumps({**header, "rows": [asdict(row) for row in rows]}, indent=2) + "\n")


FORMATS: dict[str, Callable[[Header, Sequence[Row], IO[str]], None]] = {
    "table": _write_table,
    "markdown": _write_markdown,
    "csv": _write_csv,
    "json": _write_json,
}
