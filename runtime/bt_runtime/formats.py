"""Results as a table, JSON lines or CSV, written as they come."""

import csv
import json
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import IO

from bt_runtime.results import Result


def write_table(results: Iterable[Result], classes: Sequence[str], stream: IO[str]) -> None:
    width = max(map(len, ("label", *classes)))
    stream.write(f"{'status':9}  {'label':{width}}  probability  slices  source\n")
    for result in results:
        confidence = "-" if result.confidence is None else f"{result.confidence:.3f}"
        remarks = "; ".join(filter(None, (result.reason, *result.notes)))
        source = f"{result.source} (series {result.series_uid})" if result.series_uid else result.source
        line = f"{result.status:9}  {result.label or '-':{width}}  {confidence:>11}  {_count(result):6}  {source}"
        stream.write(printable(f"{line}  [{remarks}]" if remarks else line) + "\n")


def write_jsonl(results: Iterable[Result], _classes: Sequence[str], stream: IO[str]) -> None:
    for result in results:
        stream.write(json_line(result))


def json_line(result: Result) -> str:
    return json.dumps(result.to_dict()) + "\n"


def write_csv(results: Iterable[Result], classes: Sequence[str], stream: IO[str]) -> None:
    writer = csv.writer(stream)
    places = ("peak_x", "peak_y", "x0", "y0", "x1", "y1", "slice_index")
    columns = ("source", "status", "label", *(f"p_{name}" for name in classes), "reason", "notes", "slices", *places)
    writer.writerow((*columns, "study_uid", "series_uid"))
    for result in results:
        probabilities = result.probabilities.values() if result.probabilities else [None] * len(classes)
        lesion = result.lesion
        place = (*lesion.peak, *lesion.box, lesion.slice_index) if lesion else [None] * len(places)
        row = (result.source, result.status, result.label, *probabilities, result.reason, "; ".join(result.notes))
        writer.writerow(map(csv_cell, (*row, _count(result), *place, result.study_uid, result.series_uid)))


def csv_cell(value: object) -> object:
    """Keep a spreadsheet from taking text for a formula."""
    is_formula = isinstance(value, str) and (value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r")))
    return f"'{value}" if is_formula else value


def printable(text: str) -> str:
    """Keep a name from breaking the line or steering the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def aligned(table: Sequence[Sequence[str]], text_columns: Collection[int] = (0,)) -> str:
    """Lines for a terminal, with all other columns to the right."""
    rows = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = (
        [(cell.ljust if n in text_columns else cell.rjust)(widths[n]) for n, cell in enumerate(row)] for row in rows
    )
    return "".join("  ".join(row).rstrip() + "\n" for row in padded)


def _count(result: Result) -> int:
    return len(result.slices) if result.slices else 1


FORMATS: dict[str, Callable[[Iterable[Result], Sequence[str], IO[str]], None]] = {
    "table": write_table,
    "jsonl": write_jsonl,
    "csv": write_csv,
}
