"""Results as a table, JSON lines or CSV, written as they come."""

import csv
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import IO, get_args

from bt_runtime.decision import ANY_TUMOUR, AnyResult, Result, Status, StudyResult
from bt_runtime.support import csv_cell, printable

_PLAIN_LABELS = {ANY_TUMOUR: "tumour", "notumor": "no tumour"}
_PLACE_COLUMNS = ("peak_x", "peak_y", "x0", "y0", "x1", "y1", "slice_index")
_LATER_COLUMNS = ("study_uid", "series_uid", "tumour_probability", "reason_codes", "sequence")
_LESION_COLUMNS = ("lesions", "volume_ml", "diameter_mm", "mask")


class Counts:
    """Of a run's results, as the terminal and the report both give them."""

    def __init__(self) -> None:
        self.statuses = Counter[str]()
        self.damaged = 0  # answered, though some of their files could not be read

    def add(self, result: AnyResult) -> None:
        self.statuses[result.status] += 1
        self.damaged += result.has_error and result.status != "error"

    def __str__(self) -> str:
        counts = ", ".join(f"{self.statuses[status]} {status}" for status in get_args(Status) if self.statuses[status])
        return counts + (f"; {self.damaged} of them had slices that could not be read" if self.damaged else "")


def write_table(results: Iterable[AnyResult], classes: Sequence[str], stream: IO[str]) -> None:
    """A study's line is followed by those of its series, indented."""
    width = max(map(len, ("label", *classes)))
    stream.write(f"{'status':9}  {'label':{width}}  probability  slices  source\n")
    for result in results:
        stream.write(_line(result, width, ""))
        if isinstance(result, StudyResult):
            stream.writelines(_line(one, width, "  - ") for one in result.series)


def _line(result: AnyResult, width: int, indent: str) -> str:
    confidence = "-" if result.confidence is None else f"{result.confidence:.3f}"
    line = f"{result.status:9}  {result.label or '-':{width}}  {confidence:>11}  {_count(result):6}  {indent}"
    line += f"{result.source} ({uid})" if (uid := uid_of(result)) else result.source
    remarks = "; ".join(filter(None, (findings(result), result.reason, *result.notes)))
    return printable(f"{line}  [{remarks}]" if remarks else line) + "\n"


def verdict(result: AnyResult) -> str:
    """The answer in a few words."""
    if result.label is None:
        return result.status
    return f"{result.label} {result.confidence:.0%}" + ("" if result.status == "ok" else " uncertain")


def plain_verdict(result: AnyResult) -> str:
    """For people who don't know the labels."""
    if result.label is None:
        return result.status
    words = _PLAIN_LABELS.get(result.label, result.label)
    return f"{words} {result.confidence:.0%}" + ("" if result.status == "ok" else ", uncertain")


def uid_of(result: AnyResult) -> str | None:
    """With what it is the UID of."""
    if isinstance(result, StudyResult):
        return result.study_uid and f"study {result.study_uid}"
    return result.series_uid and f"series {result.series_uid}"


def findings(result: AnyResult) -> str:
    """The sequence of a series, and the size of its likeliest lesion."""
    if isinstance(result, StudyResult) or not result.slices:
        return ""
    return ", ".join(filter(None, (result.sequence, lesion_size(result))))


def lesion_size(result: Result) -> str:
    """Of its likeliest lesion. Empty if that is not known."""
    if not result.lesions or (main := result.lesions[0]).volume_ml is None:
        return ""
    others = f", the likeliest of {len(result.lesions)}" if len(result.lesions) > 1 else ""
    return f"a lesion of {main.volume_ml:.1f} ml and {main.diameter_mm:.0f} mm{others}"


def write_jsonl(results: Iterable[AnyResult], _classes: Sequence[str], stream: IO[str]) -> None:
    for result in results:
        stream.write(json_line(result))


def json_line(result: AnyResult) -> str:
    return json.dumps(result.to_dict()) + "\n"


def write_csv(results: Iterable[AnyResult], classes: Sequence[str], stream: IO[str]) -> None:
    """A study's row has the lesion, the series UID and the mask of the series that its answer comes from."""
    writer = csv.writer(stream)
    columns = ("source", "status", "label", *(f"p_{name}" for name in classes), "reason", "notes", "slices")
    writer.writerow((*columns, *_PLACE_COLUMNS, *_LATER_COLUMNS, *_LESION_COLUMNS))
    for result in results:
        series = result.leading if isinstance(result, StudyResult) else result
        probabilities = result.probabilities.values() if result.probabilities else [None] * len(classes)
        row = [result.source, result.status, result.label, *probabilities, result.reason, "; ".join(result.notes)]
        row += [_count(result), *_place(series), result.study_uid, series.series_uid, result.tumour_probability]
        row += [" ".join(result.reason_codes), series.sequence, *_sizes(series), series.mask]
        writer.writerow(map(csv_cell, row))


def _place(result: Result) -> Sequence[float | None]:
    lesion = result.lesion
    return (*lesion.peak, *lesion.box, lesion.slice_index) if lesion else [None] * len(_PLACE_COLUMNS)


def _sizes(result: Result) -> Sequence[float | None]:
    if not result.lesions:
        return None if result.lesions is None else 0, None, None
    return len(result.lesions), result.lesions[0].volume_ml, result.lesions[0].diameter_mm


def _count(result: AnyResult) -> int:
    if isinstance(result, StudyResult):
        return sum(map(_count, result.series))
    return len(result.slices) if result.slices else 1


FORMATS: dict[str, Callable[[Iterable[AnyResult], Sequence[str], IO[str]], None]] = {
    "table": write_table,
    "jsonl": write_jsonl,
    "csv": write_csv,
}
