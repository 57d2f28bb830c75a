"""Find near and mirrored copies among fitted slices, by the correlation of their fine detail."""

import base64
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

SAME_GROUP, COPY = 0.8, 0.9  # correlations: the first takes in a patient's neighbouring slices too
_SIDE, _REACH = 36, 1.4  # in deviations of the head's area, whose edge is at 2
_BLOCK = 2048
_BITS, _NEAR_BITS = 256, 38  # a correlation of 0.95 changes 26 bits on average, and one of 0.7 changes 65
_NEAR_BITS_IN_A_SERIES = 30  # the slabs of two people's heads come as near as 38

Images = NDArray[np.uint8] | list[NDArray[np.uint8]]


class Pairs(NamedTuple):
    first: NDArray[np.int64]
    second: NDArray[np.int64]  # always the later one
    likeness: NDArray[Any]
    mirrored: NDArray[np.bool_]


def similar_pairs(images: Images, leading: int | None = None) -> Iterator[Pairs]:
    """Those above `SAME_GROUP`, a block at a time, so that memory doesn't grow with the square of the count.

    With `leading`, blocks that hold none of that many first images are skipped.
    """
    # Mirroring keeps an image's even part and negates its odd part, so two half products give both correlations.
    detail = _detail(images)
    left, right = np.split(detail, 2, axis=2)
    even, odd = (join(left, right[..., ::-1]).reshape(len(images), -1) / 2**0.5 for join in (np.add, np.subtract))
    del detail, left, right
    for top in range(0, leading or len(images), _BLOCK):
        for side in range(top, len(images), _BLOCK):
            likeness, signed = (part[top : top + _BLOCK] @ part[side : side + _BLOCK].T for part in (even, odd))
            likeness += np.abs(signed)
            rows, columns = np.nonzero(likeness > SAME_GROUP)
            later = columns + side > rows + top
            rows, columns = rows[later], columns[later]
            yield Pairs(rows + top, columns + side, likeness[rows, columns], signed[rows, columns] < 0)


def joined(clusters: NDArray[Any], first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.int32]:
    """Cluster numbers, each below their count, after joining the clusters of these pairs of rows."""
    links = coo_array((np.ones(len(first), bool), (clusters[first], clusters[second])), shape=(len(clusters),) * 2)
    return np.asarray(connected_components(links, directed=False)[1][clusters])


def near_copies(images: NDArray[np.uint8]) -> NDArray[np.int32]:
    """A cluster number for each image."""
    clusters = np.arange(len(images), dtype=np.int32)
    for pairs in similar_pairs(images):
        clusters = joined(clusters, pairs.first, pairs.second)
    return clusters


def have_copy(images: NDArray[np.uint8], asked: NDArray[np.bool_], among: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """For each of the `asked` images, whether it has a copy `among` those others."""
    ordered = [images[row] for rows in (among, asked) for row in np.flatnonzero(rows)]
    found, count = np.zeros(len(ordered), bool), int(among.sum())
    for pairs in similar_pairs(ordered, count) if count else ():
        found[pairs.second[(pairs.first < count) & (pairs.likeness >= COPY)]] = True
    return found[count:]


def fingerprints(images: NDArray[np.uint8]) -> str:
    """32 bytes for each image: enough to know a copy by, and far too few to draw it from."""
    return base64.b64encode(np.unique(np.packbits(_bits(images), axis=1), axis=0).tobytes()).decode()


def have_fingerprint(images: NDArray[np.uint8], stored: str, is_series: bool = False) -> NDArray[np.bool_]:
    """Which images, plain or mirrored, are among those that `stored` was made from."""
    near_bits = _NEAR_BITS_IN_A_SERIES if is_series else _NEAR_BITS
    known = np.unpackbits(np.frombuffer(base64.b64decode(stored), np.uint8)).reshape(-1, _BITS) * np.float32(2) - 1
    found = np.zeros(len(images), bool)
    for view in (images, images[..., ::-1]):
        for top in range(0, len(images), 256):
            agreement = (_bits(view[top : top + 256]) * np.float32(2) - 1) @ known.T
            found[top : top + 256] |= agreement.max(axis=1) >= _BITS - 2 * near_bits
    return found


def _bits(images: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return np.asarray(_detail(images).reshape(len(images), -1) @ _planes() > 0)


@cache
def _planes() -> NDArray[np.float32]:
    """Part of the model format. RandomState's stream is the one that numpy promises never to change."""
    return np.random.RandomState(0).standard_normal((_SIDE**2, _BITS)).astype(np.float32)


def _detail(images: Images) -> NDArray[np.float32]:
    detail = np.empty((len(images), _SIDE, _SIDE), np.float32)
    for row, image in zip(detail, images, strict=True):
        head = _centred(cv2.resize(image, (2 * _SIDE,) * 2, interpolation=cv2.INTER_AREA).astype(np.float32))
        row[:] = head - cv2.GaussianBlur(head, (0, 0), 1.5)
        row /= np.linalg.norm(row) + 1e-6
    return detail


def _centred(image: NDArray[Any]) -> NDArray[Any]:
    """The inside of the head, placed by its moments: the fit's crop can move a pixel when a copy is resized."""
    moments = cv2.moments(np.clip(image / 32 - 0.5, 1e-6, 1))
    x, y = (moments[key] / moments["m00"] for key in ("m10", "m01"))
    dx, dy = (_REACH * (moments[key] / moments["m00"]) ** 0.5 / _SIDE for key in ("mu20", "mu02"))
    to_source = np.array([[dx, 0, x - dx * (_SIDE - 0.5)], [0, dy, y - dy * (_SIDE - 0.5)]])
    large = cv2.warpAffine(image, to_source, image.shape, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    return cv2.resize(large, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
