"""Decode the pixels of a DICOM file whose header was read earlier."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom.pixels.decoders.base import get_decoder
from pydicom.uid import UID, DeflatedExplicitVRLittleEndian, ExplicitVRBigEndian, UncompressedTransferSyntaxes

from bt_runtime.errors import ScanError, first_line
from bt_runtime.scans import codec, limits
from bt_runtime.scans.dicom_tags import Header, PixelElement, Tags, pixel_bytes
from bt_runtime.scans.files import File
from bt_runtime.scans.volume import as_grey


class Layout(NamedTuple):
    """The options of pydicom's decoders, under their names."""

    rows: int
    columns: int
    number_of_frames: int
    samples_per_pixel: int
    bits_allocated: int
    bits_stored: int
    pixel_representation: int
    planar_configuration: int
    photometric_interpretation: str
    pixel_keyword: str
    pixel_vr: str | None  # big-endian words hold bytes in swapped pairs

    @property
    def size_bytes(self) -> int:
        return self.rows * self.columns * self.number_of_frames * self.samples_per_pixel * self.bits_allocated // 8


class Encoding(NamedTuple):
    """All that it takes to decode a file's pixels without parsing its header again."""

    syntax: str
    element: PixelElement
    layout: Layout
    padding: tuple[bytes, ...]  # the bounds of the padding's values, as they are stored
    is_inverted: bool
    file_bytes: int
    instance_uid: bytes

    @property
    def frames(self) -> int:
        return self.layout.number_of_frames

    @property
    def is_compressed(self) -> bool:
        return self.syntax not in UncompressedTransferSyntaxes


def encoding_of(header: Header, file_bytes: int) -> Encoding:
    """Raises if the header already shows that the pixels can't be read."""
    tags, element = header.tags, header.pixels
    if element is None or element.length == 0:
        raise ScanError("the file has no pixel data; it is truncated or damaged")
    held_bytes = file_bytes - element.value_offset
    if element.length and element.length > held_bytes and header.syntax != DeflatedExplicitVRLittleEndian:
        raise ScanError(f"the file is truncated: it ends {held_bytes:,} bytes into its pixels")
    bits = tags.integer("BitsAllocated")
    layout = Layout(
        rows=tags.integer("Rows"),
        columns=tags.integer("Columns"),
        number_of_frames=tags.integer("NumberOfFrames") or 1,
        samples_per_pixel=tags.integer("SamplesPerPixel", 1),
        bits_allocated=bits,
        bits_stored=tags.integer("BitsStored", bits),
        pixel_representation=tags.integer("PixelRepresentation"),
        planar_configuration=tags.integer("PlanarConfiguration"),
        photometric_interpretation=tags.text("PhotometricInterpretation") or "MONOCHROME2",
        pixel_keyword=element.keyword,
        pixel_vr=element.vr,
    )
    limits.check_pixels(layout.rows, layout.columns, layout.number_of_frames, layout.samples_per_pixel * bits // 8)
    if layout.photometric_interpretation == "PALETTE COLOR":
        raise ScanError("the pixels are indices into a colour palette; export the series in grey")
    padding = tuple(filter(None, (tags.raw("PixelPaddingValue"), tags.raw("PixelPaddingRangeLimit"))))
    is_inverted = brightness(tags)[0] < 0
    encoding = Encoding(header.syntax, element, layout, padding, is_inverted, file_bytes, tags.raw("SOPInstanceUID"))
    if encoding.is_compressed:
        limits.check_packing(layout.size_bytes, file_bytes)
    else:
        _check_length(layout, element.length or held_bytes)
    return encoding


def brightness(tags: Tags) -> tuple[float, float]:
    """The slope and the intercept that turn stored values into brightness."""
    (slope,) = tags.numbers("RescaleSlope", 1) or (1.0,)
    (intercept,) = tags.numbers("RescaleIntercept", 1) or (0.0,)
    sign = -1 if tags.text("PhotometricInterpretation") == "MONOCHROME1" else 1
    return sign * (slope or 1.0), sign * intercept


def decode(file: File, encoding: Encoding) -> NDArray[Any]:
    """All the file's frames in grey, with the frame as the first axis, and their values as stored."""
    stream, size = file.open()
    with stream:
        if size != encoding.file_bytes:
            raise ScanError("the file changed while its series was being read; try again")
        data = pixel_bytes(stream.read(size), encoding.syntax, encoding.element, encoding.instance_uid)
    layout = encoding.layout
    if encoding.is_compressed:
        pixels = codec.decode(encoding.syntax, data, layout._asdict(), layout.size_bytes)
    else:
        _check_length(layout, len(data))
        try:
            pixels = get_decoder(UID(encoding.syntax)).as_array(data, **layout._asdict())[0]
        except (AttributeError, ValueError) as error:
            raise ScanError(f"the pixels can't be decoded: {first_line(error)}") from error
    pixels = _without_padding(pixels.astype(pixels.dtype.newbyteorder("="), copy=False), encoding)
    frames = pixels.reshape(encoding.frames, layout.rows, layout.columns, layout.samples_per_pixel)
    return frames[..., 0] if layout.samples_per_pixel == 1 else np.array([as_grey(frame) for frame in frames])


def _check_length(layout: Layout, held_bytes: int) -> None:
    is_short = held_bytes < layout.size_bytes and layout.photometric_interpretation != "YBR_FULL_422"
    row_bytes = layout.columns * layout.samples_per_pixel * layout.bits_allocated // 8
    if is_short or held_bytes > layout.size_bytes + 2 * row_bytes:  # some writers pad a little
        raise ScanError(
            f"the file holds {held_bytes:,} bytes of pixels but describes {layout.size_bytes:,}; it is damaged"
        )


def _without_padding(pixels: NDArray[Any], encoding: Encoding) -> NDArray[Any]:
    """Give padding the level of the real background, so that it doesn't move the window."""
    # From the bytes, because the tags' own signedness is ambiguous: it is that of the pixels.
    is_big, is_signed = encoding.syntax == ExplicitVRBigEndian, pixels.dtype.kind == "i"
    bounds = [int.from_bytes(raw, "big" if is_big else "little", signed=is_signed) for raw in encoding.padding]
    if not bounds or (min(bounds) == 0 and not encoding.is_inverted):  # no signal is the background already
        return pixels
    padding = (pixels >= min(bounds)) & (pixels <= max(bounds))
    real = pixels[~padding]
    if not real.size:
        return pixels
    return np.where(padding, np.quantile(real, 0.99 if encoding.is_inverted else 0.01, method="nearest"), pixels)
