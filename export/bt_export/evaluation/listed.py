"""From manifests and class folders to labelled series, each exactly once. The audit and the evaluation share this."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bt_export.data.dataset import merged_entries, unreadable
from bt_export.data.groups import group_of
from bt_export.data.labels import Classes
from bt_export.data.listing import TEST_FOLD, Entry, list_entries
from bt_export.errors import DataError
from bt_export.recipes.tables import Labels
from bt_runtime import ReasonCode
from bt_runtime.errors import ScanError
from bt_runtime.scans import Series, Volume, find_series

REJECTED = Labels().rejected


class Listed(NamedTuple):
    """One picture, series or volume, and what its row says of it."""

    entry: Entry
    series: Series

    @property
    def is_head(self) -> bool:
        """Whether its label says that it is MR of a head."""
        return not is_rejected(self.entry.label)

    def read(self) -> Volume | None:
        """None if its tags keep it from any model. Raises `ScanError`, naming the file, unless all of it is read."""
        if self.series.refusal:
            return None
        try:
            volume = self.series.read()
        except ScanError as error:
            raise ScanError(f"{self.series.source}: {error}") from error
        if volume.unread:
            index, reason = min(volume.unread.items())
            raise ScanError(f"{self.series.frames[index].file.source}: {reason}")
        return volume

    def patient(self, slice_count: int) -> str:
        """The `group`, or else what the tags, a BIDS name or the `study` say; "" for a picture of nobody known."""
        entry, series = self
        if entry.group:
            return entry.group
        if series.frames:
            return group_of(series, slice_count)
        if series.study:
            return os.path.join(*map(str, series.study.patient))
        return entry.study or group_of(series, slice_count)


def is_rejected(label: str) -> bool:
    """Whether the label says that a scan is not MR of a head."""
    return label.casefold() == REJECTED


def all_entries(sources: Sequence[Path]) -> tuple[list[Entry], Classes]:
    """Each path once, with all that the sources know of it."""
    listed = [entry for source in sources for entry in list_entries(source)]
    classes = Classes((entry.label for entry in listed), Labels())
    entries = []
    for entry, allowed in merged_entries(listed, classes):
        has_type_elsewhere = allowed != classes.allowed(entry.label)
        entries.append(replace(entry, label=classes.names[allowed.index(True)]) if has_type_elsewhere else entry)
    return entries, classes


def choose_entries(sources: Sequence[Path], fold: str | None) -> tuple[list[Entry], str]:
    """The entries to score, and a name for them."""
    entries = all_entries(sources)[0]
    fold = _default_fold(entries) if fold is None else fold
    if fold == "all":
        return entries, "all the data"
    if fold == "test":
        chosen, name = [entry for entry in entries if entry.published == "test"], "the publisher's test set"
    elif fold.isdecimal():
        chosen, name = [entry for entry in entries if entry.fold == int(fold)], f"fold {fold}"
    else:
        raise DataError(f"the fold is {fold!r}; expected a number, `test` or `all`")
    if not chosen:
        raise DataError(f"nothing in the data belongs to {name}; give another --fold, or `all`")
    return chosen, name


def _default_fold(entries: Sequence[Entry]) -> str:
    tested = [entry for entry in entries if entry.fold == TEST_FOLD]
    if not tested:
        return "all"
    is_testing_folder = all(entry.path.is_dir() and entry.published == "test" for entry in tested)
    has_other_tests = any(entry.published == "test" and entry.fold != TEST_FOLD for entry in entries)
    return "test" if is_testing_folder and not has_other_tests else str(TEST_FOLD)


def find_listed(entries: Sequence[Entry]) -> tuple[list[Listed], list[Listed]]:
    """The series of these entries, and apart from them what only came along, such as a localiser in an exam's folder.

    Raises `DataError` if a header can't be read.
    """
    found: dict[object, Listed] = {}
    for one in _assembled(entries):
        key = identity(one.series)
        found[key] = _of_both(found[key], one) if key in found else one
    if faults := [fault for one in found.values() for fault in _faults(one.series)]:
        raise unreadable(faults)

    rows_with_scans = {one.entry.path for one in found.values() if not one.series.refusal}
    listed, came_along = [], []
    for one in found.values():
        if not one.series.files:  # an empty class folder
            continue
        if one.series.refusal and one.is_head and one.entry.path in rows_with_scans:
            came_along.append(one)
        else:
            listed.append(one)
    if not listed:
        raise DataError("found no scans in the data; expected pictures, DICOM files or volumes")
    return listed, came_along


def _assembled(entries: Sequence[Entry]) -> Iterator[Listed]:
    """Rows that name the files of one DICOM series, and agree about them, give that series."""
    file_rows: defaultdict[object, list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.path.is_dir() or entry.path.suffix.lower() == ".zip" or entry.box or entry.mask:
            yield from _alone(entry)
        else:
            file_rows[entry.group or entry.path.parent].append(entry)
    for rows in file_rows.values():
        yield from _together(rows)


def _alone(entry: Entry) -> list[Listed]:
    return [Listed(entry, series) for series in find_series([entry.path])]


def _together(entries: list[Entry]) -> Iterator[Listed]:
    slice_rows = {}
    for entry in entries:
        first, *others = _alone(entry)
        if not others and len(first.series.frames) == 1 and first.series.source == str(entry.path):
            slice_rows[first.series.source] = entry
        else:
            yield from (first, *others)
    for series in find_series(slice_rows, as_one=True):
        rows = [slice_rows[file.source] for file in series.files]
        if len({replace(row, path=Path()) for row in rows}) == 1:
            yield Listed(rows[0], series)
        else:
            yield from (one for row in rows for one in _alone(row))


def identity(series: Series) -> object:
    """The same for a series that two rows reach."""
    files = frozenset(os.path.realpath(file.source) for file in series.files) or series.source
    return files, series.frames[0].in_file if series.frames else None


def _of_both(first: Listed, second: Listed) -> Listed:
    """The row that lies inside the other knows better, and the outer one fills in its blanks."""
    outer, inner = sorted((first, second), key=lambda one: len(one.entry.path.resolve().parts))
    known = {name: value for name, value in vars(inner.entry).items() if value not in (None, "")}
    return Listed(replace(outer.entry, **known), inner.series)


def _faults(series: Series) -> list[str]:
    if series.refusal and series.refusal.code == ReasonCode.UNREADABLE:
        return [f"{series.source}: {series.refusal.reason}"]
    return [f"{frame.file.source}: {frame.refusal.reason}" for frame in series.broken if frame.refusal]
