"""Compare a model's tumour mask with the labelled one, voxel by voxel in the scan's own geometry."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from bt_export.data.masks import lesion_in, read_mask
from bt_runtime import Result
from bt_runtime.preprocess import cut
from bt_runtime.scans import Volume

Marks = NDArray[np.bool_]  # in the shape of the scan's voxels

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


def read_labelled(path: Path, scan: Volume, sequence: str | None, swelling: Collection[int] | None = None) -> Labelled:
    """Raises `ScanError` if the mask can't be read or doesn't fit the scan."""
    labels = read_mask(path, scan, swelling)
    target = lesion_in(labels, sequence)
    if scan.affine is None or not scan.is_measured:
        return Labelled(target, None)
    return Labelled(target, float(np.count_nonzero(labels) * abs(np.linalg.det(scan.affine[:3, :3])) / 1000))


def match(result: Result, target: Marks, scan: Volume) -> Match:
    """For a result that was asked for its mask, and a target that is not empty."""
    if not (result.mask and result.lesions):
        return Match(0.0, False)
    drawn = read_mask(Path(result.mask), scan) != 0
    dice = 2 * (drawn & target).sum() / (drawn.sum() + target.sum())
    return Match(float(dice), bool((_likeliest(result, drawn, scan) & target).any()))


def upright(values: NDArray[Any], scan: Volume) -> NDArray[Any]:
    """An array in the shape of the scan's voxels, as the slices that its result counts."""
    return cut(scan._replace(voxels=values)).slices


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
