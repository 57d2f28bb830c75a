"""Tell which exam a received file belongs to, and which instance it is."""

import hashlib
from typing import IO, NamedTuple

from bt_runtime.errors import ScanError
from bt_runtime.reasons import ReasonCode
from bt_runtime.scans import File, Frame, bids, limits
from bt_runtime.scans.dicom_frames import describe, patient_tags
from bt_runtime.scans.dicom_header import Header, read_header
from bt_runtime.scans.dicom_volume import pixels_or_fault
from bt_runtime.serve.disk import digest

_MOST_DECODED_BYTES = 128 * limits.MIB  # a larger instance is known by its stored bytes


class Arrival(NamedTuple):
    """A file on its way into the spool."""

    file: File
    exam: str  # the key of its patient and study
    name: str  # the same for every copy of the instance, whoever it is said to be of
    series: str = ""
    damaged_name: str | None = None  # that of a damaged copy, which this one replaces
    origin: str | None = None  # where a watched file came from
    is_dicom: bool = True


def dicom_arrival(file: File, origin: str | None = None) -> Arrival | None:
    """None for what is not classified, such as a capture or a segmentation. Raises if it can't be filed."""
    stream, size = file.open()
    with stream:
        limits.check_bytes("the file", size)
        frames = describe(file, stream, size)
        stream.seek(0)
        header = read_header(stream)
    if not frames or (frames[0].refusal and frames[0].refusal.code == ReasonCode.NOT_MR):
        return None
    first = frames[0]
    _, study_uid, series_uid = first.identity
    if not (study := study_uid or series_uid or (origin and file.folder)):
        raise ScanError("it has neither a study UID nor a series UID")
    exam = digest(patient_tags(header.tags) + b"\n" + study.encode(errors="backslashreplace"))
    place = f"{exam} {series_uid} {first.instance_uid} {first.number}"
    damaged_name = digest(f"damaged {place}")
    pixels = _pixel_digest(first, header)
    if pixels is None:
        return Arrival(file, exam, damaged_name, series_uid or "", origin=origin)
    # Anonymisers give many people the same UIDs, so only pixels that show something can identify an instance.
    name = digest(f"{first.instance_uid} {pixels}" if first.instance_uid and pixels else f"{place} {pixels}")
    return Arrival(file, exam, name, series_uid or "", damaged_name, origin)


def other_arrival(file: File, origin: str) -> Arrival:
    """A picture or a volume. Volumes share an exam by their BIDS names; any other content is an exam of its own."""
    with file.open()[0] as stream:
        content = _hashed(stream)
    if study := bids.study_of(origin):
        return Arrival(file, digest(ascii(study)), digest(origin), origin=origin, is_dicom=False)
    key = digest(f"{origin} {content}")
    return Arrival(file, key, key, origin=origin, is_dicom=False)


def _pixel_digest(frame: Frame, header: Header) -> str | None:
    """The same in any lossless encoding. Empty if they are blank, and None if they are damaged."""
    if frame.refusal and frame.refusal.kind == "error":
        return None
    if frame.encoding and frame.encoding.layout.size_bytes <= _MOST_DECODED_BYTES:
        pixels = pixels_or_fault(frame)
        if isinstance(pixels, str):
            return None
        return digest(pixels.tobytes()) if pixels.min() < pixels.max() else ""
    with frame.file.open()[0] as stream:
        stream.seek(header.pixels.value_offset if header.pixels else 0)
        return _hashed(stream)


def _hashed(stream: IO[bytes]) -> str:
    total = hashlib.sha256()
    while chunk := stream.read(limits.MIB):
        total.update(chunk)
    return total.hexdigest()
