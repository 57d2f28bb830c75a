"""A series in memory as the graph's inputs, and as a file for the C example."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bt_export.graph.firmware.voxels import VOXEL_INPUTS

Inputs = Mapping[str, NDArray[Any]]


def inputs_for(voxels: NDArray[Any], affine: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """For voxels that are indexed as in NIfTI, and an affine to DICOM's patient frame."""
    dtype = voxels.dtype.name if voxels.dtype.name in VOXEL_INPUTS.values() else "float32"
    spacing_mm = np.linalg.norm(affine[:3, :2], axis=0)
    return {
        **{name: np.empty((0, 0, 0), other) for name, other in VOXEL_INPUTS.items()},
        f"voxels_{dtype}": np.ascontiguousarray(voxels.T, dtype),
        "orientation": (affine[:3, :2] / spacing_mm).T.ravel(),
        "pixel_spacing_mm": spacing_mm[::-1].copy(),
        "positions_mm": affine[:3, 3] + np.arange(voxels.shape[2])[:, None] * affine[:3, 2],
        "is_incomplete": np.array(False),
    }


def as_raw_file(inputs: Inputs) -> bytes:
    """A line with the type, the matrix and the geometry, and then the voxels."""
    ((kind, voxels),) = ((kind, inputs[name]) for kind, name in enumerate(VOXEL_INPUTS, 1) if inputs[name].size)
    geometry = np.concatenate([inputs[name].ravel() for name in ("orientation", "pixel_spacing_mm", "positions_mm")])
    return " ".join(map(str, [kind, *voxels.shape[::-1], *geometry.tolist()])).encode() + b"\n" + voxels.tobytes()
