"""Give tumour-free heads the looks that only tumour scans have in the data: other weightings, and contrast agent."""

import cv2
import numpy as np
from numpy.random import Generator

from bt_export.training.augment.effects import Image, smooth_noise


def restyle(rng: Generator, image: Image) -> Image:
    """The look of contrast agent, or of another weighting."""
    return _with_agent(rng, image) if rng.random() < 0.65 else reweighted(rng, image)


def remapped(rng: Generator, image: Image) -> Image:
    """Another protocol of the same sequence: tissues keep their order of brightness, but not their distances."""
    values = np.cumsum([0, *np.exp(rng.normal(0, 0.45, 5))])
    return _looked_up(image, np.linspace(0, 1, 6), values / values[-1])


def _looked_up(image: Image, knots: Image, values: Image) -> Image:
    table = np.interp(np.arange(256) / 255, knots, values).astype(np.float32)
    return cv2.LUT(cv2.convertScaleAbs(image, alpha=255), table)


def _with_agent(rng: Generator, image: Image) -> Image:
    """Bright vessels take the top of the window, which leaves the brain darker and flatter."""
    side, level = len(image), max(float(np.median(image[image > 0.15])) if image.max() > 0.15 else 0, 0.2)
    wanted = rng.uniform(0.28, 0.5)
    knots = np.array([0, 0.35 * level, level, min(1.25 * level, 0.95), 1])
    values = np.array([0, 0.45 * wanted, wanted, wanted * rng.uniform(1.08, 1.3), rng.uniform(0.7, 1)])
    darker = _looked_up(image, knots, values)

    vessels = np.zeros((side, side), np.uint8)
    inside = cv2.erode(cv2.blur(image, (9, 9)), np.ones((5, 5))) > 0.3 * level
    gaps = np.argwhere(inside & (image < 0.7 * level))  # vessels run between the lobes, not through them
    for y, x in gaps[rng.integers(len(gaps), size=rng.integers(5, 45))] if len(gaps) else ():
        heading = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(0, 0.5, rng.integers(2, 9)))
        path = (x, y) + np.cumsum(np.column_stack([np.cos(heading), np.sin(heading)]), 0) * rng.uniform(0.1, 2.5)
        width = 1 + int(rng.random() < 0.25) + int(rng.random() < 0.08)
        cv2.polylines(vessels, [path.astype(np.int32)], False, (int(rng.integers(90, 256)),), width, cv2.LINE_AA)
    weight = cv2.GaussianBlur(vessels / np.float32(255), (0, 0), 0.6) * inside
    return np.asarray(darker + weight * (1 - darker), np.float32)


def reweighted(rng: Generator, image: Image) -> Image:
    """Tissues in another order of brightness, as another sequence would show them. Air stays black."""
    knots = np.linspace(0, 1, 6)
    values = np.clip(knots + rng.normal(0, 0.22, 6), 0.12, 1)
    values[0] = 0
    shaded = _looked_up(image, knots, values) * (1 + 0.05 * smooth_noise(rng, len(image), 4))
    return np.asarray(np.clip(shaded, 0, 1), np.float32)
