"""Move lesions between slices, so that a lesion and not its collection's look decides the label.

Every edit has a control that leaves the same seams and keeps the label, so that seams teach nothing.
"""

import cv2
import numpy as np
from numpy.random import Generator

from bt_export.training.augment.effects import Box, Image, smooth_noise
from bt_export.training.augment.marks import box_of
from bt_export.training.augment.mimics import depth_in_head

_LEAST_CHANGE = 0.1
_SCALP_DEPTH = 0.09  # in sides of the image


def paste(
    rng: Generator, host: Image, donor: Image, marks: Image, elsewhere: bool, is_skull_base: bool = False
) -> tuple[Image, Image] | None:
    """Put the donor's lesion into the host's tissue and give its marks. With `elsewhere`, a healthy patch instead.

    At the skull base, only the back half of an axial slice is brain.
    """
    box = box_of(marks)
    if np.isnan(box[0]):
        return None
    size, centre = box[2:] - box[:2], (box[:2] + box[2:]) / 2
    taken = _tissue_point(rng, donor, size, avoid=box) if elsewhere else centre
    scale = float(np.clip(rng.uniform(0.5, 1.15), 0.07 / size.max(), 0.35 / size.max()))
    is_deep = depth_in_head(host) > _SCALP_DEPTH + size.min() * scale / 4
    is_deep[: len(host) // 2] &= not is_skull_base
    put = _tissue_point(rng, host, size * scale, within=is_deep)
    if taken is None or put is None:
        return None
    angle_degrees = rng.uniform(-30, 30)

    def moved(layer: Image, source: Box) -> Image:
        matrix = cv2.getRotationMatrix2D(tuple(source * len(donor)), angle_degrees, scale)
        matrix[:, 2] += (put - source) * len(host)
        return cv2.warpAffine(layer, matrix, host.shape)

    gain = np.clip(_tissue_level(host) / _tissue_level(donor), 0.5, 1.6) * rng.uniform(0.9, 1.15)
    surely, possibly = (moved(layer, centre) for layer in cv2.split(marks))
    weight = np.minimum(cv2.GaussianBlur(possibly, (0, 0), rng.uniform(0.8, 2.5)) * rng.uniform(1, 2), 1)
    change = weight * (moved(donor, taken) * float(gain) - host)
    # Calling what can't be seen a lesion would teach false alarms.
    if not elsewhere and abs((change * surely).sum()) <= _LEAST_CHANGE * surely.sum():
        return None
    return host + change, cv2.merge([surely, possibly])


def paint_out(rng: Generator, image: Image, box: Box, elsewhere: bool) -> Image | None:
    """Cover the lesion with the other hemisphere or nearby tissue. With `elsewhere`, cover a healthy place instead."""
    size = box[2:] - box[:2]
    centre = _tissue_point(rng, image, size, avoid=box) if elsewhere else (box[:2] + box[2:]) / 2
    if centre is None:
        return None
    half = size / 2 * 1.45 + 0.025  # reaches the box's corners, and some of the swelling around it
    mirrored = np.array([1 - centre[0], centre[1]])
    if _is_symmetric(image) and _clear_of(mirrored, half, box):
        return _blend(rng, image, image[:, ::-1], centre, half)
    taken = _tissue_point(rng, image, size, avoid=box)
    # Brain tissue in place of the sella would look just like a pituitary tumour that doesn't enhance.
    if taken is None or size.max() > 0.2 or abs(centre[0] - 0.5) < 0.17:
        return None
    shift = np.column_stack([np.eye(2), (centre - taken) * len(image)])
    return _blend(rng, image, cv2.warpAffine(image, shift, image.shape), centre, half)


def _blend(rng: Generator, base: Image, patch: Image, centre: Box, half: Box) -> Image:
    """Through a ragged, feathered ellipse."""
    axis = (np.arange(len(base), dtype=np.float32) + 0.5) / len(base)
    x, y = (((axis - float(centre[i])) / float(half[i])) ** 2 for i in range(2))
    radius = np.sqrt(x + y[:, None]) + 0.05 * smooth_noise(rng, len(base), 16)
    weight = np.clip((1.1 - radius) / rng.uniform(0.12, 0.3), 0, 1)
    return np.asarray(base + weight * (patch - base))


def _tissue_point(
    rng: Generator, image: Image, size: Box, avoid: Box | None = None, within: Image | None = None
) -> Box | None:
    """A centre whose surroundings of `size` are tissue, toward the top and middle, where the brain is."""
    side, level = len(image), _tissue_level(image)
    for _ in range(12):
        centre = rng.uniform((0.22, 0.2), (0.78, 0.74))
        if within is not None and not within[int(centre[1] * side), int(centre[0] * side)]:
            continue
        (x0, y0), (x1, y1) = (np.clip((centre + sign * size / 2) * side, 0, side).astype(int) for sign in (-1, 1))
        region = image[y0 : y1 + 1, x0 : x1 + 1]
        if (region > 0.4 * level).mean() > 0.93 and (avoid is None or _clear_of(centre, size * 0.8, avoid)):
            return centre
    return None


def _clear_of(centre: Box, half: Box, box: Box) -> bool:
    return bool(((centre + half < box[:2]) | (centre - half > box[2:])).any())


def _tissue_level(image: Image) -> float:
    quarter = len(image) // 4
    return max(float(np.median(image[quarter:-quarter:4, quarter:-quarter:4])), 0.1)


def _is_symmetric(image: Image) -> bool:
    """True for most axial and coronal slices, false for sagittal ones."""
    small = cv2.resize(image, (25, 25), interpolation=cv2.INTER_AREA)
    return bool(cv2.matchTemplate(small, small[:, ::-1], cv2.TM_CCOEFF_NORMED).item() > 0.72)
