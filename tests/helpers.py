"""Generated scans in every format, and ways to run the commands."""

import io
import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import cv2
import nibabel
import numpy as np
import pydicom
import pytest
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import EnhancedMRImageStorage, ExplicitVRLittleEndian, MRImageStorage

from bt_runtime.phantom import head_phantom, head_volume
from tests.toy_model import toy_path

ROOT = Path(__file__).parents[1]
AXIAL, CORONAL, SAGITTAL = [1, 0, 0, 0, 1, 0], [1, 0, 0, 0, 0, -1], [0, 1, 0, 0, 0, -1]
SERIES_UID = "1.2.826.0.1.3680043.8.498.1"


@cache
def head(seed=1, lesion=True, size=256):
    pixels = head_phantom(seed, size, lesion)
    pixels.flags.writeable = False
    return pixels


def deep(pixels):
    """As 12 bits in 16."""
    return pixels.astype(np.uint16) * 16


def stack(pattern="..TTT."):
    """Slices from the bottom up; T has a lesion."""
    return [deep(head(1 + index % 7, mark == "T")) for index, mark in enumerate(pattern)]


@cache
def whole_head(lesion_mm=0, step_mm=5, size=128, seed=1):
    """A NIfTI image, in 12 bits."""
    voxels, affine = head_volume(seed, size, step_mm, lesion_mm)
    voxels = deep(voxels)
    voxels.flags.writeable = False
    return nibabel.Nifti1Image(voxels, affine)


def encoded(pixels, ending=".png", *options):
    return cv2.imencode(ending, pixels, options)[1].tobytes()


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def mr_slice(pixels, index=0, syntax=ExplicitVRLittleEndian, step_mm=4, **tags):
    """A tag given as None is left out."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    cosines = np.array(tags.get("ImageOrientationPatient") or AXIAL)
    series = tags.get("SeriesInstanceUID") or SERIES_UID
    values = {
        "SOPClassUID": MRImageStorage,
        "SOPInstanceUID": f"{series}.{index + 1}",
        "StudyInstanceUID": "1.2.826.0.1.3680043.8.498",
        "SeriesInstanceUID": series,
        "Modality": "MR",
        "PatientName": "Secret^Person",
        "PatientID": "secret-id",
        "PatientBirthDate": "19510203",
        "ImageType": ["ORIGINAL", "PRIMARY", "M"],
        "InstanceNumber": index + 1,
        "ImageOrientationPatient": AXIAL,
        "ImagePositionPatient": (np.abs(np.cross(cosines[:3], cosines[3:])) * index * step_mm).tolist(),
        "PixelSpacing": [0.9, 0.9],
        "Rows": pixels.shape[-2],
        "Columns": pixels.shape[-1],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 8 * pixels.itemsize,
        "BitsStored": 8 * pixels.itemsize,
        "HighBit": tags.get("BitsStored", 8 * pixels.itemsize) - 1,
        "PixelRepresentation": int(pixels.dtype.kind == "i"),
    }
    for keyword, value in (values | tags).items():
        if value is not None:
            setattr(dataset, keyword, value)
    order = "<" if syntax.is_little_endian else ">"
    dataset.add_new("PixelData", "OW", pixels.astype(pixels.dtype.newbyteorder(order)).tobytes())
    return dataset


def item(**tags):
    dataset = Dataset()
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    return dataset


def enhanced(frames, positions, slopes=None, **tags):
    absent = dict.fromkeys(("ImageOrientationPatient", "ImagePositionPatient", "PixelSpacing"))
    dataset = mr_slice(
        np.stack(frames), SOPClassUID=EnhancedMRImageStorage, NumberOfFrames=len(frames), **absent | tags
    )
    dataset.SharedFunctionalGroupsSequence = [
        item(
            PlaneOrientationSequence=[item(ImageOrientationPatient=AXIAL)],
            PixelMeasuresSequence=[item(PixelSpacing=[0.9, 0.9])],
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=[0, 0, z])],
            PixelValueTransformationSequence=[item(RescaleSlope=slope, RescaleIntercept=0)],
        )
        for z, slope in zip(positions, slopes or [1] * len(frames), strict=True)
    ]
    return dataset


def dicom_bytes(dataset):
    stream = io.BytesIO()
    pydicom.dcmwrite(stream, dataset, enforce_file_format=True)
    return stream.getvalue()


def write_series(folder, slices, name="{:03}.dcm", **tags):
    for index, pixels in enumerate(slices):
        put(folder / name.format(index), dicom_bytes(mr_slice(pixels, index, **tags)))
    return folder


def as_datasets(image, **tags):
    """A NIfTI image as DICOM slices across its last axis, in the same place."""
    affine = np.diag([-1, -1, 1, 1]) @ image.affine
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    geometry = {
        "ImageOrientationPatient": (affine[:3, :2] / spacing[:2]).T.ravel().round(6).tolist(),
        "PixelSpacing": spacing[1::-1].round(6).tolist(),
    }
    return [
        mr_slice(
            pixels, index, ImagePositionPatient=(affine @ (0, 0, index, 1))[:3].round(4).tolist(), **geometry | tags
        )
        for index, pixels in enumerate(np.asarray(image.dataobj).T)
    ]


def write_datasets(folder, datasets, name="{:03}.dcm"):
    for index, dataset in enumerate(datasets):
        put(folder / name.format(index), dicom_bytes(dataset))
    return folder


def save(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(image, path)
    return path


def volume(slices):
    """The NIfTI image of the same axial slices as `write_series`."""
    return nibabel.Nifti1Image(np.stack(slices).transpose(2, 1, 0), np.diag([-0.9, -0.9, 4, 1]))


def assert_same(found, clean):
    assert clean.probabilities is not None
    assert found.label == clean.label, found
    assert found.probabilities == pytest.approx(clean.probabilities, abs=0.02)
    assert len(found.slices or ()) == len(clean.slices or ())
    for one, other in zip(found.slices or (), clean.slices or (), strict=True):
        assert_same(one, other)


def command(name, *arguments):
    return [str(Path(sys.executable).with_name(name)), *map(str, arguments)]


def run(name, *arguments, **options):
    return subprocess.run(command(name, *arguments), capture_output=True, text=True, **options)


def predict(*arguments, **options):
    """`bt predict` with the toy model."""
    return run("bt", "predict", "--model", toy_path(), *arguments, **options)


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]
