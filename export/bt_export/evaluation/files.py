"""Write a report as `report.json`, `report.html` and `cases.csv`."""

import csv
import io
import json
from contextlib import ExitStack
from pathlib import Path

import jinja2

from bt_export.evaluation import tables
from bt_export.evaluation.measures import Record
from bt_export.evaluation.scores import UNITS
from bt_runtime.support import atomic_write, csv_cell, printable


def write_report(report: Record, pictures: Record, folder: Path) -> None:
    """`pictures` are the data URIs that only the page holds."""
    csv.writer(cases := io.StringIO()).writerows(_rows(report))
    texts = {
        "report.json": json.dumps(report, indent=1, allow_nan=False),
        "report.html": _page(report, pictures),
        "cases.csv": cases.getvalue(),
    }
    with ExitStack() as drafts:  # none takes its place until all are written, so two runs are never mixed
        for name, text in texts.items():
            stream = drafts.enter_context(atomic_write(folder / name))
            stream.write(text.encode(errors="backslashreplace"))
            stream.flush()


def _page(report: Record, pictures: Record) -> str:
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    templates.filters["text"] = printable
    return templates.get_template("report.html").render(report, pictures=pictures, tables=tables, units=UNITS)


def _rows(report: Record) -> list[list[object]]:
    lines = [
        {"model": name} | line
        for name, model in report["models"].items()
        for line in (*model["every_case"], *model["every_study"])
    ]
    rows = [[csv_cell(value) if isinstance(value, str) else value for value in line.values()] for line in lines]
    return [list(lines[0]), *rows]
