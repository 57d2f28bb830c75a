"""The image files that a benchmark reads: the user's, or generated ones."""

import argparse
import random
from pathlib import Path

import cv2

from bt_runtime import BtError
from bt_runtime.phantom import head_phantom
from bt_runtime.scans import is_scan

_ENDINGS = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp")
_DISTINCT = 8


def list_scans(folder: Path) -> list[str]:
    """Images are shuffled, so that any stretch of them stands for the whole; a series' files stay together."""
    found = sorted(path for path in folder.rglob("*") if not path.name.startswith("."))
    images = [str(path) for path in found if path.suffix.lower() in _ENDINGS]
    others = [str(path) for path in found if path.suffix.lower() not in _ENDINGS and is_scan(path)]
    if not images + others:
        raise BtError(f"found no image, DICOM or NIfTI file under {folder}")
    return random.Random(0).sample(images, len(images)) + others


def write_phantoms(folder: Path, count: int) -> None:
    """512 x 512 JPEG files, every other one with a lesion."""
    folder.mkdir(parents=True, exist_ok=True)
    phantoms = (head_phantom(seed, lesion=seed % 2 == 1) for seed in range(min(count, _DISTINCT)))
    jpegs = [cv2.imencode(".jpg", phantom, (cv2.IMWRITE_JPEG_QUALITY, 75))[1].tobytes() for phantom in phantoms]
    for number in range(count):
        name = f"phantom-{number:03}-{'with' if number % 2 else 'without'}-mass.jpg"
        (folder / name).write_bytes(jpegs[number % _DISTINCT])


if __name__ == "__main__":
    _parser = argparse.ArgumentParser(description="Write two generated head phantoms, which are not scans of anyone.")
    _parser.add_argument("folder", type=Path)
    write_phantoms(_parser.parse_args().folder, 2)
