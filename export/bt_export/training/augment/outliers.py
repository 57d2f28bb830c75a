"""Generated pictures that are not brain MR slices, from which the network learns to reject."""

import string
from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from bt_export.training.augment.effects import Image, rician, smooth_noise
from bt_export.training.augment.mimics import depth_in_head
from bt_runtime.fit import fit

_SIDE = 192


def outlier(rng: Generator, scan: Image, size: int) -> Image:
    """Noise, clouds, shapes, text, stripes or pieces of `scan`, alone or mixed, fitted as the runtime would fit it."""
    while True:
        image = _KINDS[rng.integers(len(_KINDS))](rng, scan)
        if rng.random() < 0.5:
            share = rng.uniform(0.1, 0.5)
            image = (1 - share) * image + share * _KINDS[rng.integers(len(_KINDS))](rng, scan)
        if rng.random() < 0.3:  # an object on black, as a head is
            image = image * _silhouette(rng)
        if rng.random() < 0.3:  # not square
            image = image[: rng.integers(_SIDE // 2, _SIDE)]
        if fitted := fit(np.rot90(image, int(rng.integers(4)) if rng.random() < 0.5 else 0), size):
            return fitted[0] / np.float32(255)


def coarse_scan(rng: Generator, scan: Image, size: int) -> Image:
    """`scan` as functional, diffusion and perfusion series show a head: coarse, noisy, warped, and without a scalp."""
    brain = scan * np.clip((depth_in_head(scan) - rng.uniform(0.04, 0.09)) * 30, 0.05, 1)
    side = int(rng.integers(26, 50))
    small = cv2.resize(brain, (side, side), interpolation=cv2.INTER_AREA)
    small = small ** rng.uniform(0.5, 1.2) * (1 + 0.15 * smooth_noise(rng, side, 5))
    small = rician(rng, small, rng.uniform(0.01, 0.08) * float(small.max()))
    fitted = fit(small, size)
    return fitted[0] / np.float32(255) if fitted else outlier(rng, scan, size)


def limb(rng: Generator, scan: Image, size: int) -> Image:
    """A cut across an arm or a leg: muscles in a ring of fat, one or two bones, and perhaps a mass."""
    y, x = np.indices((_SIDE, _SIDE), np.float32) / _SIDE - 0.5

    def disc(centre: Image, radius: float) -> Image:
        distance = np.hypot((x - centre[0]) * rng.uniform(0.85, 1.2), y - centre[1]) / radius
        return np.asarray(np.clip((1 - distance + 0.07 * smooth_noise(rng, _SIDE, 5)) * radius * _SIDE / 2, 0, 1))

    fat, muscle = rng.uniform(0.1, 1), rng.uniform(0.15, 0.5)
    septa = np.exp(-((smooth_noise(rng, _SIDE, int(rng.integers(5, 12))) * rng.uniform(6, 20)) ** 2))
    muscles = disc(rng.normal(0, 0.02, 2), rng.uniform(0.27, 0.39))
    layers: list[tuple[Image, Image | float]] = [(muscles, muscle + (fat - muscle) * septa * rng.random())]
    if rng.random() < 0.6:
        mass = rng.uniform(0.2, 1) * (1 + 0.2 * smooth_noise(rng, _SIDE, 20))
        layers.append((disc(rng.normal(0, 0.12, 2), rng.uniform(0.06, 0.22)), mass))
    for centre in rng.normal(0, 0.1, (rng.integers(1, 3), 2)):
        radius = rng.uniform(0.04, 0.1)
        layers += [(disc(centre, radius), 0.03), (disc(centre, radius * rng.uniform(0.5, 0.85)), fat)]
    image = np.full_like(x, fat)
    for share, grey in layers:
        image = image + share * (grey - image)
    image = image * disc(np.zeros(2), 0.42) * (1 + 0.08 * smooth_noise(rng, _SIDE, 60))
    fitted = fit(image.astype(np.float32), size)
    return fitted[0] / np.float32(255) if fitted else outlier(rng, scan, size)


def _noise(rng: Generator, _scan: Image) -> Image:
    return _stretched(smooth_noise(rng, _SIDE, _SIDE if rng.random() < 0.5 else int(rng.integers(8, _SIDE))))


def _clouds(rng: Generator, _scan: Image) -> Image:
    slope = rng.uniform(0.3, 1.6)
    return _stretched(np.sum([smooth_noise(rng, _SIDE, 2**k) / 2 ** (k * slope) for k in range(1, 8)], axis=0))


def _shapes(rng: Generator, scan: Image) -> Image:
    """Overlapping objects of every size, which is how photographs are made up."""
    image = np.full((_SIDE, _SIDE), rng.integers(256), np.uint8)
    for reach in -np.sort(-_SIDE / 2 * rng.random(rng.integers(4, 120)) ** 3 - 2):
        centre, grey = rng.uniform(0, _SIDE, 2), int(rng.integers(256))
        corners = (centre + rng.normal(0, reach, (rng.integers(3, 7), 2))).astype(np.int32)
        kind = rng.random()
        if kind < 0.4:
            cv2.ellipse(image, (tuple(centre), tuple(rng.uniform(1, 2 * reach, 2)), rng.uniform(0, 180)), (grey,), -1)
        elif kind < 0.6:
            cv2.rectangle(image, corners[0].tolist(), corners[1].tolist(), (grey,), -1)
        elif kind < 0.8:
            cv2.fillPoly(image, [corners], (grey,), cv2.LINE_AA)
        else:
            cv2.polylines(image, [corners], False, (grey,), int(rng.integers(1, 4)), cv2.LINE_AA)
    shaded = image / np.float32(255) * (1 - rng.uniform(0, 0.9) * _clouds(rng, scan))
    return cv2.GaussianBlur(shaded, (0, 0), rng.uniform(0.3, 1.5))


def _text(rng: Generator, _scan: Image) -> Image:
    image, height = np.zeros((2 * _SIDE, 2 * _SIDE), np.uint8), int(rng.integers(10, 70))
    for y in range(height, int(rng.integers(height + 1, 2 * _SIDE)), height):
        line = "".join(rng.choice(list(string.ascii_letters + string.digits + " " * 12), rng.integers(5, 60)))
        cv2.putText(
            image, line, (int(rng.integers(30)), y), int(rng.integers(5)), height / 36, (255,), 1 + height // 30
        )
    small = cv2.resize(image, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA) / np.float32(255)
    return np.asarray(1 - small if rng.random() < 0.6 else small)


def _stripes(rng: Generator, _scan: Image) -> Image:
    y, x = np.indices((_SIDE, _SIDE), np.float32)
    phase = (x * rng.normal() + y * rng.normal()) * rng.random() ** 3 + rng.uniform(0, 6) * smooth_noise(rng, _SIDE, 4)
    return _stretched(np.tanh(np.sin(phase) * rng.uniform(0.5, 6)))


def _shuffled(rng: Generator, scan: Image) -> Image:
    """The texture of a scan without its anatomy."""
    count = int(rng.choice([4, 6, 8]))
    tiles = cv2.resize(scan, (_SIDE, _SIDE)).reshape(count, _SIDE // count, count, -1).swapaxes(1, 2)
    tiles = rng.permutation(tiles.reshape(-1, *tiles.shape[2:])).reshape(tiles.shape)
    return np.asarray(tiles.swapaxes(1, 2).reshape(_SIDE, _SIDE))


def _silhouette(rng: Generator) -> Image:
    y, x = np.indices((_SIDE, _SIDE), np.float32) / _SIDE - 0.5
    radius = np.hypot(x / rng.uniform(0.25, 0.5), y / rng.uniform(0.25, 0.5))
    return np.asarray(np.clip((1 - radius + rng.uniform(0, 0.25) * smooth_noise(rng, _SIDE, 5)) * 20, 0, 1))


def _stretched(image: Image) -> Image:
    return np.asarray((image - image.min()) / (np.ptp(image) + 1e-9), np.float32)


_KINDS: tuple[Callable[[Generator, Image], Image], ...] = (
    _noise,
    _clouds,
    _shapes,
    _shapes,
    _text,
    _stripes,
    _shuffled,
)
