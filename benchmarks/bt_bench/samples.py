"""The image files that a benchmark reads: the user's, or generated ones."""

import argparse
from pathlib import Path

import cv2

from bt_runtime import BtError
from bt_runtime.phantom import head_phantom

_ENDINGS = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp")
_DISTINCT = 8


def list_images(folder: Path) -> list[str]:
    found = (path for path in folder.rglob("*") if path.suffix.lower() in _ENDINGS and not path.name.startswith("."))
    if not (files := sorted(map(str, found))):
        raise BtError(f"found no JPEG, PNG, TIFF or BMP file under {folder}")
    return files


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
