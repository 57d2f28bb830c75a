"""Generated series and exams, for `bt-bench` and the benchmark scripts."""

from functools import cache
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import uid

from bt_runtime.phantom import head_phantom, head_volume
from bt_runtime.scans import RAS_TO_LPS

_HEIGHT_MM, _LESION_MM = 160, 30
_EXAM_SERIES, _EXAM_SERIES_SLICES = 4, 150


@cache
def frame(index: int) -> NDArray[Any]:
    return head_phantom(index, 256, lesion=index < 2).astype(np.uint16) * 16


@cache
def _head(count: int, size: int) -> tuple[NDArray[Any], NDArray[Any]]:
    voxels, affine = head_volume(0, size, _HEIGHT_MM / count, _LESION_MM)
    return voxels[..., :count].astype(np.uint16) * 16, affine


def write_exam(folder: Path) -> None:
    """One study of four thin series."""
    study_uid = uid.generate_uid()
    for number in range(_EXAM_SERIES):
        write_series(folder / f"series-{number}", _EXAM_SERIES_SLICES, study_uid)


def write_series(folder: Path, count: int, study_uid: str | None = None, size: int = 256) -> Path:
    """A whole head with a lesion in `count` axial slices."""
    return write_dicom(folder, *_head(count, size), study_uid)


def write_dicom(
    folder: Path, voxels: NDArray[Any], affine: NDArray[Any], study_uid: str | None = None, **tags: object
) -> Path:
    """12-bit voxels with a NIfTI affine, as a file for each slice, with about as many tags as a scanner writes."""
    placement = RAS_TO_LPS @ affine
    steps_mm = np.linalg.norm(placement[:3, :2], axis=0)
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.Modality, dataset.ImageType = uid.MRImageStorage, "MR", ["ORIGINAL", "PRIMARY", "M"]
    dataset.StudyInstanceUID, dataset.SeriesInstanceUID = study_uid or uid.generate_uid(), uid.generate_uid()
    dataset.ImageOrientationPatient = (placement[:3, :2] / steps_mm).T.ravel().round(6).tolist()
    dataset.PixelSpacing = steps_mm[::-1].round(4).tolist()
    dataset.PatientID, dataset.EchoTime = "phantom", 3
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    block = dataset.private_block(0x0019, "filler", create=True)
    for element in range(100):
        block.add_new(element, "LO", "some value")
    folder.mkdir(parents=True, exist_ok=True)
    for index, pixels in enumerate(voxels.T):
        dataset.set_pixel_data(pixels, "MONOCHROME2", 12)
        dataset.InstanceNumber = index + 1
        dataset.ImagePositionPatient = (placement @ [0, 0, index, 1])[:3].round(4).tolist()
        dataset.save_as(folder / f"{index:04}.dcm", enforce_file_format=True)
    return folder


def write_volume(path: Path, count: int) -> Path:
    """The same head as NIfTI."""
    nibabel.save(nibabel.Nifti1Image(*_head(count, 256)), path)
    return path
