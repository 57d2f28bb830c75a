"""Move lesions between slices, so that a lesion and not its collection's look decides the label.

Every edit has a control that leaves the same seams and keeps the label, so that seams teach nothing.
"""

import cv2
import numpy as np
from numpy.random import Generator

from bt_export.training.augment.effects import Box, Image, smooth_noise, tissue_level
from bt_export.training.augment.marks import box_of
from bt_export.training.augment.mimics import depth_in_head

_LEAST_CHANGE = 0.1
_SCALP_DEPTH = 0.09  # in sides of the image
_SKULL_DEPTH = 0.06
_FACE = 0.35  # this much of a slice at the skull base
_LARGEST = 0.35  # of lesions, in sides of the image
_SMALLEST_IN_PLACE = 0.11  # a smaller one would look like the normal gland or sinus whose place it takes
_BRIGHTEST_HOST = 0.62  # in a brighter brain, a lesion has no room to stand out
_LIKENESS_SIDE = 20
_MOST_ROUGHNESS = 0.1  # of a brain, as a share of its brightness. A neck has muscle, fat and bone side by side
_IN_TISSUE, _AT_BONE = 0.93, 0.65  # how much of a lesion's place was tissue


def paste(
    rng: Generator, host: Image, donor: Image, marks: Image, elsewhere: bool, is_skull_base: bool, smallest: float
) -> tuple[Image, Image] | None:
    """Put the donor's lesion into the host's tissue and give its marks. With `elsewhere`, a healthy patch instead.

    At the skull base, only the back half of an axial slice is brain, and a lesion may lean on the bone, as those of
    the meninges and the nerves do. `smallest` is in sides of the image.
    """
    box = box_of(marks)
    if np.isnan(box[0]):
        return None
    size, centre = box[2:] - box[:2], (box[:2] + box[2:]) / 2
    taken = _tissue_point(rng, donor, size, avoid=box) if elsewhere else centre
    scale = float(np.clip(rng.uniform(0.5, 1.15), smallest / size.max(), _LARGEST / size.max()))
    is_deep = depth_in_head(host) > _SCALP_DEPTH + size.min() * scale / 4
    is_deep[: len(host) // 2] &= not is_skull_base
    put = _tissue_point(rng, host, size * scale, within=is_deep, least=_AT_BONE if is_skull_base else _IN_TISSUE)
    if taken is None or put is None:
        return None
    return _transplanted(rng, host, donor, marks, taken, put, scale, rng.uniform(-30, 30), elsewhere)


def paste_in_place(
    rng: Generator, host: Image, donor: Image, marks: Image, elsewhere: bool, is_skull_base: bool
) -> tuple[Image, Image] | None:
    """Like `paste`, for a donor that is cut as the host is. The lesion keeps its place, such as the sella."""
    box = box_of(marks)
    if np.isnan(box[0]):
        return None
    size, centre = box[2:] - box[:2], (box[:2] + box[2:]) / 2
    place = _tissue_point(rng, donor, size, avoid=box) if elsewhere else centre
    if place is None or tissue_level(host) > _BRIGHTEST_HOST or (is_skull_base and place[1] < _FACE):
        return None
    if depth_in_head(host)[int(place[1] * len(host)), int(place[0] * len(host))] < _SKULL_DEPTH:
        return None
    scale = float(np.clip(rng.uniform(0.65, 1.1), _SMALLEST_IN_PLACE / size.max(), _LARGEST / size.max()))
    return _transplanted(rng, host, donor, marks, place, place, scale, rng.uniform(-10, 10), elsewhere)


def has_brain_at_back(image: Image) -> bool:
    """Of an axial slice."""
    side = len(image)
    back = image[round(0.6 * side) : round(0.76 * side), round(0.3 * side) : round(0.7 * side)]
    roughness = np.median(np.abs(back - cv2.GaussianBlur(back, (0, 0), side / 40)))
    return bool(roughness < _MOST_ROUGHNESS * np.median(back))


def likeness_code(image: Image) -> Image:
    """A unit vector. The product of two is high for slices in the same plane and at about the same level."""
    small = cv2.resize(image, (_LIKENESS_SIDE,) * 2, interpolation=cv2.INTER_AREA).astype(np.float32)
    small = np.minimum(small / tissue_level(small), 1.3)
    code = (small - 0.7 * cv2.GaussianBlur(small, (0, 0), 2)).ravel()
    code -= code.mean()
    return np.asarray(code / max(float(np.linalg.norm(code)), 1e-6))


def _transplanted(
    rng: Generator,
    host: Image,
    donor: Image,
    marks: Image,
    taken: Box,
    put: Box,
    scale: float,
    angle_degrees: float,
    elsewhere: bool,
) -> tuple[Image, Image] | None:
    """The donor's patch around `taken`, in the shape of its lesion, blended in around `put`."""
    box = box_of(marks)
    centre = (box[:2] + box[2:]) / 2

    def moved(layer: Image, source: Box) -> Image:
        matrix = cv2.getRotationMatrix2D(tuple(source * len(donor)), angle_degrees, scale)
        matrix[:, 2] += (put - source) * len(host)
        return cv2.warpAffine(layer, matrix, host.shape)

    gain = np.clip(tissue_level(host) / tissue_level(donor), 0.5, 1.6) * rng.uniform(0.9, 1.15)
    surely, possibly = (moved(layer, centre) for layer in cv2.split(marks))
    weight = np.minimum(cv2.GaussianBlur(possibly, (0, 0), rng.uniform(0.8, 2.5)) * rng.uniform(1, 2), 1)
    change = weight * (np.minimum(moved(donor, taken) * float(gain), 1) - host)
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
    rng: Generator,
    image: Image,
    size: Box,
    avoid: Box | None = None,
    within: Image | None = None,
    least: float = _IN_TISSUE,
) -> Box | None:
    """A centre whose surroundings of `size` are tissue, toward the top and middle, where the brain is."""
    side, level = len(image), tissue_level(image)
    for _ in range(12):
        centre = rng.uniform((0.22, 0.2), (0.78, 0.74))
        if within is not None and not within[int(centre[1] * side), int(centre[0] * side)]:
            continue
        (x0, y0), (x1, y1) = (np.clip((centre + sign * size / 2) * side, 0, side).astype(int) for sign in (-1, 1))
        region = image[y0 : y1 + 1, x0 : x1 + 1]
        if (region > 0.4 * level).mean() > least and (avoid is None or _clear_of(centre, size * 0.8, avoid)):
            return centre
    return None


def _clear_of(centre: Box, half: Box, box: Box) -> bool:
    return bool(((centre + half < box[:2]) | (centre - half > box[2:])).any())


def _is_symmetric(image: Image) -> bool:
    """True for most axial and coronal slices, false for sagittal ones."""
    small = cv2.resize(image, (25, 25), interpolation=cv2.INTER_AREA)
    return bool(cv2.matchTemplate(small, small[:, ::-1], cv2.TM_CCOEFF_NORMED).item() > 0.72)
