"""DICOM files, single-frame and enhanced: pixels as stored, and where each frame lies."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom.pixels.decoders.base import get_decoder
from pydicom.uid import UID, ExplicitVRBigEndian, MediaStorageDirectoryStorage, UncompressedTransferSyntaxes

from bt_runtime.errors import ScanError, first_line
from bt_runtime.scans import codec, limits
from bt_runtime.scans.dicom_kinds import sop_class, traits, why_not_a_slice, why_not_head_mr
from bt_runtime.scans.dicom_tags import Tags, parse
from bt_runtime.scans.geometry import View, dot, orient
from bt_runtime.scans.slices import Place, Refusal, Slice, grey_slice, inverted

_NO_ORIENTATION = "the tags give no orientation; the pixels were taken as upright"


def read(source: str, data: bytes) -> Iterator[Slice]:
    tags, syntax = parse(data)
    if sop_class(tags) == MediaStorageDirectoryStorage:
        yield Slice(source, Refusal("stray", "an index of DICOM files, which is followed only under the name DICOMDIR"))
        return
    for shared in tags.values("SharedFunctionalGroupsSequence"):
        tags = tags.with_groups(shared)
    # Without a series UID, the file may have been cut off within the very tag that seems to reject it.
    if tags.text("SeriesInstanceUID") and (reason := why_not_head_mr(tags)):
        yield Slice(source, Refusal("rejected", reason), place=_locate(source, tags)[1])
        return
    try:
        frames = _decode(tags, syntax)
        per_frame = tags.values("PerFrameFunctionalGroupsSequence")
        if per_frame and len(per_frame) != len(frames):
            raise ScanError(f"the file holds {len(frames)} frames but describes {len(per_frame)}; it is damaged")
    except ScanError as error:
        if not tags.integer("Rows"):  # cut off early: its series UID can't be trusted
            raise
        yield Slice(source, Refusal("error", str(error)), place=_locate(source, tags)[1])
        return
    for index, pixels in enumerate(frames):
        own = tags.with_groups(per_frame[index]) if per_frame else tags
        view, place = _locate(source, own, positioned=bool(per_frame) or len(frames) == 1)
        frame = index if len(frames) > 1 else None
        if reason := why_not_a_slice(own) or (None if place.series_uid else why_not_head_mr(own)):
            yield Slice(source, Refusal("rejected", reason), view, place, frame)
        else:
            notes = () if place.plane else (_NO_ORIENTATION,)
            found = grey_slice(source, _as_brightness(pixels, own), view, place, frame, notes)
            yield found._replace(holds_interpreter=syntax in UncompressedTransferSyntaxes)


def _locate(source: str, tags: Tags, positioned: bool = True) -> tuple[View, Place]:
    cosines = tags.numbers("ImageOrientationPatient", 6)
    spacing = tags.numbers("PixelSpacing", 2) or tags.numbers("PixelAspectRatio", 2) or (1.0, 1.0)
    view, plane = orient(cosines[:3] if cosines else None, cosines[3:] if cosines else None, spacing)
    origin = tags.numbers("ImagePositionPatient", 3)
    series_uid = tags.text("SeriesInstanceUID") or None
    return view, Place(
        stack=series_uid or source,
        traits=traits(tags),
        plane=plane,
        position_mm=dot(origin, plane.normal) if positioned and origin and plane else None,
        number=tags.integer("InstanceNumber"),
        study_uid=tags.text("StudyInstanceUID") or None,
        series_uid=series_uid,
        instance_uid=tags.text("SOPInstanceUID") or None,
    )


def _decode(tags: Tags, syntax: str) -> NDArray[Any]:
    """All frames, with the frame as the first axis."""
    keyword = next((k for k in ("PixelData", "FloatPixelData", "DoubleFloatPixelData") if tags.raw(k)), None)
    if keyword is None:
        raise ScanError("the file has no pixel data; it is truncated or damaged")
    if tags.is_cut_short(keyword):
        raise ScanError(f"the file is truncated: it ends {len(tags.raw(keyword)):,} bytes into its pixels")
    rows, columns, count = tags.integer("Rows"), tags.integer("Columns"), tags.integer("NumberOfFrames") or 1
    samples, bits = tags.integer("SamplesPerPixel", 1), tags.integer("BitsAllocated")
    limits.check_pixels(rows, columns, count, samples * bits // 8)
    options: dict[str, Any] = {
        "rows": rows,
        "columns": columns,
        "number_of_frames": count,
        "samples_per_pixel": samples,
        "bits_allocated": bits,
        "bits_stored": tags.integer("BitsStored", bits),
        "pixel_representation": tags.integer("PixelRepresentation"),
        "planar_configuration": tags.integer("PlanarConfiguration"),
        "photometric_interpretation": tags.text("PhotometricInterpretation") or "MONOCHROME2",
        "pixel_keyword": keyword,
        "pixel_vr": tags.vr(keyword),  # big-endian words hold bytes in swapped pairs
    }
    if options["photometric_interpretation"] == "PALETTE COLOR":
        raise ScanError("the pixels are indices into a colour palette; export the series in grey")
    data, size = tags.raw(keyword), rows * columns * count * samples * bits // 8
    if syntax in UncompressedTransferSyntaxes:
        is_short = len(data) < size and options["photometric_interpretation"] != "YBR_FULL_422"
        if is_short or len(data) > size + 2 * columns * samples * bits // 8:  # some writers pad a little
            raise ScanError(f"the file holds {len(data):,} bytes of pixels but describes {size:,}; it is damaged")
        try:
            pixels = get_decoder(UID(syntax)).as_array(data, **options)[0]
        except (AttributeError, ValueError) as error:
            raise ScanError(f"the pixels can't be decoded: {first_line(error)}") from error
    else:
        limits.check_packing(size, len(data))
        pixels = codec.decode(syntax, data, options, size)
    pixels = _without_padding(pixels.astype(pixels.dtype.newbyteorder("="), copy=False), tags, syntax)
    return pixels.reshape((count, rows, columns, samples) if samples > 1 else (count, rows, columns))


def _without_padding(pixels: NDArray[Any], tags: Tags, syntax: str) -> NDArray[Any]:
    """Give padding the level of the real background, so that it doesn't move the window."""
    # From the bytes, because the tags' own signedness is ambiguous: it is that of the pixels.
    bounds = [
        int.from_bytes(raw, "big" if syntax == ExplicitVRBigEndian else "little", signed=pixels.dtype.kind == "i")
        for raw in (tags.raw("PixelPaddingValue"), tags.raw("PixelPaddingRangeLimit"))
        if raw
    ]
    if not bounds:
        return pixels
    padding = (pixels >= min(bounds)) & (pixels <= max(bounds))
    real = pixels[~padding]
    if not real.size:
        return pixels
    is_inverted = _is_inverted(tags)
    if not is_inverted and min(bounds) == 0:  # no signal: it is the background already
        return pixels
    return np.where(padding, np.quantile(real, 0.99 if is_inverted else 0.01, method="nearest"), pixels)


def _is_inverted(tags: Tags) -> bool:
    slope = tags.numbers("RescaleSlope", 1) or (1.0,)
    return (tags.text("PhotometricInterpretation") == "MONOCHROME1") != (slope[0] < 0)


def _as_brightness(pixels: NDArray[Any], tags: Tags) -> NDArray[Any]:
    """Each slice is windowed by its own ranks later, so of rescaling and windows only the direction matters."""
    return inverted(pixels) if _is_inverted(tags) else pixels
