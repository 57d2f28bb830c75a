"""Read scans through the runtime's own assembly, as the upright slices that a slice model trains on."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bt_export.data.groups import group_of
from bt_export.data.volumes import head_stacks
from bt_runtime import ReasonCode
from bt_runtime.errors import ScanError
from bt_runtime.preprocess import Stack, cut
from bt_runtime.scans import Series, Volume, find_files, find_series, series_in_files

_MIN_SIDE = 16  # the runtime rejects smaller slices


class Slice(NamedTuple):
    source: str  # of its series
    group: str
    stack: Stack
    number: int  # in the stack
    holds_brain: float  # 1, 0, or NaN if unclear
    from_volume: bool

    @property
    def upright(self) -> NDArray[Any]:
        """The pixels."""
        return np.asarray(self.stack.slices[self.number])


class LeftOut(NamedTuple):
    is_error: bool  # otherwise it is no brain MR image
    message: str


def read_slices(path: Path, is_background: bool) -> Iterator[Slice | LeftOut]:
    """Series by series, in spatial order. What a slice is labelled doesn't depend on its format."""
    for series in find_series([path]):
        volume = _read(series)
        if isinstance(volume, LeftOut):
            yield volume
        elif is_background and volume.is_measured and min(volume.voxels.shape) > 1:
            for stack, holds_brain, step in sorted(head_stacks(volume), key=lambda one: str(one.stack.plane)):
                yield from _slices(series, stack, holds_brain)[::step]
        else:
            yield from _slices(series, cut(volume))


def read_each_file(path: Path, is_background: bool) -> Iterator[Slice | LeftOut]:
    """As runs of format 1 read their data: file by file, in stored order, with only NIfTI heads cut in three planes."""
    for file in find_files(str(path)):
        for series in series_in_files(file.source, [file]):
            volume = _read(series)
            if isinstance(volume, LeftOut):
                yield volume
            elif series.frames:
                found = zip(series.frames, _slices(series, cut(volume, 2)), strict=True)
                yield from (one for _, one in sorted(found, key=lambda pair: pair[0].in_file or 0))
            elif is_background and volume.is_measured and min(volume.voxels.shape) > 1:
                for stack, holds_brain, step in head_stacks(volume):
                    yield from _in_stored_order(_slices(series, stack, holds_brain))[::step]
            else:
                yield from _in_stored_order(_slices(series, cut(volume)))


def _read(series: Series) -> Volume | LeftOut:
    if series.refusal:
        is_error = series.refusal.code == ReasonCode.UNREADABLE
        return LeftOut(is_error, f"{series.source}: {series.refusal.reason}")
    try:
        volume = series.read()
        rows, columns = cut(volume).slices.shape[1:]
    except ScanError as error:
        return LeftOut(True, f"{series.source}: {error}")
    faults = [f"{frame.file.source}: {frame.refusal.reason}" for frame in series.broken if frame.refusal]
    faults += [f"{series.frames[index].file.source}: {reason}" for index, reason in volume.unread.items()]
    if faults:
        return LeftOut(True, faults[0])
    if min(rows, columns) < _MIN_SIDE:
        return LeftOut(False, f"{series.source}: {columns} x {rows} pixels is too small")
    return volume


def _slices(series: Series, stack: Stack, holds_brain: NDArray[Any] | None = None) -> list[Slice]:
    count = len(stack.slices)
    group, from_volume = group_of(series, count), count > 1 or not (series.is_picture or series.frames)
    known = [1.0] * count if holds_brain is None else holds_brain.tolist()
    return [Slice(series.source, group, stack, number, known[number], from_volume) for number in range(count)]


def _in_stored_order(slices: list[Slice]) -> list[Slice]:
    return slices[::-1] if slices[0].stack.is_reversed else slices
