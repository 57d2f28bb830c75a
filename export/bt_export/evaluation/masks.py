"""Compare a model's tumour mask with the labelled one, voxel by voxel in the scan's own geometry."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray
from scipy import ndimage

from bt_runtime import Result
from bt_runtime.errors import ScanError
from bt_runtime.preprocess import cut
from bt_runtime.scans import Volume, find_masks

Marks = NDArray[np.bool_]  # in the shape of the scan's voxels

_SWELLING, _CORE = 2, (1, 3, 4)  # BraTS's labels; since 2023, its 4 is 3
_TOLERANCE_VOXELS = 0.25
# As the runtime joins a lesion: by corners within a slice, and by overlap between slices.
_NEIGHBOURS = np.array([np.diag([0, 1, 0]), np.ones((3, 3)), np.diag([0, 1, 0])], bool)


class Labelled(NamedTuple):
    """What a labelled mask says."""

    target: Marks  # what the model should outline
    volume_ml: float | None  # of all that is marked, so that it is the same in every sequence


class Match(NamedTuple):
    """How a model's mask lies on the labelled one. A tumour that was missed has 0 and False."""

    dice: float
    touches: bool  # whether the likeliest lesion does


def read_labelled(path: Path, scan: Volume, sequence: str | None) -> Labelled:
    """Raises `ScanError` if the mask can't be read or doesn't fit the scan."""
    labels = _read_onto(path, scan)
    target = whole = labels != 0
    if sequence == "t1c" and (labels == _SWELLING).any():
        core = np.isin(labels, _CORE)
        target = core if core.any() else whole
    if scan.affine is None or not scan.is_measured:
        return Labelled(target, None)
    return Labelled(target, float(whole.sum() * abs(np.linalg.det(scan.affine[:3, :3])) / 1000))


def match(result: Result, target: Marks, scan: Volume) -> Match:
    """For a result that was asked for its mask, and a target that is not empty."""
    if not (result.mask and result.lesions):
        return Match(0.0, False)
    drawn = _read_onto(Path(result.mask), scan) != 0
    dice = 2 * (drawn & target).sum() / (drawn.sum() + target.sum())
    return Match(float(dice), bool((_likeliest(result, drawn, scan) & target).any()))


def upright(values: NDArray[Any], scan: Volume) -> NDArray[Any]:
    """An array in the shape of the scan's voxels, as the slices that its result counts."""
    return cut(scan._replace(voxels=values)).slices


def _read_onto(path: Path, scan: Volume) -> NDArray[Any]:
    """A mask may store its axes in another order or direction, as one that was drawn on converted DICOM does."""
    found = list(find_masks(path))
    if len(found) != 1:
        raise ScanError(f"it holds {len(found)} series; expected one")
    mask = found[0].read()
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
    return values


def _likeliest(result: Result, drawn: Marks, scan: Volume) -> Marks:
    """Of the connected pieces in the first lesion's slice, the one that is nearest to where it is said to be."""
    assert result.lesions
    lesion, stack = result.lesions[0], cut(scan)
    pieces = ndimage.label(upright(drawn, scan), _NEIGHBOURS)[0]
    index = lesion.slice_index or 0
    candidates = np.setdiff1d(pieces[index], [0])
    stored = stack.as_stored(pieces)
    if len(candidates) < 2:
        return np.isin(stored, candidates)
    if lesion.centre_mm and scan.affine is not None:
        centres = np.array(ndimage.center_of_mass(drawn, stored, candidates))
        if (places := scan.places()) is not None:
            centres[:, 2] = np.interp(centres[:, 2], np.arange(len(places)), places)
        distances = np.linalg.norm(centres @ scan.affine[:3, :3].T + scan.affine[:3, 3] - lesion.centre_mm, axis=1)
        return np.asarray(stored == candidates[distances.argmin()])
    assert result.lesion
    in_slice = stack.view.stored(pieces[index : index + 1])[0]
    rows, columns = np.nonzero(in_slice)
    nearest = np.hypot(columns + 0.5 - result.lesion.peak[0], rows + 0.5 - result.lesion.peak[1]).argmin()
    return np.asarray(stored == in_slice[rows[nearest], columns[nearest]])
