"""Turn volumes with tumour masks and grades, in the BraTS layout, into labelled slices grouped by patient."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from bt_export.data.masks import read_alone
from bt_export.errors import DataError
from bt_runtime.errors import ScanError
from bt_runtime.preprocess import cut
from bt_runtime.scans import Volume
from bt_runtime.support import atomic_write

_MASK = re.compile(r"(?P<patient>[^.].*)[_-]seg\.nii(\.gz)?", re.IGNORECASE)
_LEAST_TUMOUR_MM2, _LEAST_BRAIN_MM2 = 100, 3000
_CLEAR_MM = 5  # a slice this near to the tumour is neither clearly normal nor clearly not


def write_slices(root: Path, output: Path, sequences: Sequence[str], grades_file: Path | None, step: int) -> int:
    """Write 16-bit PNG files and `slices.csv`, and return their count."""
    masks = {path: match["patient"] for path in sorted(root.rglob("*")) if (match := _MASK.fullmatch(path.name))}
    if not masks:
        raise DataError(f"found no mask under {root}; expected files named PATIENT_seg.nii.gz")
    if output.exists() and any(output.iterdir()):
        raise DataError(f"{output} is not empty; give a new or empty folder")
    listed = _grades(grades_file or next(root.rglob("name_mapping.csv"), None))
    cases = [(mask, name, _grade(mask, name, listed), _scans(mask, name, sequences)) for mask, name in masks.items()]
    output.mkdir(parents=True, exist_ok=True)
    rows = []
    for number, (mask_path, patient, grade, scans) in enumerate(tqdm(cases, "slicing", disable=None, leave=False)):
        mask = _load(mask_path)
        for index, path in enumerate(scans):
            scan = _load(path)
            assert scan.affine is not None and mask.affine is not None
            if scan.voxels.shape != mask.voxels.shape or not np.allclose(scan.affine, mask.affine, atol=0.01):
                raise DataError(f"{path} and its mask lie on different grids; resample one to the other")
            for frame, pixels, box in _labelled(scan, mask, step):
                name = f"{number:04}-{index}-{frame:03}.png"
                with atomic_write(output / name, durable=False) as stream:
                    stream.write(cv2.imencode(".png", pixels)[1].data)
                rows.append((name, grade if box else "notumor", patient, *box))
    with atomic_write(output / "slices.csv", "w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([("path", "label", "group", "x0", "y0", "x1", "y1"), *rows])
    return len(rows)


def _labelled(scan: Volume, mask: Volume, step: int) -> Iterator[tuple[int, NDArray[Any], tuple[float, ...]]]:
    """Upright slices with square pixels, and the tumour's box; no box means normal."""
    assert scan.affine is not None
    stack, spacing_mm = cut(scan), np.linalg.norm(scan.affine[:3, :3], axis=0)
    marks = cut(mask, stack.axis).slices > 0
    thickness_mm, pixel_mm2 = spacing_mm[stack.axis], spacing_mm.prod() / spacing_mm[stack.axis]
    marked = np.flatnonzero((np.moveaxis(mask.voxels, stack.axis, 0) > 0).any(axis=(1, 2)))
    for frame in range(0, len(marks), step):
        index = stack.frame(frame)  # the reversal is its own inverse
        pixels, tumour = stack.slices[index].astype(np.float32), marks[index]
        is_clear = not (abs(marked - frame) * thickness_mm <= _CLEAR_MM).any()
        has_brain = (pixels > pixels.min()).sum() * pixel_mm2 >= _LEAST_BRAIN_MM2
        if has_brain and (is_clear or tumour.sum() * pixel_mm2 >= _LEAST_TUMOUR_MM2):
            x, y, width, height = cv2.boundingRect(np.ascontiguousarray(tumour, np.uint8))
            box = np.divide((x, y, x + width, y + height), tumour.shape[::-1] * 2).round(4).tolist()
            square = cv2.resize(pixels, None, fx=1, fy=stack.view.aspect)
            yield (
                frame,
                ((square - square.min()) / np.ptp(square) * 65535).astype(np.uint16),
                () if is_clear else (*box,),
            )


def _load(path: Path) -> Volume:
    try:
        return read_alone(path)
    except ScanError as error:
        raise DataError(f"{path} can't be read: {error}") from error


def _scans(mask: Path, patient: str, sequences: Sequence[str]) -> list[Path]:
    found = []
    for sequence in sequences:
        pattern = re.compile(rf"{re.escape(patient)}[_-]{re.escape(sequence)}\.nii(\.gz)?", re.IGNORECASE)
        if not (path := next((path for path in sorted(mask.parent.iterdir()) if pattern.fullmatch(path.name)), None)):
            raise DataError(f"{mask.parent} has no {patient}_{sequence}.nii.gz; name those it has with --sequences")
        found.append(path)
    return found


def _grade(mask: Path, patient: str, listed: dict[str, str]) -> str:
    grade = listed.get(patient) or next((part for part in mask.parts if part.upper() in ("HGG", "LGG")), None)
    if grade is None:
        raise DataError(f"{patient} has no grade; put it under HGG or LGG, or in a CSV file for --grades")
    return grade


def _grades(path: Path | None) -> dict[str, str]:
    """By every name in a row, as BraTS lists one for each year."""
    if path is None:
        return {}
    try:
        rows = [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(path.read_text(encoding="utf-8-sig")))]
        column = [name.casefold() for name in rows[0]].index("grade")
        return {cell: row[column] for row in rows[1:] for cell in row if cell}
    except (ValueError, IndexError, csv.Error) as error:
        raise DataError(f"{path}: expected UTF-8 CSV, with commas, a `grade` column and the patients' names") from error
