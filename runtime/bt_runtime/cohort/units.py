"""Find, from the headers alone, which files must be classified together."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from bt_runtime.classifier import Tally
from bt_runtime.inputs import NO_SCANS, Input, Job, Scope, jobs
from bt_runtime.scans.dicom_tags import parse
from bt_runtime.scans.files import File, find_again
from bt_runtime.scans.reader import read_file, sniff
from bt_runtime.scans.slices import Refusal, Slice

_HEADER_BYTES = 2**16


class Member(NamedTuple):
    source: str
    named: bool
    refusal: Refusal | None = None  # known already, for what is no scan at all

    def read(self, folder: str) -> Iterable[Slice]:
        """`folder` is the one that relative paths start from, which a worker doesn't share."""
        if self.refusal:
            return [Slice(self.source, self.refusal)]
        return read_file(File(self.source, find_again(os.path.join(folder, self.source)).open, self.named))


Unit = list[Member]  # an image, a volume or a series; or the series of a folder, with a file that any could have lost


def find_units(inputs: Iterable[Input], tally: Tally, ignore: Collection[Path] = ()) -> Iterator[Unit]:
    """In the order of their first files."""
    for scope, its_jobs in groupby(jobs(inputs, ignore), lambda job: job.scope):
        units = _in_scope((job.file for job in its_jobs if job.file), tally)
        if scope.container is not None and not units:
            units = [[Member(scope.container, True, Refusal("error", NO_SCANS))]]
        yield from units


def as_jobs(units: Iterable[tuple[int, Unit]], folder: str) -> Iterator[Job]:
    """Each unit is a scope, under its number."""
    return (Job(Scope(number, None), partial(one.read, folder)) for number, unit in units for one in unit)


def _in_scope(files: Iterable[File], tally: Tally) -> list[Unit]:
    units: list[Unit] = []
    of_series: dict[str, int] = {}
    sharing: defaultdict[str, set[int]] = defaultdict(set)  # by folder: the units of DICOM in it
    doubtful = set()
    for file in files:
        series, refusal = _identify(file)
        if refusal and refusal.kind == "stray":
            tally.count(is_stray=True)
            continue
        index = of_series.setdefault(series, len(units)) if series else len(units)
        if index == len(units):
            units.append([])
        units[index].append(Member(file.source, file.named, refusal))
        if series is not None:
            sharing[os.path.dirname(file.source)].add(index)
        if series == "":
            doubtful.add(os.path.dirname(file.source))
    owner = list(range(len(units)))
    for folder in doubtful:
        joined = {owner[index] for index in sharing[folder]}
        owner = [min(joined) if one in joined else one for one in owner]
    merged: defaultdict[int, Unit] = defaultdict(list)
    for index, unit in zip(owner, units, strict=True):
        merged[index] += unit
    return list(merged.values())


def _identify(file: File) -> tuple[str | None, Refusal | None]:
    """The series: "" if the file may be a damaged slice of any, and None if it stands alone."""
    try:
        with file.open()[0] as stream:
            kind = sniff(stream)
            header = stream.read(_HEADER_BYTES) if kind == "dicom" else b""
        if kind not in ("dicom", None):
            return None, None
        if kind and (tags := parse(header)[0]).integer("Rows"):
            return tags.text("SeriesInstanceUID"), None
    except Exception:  # the reader will say why
        pass
    found = next(read_file(file))  # a long header, or a fault
    if found.place:
        return found.place.series_uid or "", None
    assert isinstance(found.content, Refusal)
    return "" if found.content.orphan else None, found.content
