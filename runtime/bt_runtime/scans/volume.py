"""What every format is read into: voxels, and where they lie."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from bt_runtime.errors import ScanError

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])  # between NIfTI's patient frame and DICOM's, either way
NO_ORIENTATION = "no orientation"  # is in the note of every scan whose sides had to be guessed
FINITE_BELOW = 1e30  # leaves float32 the room to subtract any two values
MOST_LABELS = 8  # a volume with so few values is no scan
DAMAGED_IMAGE = "the image is truncated or damaged"

Spread = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]  # `map`, or one that uses threads


class Volume(NamedTuple):
    """The voxels of a series as they are stored, except that higher always means brighter."""

    voxels: NDArray[Any]  # finite, and indexed as in NIfTI. For pictures and DICOM that is column, row, slice
    affine: NDArray[np.float64] | None = None  # from those indices to DICOM's patient frame; None for upright pictures
    is_measured: bool = False  # whether all three axes of the affine are in true millimetres
    positions_mm: tuple[float, ...] | None = None  # of DICOM slices, which need not be evenly spaced
    notes: tuple[str, ...] = ()
    unread: Mapping[int, str] = {}  # DICOM slices that were left blank, with why

    def places(self) -> NDArray[np.float64] | None:
        """For DICOM slices, where each lies along the affine's third axis: its index, unless some are missing."""
        if not (self.is_measured and self.positions_mm and self.affine is not None):
            return None
        normal = np.cross(self.affine[:3, 0], self.affine[:3, 1])
        step_mm = abs(self.affine[:3, 2] @ normal) / np.linalg.norm(normal)
        return np.asarray(np.subtract(self.positions_mm, self.positions_mm[0]) / step_mm)

    def is_mask(self) -> bool:
        """Whether it has only a few values, but more than one."""
        slices, values = self.voxels.T, set[float]()
        middle_row = slices[len(slices) // 2, slices.shape[1] // 2]  # in a scan, this settles it
        for pixels in chain([middle_row], slices):
            values.update(np.unique(pixels)[: MOST_LABELS + 1].tolist())
            if len(values) > MOST_LABELS:
                return False
        return len(values) > 1


def placed_volume(voxels: NDArray[Any], affine: NDArray[Any], notes: tuple[str, ...] = ()) -> Volume:
    """A volume from a 3-D array and its affine, in millimetres of DICOM's patient frame."""
    if voxels.ndim != 3 or voxels.dtype.kind not in "buif" or not voxels.size:
        raise ScanError(f"found {voxels.dtype} voxels of shape {voxels.shape}; expected a 3-D array of real numbers")
    if affine.shape != (4, 4) or not (np.abs(affine) < FINITE_BELOW).all() or np.linalg.det(affine[:3, :3]) == 0:
        raise ScanError("the affine has no inverse; expected a finite 4 x 4 matrix from voxels to millimetres")
    voxels, repairs = made_finite(voxels)
    return Volume(voxels, affine.astype(np.float64), is_measured=True, notes=notes + repairs)


def picture_volume(pages: list[NDArray[Any]]) -> Volume:
    """A volume from upright pictures of one size: grey, or RGB(A) with the channels last."""
    greys = [as_grey(page) for page in pages]
    if len({grey.shape for grey in greys}) > 1:
        raise ScanError("its pages differ in size; save those of one series in a file of their own")
    slices, notes = made_finite(greys[0][None] if len(greys) == 1 else np.stack(greys))
    return Volume(slices.T, notes=notes)


def as_grey(pixels: NDArray[Any]) -> NDArray[Any]:
    """One slice with a single channel."""
    is_slice = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4))
    if pixels.dtype.kind not in "buif" or not is_slice:
        raise ScanError(
            f"found {pixels.dtype} values of shape {pixels.shape}; expected one grey or RGB slice of numbers"
        )
    if pixels.ndim == 2:
        return pixels
    if pixels.shape[2] == 1 or not pixels.size:
        return pixels[..., 0]
    return cv2.cvtColor(pixels.astype(np.float32), cv2.COLOR_RGB2GRAY)


def made_finite(values: NDArray[Any]) -> tuple[NDArray[Any], tuple[str, ...]]:
    """The values, and a note if any had to be replaced."""
    limit = np.float32(FINITE_BELOW)
    if values.dtype.kind != "f" or (values.min(initial=0) > -limit and values.max(initial=0) < limit):  # NaN is neither
        return values, ()
    finite = np.abs(values) < limit
    background = values[finite].min() if finite.any() else 0
    return np.where(finite, values, background), ("NaN or infinite values were read as background",)


def inverted(pixels: NDArray[Any]) -> NDArray[Any]:
    """Swap dark and bright without overflow."""
    return -pixels if pixels.dtype.kind == "f" else ~pixels
