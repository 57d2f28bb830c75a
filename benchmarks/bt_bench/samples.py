"""The files that a benchmark reads: the user's, or generated ones."""

import random
from pathlib import Path

import cv2

from bt_runtime import BtError
from bt_runtime.phantom import head_phantom
from bt_runtime.scans import find_series, into_studies, is_scan

_ENDINGS = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp")
_DISTINCT = 8
_MOST_EXAMS = 10


def list_scans(folder: Path) -> list[str]:
    """Images are shuffled, so that any stretch of them stands for the whole; a series' files stay together."""
    found = sorted(path for path in folder.rglob("*") if not path.name.startswith("."))
    images = [str(path) for path in found if path.suffix.lower() in _ENDINGS]
    others = [str(path) for path in found if path.suffix.lower() not in _ENDINGS and is_scan(path)]
    if not images + others:
        raise BtError(f"found no image, DICOM or NIfTI file under {folder}")
    return random.Random(0).sample(images, len(images)) + others


def list_exams(folder: Path) -> list[list[str]]:
    """The files of up to ten studies, evenly spread over those in the folder that have a series for the model."""
    exams = []
    for study in into_studies(find_series([folder], as_one=True)):
        files = list(dict.fromkeys(file.source for series in study for file in series.files))
        has_series = any(not (series.refusal or series.is_picture) for series in study)
        if has_series and all(Path(file).is_file() for file in files):  # a zip's members can't be named one by one
            exams.append(files)
    if not exams:
        raise BtError(f"found no exam under {folder}; expected DICOM series or volumes of a head, outside of any zip")
    count = min(len(exams), _MOST_EXAMS)
    return [exams[number * len(exams) // count] for number in range(count)]


def write_phantoms(folder: Path, count: int) -> None:
    """512 x 512 JPEG files, every other one with a lesion."""
    folder.mkdir(parents=True, exist_ok=True)
    phantoms = (head_phantom(seed, lesion=seed % 2 == 1) for seed in range(min(count, _DISTINCT)))
    jpegs = [cv2.imencode(".jpg", phantom, (cv2.IMWRITE_JPEG_QUALITY, 75))[1].tobytes() for phantom in phantoms]
    for number in range(count):
        name = f"phantom-{number:03}-{'with' if number % 2 else 'without'}-mass.jpg"
        (folder / name).write_bytes(jpegs[number % _DISTINCT])
