"""PNG, TIFF and BMP. Pillow reads the header, so that limits apply first; OpenCV decodes, as it is faster."""

import io

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin

from bt_runtime.errors import ScanError
from bt_runtime.scans import limits
from bt_runtime.scans.volume import DAMAGED_IMAGE, Volume, inverted, picture_volume

_GREY = cv2.IMREAD_GRAYSCALE | cv2.IMREAD_ANYDEPTH  # applies EXIF rotation


def read(data: bytes) -> Volume:
    """The whole file."""
    buffer = np.frombuffer(data, np.uint8)
    if data.startswith((b"II", b"MM")):
        return _read_tiff(data, buffer)
    try:
        header = Image.open(io.BytesIO(data))
    except Image.DecompressionBombError as error:
        raise ScanError(f"the header claims more than the limit of {limits.MAX_SLICE_PIXELS:,} pixels") from error
    except OSError as error:
        raise ScanError(DAMAGED_IMAGE) from error
    limits.check_pixels(header.height, header.width)
    pixels = cv2.imdecode(buffer, _GREY)
    if pixels is None:
        raise ScanError(DAMAGED_IMAGE)
    return picture_volume([pixels])


def _read_tiff(data: bytes, buffer: NDArray[np.uint8]) -> Volume:
    pages = _tiff_pages(data)
    # OpenCV turns only integer colour into grey itself.
    flags = cv2.IMREAD_UNCHANGED if pages[0].get(TiffImagePlugin.SAMPLEFORMAT, (1,))[0] == 3 else _GREY
    decoded, images = cv2.imdecodemulti(buffer, flags)
    if not decoded or len(images) != len(pages):
        raise ScanError(DAMAGED_IMAGE)
    kept = [index for index, page in enumerate(pages) if not page.get(254, 0) & 1] or [0]  # not the thumbnails
    slices = []
    for index in kept:
        pixels = images[index]
        if pages[index].get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0 and pixels.dtype != np.uint8:
            pixels = inverted(pixels)  # white is zero, which OpenCV honours at 8 bits only
        slices.append(pixels)
    return picture_volume(slices)


def _tiff_pages(data: bytes) -> list[TiffImagePlugin.ImageFileDirectory_v2]:
    """Read the directories alone: `Image.open` refuses sample formats that OpenCV decodes."""
    stream, header = io.BytesIO(data), data[: 16 if b"+" in data[2:4] else 8]
    pages: list[TiffImagePlugin.ImageFileDirectory_v2] = []
    offsets = set()
    offset = TiffImagePlugin.ImageFileDirectory_v2(header).next
    total_bytes = 0
    while offset:
        page = TiffImagePlugin.ImageFileDirectory_v2(header)
        stream.seek(offset)
        page.load(stream)
        if offset in offsets or TiffImagePlugin.IMAGELENGTH not in page or TiffImagePlugin.IMAGEWIDTH not in page:
            raise ScanError(DAMAGED_IMAGE)
        offsets.add(offset)
        pages.append(page)
        rows, columns = page[TiffImagePlugin.IMAGELENGTH], page[TiffImagePlugin.IMAGEWIDTH]
        limits.check_pixels(rows, columns, len(pages))
        total_bytes += rows * columns * sum(page.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) // 8
        limits.check_bytes("the pixel data", total_bytes)
        limits.check_packing(total_bytes, len(data))
        offset = page.next
    if not pages:
        raise ScanError(DAMAGED_IMAGE)
    return pages
