"""From DICOM's geometry to upright slices: `scans.dicom_volume`, `scans.geometry` and `preprocess.slicing`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bt_export.graph.firmware.arrays import (
    arange,
    argsort,
    clip,
    concatenate,
    diff,
    floor,
    highest,
    maximum,
    minimum,
    rounded,
    smallest,
    sqrt,
    where,
    whole,
)
from bt_export.graph.firmware.tracing import Tensor, Value, branch, tensor, vector
from bt_export.graph.firmware.voxels import Voxels
from bt_runtime.preprocess import slabs, slicing
from bt_runtime.scans import geometry

_MOST_MM, _LEAST_PIXEL_MM, _SAME_PLACE_MM = 1e6, 1e-3, 0.01
# What can be wrong with a geometry, in the order of the checks. The library shows these sentences.
FAULTS = (
    f"the geometry holds a value that is not finite, or is over {_MOST_MM:,.0f}; expected millimetres",
    "the orientation spans no plane; expected two perpendicular directions of length 1",
    f"the spacing is implausible; expected positive millimetres, in a ratio of at most {geometry.MAX_ASPECT}",
    "two slices lie at one place; pass each echo, phase or repetition as a series of its own",
    "the count of positions is not that of the slices; expected one for each",
    "the positions lie nearly within the slices' plane; expected the first pixel of each slice",
    "the slices' distance is out of all proportion to their pixels; expected both in millimetres",
)
NO_FAULT = -1
_ALL = slice(None)


class _View(NamedTuple):
    """What `geometry.orient` gives."""

    transposed: Tensor
    flip_rows: Tensor
    flip_columns: Tensor
    aspect: Tensor
    plane: Tensor  # an index of `geometry.PLANES`
    normal: Tensor
    has_plane: Tensor
    is_plausible: Tensor


class Placed(NamedTuple):
    """The series as a volume, with its slices in spatial order."""

    order: Tensor  # the caller's index of each slice
    positions_mm: Tensor
    steps_mm: Tensor  # a row for each axis of the volume: the affine's column
    origin_mm: Tensor
    checks: Tensor  # whether it is free of each of the first `FAULTS`


@dataclass(frozen=True)
class Stack:
    voxels: Voxels
    placed: Placed
    axis: Tensor
    view: _View
    positions_mm: Tensor
    step_mm: Tensor
    pixel_mm: Tensor
    fault: Tensor  # an index of `FAULTS`
    # For each upright slice, row and column: its index along the volume's axis, and that axis.
    frames: Tensor
    row_indices: Tensor
    column_indices: Tensor
    row_axis: Tensor
    column_axis: Tensor

    @property
    def count(self) -> Tensor:
        return self.frames.size

    @property
    def rows(self) -> Tensor:
        return self.row_indices.size

    @property
    def columns(self) -> Tensor:
        return self.column_indices.size

    @property
    def is_axial(self) -> Tensor:
        return self.view.plane.equals(geometry.PLANES.index("axial"))

    def reader(self, rows: Tensor | slice = _ALL, columns: Tensor | slice = _ALL) -> Callable[[Tensor, Value], Tensor]:
        """Gives these pixels of the upright mean of so many slices from a first one, column by column."""
        mean, frames = self.voxels.averager(self.axis), self._as_given(self.axis, self.frames)
        down = self._as_given(self.row_axis, self.row_indices[rows])
        across = self._as_given(self.column_axis, self.column_indices[columns])

        def read(first: Tensor, count: Value) -> Tensor:
            stored = mean(frames[first : first + count])
            return branch(
                self.view.transposed,
                lambda: stored[across].transpose()[down].transpose(),
                lambda: stored[down].transpose()[across],
            )

        return read

    def voxel(self, index: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """The volume's indices, a row for each point of an upright slice, given from that slice's top left corner."""
        along = where(self.frames[0] > 0, self.count - 1 - index, index)
        x = where(self.view.flip_columns, self.columns - x, x) - 0.5
        y = where(self.view.flip_rows, self.rows - y, y) - 0.5
        axes = tensor(np.eye(3))
        return along[:, None] * axes[self.axis] + x[:, None] * axes[self.column_axis] + y[:, None] * axes[self.row_axis]

    def in_patient(self, voxels: Tensor) -> Tensor:
        """Rows of the volume's indices, in millimetres. The slices of a series need not be evenly spaced."""
        positions_mm, steps_mm = self.placed.positions_mm, self.placed.steps_mm
        normal = _cross(steps_mm[0], steps_mm[1])
        places = (positions_mm - positions_mm[0]) / (abs(_dot(steps_mm[2], normal)) / _length(normal))
        along = clip(voxels[:, 2], 0, places.size - 1)
        below = whole(floor(along))
        place = places[below] + (along - below) * (places[minimum(below + 1, places.size - 1)] - places[below])
        return concatenate(voxels[:, :2], place[:, None], axis=1) @ steps_mm + self.placed.origin_mm

    def given_slice(self, index: Tensor, voxel: Tensor) -> Tensor:
        """The caller's index for one of the stack's slices. If those were cut again, for the one through a voxel."""
        through_voxel = clip(whole(rounded(voxel[2])), 0, self.placed.order.size - 1)
        return self.placed.order[where(self.axis.equals(slicing.STORED_AXIS), index, through_voxel)]

    def _as_given(self, axis: Tensor, indices: Tensor) -> Tensor:
        return branch(axis.equals(slicing.STORED_AXIS), lambda: self.placed.order[indices], lambda: indices)


def place(orientation: Tensor, pixel_spacing_mm: Tensor, origins_mm: Tensor) -> Placed:
    """From ImageOrientationPatient, PixelSpacing, and each slice's ImagePositionPatient."""
    across, down = orientation[:3], orientation[3:]
    view = _orient(across, down, pixel_spacing_mm[0], pixel_spacing_mm[1])
    is_sound = (abs(concatenate(orientation, pixel_spacing_mm, origins_mm.reshape(-1))) < _MOST_MM).all()
    unsorted_mm = where(is_sound & view.has_plane, _dot(origins_mm.transpose(), view.normal), 0)  # NaN has no rank
    order = argsort(unsorted_mm)
    positions_mm, first_mm = unsorted_mm[order], origins_mm[order[0]]
    gaps_mm = diff(positions_mm)

    def slice_step_mm() -> Tensor:
        spanned = rounded((positions_mm[-1] - positions_mm[0]) / usual_step_mm(positions_mm))
        has_gaps = gaps_mm.max() > geometry.UNEVEN_RATIO * gaps_mm.min()
        return (origins_mm[order[-1]] - first_mm) / where(has_gaps, spanned, gaps_mm.size)

    through_mm = branch(order.size > 1, slice_step_mm, lambda: view.normal)
    steps_mm = concatenate(across * pixel_spacing_mm[1], down * pixel_spacing_mm[0], through_mm).reshape(3, 3)
    is_plausible = view.is_plausible & (pixel_spacing_mm.min() >= _LEAST_PIXEL_MM)
    checks = vector(is_sound, view.has_plane, is_plausible, (gaps_mm >= _SAME_PLACE_MM).all())
    return Placed(order, positions_mm, steps_mm, first_mm, checks)


def cut(voxels: Voxels, placed: Placed) -> Stack:
    spacing_mm = _length(placed.steps_mm.transpose())
    directions = placed.steps_mm / spacing_mm[:, None]
    axis = _slicing_axis(voxels.shape, spacing_mm, directions, placed.positions_mm)
    across, down = where(axis.equals(0), 1, 0), where(axis.equals(2), 1, 2)
    view = _orient(directions[across], directions[down], spacing_mm[down], spacing_mm[across])
    row_axis, column_axis = where(view.transposed, across, down), where(view.transposed, down, across)

    first_mm, step_mm = _dot(placed.origin_mm, view.normal), _dot(placed.steps_mm[axis], view.normal)
    frames = _indices(voxels.shape[axis], step_mm < 0)
    is_as_stored = axis.equals(slicing.STORED_AXIS)
    positions_mm = branch(is_as_stored, lambda: placed.positions_mm, lambda: first_mm + frames * step_mm)
    passed = concatenate(
        placed.checks, vector(placed.order.size.equals(voxels.shape[2]), view.has_plane, view.is_plausible)
    )
    return Stack(
        voxels,
        placed,
        axis,
        view,
        positions_mm,
        step_mm=usual_step_mm(positions_mm),
        pixel_mm=spacing_mm[column_axis],
        fault=where(passed.all(), NO_FAULT, (~passed).argmax()),
        frames=frames,
        row_indices=_indices(voxels.shape[row_axis], view.flip_rows),
        column_indices=_indices(voxels.shape[column_axis], view.flip_columns),
        row_axis=row_axis,
        column_axis=column_axis,
    )


def usual_step_mm(positions_mm: Tensor) -> Tensor:
    steps_mm = diff(positions_mm)
    return branch(
        steps_mm.size > 0, lambda: smallest(steps_mm, (steps_mm.size + 1) // 2)[-1], lambda: slabs.ASSUMED_STEP_MM
    )


def _slicing_axis(shape: Tensor, spacing_mm: Tensor, directions: Tensor, positions_mm: Tensor) -> Tensor:
    is_candidate = (spacing_mm.max() <= slicing.THIN_MM) | (spacing_mm * slicing.THICKER > spacing_mm.max())
    extent_mm = spacing_mm * shape
    longest_mm, thinnest_mm = extent_mm.max(), where(is_candidate, extent_mm, np.inf).min()
    slab_mm = maximum(slicing.THIN_SLAB_SHARE * longest_mm, minimum(slicing.SLAB_MM, slicing.SLAB_SHARE * longest_mm))
    is_candidate &= (thinnest_mm >= slab_mm) | (extent_mm < thinnest_mm + slicing.SAME_EXTENT_MM)
    axis = where(is_candidate, (directions * directions * slicing.PLANE_WEIGHTS).sum(1), -1).argmax()

    step_mm = usual_step_mm(positions_mm)
    is_even = highest(abs(diff(positions_mm) - step_mm)) <= slicing.UNEVEN_SHARE * step_mm
    last_flat = where(shape.equals(1), arange(3), -1).max()
    return where(is_even, where(last_flat >= 0, last_flat, axis), slicing.STORED_AXIS)


def _orient(across: Tensor, down: Tensor, down_mm: Tensor, across_mm: Tensor) -> _View:
    normal, aspect = _cross(across, down), down_mm / across_mm
    length, plane = _length(normal), abs(normal).argmax()
    screen = tensor(geometry.SCREEN, np.float64)[plane]
    right, below = screen[0], screen[1]
    transposed = abs(_dot(across, below)) + abs(_dot(down, right)) > abs(_dot(across, right)) + abs(_dot(down, below))
    return _View(
        transposed,
        flip_rows=_dot(where(transposed, across, down), below) < 0,
        flip_columns=_dot(where(transposed, down, across), right) < 0,
        aspect=where(transposed, 1 / aspect, aspect),
        plane=plane,
        normal=normal / where(normal[plane] < 0, -length, length),
        has_plane=(length > geometry.NORMAL_LENGTHS[0]) & (length < geometry.NORMAL_LENGTHS[1]),
        is_plausible=(aspect >= 1 / geometry.MAX_ASPECT) & (aspect <= geometry.MAX_ASPECT),
    )


def _indices(count: Tensor, is_reversed: Tensor) -> Tensor:
    return where(is_reversed, count - 1 - arange(count), arange(count))


def _dot(first: Tensor, second: Tensor) -> Tensor:
    """Along the first axis, which has three items, and in the runtime's order of additions."""
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


def _length(values: Tensor) -> Tensor:
    return sqrt(_dot(values, values))


def _cross(first: Tensor, second: Tensor) -> Tensor:
    return first[[1, 2, 0]] * second[[2, 0, 1]] - first[[2, 0, 1]] * second[[1, 2, 0]]
