"""Slice whole tumour-free heads in all three planes, and estimate from their shape which slices hold brain."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from bt_runtime.preprocess import Stack, cut, slicing_axis
from bt_runtime.scans import Volume

_STEP_MM = 2.0
_MAX_THICKNESS_MM = 3.5  # thicker slices reformat to a smear
_SURELY_BRAIN_MM = (20, 135)  # at least this deep under the skin, and at most this far below the vertex
_POSSIBLY_BRAIN_MM = (9, 175)


class HeadStack(NamedTuple):
    stack: Stack
    holds_brain: NDArray[Any]  # for each slice: 1, 0, or NaN if that is unclear
    step: int  # every so many slices are worth taking


def head_stacks(volume: Volume) -> Iterator[HeadStack]:
    """In each plane that the volume is fine enough for."""
    assert volume.affine is not None
    spacing_mm = np.linalg.norm(volume.affine[:3, :3], axis=0)
    surely, possibly = _brain_masks(volume, spacing_mm)
    whole = spacing_mm.max() <= _MAX_THICKNESS_MM and (spacing_mm * volume.voxels.shape).min() > 100
    for axis in range(3) if whole else (slicing_axis(volume),):
        stack, others = cut(volume, axis), tuple(other for other in range(3) if other != axis)
        holds_brain = np.where(surely.any(axis=others), 1, np.where(possibly.any(axis=others) | ~whole, np.nan, 0))
        step = max(1, round(_STEP_MM / spacing_mm[axis]))
        yield HeadStack(stack, holds_brain[::-1] if stack.is_reversed else holds_brain, step)


def _brain_masks(volume: Volume, spacing_mm: NDArray[Any]) -> list[NDArray[np.bool_]]:
    assert volume.affine is not None
    voxels = np.nan_to_num(volume.voxels.astype(np.float32))
    black, white = np.percentile(voxels, (1, 99))
    head = ndimage.gaussian_filter(voxels, 3 / spacing_mm) > black + 0.08 * (white - black)
    for axis in range(3):  # the skull is dark, and open at the neck
        head = ndimage.binary_fill_holes(head, np.expand_dims(np.ones((3, 3)), axis))
    depth_mm = ndimage.distance_transform_edt(head, sampling=spacing_mm)
    height_mm = np.tensordot(volume.affine[2, :3], np.indices(head.shape), 1)
    below_vertex_mm = height_mm[depth_mm > 4].max(initial=-np.inf) - height_mm
    return [(depth_mm > deep) & (below_vertex_mm < low) for deep, low in (_SURELY_BRAIN_MM, _POSSIBLY_BRAIN_MM)]
