"""Read a labelled mask onto its scan's voxels, and say what its labels mean."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from bt_runtime.errors import ScanError
from bt_runtime.scans import Volume, find_masks

WITH_CONTRAST = "t1c"
_SWELLING, _CORE = 2, (1, 3, 4)  # BraTS's labels; since 2023, its 4 is 3
_TOLERANCE_VOXELS = 0.25


def read_mask(path: Path, scan: Volume, swelling: Collection[int] | None = None) -> NDArray[Any]:
    """Its labels, in the shape of the scan's voxels. Raises `ScanError` if it can't be read or doesn't fit.

    A mask may store its axes in another order or direction, as one that was drawn on converted DICOM does. If it
    numbers its `swelling` otherwise than BraTS does, it gets BraTS's numbers.
    """
    mask = read_alone(path)
    values = mask.voxels
    if mask.affine is not None and scan.affine is not None:
        to_scan = np.linalg.solve(scan.affine, mask.affine)
        turn = orientations.io_orientation(to_scan)
        values = orientations.apply_orientation(values, turn)
        offset = to_scan @ orientations.inv_ornt_aff(turn, mask.voxels.shape) - np.eye(4)
        apart = (np.abs(offset[:3]) @ (*np.subtract(values.shape, 1), 1)).max()
        if apart > _TOLERANCE_VOXELS:
            raise ScanError(f"its voxels lie up to {apart:.1f} voxels from the scan's; resample it onto the scan")
    places = scan.places()
    if places is not None and values.shape[2] == round(places[-1]) + 1 > len(places):  # it has the missing slices too
        values = values[..., places.round().astype(int)]
    if values.shape != scan.voxels.shape:
        raise ScanError(f"it has the shape {values.shape}, and the scan {scan.voxels.shape}; resample it onto the scan")
    if swelling is None:
        return values
    return np.where(np.isin(values, list(swelling)), np.uint8(_SWELLING), values != 0)


def read_alone(path: Path) -> Volume:
    """A mask in its own geometry. Raises `ScanError` unless the path holds exactly one."""
    found = list(find_masks(path))
    if len(found) != 1:
        raise ScanError(f"it holds {len(found)} series; expected one")
    return found[0].read()


def lesion_in(labels: NDArray[Any], sequence: str | None) -> NDArray[np.bool_]:
    """What a model should outline. On contrast T1, that is the lesion without its swelling."""
    if sequence == WITH_CONTRAST and (labels == _SWELLING).any() and (core := np.isin(labels, _CORE)).any():
        return core
    return np.asarray(labels != 0)
