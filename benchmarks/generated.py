"""Generated scans for the benchmark scripts."""

from functools import cache
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import uid

from bt_runtime.phantom import head_phantom, head_volume

_HEIGHT_MM, _LESION_MM = 160, 30


@cache
def frame(index: int) -> NDArray[Any]:
    return head_phantom(index, 256, lesion=index < 2).astype(np.uint16) * 16


@cache
def _head(count: int, size: int) -> tuple[NDArray[Any], NDArray[Any]]:
    voxels, affine = head_volume(0, size, _HEIGHT_MM / count, _LESION_MM)
    return voxels[..., :count].astype(np.uint16) * 16, affine


def write_series(folder: Path, count: int, study_uid: str | None = None, size: int = 256) -> Path:
    """A whole head with a lesion in `count` axial slices, with about as many tags as a scanner writes."""
    voxels, affine = _head(count, size)
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.Modality, dataset.ImageType = uid.MRImageStorage, "MR", ["ORIGINAL", "PRIMARY", "M"]
    dataset.StudyInstanceUID, dataset.SeriesInstanceUID = study_uid or uid.generate_uid(), uid.generate_uid()
    dataset.ImageOrientationPatient, dataset.PixelSpacing = [1, 0, 0, 0, 1, 0], [round(-affine[0, 0], 4)] * 2
    dataset.PatientID, dataset.EchoTime = "phantom", 3
    block = dataset.private_block(0x0019, "filler", create=True)
    for element in range(100):
        block.add_new(element, "LO", "some value")
    folder.mkdir(parents=True)
    for index, pixels in enumerate(voxels.T):
        dataset.set_pixel_data(pixels, "MONOCHROME2", 12)
        dataset.InstanceNumber, dataset.ImagePositionPatient = index + 1, [0, 0, round(index * affine[2, 2], 4)]
        dataset.save_as(folder / f"{index:04}.dcm", enforce_file_format=True)
    return folder


def write_volume(path: Path, count: int) -> Path:
    """The same head as NIfTI."""
    nibabel.save(nibabel.Nifti1Image(*_head(count, 256)), path)
    return path
