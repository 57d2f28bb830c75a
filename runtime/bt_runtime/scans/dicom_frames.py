"""Describe the slices of a DICOM file, single-frame or enhanced, from its header alone."""

import hashlib
import os
from functools import lru_cache
from typing import IO, NamedTuple

from bt_runtime.errors import ScanError
from bt_runtime.scans.dicom_anatomy import why_not_head
from bt_runtime.scans.dicom_header import read_header
from bt_runtime.scans.dicom_kinds import protocol, sop_class, traits, why_not_anatomical, why_not_mr
from bt_runtime.scans.dicom_pixels import Encoding, PixelFormat, brightness, encoding_of, pixel_format
from bt_runtime.scans.dicom_tags import Item, Tags
from bt_runtime.scans.files import File
from bt_runtime.scans.frames import Frame, Grid, Identity
from bt_runtime.scans.geometry import dot, orient
from bt_runtime.scans.refusal import Refusal, unreadable

_SALT = os.urandom(16)
_PATIENT = ("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate")
_DIRECTORY_CLASS = "1.2.840.10008.1.3.10"
_OF_ONE_SLICE = (
    *("SOPInstanceUID", "InstanceNumber", "AcquisitionNumber", "ImagePositionPatient"),
    *("RescaleSlope", "RescaleIntercept"),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence", "DirectoryRecordSequence"),
)


class _Shared(NamedTuple):
    """What the slices of a series mostly have in common. It is worked out once, and they share its records."""

    sop_class: str
    series_number: int
    identity: Identity
    protocol: tuple[str, ...]
    traits: tuple[tuple[str, str], ...]
    grid: Grid
    not_head_mr: Refusal | None
    not_anatomical: Refusal | None
    pixel_format: PixelFormat


def describe(file: File, stream: IO[bytes], size: int) -> list[Frame]:
    """Nothing for an index of other files. Raises if not even the file's series can be told."""
    header = read_header(stream)
    tags = header.tags
    for groups in tags.items("SharedFunctionalGroupsSequence"):
        tags = tags.with_groups(groups)
    shared = _shared(tags.without(_OF_ONE_SLICE))
    if shared.sop_class == _DIRECTORY_CLASS:
        return []
    # With neither, the file may have been cut off within the very tag that seems to reject it.
    if shared.not_head_mr and (header.pixels or shared.identity.series_uid):
        return [_frame(file, tags, shared, shared.not_head_mr)]
    per_frame = tags.items("PerFrameFunctionalGroupsSequence")
    try:
        encoding = encoding_of(header, shared.pixel_format, size)
        if per_frame and len(per_frame) != encoding.frames:
            raise ScanError(f"the file holds {encoding.frames} frames but describes {len(per_frame)}; it is damaged")
    except ScanError as error:
        if not shared.grid.shape[0]:  # cut off early: its series UID can't be trusted
            raise
        is_rejected = shared.not_anatomical and header.pixels  # such as a map in colour, which is not read anyway
        return [_frame(file, tags, shared, shared.not_anatomical if is_rejected else unreadable(str(error)))]

    if not per_frame:
        frame = _frame(file, tags, shared, shared.not_anatomical, encoding)
        if encoding.frames == 1:
            return [frame]
        return [frame._replace(in_file=index, origin_mm=None, position_mm=None) for index in range(encoding.frames)]
    frames = []
    for index, groups in enumerate(per_frame):
        own = tags.with_groups(groups)
        shared = _shared(own.without(_OF_ONE_SLICE))
        refusal = shared.not_head_mr or shared.not_anatomical
        frames.append(_frame(file, own, shared, refusal, encoding, index if encoding.frames > 1 else None))
    return frames


def patient_tags(tags: Tags) -> bytes:
    """As they are stored, to be hashed. They are never decoded."""
    return b"\\".join(tags.raw(keyword).strip(b"\0 ^=") for keyword in _PATIENT)


def identity_of(tags: Tags) -> Identity:
    """Whose file it is."""
    return Identity(
        hashlib.blake2b(patient_tags(tags), digest_size=16, key=_SALT).digest(),
        tags.text("StudyInstanceUID") or None,
        tags.text("SeriesInstanceUID") or None,
    )


@lru_cache(maxsize=64)
def _shared(elements: Item) -> _Shared:
    tags = Tags(dict(elements))
    return _Shared(
        sop_class=sop_class(tags),
        series_number=tags.integer("SeriesNumber"),
        identity=identity_of(tags),
        protocol=protocol(tags),
        traits=traits(tags),
        grid=_grid(tags),
        not_head_mr=why_not_mr(tags) or why_not_head(tags),
        not_anatomical=why_not_anatomical(tags),
        pixel_format=pixel_format(tags),
    )


def _frame(
    file: File,
    tags: Tags,
    shared: _Shared,
    refusal: Refusal | None,
    encoding: Encoding | None = None,
    index: int | None = None,
) -> Frame:
    plane, origin_mm = shared.grid.plane, tags.numbers("ImagePositionPatient", 3)
    return Frame(
        file=file,
        in_file=index,
        identity=shared.identity,
        sop_class=shared.sop_class,
        series_number=shared.series_number,
        instance_uid=tags.text("SOPInstanceUID") or None,
        number=tags.integer("InstanceNumber"),
        acquisition=tags.integer("AcquisitionNumber"),
        protocol=shared.protocol,
        traits=shared.traits,
        grid=shared.grid,
        origin_mm=origin_mm,
        position_mm=dot(origin_mm, plane.normal) if origin_mm and plane else None,
        refusal=refusal,
        encoding=None if refusal else encoding,
        brightness=brightness(tags, shared.pixel_format),
    )


def _grid(tags: Tags) -> Grid:
    cosines, spacing_mm = tags.numbers("ImageOrientationPatient", 6), tags.numbers("PixelSpacing", 2)
    spacing = spacing_mm or tags.numbers("PixelAspectRatio", 2)
    if spacing is None or min(spacing) <= 0:
        spacing, spacing_mm = (1.0, 1.0), None
    view, plane = orient(cosines[:3] if cosines else None, cosines[3:] if cosines else None, spacing)
    (thickness_mm,) = tags.numbers("SliceThickness", 1) or (None,)
    shape = tags.integer("Rows"), tags.integer("Columns")
    return Grid(shape, spacing, spacing_mm is not None, cosines if plane else None, view, plane, thickness_mm)
