"""Write the audit's manifest, with one row for a series wherever one path can name it."""

import csv
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bt_export.data.listing import Entry
from bt_export.evaluation.listed import Listed, identity, is_rejected
from bt_runtime.scans import Series, find_series
from bt_runtime.support import atomic_write, csv_cell

_COLUMNS = ("path", "label", "group", "fold", "split", "x0", "y0", "x1", "y1", "mask", "study", "site", "sequence")


class Rows(NamedTuple):
    """The rows for some series."""

    entries: list[Entry]
    scattered: list[str]  # the series that take a row for each file


def files_on_disk(series: Series) -> list[str]:
    """An archive stands for its members, which a manifest can't name, and a volume's header for its voxels' file."""
    sources = (file.source for file in (series.files if series.frames else series.files[:1]))
    paths = (source if os.path.exists(source) else re.split(r"(?i)(?<=\.zip)/", source)[0] for source in sources)
    return list(dict.fromkeys(map(os.path.abspath, paths)))


def rows_for(listed: Sequence[Listed]) -> Rows:
    """Series that share a file must agree in all but the path.

    A folder's row takes in all that lies under it. So a series is named by its folder only if everything there would
    get the same row, as the other series of its exam do. Otherwise each of its files has a row.
    """
    told = {identity(one.series): replace(one.entry, path=Path()) for one in listed}
    files = [files_on_disk(one.series) for one in listed]
    named_by: dict[object, str] = {}
    folders = {os.path.commonpath(paths) for paths in files if len(paths) > 1}
    for folder in sorted(folders, key=len):  # the outermost first
        inside = _alike_inside(folder, told)
        if named_by.keys().isdisjoint(inside):
            named_by |= dict.fromkeys(inside, folder)

    rows: dict[str, Entry] = {}
    scattered = []
    for one, paths in zip(listed, files, strict=True):
        if identity(one.series) in named_by:
            paths = [named_by[identity(one.series)]]
        elif len(paths) > 1:
            scattered.append(one.series.source)
        rows |= {path: replace(one.entry, path=Path(path)) for path in paths}
    return Rows(list(rows.values()), scattered)


def _alike_inside(folder: str, told: dict[object, Entry]) -> list[object]:
    """The series that a row for this folder would give; none if they differ, or one is not in the data."""
    found = {identity(series): series for series in find_series([folder])}
    inside = [key for key in found if key in told]
    rows = {told[key] for key in inside}
    if len(rows) != 1:
        return []
    others = [series for key, series in found.items() if key not in told]
    only_came_along = all(one.refusal and one.refusal.kind == "rejected" for one in others)
    return inside if not others or (only_came_along and not is_rejected(rows.pop().label)) else []


def write_manifest(output: Path, entries: Sequence[Entry]) -> None:
    """Its paths are relative to its folder."""

    def relative(path: Path | None) -> str | None:
        return os.path.relpath(os.path.abspath(path), output.resolve().parent) if path else None

    with atomic_write(output, "w", encoding="utf-8", errors="surrogateescape", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(_COLUMNS)
        for one in entries:
            first = (relative(one.path), one.label, one.group, one.fold, one.published)
            last = (relative(one.mask), one.study, one.site, one.sequence)
            writer.writerow(map(csv_cell, (*first, *(one.box or [""] * 4), *last)))
