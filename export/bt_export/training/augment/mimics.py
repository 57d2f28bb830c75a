"""What is no tumour but rare in the data: plaques, old strokes, and heads with the skull stripped off."""

import cv2
import numpy as np
from numpy.random import Generator

from bt_export.training.augment.effects import Image, smooth_noise

_FLUID = {"t1": 0.3, "t1c": 0.3, "flair": 0.2, "t2": 2.1}  # its brightness, in that of the brain
_PLAQUE = {"t1": 0.7, "t1c": 0.75, "flair": 1.65, "t2": 1.7}
_HEAD_LEVEL = 0.1
_COARSE = 4  # shapes are worked out on a grid this many times coarser


def depth_in_head(image: Image) -> Image:
    """How far each pixel lies inside the head's convex outline, in sides of the image."""
    small = cv2.resize(image, None, fx=1 / _COARSE, fy=1 / _COARSE, interpolation=cv2.INTER_AREA)
    tissue = cv2.medianBlur((small > small.min() + _HEAD_LEVEL).view(np.uint8), 3)
    head = np.zeros_like(tissue)
    if tissue.any():
        cv2.fillConvexPoly(head, cv2.convexHull(cv2.findNonZero(tissue)), (1,))
    head[[0, -1]] = head[:, [0, -1]] = 0
    return np.asarray(cv2.resize(cv2.distanceTransform(head, cv2.DIST_L2, 5) / len(head), image.shape))


def strip_skull(rng: Generator, image: Image) -> tuple[Image, Image] | None:
    """Roughly the brain alone, windowed anew, and what was kept. For axial slices above the eyes."""
    depth = depth_in_head(image) + 0.004 * smooth_noise(rng, len(image), 12)
    kept = np.clip((depth - rng.uniform(0.075, 0.11)) * len(image), 0, 1)
    brain = image[::2, ::2][kept[::2, ::2] == 1]
    if brain.size < 0.02 * image.size:
        return None
    white = max(float(np.quantile(brain, 0.995)), 0.1) * rng.uniform(1, 1.3)
    return np.minimum(image * kept / white, 1), kept


def add_plaques(rng: Generator, image: Image, sequence: str) -> Image:
    """Small ovals deep in the brain, as in multiple sclerosis and small-vessel disease."""
    side, depth = len(image), depth_in_head(image)
    level = _brain_level(image, depth)
    places = np.argwhere(((depth > 0.17) & (np.abs(image - level) < 0.25 * level))[::2, ::2]) * 2
    if not len(places):
        return image
    plaques = np.zeros(image.shape, np.uint8)
    for y, x in places[rng.integers(len(places), size=rng.integers(2, 16))].tolist():
        length = side * (0.012 + 0.058 * rng.random() ** 2)
        oval = (x, y), (length, length * rng.uniform(0.45, 0.9)), rng.normal(0, 35)
        cv2.ellipse(plaques, oval, (int(rng.integers(140, 256)),), -1)
    weight = cv2.GaussianBlur(plaques / np.float32(255), (0, 0), rng.uniform(0.6, 1.4))
    wanted = min(level * _PLAQUE[sequence] * rng.uniform(0.9, 1.15), 1)
    return np.asarray(image + weight * (wanted - image), np.float32)


def add_old_stroke(rng: Generator, image: Image, sequence: str) -> Image:
    """A ragged wedge of fluid that widens to the brain's surface, in a thin scar. It pushes nothing aside."""
    side, depth = len(image), depth_in_head(image)
    level = _brain_level(image, depth)
    y, x = np.indices(image.shape, np.float32) / side - 0.5
    heading = rng.normal(0, 0.7) + np.pi * rng.integers(2)
    along, across = (x * float(np.cos(turn)) + y * float(np.sin(turn)) for turn in (heading, heading + np.pi / 2))
    wedge = (along - rng.uniform(0.1, 0.24)) * rng.uniform(0.4, 1.1) - np.abs(across)
    wedge += 0.014 * smooth_noise(rng, side, 10) + 0.008 * smooth_noise(rng, side, 28)
    in_brain = np.clip((depth - 0.085) * side / 2, 0, 1)
    scar = np.clip(wedge / rng.uniform(0.01, 0.03) + 1, 0, 1) * in_brain * (image > 0.6 * level) * rng.uniform(0.4, 1)
    fluid = np.clip(wedge * side / 2, 0, 1) * in_brain * np.clip(0.95 + 0.2 * smooth_noise(rng, side, 36), 0, 1)
    scarred = image + scar * (min(level * _PLAQUE[sequence], 1) - image)
    return np.asarray(scarred + fluid * (min(level * _FLUID[sequence], 1) - scarred), np.float32)


def _brain_level(image: Image, depth: Image) -> float:
    inside = image[::4, ::4][depth[::4, ::4] > 0.12]
    return max(float(np.median(inside)), 0.1) if inside.size else 0.5
