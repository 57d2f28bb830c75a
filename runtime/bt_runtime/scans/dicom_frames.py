"""Describe the slices of a DICOM file, single-frame or enhanced, from its header alone."""

import hashlib
import os
from typing import IO

from pydicom.uid import MediaStorageDirectoryStorage

from bt_runtime.errors import ScanError
from bt_runtime.scans.dicom_kinds import protocol, sop_class, traits, why_not_a_slice, why_not_head_mr
from bt_runtime.scans.dicom_pixels import Encoding, brightness, encoding_of
from bt_runtime.scans.dicom_tags import Tags, read_header
from bt_runtime.scans.files import File
from bt_runtime.scans.frames import Frame, Grid, Identity
from bt_runtime.scans.geometry import dot, orient
from bt_runtime.scans.refusal import Refusal, unreadable

_SALT = os.urandom(16)
_PATIENT = ("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate")


def describe(file: File, stream: IO[bytes], size: int) -> list[Frame]:
    """Nothing for an index of other files. Raises if not even the file's series can be told."""
    header = read_header(stream)
    tags = header.tags
    if sop_class(tags) == MediaStorageDirectoryStorage:
        return []
    for shared in tags.values("SharedFunctionalGroupsSequence"):
        tags = tags.with_groups(shared)
    # With neither, the file may have been cut off within the very tag that seems to reject it.
    if (header.pixels or tags.text("SeriesInstanceUID")) and (refusal := why_not_head_mr(tags)):
        return [_frame(file, tags, refusal)]
    per_frame = tags.values("PerFrameFunctionalGroupsSequence")
    try:
        encoding = encoding_of(header, size)
        if per_frame and len(per_frame) != encoding.frames:
            raise ScanError(f"the file holds {encoding.frames} frames but describes {len(per_frame)}; it is damaged")
    except ScanError as error:
        if not tags.integer("Rows"):  # cut off early: its series UID can't be trusted
            raise
        return [_frame(file, tags, unreadable(str(error)))]

    frames = []
    for index in range(encoding.frames):
        own = tags.with_groups(per_frame[index]) if per_frame else tags
        frame = _frame(file, own, why_not_a_slice(own), encoding, index if encoding.frames > 1 else None)
        has_own_position = per_frame or encoding.frames == 1
        frames.append(frame if has_own_position else frame._replace(origin_mm=None, position_mm=None))
    return frames


def identity_of(tags: Tags) -> Identity:
    """The patient's tags are hashed as they are stored, and never decoded."""
    patient = b"\\".join(tags.raw(keyword).strip(b"\0 ^") for keyword in _PATIENT)
    return Identity(
        hashlib.blake2b(patient, digest_size=16, key=_SALT).digest(),
        tags.text("StudyInstanceUID") or None,
        tags.text("SeriesInstanceUID") or None,
    )


def _frame(
    file: File, tags: Tags, refusal: Refusal | None, encoding: Encoding | None = None, index: int | None = None
) -> Frame:
    grid, origin_mm = _grid(tags), tags.numbers("ImagePositionPatient", 3)
    return Frame(
        file=file,
        in_file=index,
        identity=identity_of(tags),
        instance_uid=tags.text("SOPInstanceUID") or None,
        number=tags.integer("InstanceNumber"),
        acquisition=tags.integer("AcquisitionNumber"),
        protocol=protocol(tags),
        traits=traits(tags),
        grid=grid,
        origin_mm=origin_mm,
        position_mm=dot(origin_mm, grid.plane.normal) if origin_mm and grid.plane else None,
        refusal=refusal,
        encoding=None if refusal else encoding,
        brightness=brightness(tags),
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
