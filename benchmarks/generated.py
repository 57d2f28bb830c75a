"""Generated scans for the benchmark scripts."""

from functools import cache
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import uid

from bt_runtime.phantom import head_phantom


@cache
def frame(index: int) -> NDArray[Any]:
    return head_phantom(index, 256, lesion=index < 2).astype(np.uint16) * 16


def write_series(folder: Path, count: int) -> Path:
    """With about as many tags as a scanner writes."""
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.Modality, dataset.ImageType = uid.MRImageStorage, "MR", ["ORIGINAL", "PRIMARY", "M"]
    dataset.StudyInstanceUID, dataset.SeriesInstanceUID = uid.generate_uid(), uid.generate_uid()
    dataset.ImageOrientationPatient, dataset.PixelSpacing, dataset.EchoTime = [1, 0, 0, 0, 1, 0], [1, 1], 3
    block = dataset.private_block(0x0019, "filler", create=True)
    for element in range(100):
        block.add_new(element, "LO", "some value")
    folder.mkdir(parents=True)
    for index in range(count):
        dataset.set_pixel_data(frame(index % 16), "MONOCHROME2", 12)
        dataset.InstanceNumber, dataset.ImagePositionPatient = index + 1, [0, 0, index]
        dataset.save_as(folder / f"{index:04}.dcm", enforce_file_format=True)
    return folder


def write_volume(path: Path, count: int) -> Path:
    voxels = np.array([frame(index % 16) for index in range(count)]).T
    nibabel.save(nibabel.Nifti1Image(voxels, np.diag([-1, -1, 1, 1])), path)
    return path
