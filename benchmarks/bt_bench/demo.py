"""The demo's generated exams and pictures. They are not scans of anyone."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from pydicom.uid import generate_uid

from bt_bench.generated import write_dicom
from bt_bench.samples import write_phantoms
from bt_runtime.phantom import head_volume

_MASS_MM = 34
_HEAD_LEVEL = 60  # the scalp is brighter than this, and the air's noise is darker
_BRAIN_SHARE = 0.87  # of the head's radius
_T1_LEVELS = (30, 92, 122)  # of fluid, grey matter and white matter in `head_volume`


class _Sequence(NamedTuple):
    name: str
    levels: tuple[int, int, int]  # of fluid, grey matter and white matter
    mass_level: int


_SEQUENCES = (
    _Sequence("T1", _T1_LEVELS, 65),
    _Sequence("T2", (230, 125, 85), 195),
    _Sequence("FLAIR", (25, 125, 98), 205),
)


def write_demo(folder: Path) -> None:
    """Two DICOM exams of three series, and two pictures. One of each has a mass."""
    write_phantoms(folder, 2)
    for number, (name, mass_mm) in enumerate((("with-mass", _MASS_MM), ("without-mass", 0)), 1):
        _write_exam(folder / "exams" / name, number, mass_mm)


def _write_exam(folder: Path, number: int, mass_mm: float) -> None:
    t1, affine = head_volume(number)
    is_mass = head_volume(number, lesion_mm=mass_mm)[0] != t1
    is_brain = np.stack([_brain_of(section) for section in t1.T]).T
    study_uid = generate_uid()
    tags = {
        "PatientID": f"phantom-{number}",
        "PatientName": f"Phantom^{number}",
        "AccessionNumber": f"DEMO-{number}",
        "StudyDescription": f"Generated head {'with' if mass_mm else 'without'} a mass",
        "FrameOfReferenceUID": generate_uid(),
        "SliceThickness": affine[2, 2],
    }
    for series_number, sequence in enumerate(_SEQUENCES, 1):
        series = folder / sequence.name.lower()
        voxels = np.where(is_brain, np.interp(t1, _T1_LEVELS, sequence.levels), t1)
        voxels[is_mass] = sequence.mass_level + 0.1 * (t1[is_mass] - t1[is_brain].mean())
        tags |= {"SeriesNumber": series_number, "SeriesDescription": sequence.name}
        write_dicom(series, (16 * voxels).astype(np.uint16), affine, study_uid, **tags)


def _brain_of(section: NDArray[Any]) -> NDArray[np.bool_]:
    """What lies inside the skull: the head's outline, shrunk toward the middle."""
    outline = cv2.convexHull(cv2.findNonZero((section > _HEAD_LEVEL).astype(np.uint8)))
    middle = (len(section) - 1) / 2
    shrunk = (middle + _BRAIN_SHARE * (outline - middle)).round().astype(np.int32)
    return cv2.fillConvexPoly(np.zeros(section.shape, np.uint8), shrunk, 1) > 0


if __name__ == "__main__":
    _parser = argparse.ArgumentParser(description=__doc__)
    _parser.add_argument("folder", type=Path)
    write_demo(_parser.parse_args().folder)
