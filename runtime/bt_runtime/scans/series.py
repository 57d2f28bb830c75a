"""A series: the unit of work. It is assembled once, from headers, and its pixels are read when they are needed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bt_runtime.errors import ScanError
from bt_runtime.scans.files import File
from bt_runtime.scans.frames import Frame
from bt_runtime.scans.refusal import Refusal, explained
from bt_runtime.scans.volume import RAS_TO_LPS, Spread, Volume, picture_volume, placed_volume


class Study(NamedTuple):
    """Equal for the series of one study."""

    patient: bytes | tuple[str, ...]  # DICOM's hashed tags, or a BIDS data set and subject
    name: str | None  # the UID or the session; None if DICOM's tags give none
    series: str = ""  # without a name, only the parts of one series are known to belong together

    def excludes(self, other: "Study | None") -> bool:
        """Whether the two are known to differ."""
        if other is None:
            return False
        return self.patient != other.patient or (None not in (self.name, other.name) and self.name != other.name)


@dataclass(frozen=True, slots=True)
class Series:
    """One acquisition of one patient; a volume; or a lone picture, which is a series of one."""

    source: str  # its file, or the deepest folder that holds its files
    refusal: Refusal | None = None  # why the model is not to see it
    files: tuple[File, ...] = ()  # all of them, with those that were left out
    frames: tuple[Frame, ...] = field(default=(), repr=False)  # DICOM's slices, in spatial order
    broken: tuple[Frame, ...] = field(default=(), repr=False)  # and those whose headers show damage
    reader: Callable[[], Volume] | None = field(default=None, repr=False)  # for any other format
    is_picture: bool = False  # and so quick to answer, unless it turns out to have pages
    study: Study | None = field(default=None, repr=False)
    study_uid: str | None = None
    series_uid: str | None = None
    missing: tuple[str, ...] = ()  # what is known to be missing from it
    notes: tuple[str, ...] = ()

    def read(self, spread: Spread = map) -> Volume:
        """The voxels. `spread` is a `map` that may use threads. Raises `ScanError` if there are none."""
        if self.refusal:
            raise ScanError(self.refusal.reason)
        try:
            if self.reader:
                return self.reader()
            from bt_runtime.scans import dicom_volume  # pictures don't need it

            return dicom_volume.read(self.frames, spread)
        except Exception as error:  # parsers raise every kind on damaged input
            raise ScanError(explained(error)) from error


def series_of_array(source: str, pixels: NDArray[Any]) -> Series:
    """One upright slice. It is copied, because the caller may refill its frame buffer before a worker gets to it."""
    return Series(source, reader=partial(picture_volume, [np.array(pixels)]), is_picture=True)


def series_of_voxels(source: str, voxels: ArrayLike, affine: ArrayLike) -> Series:
    """A volume in memory, with an affine as NIfTI has it: to millimetres toward the right, the front and the top."""

    def read() -> Volume:
        matrix = np.asarray(affine, float)
        return placed_volume(np.asarray(voxels), RAS_TO_LPS @ matrix if matrix.shape == (4, 4) else matrix)

    return Series(source, reader=read)
