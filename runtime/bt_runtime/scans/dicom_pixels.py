"""Decode the pixels of a DICOM file whose header was read earlier."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bt_runtime.errors import ScanError, first_line
from bt_runtime.scans import codec, limits, syntaxes
from bt_runtime.scans.dicom_header import Header, PixelElement, inflated
from bt_runtime.scans.dicom_tags import Tags
from bt_runtime.scans.files import File
from bt_runtime.scans.volume import as_grey

_END_OF_FRAGMENTS = b"\xfe\xff\xdd\xe0"
_CHANGED = "the file changed while its series was being read; try again"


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

    @property
    def size_bytes(self) -> int:
        """Of the decoded pixels."""
        return self.rows * self.columns * self.number_of_frames * self.samples_per_pixel * self.bits_allocated // 8


class PixelFormat(NamedTuple):
    """What the tags say of the pixels."""

    layout: Layout
    padding: tuple[bytes, ...]  # the bounds of the padding's values, as they are stored


class Encoding(NamedTuple):
    """All that it takes to decode a file's pixels without parsing its header again."""

    syntax: str
    element: PixelElement
    layout: Layout
    padding: tuple[bytes, ...]
    is_inverted: bool
    file_bytes: int
    instance_uid: bytes

    @property
    def frames(self) -> int:
        """How many the file holds."""
        return self.layout.number_of_frames

    @property
    def is_compressed(self) -> bool:
        """Whether a helper process has to decode it."""
        return self.syntax not in syntaxes.PLAIN


def pixel_format(tags: Tags) -> PixelFormat:
    """As claimed: `encoding_of` checks it."""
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
    )
    padding = tuple(filter(None, (tags.raw("PixelPaddingValue"), tags.raw("PixelPaddingRangeLimit"))))
    return PixelFormat(layout, padding)


def encoding_of(header: Header, claimed: PixelFormat, file_bytes: int) -> Encoding:
    """Raises if the header already shows that the pixels can't be read."""
    element, layout = header.pixels, claimed.layout
    if element is None or element.length == 0:
        raise ScanError("the file has no pixel data; it is truncated or damaged")
    _check_syntax(header.syntax, element)
    held_bytes = file_bytes - element.value_offset
    if element.length and element.length > held_bytes and header.syntax != syntaxes.DEFLATED:
        raise ScanError(f"the file is truncated: it ends {held_bytes:,} bytes into its pixels")
    pixel_bytes = layout.samples_per_pixel * layout.bits_allocated // 8
    limits.check_pixels(layout.rows, layout.columns, layout.number_of_frames, pixel_bytes)
    if layout.photometric_interpretation == "PALETTE COLOR":
        raise ScanError("the pixels are indices into a colour palette; export the series in grey")
    is_inverted = brightness(header.tags, claimed)[0] < 0
    instance_uid = header.tags.raw("SOPInstanceUID")
    encoding = Encoding(header.syntax, element, layout, claimed.padding, is_inverted, file_bytes, instance_uid)
    if encoding.is_compressed:
        limits.check_packing(layout.size_bytes, file_bytes)
    else:
        _check_length(layout, element.length or held_bytes)
    return encoding


def brightness(tags: Tags, claimed: PixelFormat) -> tuple[float, float]:
    """The slope and the intercept that turn stored values into brightness."""
    (slope,) = tags.numbers("RescaleSlope", 1) or (1.0,)
    (intercept,) = tags.numbers("RescaleIntercept", 1) or (0.0,)
    sign = -1 if claimed.layout.photometric_interpretation == "MONOCHROME1" else 1
    return sign * (slope or 1.0), sign * intercept


def decode(file: File, encoding: Encoding) -> NDArray[Any]:
    """All the file's frames in grey, with the frame as the first axis, and their values as stored."""
    stored, layout, element = _stored(file, encoding), encoding.layout, encoding.element
    options = layout._asdict() | {"pixel_keyword": element.keyword, "pixel_vr": element.vr}
    if encoding.is_compressed:
        syntax = syntaxes.DECODED_AS.get(encoding.syntax, encoding.syntax)
        pixels = codec.decode(syntax, bytes(stored), options, layout.size_bytes)
    else:
        _check_length(layout, len(stored))
        pixels = _grey_words(stored, layout) if _is_grey_words(encoding) else _unpacked(stored, encoding, options)
    pixels = _without_padding(pixels.astype(pixels.dtype.newbyteorder("="), copy=False), encoding)
    frames = pixels.reshape(encoding.frames, layout.rows, layout.columns, layout.samples_per_pixel)
    return frames[..., 0] if layout.samples_per_pixel == 1 else np.array([as_grey(frame) for frame in frames])


def _check_syntax(syntax: str, element: PixelElement) -> None:
    if syntax not in syntaxes.DECODED:
        import pydicom  # slow to load

        name = pydicom.uid.UID(syntax).name[:80]
        raise ScanError(f"its transfer syntax, {name}, is not read; export it uncompressed or as JPEG 2000")
    if element.length is None and syntax in syntaxes.PLAIN:
        raise ScanError("the pixels are compressed, but the file doesn't say how; export it again")


def _stored(file: File, encoding: Encoding) -> memoryview:
    """The pixels' bytes in a file, which must still be the instance that its header was read from."""
    stream, size = file.open()
    with stream:
        if size != encoding.file_bytes:
            raise ScanError(_CHANGED)
        data = stream.read(size)
    _, _, start, length, deflated_from = encoding.element
    if encoding.syntax == syntaxes.DEFLATED:
        data = inflated(data[deflated_from:])
    if data.find(encoding.instance_uid, 0, start) < 0:
        raise ScanError(_CHANGED)
    end = start + length if length else data.rfind(_END_OF_FRAGMENTS, start)
    if end < 0:
        raise ScanError("the file is truncated: it ends within its pixels")
    return memoryview(data)[start:end]


def _is_grey_words(encoding: Encoding) -> bool:
    """As nearly all MR images are."""
    layout = encoding.layout
    is_grey = layout.samples_per_pixel == 1 and layout.photometric_interpretation.startswith("MONOCHROME")
    is_words = layout.bits_allocated == 16 and 0 < layout.bits_stored <= 16 and layout.pixel_representation in (0, 1)
    return is_grey and is_words and encoding.syntax != syntaxes.BIG_ENDIAN and encoding.element.keyword == "PixelData"


def _grey_words(stored: memoryview, layout: Layout) -> NDArray[Any]:
    """Without pydicom, which takes longer to load than a series takes to read."""
    pixels = np.frombuffer(stored, "<i2" if layout.pixel_representation else "<u2", layout.size_bytes // 2)
    if not (unused_bits := 16 - layout.bits_stored):  # they may hold an overlay
        return pixels
    if not layout.pixel_representation:
        return np.asarray(pixels & (0xFFFF >> unused_bits))
    return np.asarray(pixels << unused_bits >> unused_bits)  # which extends the sign


def _unpacked(stored: memoryview, encoding: Encoding, options: dict[str, Any]) -> NDArray[Any]:
    import pydicom  # as a whole: threads that start at different modules of it get half-loaded ones
    from pydicom.pixels.decoders.base import get_decoder

    try:
        return get_decoder(pydicom.uid.UID(encoding.syntax)).as_array(bytes(stored), **options)[0]
    except (AttributeError, ValueError) as error:
        raise ScanError(f"the pixels can't be decoded: {first_line(error)}") from error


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
    is_big, is_signed = encoding.syntax == syntaxes.BIG_ENDIAN, pixels.dtype.kind == "i"
    bounds = [int.from_bytes(raw, "big" if is_big else "little", signed=is_signed) for raw in encoding.padding]
    if not bounds or (min(bounds) == 0 and not encoding.is_inverted):  # no signal is the background already
        return pixels
    padding = (pixels >= min(bounds)) & (pixels <= max(bounds))
    real = pixels[~padding]
    if not real.size:
        return pixels
    return np.where(padding, np.quantile(real, 0.99 if encoding.is_inverted else 0.01, method="nearest"), pixels)
