"""Assemble what the caller gave into series, study by study. Every way in uses this, and nothing else groups files."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bt_runtime.reasons import ReasonCode
from bt_runtime.scans import bids, formats, limits, pairs
from bt_runtime.scans.acquisitions import series_of_study
from bt_runtime.scans.files import File, find_files, is_archive
from bt_runtime.scans.frames import Frame
from bt_runtime.scans.refusal import Refusal, explained, unreadable
from bt_runtime.scans.series import Series, series_of_array
from bt_runtime.scans.shelf import Shelf

Input = str | os.PathLike[str] | NDArray[Any]
OnFile = Callable[[bool], None]  # is told of each file whether it is a stray

_NO_SCANS = Refusal(ReasonCode.NO_SCANS, "found no image, DICOM file or volume in it")


class _Found(NamedTuple):
    """What one file holds. A stray holds nothing."""

    series: Series | None = None
    frames: tuple[Frame, ...] = ()
    is_orphan: bool = False  # it can't be read, and may be a slice of any series in its folder
    is_paired: bool = False  # the other file of its pair stands for it


def find_series(
    inputs: Iterable[Input], *, as_one: bool = False, ignore: Collection[Path] = (), on_file: OnFile | None = None
) -> Iterator[Series]:
    """The series in these files, folders, archives and arrays, in input order, with those of a study side by side.

    DICOM files join only within one folder or archive, or among files that are named in a row from one folder. With
    `as_one`, all the inputs count as one folder, and volumes are brought together by their BIDS names too.
    The folders in `ignore` are not searched. What can't be read is a series with a refusal.
    """
    numbered = enumerate(inputs)
    scopes = [numbered] if as_one else (scope for _, scope in groupby(numbered, _scope_of))
    for scope in scopes:
        paired: set[str] = set()
        found = chain.from_iterable(_in_input(number, given, ignore, on_file, paired) for number, given in scope)
        yield from _assembled(found, as_one, may_spill=True)


def find_masks(path: str | os.PathLike[str]) -> Iterator[Series]:
    """As `find_series`, but no volume is rejected for its name, which says that it is no scan."""
    return (replace(series, refusal=None) if series.reader else series for series in find_series([path]))


def series_in_files(name: str, files: Iterable[File]) -> Iterator[Series]:
    """The series in files that are not on disk, such as an upload, which is called `name`."""
    return _assembled(_in_container(name, files, None, set()), by_study=False, may_spill=False)


def into_studies(series: Iterable[Series]) -> Iterator[list[Series]]:
    """For what `find_series` gives with `as_one`. A series of no known study is a study by itself."""
    return (list(study) for _, study in groupby(series, lambda one: one.study or object()))


def _scope_of(numbered: tuple[int, Input]) -> int | str:
    number, given = numbered
    if isinstance(given, np.ndarray):
        return number
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"expected a path or a numpy array, not {type(given).__name__}")
    return number if _is_container(os.fspath(given)) else os.path.dirname(given)


def _is_container(path: str) -> bool:
    return is_archive(path) or os.path.isdir(path)


def _in_input(
    number: int, given: Input, ignore: Collection[Path], on_file: OnFile | None, paired: set[str]
) -> Iterable[_Found]:
    if isinstance(given, np.ndarray):
        return [_Found(series_of_array(f"<array {number}>", given))]
    path = os.fspath(given)
    return _in_container(path, find_files(path, ignore), on_file, paired)


def _in_container(name: str, files: Iterable[File], on_file: OnFile | None, paired: set[str]) -> Iterator[_Found]:
    """`paired` holds the files that are yet to come, of pairs that were found by their other file."""
    has_scan = False
    for file in files:
        found = _Found(is_paired=True) if file.source in paired else _identify(file)
        if found.series:
            paired.update(one.source for one in found.series.files)
        paired.discard(file.source)
        is_stray = not (found.series or found.frames or found.is_paired)
        if on_file:
            on_file(is_stray)
        has_scan |= not is_stray
        if found.series or found.frames:
            yield found
    if not has_scan:
        yield _Found(Series(name, _NO_SCANS))


def _identify(file: File) -> _Found:
    """From its header alone. Never raises."""
    kind = None
    try:
        stream, size = file.open()
        with stream:
            kind, head = formats.sniff(stream)
            if header := pairs.header_of(file, kind):
                return _identify(header) if file.named else _Found(is_paired=True)
            if kind == formats.DICOM:
                from bt_runtime.scans.dicom_frames import describe  # pictures don't need it

                limits.check_bytes("the file", size)
                frames = tuple(describe(file, stream, size))
                if file.named and not frames:
                    return _failed(file, "an index of DICOM files, which is followed only under the name DICOMDIR")
                return _Found(frames=frames)
        detached = pairs.data_file(file, kind)
    except Exception as error:  # parsers raise every kind on damaged input, and the run must go on
        return _failed(file, explained(error), is_orphan=kind == formats.DICOM or formats.may_be_dicom(file))
    if kind is None:
        reason = formats.why_not_read(file, head)
        return _failed(file, reason, formats.may_be_dicom(file, head)) if reason else _Found()
    reader = partial(formats.read_whole, file, kind, detached)
    if kind in formats.PICTURES:
        return _Found(Series(file.source, files=(file,), reader=reader, is_picture=True))
    files = (file, detached) if detached else (file,)
    refusal = bids.why_not_anatomical(file.name)
    return _Found(Series(file.source, refusal, files, reader=reader, study=bids.study_of(file.source)))


def _failed(file: File, reason: str, is_orphan: bool = False) -> _Found:
    series = Series(file.source, unreadable(reason), files=(file,), study=bids.study_of(file.source))
    return _Found(series, is_orphan=is_orphan)


class _DicomStudy(NamedTuple):
    patient: bytes
    study_uid: str | None


def _assembled(files: Iterable[_Found], by_study: bool, may_spill: bool) -> Iterator[Series]:
    """A study may lie anywhere among the files. So from its first file on, everything waits for the last."""
    orphans: defaultdict[str, list[str]] = defaultdict(list)
    run = 0  # counts the stretches of files that stand alone, each of which waits under one key
    with closing(Shelf[Any](may_spill)) as shelf:
        for series, frames, is_orphan, _ in files:
            for frame in frames:
                shelf.add(_DicomStudy(frame.identity.patient, frame.identity.study_uid), frame)
            if series and is_orphan:
                orphans[series.files[0].folder].append(series.source)
            if series is None:
                run += 1
            elif by_study and series.study:
                shelf.add(series.study, series)
                run += 1
            elif shelf:
                shelf.add(run, series)
            else:
                yield series
            shelf.make_room()
        for key in shelf.keys():  # noqa: SIM118 - it is no dict
            if isinstance(key, _DicomStudy):
                yield from series_of_study(list(shelf.take(key)), orphans)
            else:
                yield from shelf.take(key)
