"""What differs between scanners and collections, applied at random so that none of it predicts the label."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from bt_export.recipes.tables import Augmentation

Image = NDArray[Any]  # float32 from 0 to 1, unless a function says otherwise
Box = NDArray[Any]  # x0, y0, x1, y1 in fractions of the image; NaN if unknown


def smooth_noise(rng: Generator, side: int, cells: int) -> Image:
    return cv2.resize(rng.standard_normal((cells, cells), np.float32), (side, side), interpolation=cv2.INTER_CUBIC)


def tissue_level(image: Image) -> float:
    """Roughly how bright the brain is."""
    quarter = len(image) // 4
    return max(float(np.median(image[quarter:-quarter:4, quarter:-quarter:4])), 0.1)


def move(rng: Generator, canvas: Image, marks: Image, size: int, settings: Augmentation) -> tuple[Image, Image]:
    """Rotate, zoom, stretch, shear, shift and mirror a canvas into an image of `size`, and its marks with it."""
    angle = np.radians(rng.triangular(-1, 0, 1) * settings.rotation_degrees)
    scale = np.exp(settings.zoom * (rng.triangular(-1.2, 0, 1.2) + rng.uniform(-0.3, 0.3, 2)))
    if settings.quarter_turns and rng.random() < settings.quarter_turns:
        angle += np.pi / 2 * rng.integers(1, 4)
    if settings.mirror and rng.random() < 0.5:
        scale[0] *= -1
    if settings.flip and rng.random() < 0.5:
        scale[1] *= -1
    linear = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * scale
    if settings.shear:
        linear = linear @ [[1, rng.uniform(-1, 1) * settings.shear], [0, 1]]
    shift = 0.5 + settings.zoom * rng.uniform(-0.3, 0.3, 2) - linear @ (0.5, 0.5)
    in_pixels = linear * size / len(canvas)
    matrix = np.column_stack([in_pixels, shift * size + in_pixels @ (0.5, 0.5) - 0.5])
    image = cv2.warpAffine(canvas, matrix, (size, size))
    return image, _warped_marks(marks, size, lambda layer: cv2.warpAffine(layer, matrix, (size, size)))


def bend(rng: Generator, image: Image, marks: Image) -> tuple[Image, Image]:
    """Warp smoothly, so that a patient can't be known by the shape of the head or the lesion."""
    side, cells = len(image), int(rng.integers(4, 9))
    shifts = cv2.merge([smooth_noise(rng, side, cells) for _ in range(2)]) * (rng.uniform(0.04, 0.11) * side / cells)

    def warp(layer: Image) -> Image:
        return cv2.remap(layer, shifts, None, cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP)

    return warp(image), _warped_marks(marks, side, warp)


def _warped_marks(marks: Image, size: int, warp: Callable[[Image], Image]) -> Image:
    """Most examples have no marks. OpenCV warps two layers faster one by one."""
    if not marks.any():
        return np.zeros((size, size, 2), np.float32)
    return cv2.merge([warp(layer) for layer in cv2.split(marks)])


def vary_light(rng: Generator, image: Image, settings: Augmentation) -> Image:
    if settings.blur and rng.random() < settings.blur:
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.3, 1.2))
    if settings.intensity:
        brightness, contrast = (1 + settings.intensity * rng.uniform(-1, 1, 2)).tolist()
        image = np.maximum(brightness * (contrast * image + (1 - contrast) * image.mean()), 0)
    return image


def vary_scanner(rng: Generator, image: Image, chance: float) -> NDArray[np.uint8]:
    """Contrast, bias field, resolution, sharpening, noise and compression. Returns bytes."""
    side = len(image)
    if rng.random() < 2.5 * chance:
        image = cv2.pow(np.maximum(image, 0), float(np.exp(rng.normal(0, 0.25)))) * float(
            np.exp(rng.normal(0.03, 0.15))
        )
    if rng.random() < chance:
        image = image * (1 + 0.13 * smooth_noise(rng, side, 3))
    if rng.random() < chance:
        shrink = rng.uniform(0.45, 0.95) * rng.uniform(0.8, 1.05, 2)
        small = cv2.resize(image, None, fx=shrink[0], fy=shrink[1], interpolation=cv2.INTER_AREA)
        image = cv2.resize(small, (side, side), interpolation=rng.choice([cv2.INTER_LINEAR, cv2.INTER_CUBIC]))
    if rng.random() < chance * 0.7:
        image = image + rng.uniform(0.3, 1.5) * (image - cv2.GaussianBlur(image, (0, 0), rng.uniform(0.7, 2.5)))
    if rng.random() < chance:
        image = rician(rng, image, rng.uniform(0.005, 0.05))
    grey: NDArray[np.uint8] = (np.clip(image, 0, 1) * 255 + 0.5).astype(np.uint8)
    return compressed(grey, int(rng.integers(35, 95))) if rng.random() < chance * 0.5 else grey


def rician(rng: Generator, image: Image, deviation: float) -> Image:
    noise = rng.standard_normal((2, *image.shape), np.float32) * deviation
    return np.asarray(cv2.magnitude(image + noise[0], noise[1]))


def compressed(grey: NDArray[np.uint8], quality: int) -> NDArray[np.uint8]:
    packed = cv2.imencode(".jpg", grey, (cv2.IMWRITE_JPEG_QUALITY, quality))[1]
    return np.asarray(cv2.imdecode(packed, cv2.IMREAD_GRAYSCALE), np.uint8)
