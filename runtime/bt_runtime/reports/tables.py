"""Results as a table, JSON lines or CSV, written as they come."""

import csv
import json
from collections.abc import Callable, Iterable, Sequence
from typing import IO

from bt_runtime.decision.results import Result
from bt_runtime.support import csv_cell, printable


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


def _count(result: Result) -> int:
    return len(result.slices) if result.slices else 1


FORMATS: dict[str, Callable[[Iterable[Result], Sequence[str], IO[str]], None]] = {
    "table": write_table,
    "jsonl": write_jsonl,
    "csv": write_csv,
}
