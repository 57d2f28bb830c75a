"""JPEG. Pillow reads the header, so that limits apply first; OpenCV decodes, as it is faster."""

import io
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL.JpegImagePlugin import JpegImageFile

from bt_runtime.errors import ScanError
from bt_runtime.scans import limits
from bt_runtime.scans.volume import DAMAGED_IMAGE, Volume, picture_volume

_END_MARKER = b"\xff\xd9"


def read(data: bytes) -> Volume:
    """The whole file."""
    stream = io.BytesIO(data)
    try:
        header = JpegImageFile(stream)
    except (OSError, SyntaxError, ValueError) as error:
        if "12-bit" in str(error):
            raise ScanError("found a 12-bit JPEG, which is read only inside DICOM; convert it to PNG") from error
        raise ScanError(DAMAGED_IMAGE) from error
    limits.check_pixels(header.height, header.width)
    if data.rfind(_END_MARKER, stream.tell()) < 0:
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
