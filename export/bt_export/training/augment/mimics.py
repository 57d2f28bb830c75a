"""What is no tumour but rare in the data: plaques, old strokes, and heads with the skull stripped off."""

import cv2
import numpy as np
from numpy.random import Generator

from bt_export.training.augment.effects import Image, smooth_noise

_FLUID = {"t1": 0.3, "t1c": 0.3, "flair": 0.2, "t2": 2.1}  # its brightness, in that of the brain
_PLAQUE = {"t1": 0.7, "t1c": 0.75, "flair": 1.65, "t2": 1.7}
_BANDS_SHARE = 0.5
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
    """Spots deep in the brain and bands along the ventricles, as in multiple sclerosis and small-vessel disease."""
    depth = depth_in_head(image)
    level = _brain_level(image, depth)
    is_white_matter = (depth > 0.15) & (np.abs(image - level) < 0.3 * level)
    weight = _spots(rng, is_white_matter)
    if rng.random() < _BANDS_SHARE:
        is_fluid = np.abs(image - min(level * _FLUID[sequence], 1)) < 0.3 * level
        weight = np.maximum(weight, _bands(rng, is_fluid & (depth > 0.25)))
    in_tissue = cv2.blur(((depth > 0.12) & (image > 0.6 * level)).astype(np.float32), (3, 3))
    weight = cv2.GaussianBlur(weight, (0, 0), rng.uniform(0.5, 1.3)) * in_tissue
    texture = 1 + 0.15 * smooth_noise(rng, len(image), 40)
    change = level * (_PLAQUE[sequence] - 1) * rng.uniform(0.7, 1.6)
    return np.asarray(np.clip(image + weight * texture * change, 0, np.maximum(image, min(2.3 * level, 1))), np.float32)


def _spots(rng: Generator, is_allowed: Image) -> Image:
    """Ragged ovals, of which some run together."""
    side, places = len(is_allowed), np.argwhere(is_allowed[::2, ::2]) * 2
    spots = np.zeros(is_allowed.shape, np.uint8)
    for y, x in places[rng.integers(len(places), size=rng.geometric(0.15))].tolist() if len(places) else ():
        length = side * (0.012 + 0.07 * rng.random() ** 1.6)
        oval = (x, y), (length, length * rng.uniform(0.45, 0.95)), rng.normal(0, 45)
        cv2.ellipse(spots, oval, (int(rng.integers(150, 256)),), -1)
    shifts = cv2.merge([smooth_noise(rng, side, 32) for _ in range(2)]) * rng.uniform(0.3, 1.5)
    return cv2.remap(spots / np.float32(255), shifts, None, cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP)


def _bands(rng: Generator, is_ventricle: Image) -> Image:
    """Of uneven width, and alike in both hemispheres."""
    side = len(is_ventricle)
    ventricles = cv2.morphologyEx(is_ventricle.view(np.uint8), cv2.MORPH_OPEN, np.ones((4, 4), np.uint8))
    distance = cv2.distanceTransform(1 - ventricles, cv2.DIST_L2, 3).clip(max=side) / side
    waves = smooth_noise(rng, side, 12)
    width = rng.uniform(0.008, 0.04) * (0.7 + 0.5 * (waves + waves[:, ::-1]) + 0.45 * smooth_noise(rng, side, 24))
    width[:, round(0.46 * side) : round(0.54 * side)] = 0  # the corpus callosum is mostly spared
    return np.asarray(np.clip((width - distance) / rng.uniform(0.005, 0.02), 0, 1) * (1 - ventricles), np.float32)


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
