"""Cut a volume into upright slices. The cut follows from the geometry alone, never from the format."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bt_runtime.errors import ScanError
from bt_runtime.scans.geometry import View, dot, orient, usual_step_mm
from bt_runtime.scans.volume import Volume

# These lie between the values that protocols use, so that a format's rounding can't change the cut.
THIN_MM = 1.55  # slices up to this far apart can be cut again in any plane
THICKER = 1.26
SLAB_MM, SLAB_SHARE, THIN_SLAB_SHARE = 115.3, 0.71, 0.41  # shares of the longest extent
SAME_EXTENT_MM = 0.1
PLANE_WEIGHTS = np.array([0, 1, 4])  # of several axes, the nearest to axial wins, and then to coronal
UNEVEN_SHARE = 0.1  # of the step
MIN_SIDE = 16  # smaller slices are rejected
STORED_AXIS = 2
_AS_STORED = View()


class Stack(NamedTuple):
    """A volume's slices, upright and in spatial order."""

    slices: NDArray[Any]  # slice, row, column: a view of the volume's voxels
    view: View = _AS_STORED  # how a slice was turned upright
    axis: int = STORED_AXIS  # of the volume, across which it was cut
    is_reversed: bool = False  # whether the volume's index along that axis falls as the position rises
    plane: str | None = None
    positions_mm: tuple[float, ...] | None = None
    pixel_mm: float | None = None  # the width of an upright pixel, if the volume is measured

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The rows and columns of a slice before it was turned upright."""
        return self.view.stored(self.slices).shape[1:]

    def frame(self, index: int) -> int:
        """The volume's index for one of the slices."""
        return len(self.slices) - 1 - index if self.is_reversed else index

    def as_stored(self, values: NDArray[Any]) -> NDArray[Any]:
        """An array in the shape of `slices`, with the axes and the order of the volume's voxels."""
        turned = self.view.stored(values[::-1] if self.is_reversed else values)
        return turned.transpose(np.argsort(_cut_axes(self.axis)))

    def voxel(self, index: Any, x: Any, y: Any) -> tuple[Any, ...]:
        """The volume's indices for points of an upright slice, given from that slice's top left corner."""
        x, y = self.view.to_stored(x, y, self.slices.shape[1:])
        along = len(self.slices) - 1 - index if self.is_reversed else index
        by_axis = dict(zip(_cut_axes(self.axis), (along, y - 0.5, x - 0.5), strict=True))
        return tuple(by_axis[axis] for axis in range(3))


def cut(volume: Volume, axis: int | None = None) -> Stack:
    """The slices across `axis`, by default the one of `slicing_axis`."""
    if volume.affine is None:
        return Stack(volume.voxels.T)
    axis = slicing_axis(volume) if axis is None else axis
    _, down, across = _cut_axes(axis)
    spacing_mm = np.linalg.norm(volume.affine[:3, :3], axis=0).tolist()
    directions = (volume.affine[:3, :3] / spacing_mm).T.tolist()
    view, plane = orient(tuple(directions[across]), tuple(directions[down]), (spacing_mm[down], spacing_mm[across]))
    if plane is None:
        raise ScanError("the axes of the affine are nearly parallel; the header is damaged")

    slices = view.upright(volume.voxels.transpose(_cut_axes(axis)))
    first_mm, step_mm = (dot(tuple(volume.affine[:3, column].tolist()), plane.normal) for column in (3, axis))
    positions_mm = volume.positions_mm if axis == STORED_AXIS else None
    if positions_mm is None and volume.is_measured:
        positions_mm = tuple(first_mm + index * step_mm for index in range(len(slices)))
    if is_reversed := step_mm < 0:
        slices, positions_mm = slices[::-1], positions_mm and positions_mm[::-1]
    pixel_mm = spacing_mm[down if view.transposed else across] if volume.is_measured else None
    return Stack(slices, view, axis, is_reversed, plane.name, positions_mm, pixel_mm)


def slicing_axis(volume: Volume) -> int:
    """Across thick slices; else across a slab; else axial. The order of the axes plays no part."""
    if volume.affine is None or not volume.is_measured or not _is_even(volume.positions_mm):
        return STORED_AXIS
    shape = np.array(volume.voxels.shape)
    if shape.min() == 1:
        return int(np.flatnonzero(shape == 1)[-1])
    spacing_mm = np.linalg.norm(volume.affine[:3, :3], axis=0)
    candidates = np.arange(3)
    if spacing_mm.max() > THIN_MM:
        candidates = np.flatnonzero(spacing_mm * THICKER > spacing_mm.max())
    extent_mm = spacing_mm * shape
    slab_mm = max(THIN_SLAB_SHARE * extent_mm.max(), min(SLAB_MM, SLAB_SHARE * extent_mm.max()))
    if (thinnest_mm := extent_mm[candidates].min()) < slab_mm:
        candidates = candidates[extent_mm[candidates] < thinnest_mm + SAME_EXTENT_MM]
    directions = np.abs(volume.affine[:3, candidates] / spacing_mm[candidates])
    return int(candidates[np.argmax(PLANE_WEIGHTS @ directions**2)])


def _cut_axes(axis: int) -> tuple[int, int, int]:
    """The volume's axes for slice, row and column: x runs along the lower of the two others, and y the higher."""
    across, down = (other for other in range(3) if other != axis)
    return axis, down, across


def _is_even(positions_mm: tuple[float, ...] | None) -> bool:
    if not (step_mm := usual_step_mm(positions_mm)):
        return True
    return bool(np.abs(np.diff(positions_mm or ()) - step_mm).max() <= UNEVEN_SHARE * step_mm)
