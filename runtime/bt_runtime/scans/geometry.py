"""Turn stored slices upright. Directions are in DICOM's patient frame: x to the left, y to the back, z to the top."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from statistics import median_low
from typing import Any

from numpy.typing import NDArray

from bt_runtime.errors import ScanError

Vector = tuple[float, ...]

PLANES = ("sagittal", "coronal", "axial")  # by the patient axis that is their normal
# The radiological convention, by plane: the directions of the screen's right and down.
SCREEN = (((0, 1, 0), (0, 0, -1)), ((1, 0, 0), (0, 0, -1)), ((1, 0, 0), (0, 1, 0)))
MAX_ASPECT = 20
NORMAL_LENGTHS = (0.5, 2)  # two directions span a plane if their cross product's length lies between these
UNEVEN_RATIO = 1.5  # if the longest step is this many times the shortest, the affine takes the usual one
GAP_STEPS = 1.75  # slices this many usual steps apart have one missing between them


@dataclass(frozen=True, slots=True)
class View:
    """How to show stored pixels upright: transpose, then flip. `aspect` is an upright pixel's height over its width."""

    transposed: bool = False
    flip_rows: bool = False
    flip_columns: bool = False
    aspect: float = 1.0

    @property
    def turn(self) -> tuple[bool, bool, bool]:
        """The view without its aspect."""
        return self.transposed, self.flip_rows, self.flip_columns

    def upright(self, stored: NDArray[Any]) -> NDArray[Any]:
        """A slice, or a stack of them, turned upright without a copy."""
        return self._flipped(stored.swapaxes(-1, -2) if self.transposed else stored)

    def stored(self, upright: NDArray[Any]) -> NDArray[Any]:
        """The reverse of `upright`."""
        flipped = self._flipped(upright)
        return flipped.swapaxes(-1, -2) if self.transposed else flipped

    def _flipped(self, pixels: NDArray[Any]) -> NDArray[Any]:
        return pixels[..., :: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]

    def to_stored(self, x: float, y: float, upright_shape: tuple[int, ...]) -> tuple[float, float]:
        """Where a point of the upright slice lies in the stored one."""
        x = upright_shape[1] - x if self.flip_columns else x
        y = upright_shape[0] - y if self.flip_rows else y
        return (y, x) if self.transposed else (x, y)

    def box_to_upright(self, box: Vector, stored_shape: tuple[int, ...]) -> Vector:
        """Where a box (x0, y0, x1, y1) of the stored slice lies in the upright one."""
        (x0, y0, x1, y1), (rows, columns) = box, stored_shape
        if self.transposed:
            x0, y0, x1, y1, rows, columns = y0, x0, y1, x1, columns, rows
        x0, x1 = (columns - x1, columns - x0) if self.flip_columns else (x0, x1)
        y0, y1 = (rows - y1, rows - y0) if self.flip_rows else (y0, y1)
        return x0, y0, x1, y1


@dataclass(frozen=True, slots=True)
class Plane:
    name: str
    normal: Vector  # of unit length, and the same however the slice is stored


def dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def usual_step_mm(positions_mm: Sequence[float] | None) -> float | None:
    """The distance between most neighbours among rising positions; None if there is none."""
    steps_mm = [after - before for before, after in pairwise(positions_mm or ()) if after > before]
    return median_low(steps_mm) if steps_mm else None


@lru_cache(maxsize=64)
def orient(across: Vector | None, down: Vector | None, spacing: Vector) -> tuple[View, Plane | None]:
    """The view and plane of pixels whose rows run `across` and columns `down`, `spacing` (down, across) apart."""
    aspect = spacing[0] / spacing[1] if min(spacing) > 0 else 1.0
    if not 1 / MAX_ASPECT <= aspect <= MAX_ASPECT:
        raise ScanError(f"pixels of {spacing[1]:g} x {spacing[0]:g} mm are implausible; the header is damaged")
    if across is None or down is None:
        return View(aspect=aspect), None
    normal = tuple(across[i - 2] * down[i - 1] - across[i - 1] * down[i - 2] for i in range(3))
    length = math.hypot(*normal)
    if not NORMAL_LENGTHS[0] < length < NORMAL_LENGTHS[1]:  # anonymisers and converters write zeros
        return View(aspect=aspect), None
    axis = max(range(3), key=lambda i: abs(normal[i]))
    right, below = SCREEN[axis]
    transposed = abs(dot(across, below)) + abs(dot(down, right)) > abs(dot(across, right)) + abs(dot(down, below))
    if transposed:
        across, down, aspect = down, across, 1 / aspect
    view = View(transposed, dot(down, below) < 0, dot(across, right) < 0, aspect)
    return view, Plane(PLANES[axis], tuple(value / math.copysign(length, normal[axis]) for value in normal))
