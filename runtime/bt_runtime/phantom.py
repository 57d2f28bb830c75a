"""Generated heads, for the demo, the benchmarks and the self-test. They are not scans of anyone."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

LESION_CENTRE_MM = (30.0, 10.0, 15.0)  # to the right, the front and the top
_FIELD_MM, _HEIGHT_MM, _DOME_MM = 220, 160, 72


def head_phantom(seed: int = 0, size: int = 512, lesion: bool = False) -> NDArray[np.uint8]:
    """An axial T1-like slice, with a bright mass against the skull if `lesion` is set."""
    rng = np.random.default_rng(seed)

    def noise(cells: int) -> NDArray[Any]:
        return cv2.resize(rng.standard_normal((cells, cells), np.float32), (size, size), interpolation=cv2.INTER_CUBIC)

    def inside(distance: NDArray[Any], softness: float = 0.02) -> NDArray[Any]:
        return np.asarray(np.clip((1 - distance) / softness + 0.5, 0, 1))

    def paint(where: NDArray[Any], level: float | NDArray[Any]) -> None:
        image[:] += where * (level - image)

    y, x = np.indices((size, size), np.float32) / size * 2 - 1
    radius = np.hypot(x / (rng.uniform(0.62, 0.7) + 0.06 * y), y / rng.uniform(0.8, 0.86)) + 0.004 * noise(9)
    image = np.zeros((size, size), np.float32)
    for edge, level in ((1.0, 0.8), (0.95, 0.08), (0.925, 0.4), (0.905, 0.08), (0.88, 0.48)):  # scalp, skull, brain
        paint(inside(radius / edge), level)
    folds, cortex = np.abs(noise(22)), inside(radius / 0.88) * (1 - inside(radius / 0.62 + 0.1 * noise(14), 0.2))
    paint(cortex * inside(np.minimum(folds / 0.55, (0.88 - radius) / 0.05), 0.6), 0.36)
    paint(cortex * inside(folds / 0.13, 1.2) * 0.8, 0.14)
    paint(inside(np.abs(x + 0.003 * noise(30)) / 0.012, 1) * inside(radius / 0.88) * (np.abs(y) > 0.26), 0.14)
    paint(inside(np.hypot((np.abs(x) - 0.06 - 1.1 * (y + 0.05) ** 2) / 0.05, y / rng.uniform(0.24, 0.3)), 0.3), 0.11)
    if lesion:
        angle = rng.uniform(-0.9, 0.9) + np.pi * rng.integers(2)
        distance = np.hypot(x - 0.43 * np.cos(angle), y - 0.56 * np.sin(angle)) / rng.uniform(0.15, 0.2)
        paint(inside(distance + 0.05 * noise(16), 0.1) * inside(radius / 0.89), 0.78 + 0.025 * noise(50))
    grain = rng.normal(0, 0.02, (2, size, size)).astype(np.float32)
    magnitude = cv2.GaussianBlur(np.hypot(image * (1 + 0.03 * noise(40)) + grain[0], grain[1]), (0, 0), size / 600)
    return np.asarray(np.clip(magnitude * 255, 0, 255), np.uint8)


def head_volume(
    seed: int = 0, size: int = 256, step_mm: float = 5.0, lesion_mm: float = 0.0
) -> tuple[NDArray[np.uint8], NDArray[np.float64]]:
    """The voxels of a whole head in axial slices, and their affine as NIfTI has it.

    `lesion_mm` is the diameter of a bright ball at `LESION_CENTRE_MM`.
    """
    section, pixel_mm = head_phantom(seed, size), _FIELD_MM / size
    heights_mm = np.arange(_DOME_MM - _HEIGHT_MM, _DOME_MM, step_mm) + step_mm / 2
    affine = np.diag([-pixel_mm, -pixel_mm, step_mm, 1])
    affine[:3, 3] = (size - 1) / 2 * pixel_mm, (size - 1) / 2 * pixel_mm, heights_mm[0]
    front_mm, right_mm = affine[0, 3] - pixel_mm * np.indices((size, size))
    in_plane_mm = np.hypot(right_mm - LESION_CENTRE_MM[0], front_mm - LESION_CENTRE_MM[1])
    slices = []
    for height_mm in heights_mm:
        scale = max(1 - (height_mm / (_DOME_MM if height_mm > 0 else _HEIGHT_MM)) ** 2, 1e-4) ** 0.5
        shrinking = cv2.getRotationMatrix2D(((size - 1) / 2,) * 2, 0, scale)
        pixels = cv2.warpAffine(section, shrinking, (size, size))
        pixels[np.hypot(in_plane_mm, height_mm - LESION_CENTRE_MM[2]) < lesion_mm / 2] = 200
        slices.append(pixels)
    return np.array(slices, np.uint8).T, affine
