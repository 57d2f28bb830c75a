"""JPEG. Its size is read first, so that limits apply; by hand, as Pillow takes a third as long as decoding does."""

import re
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from bt_runtime.errors import ScanError
from bt_runtime.scans import limits
from bt_runtime.scans.volume import DAMAGED_IMAGE, Volume, picture_volume

_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)  # a marker that has a length
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SCAN = 0xDA


def read(data: bytes) -> Volume:
    at, has_frame = 2, False
    while (found := _SEGMENT.search(data, at)) and found[1][0] != _SCAN:  # like libjpeg, it passes over junk
        if found[1][0] in _FRAMES:
            rows, columns = (int.from_bytes(data[found.end() + n : found.end() + n + 2], "big") for n in (1, 3))
            limits.check_pixels(rows, columns)
            has_frame = True
        at = found.start(2) + max(2, int.from_bytes(found[2], "big"))
    if not (found and has_frame) or data.rfind(b"\xff\xd9", found.end()) < 0:
        raise ScanError(DAMAGED_IMAGE)
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_GRAYSCALE | cv2.IMREAD_ANYDEPTH)
    if pixels is None or _ends_early(pixels):
        raise ScanError(DAMAGED_IMAGE)
    return picture_volume([pixels])


def _ends_early(pixels: NDArray[Any]) -> bool:
    """libjpeg fills the rows that it has no data for with mid-grey; EXIF rotation may put them at any edge."""
    if 128 not in (pixels.item(0, 0), pixels.item(-1, -1)):
        return False
    edges = (pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1])
    return sum(bool((edge == 128).all()) for edge in edges) == 1
