"""Slice whole tumour-free heads in all three planes, and estimate from their shape which slices hold brain."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from bt_runtime.scans import nifti
from bt_runtime.scans.slices import Slice

_STEP_MM = 2.0
_MAX_THICKNESS_MM = 3.5  # thicker slices reformat to a smear
_SURELY_BRAIN_MM = (20, 135)  # at least this deep under the skin, and at most this far below the vertex
_POSSIBLY_BRAIN_MM = (9, 175)


def head_slices(path: Path) -> Iterator[tuple[Slice, float]]:
    """Each slice, with 1 if it holds brain, 0 if it doesn't and NaN if that is unclear."""
    volume = nifti.load(str(path), path.read_bytes())
    surely, possibly = _brain_masks(volume)
    stored = volume.slicing_axis()
    whole = volume.spacing_mm.max() <= _MAX_THICKNESS_MM and (volume.spacing_mm * volume.voxels.shape).min() > 100
    for axis in range(3) if whole else (stored,):
        others = tuple(other for other in range(3) if other != axis)
        holds_brain = np.where(surely.any(axis=others), 1, np.where(possibly.any(axis=others) | ~whole, np.nan, 0))
        step = max(1, round(_STEP_MM / volume.spacing_mm[axis]))
        yield from list(zip(volume.slices(axis), holds_brain.tolist(), strict=True))[::step]


def _brain_masks(volume: nifti.Volume) -> list[NDArray[np.bool_]]:
    voxels = np.nan_to_num(volume.voxels.astype(np.float32))
    black, white = np.percentile(voxels, (1, 99))
    head = ndimage.gaussian_filter(voxels, 3 / volume.spacing_mm) > black + 0.08 * (white - black)
    for axis in range(3):  # the skull is dark, and open at the neck
        head = ndimage.binary_fill_holes(head, np.expand_dims(np.ones((3, 3)), axis))
    depth_mm = ndimage.distance_transform_edt(head, sampling=volume.spacing_mm)
    height_mm = np.tensordot(volume.affine[2, :3], np.indices(head.shape), 1)
    below_vertex_mm = height_mm[depth_mm > 4].max(initial=-np.inf) - height_mm
    return [(depth_mm > deep) & (below_vertex_mm < low) for deep, low in (_SURELY_BRAIN_MM, _POSSIBLY_BRAIN_MM)]
