"""Parse a DICOM file for the few tags that we use. No tag that names a person is ever decoded."""

import contextlib
import io
import re
import zlib
from functools import lru_cache
from typing import IO, Any, BinaryIO, NamedTuple, cast

from pydicom.datadict import keyword_dict
from pydicom.dataelem import DataElement, RawDataElement, convert_raw_data_element
from pydicom.dataset import Dataset
from pydicom.filereader import data_element_generator
from pydicom.multival import MultiValue
from pydicom.uid import DeflatedExplicitVRLittleEndian, ExplicitVRBigEndian, ImplicitVRLittleEndian

from bt_runtime.errors import ScanError
from bt_runtime.scans import limits

_CACHED_BYTES = 256
_UNDEFINED_LENGTH = 0xFFFFFFFF
_KEYWORDS = """
    TransferSyntaxUID MediaStorageSOPClassUID DirectoryRecordSequence ReferencedFileID
    SOPClassUID SOPInstanceUID SeriesInstanceUID StudyInstanceUID InstanceNumber
    Manufacturer Modality BodyPartExamined AnatomicRegionSequence CodeMeaning ImageType FrameType ComplexImageComponent
    EchoTime EffectiveEchoTime EchoNumbers DiffusionBValue TemporalPositionIdentifier TemporalPositionIndex
    ImageOrientationPatient ImagePositionPatient PixelSpacing PixelAspectRatio
    SharedFunctionalGroupsSequence PerFrameFunctionalGroupsSequence
    Rows Columns NumberOfFrames SamplesPerPixel BitsAllocated BitsStored PixelRepresentation PlanarConfiguration
    PhotometricInterpretation RescaleSlope PixelPaddingValue PixelPaddingRangeLimit
    PatientID IssuerOfPatientID PatientName PatientBirthDate
    AcquisitionNumber SeriesNumber SeriesDescription RepetitionTime SliceThickness RescaleIntercept
"""
_TAGS = {keyword: keyword_dict[keyword] for keyword in _KEYWORDS.split()}
_WANTED = list(_TAGS.values())
_PIXEL_TAGS = {keyword_dict[keyword]: keyword for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")}


class Tags:
    """Values by keyword. The slices of a series repeat nearly every value, so each is decoded once."""

    def __init__(self, elements: dict[int, DataElement | RawDataElement]) -> None:
        self._elements = elements

    @classmethod
    def of(cls, *datasets: Dataset) -> "Tags":
        return cls({int(tag): element for dataset in datasets for tag, element in dataset.items()})

    def raw(self, keyword: str) -> bytes:
        element = self._elements.get(_TAGS[keyword])
        return element.value if element is not None and isinstance(element.value, bytes) else b""

    def values(self, keyword: str) -> tuple[Any, ...]:
        """Empty if the tag is absent, blank or malformed."""
        element = self._elements.get(_TAGS[keyword])
        if element is None:
            return ()
        if not isinstance(element, RawDataElement):
            return _listed(element)
        convert = _convert_cached if element.length <= _CACHED_BYTES else _convert
        return convert(keyword, element.VR, element.value, element.is_implicit_VR, element.is_little_endian)

    def text(self, keyword: str) -> str:
        values = self.values(keyword)
        return str(values[0]).strip() if values else ""

    def numbers(self, keyword: str, count: int) -> tuple[float, ...] | None:
        values = self.values(keyword)
        if len(values) == count and all(isinstance(value, int | float) and abs(value) < 1e30 for value in values):
            return tuple(map(float, values))
        return None

    def integer(self, keyword: str, default: int = 0) -> int:
        number = self.numbers(keyword, 1)
        return int(number[0]) if number else default

    def with_groups(self, item: Dataset) -> "Tags":
        """These tags, overlaid with those inside an item of a functional groups sequence."""
        groups = (item[tag] for tag in item.keys() if not tag.is_private)  # noqa: SIM118 - iterating converts all
        inner = Tags.of(*(group.value[0] for group in groups if group.VR == "SQ" and group.value))
        return Tags(self._elements | inner._elements)


class PixelElement(NamedTuple):
    """Where the pixels lie: in the file, or in what a deflated one inflates to."""

    keyword: str
    vr: str | None
    offset: int
    length: int | None  # None if it is undefined, as for compressed pixels
    deflated_from: int = 0

    @property
    def value_offset(self) -> int:
        return self.offset + (8 if self.vr is None else 12)


class Header(NamedTuple):
    tags: Tags  # with the meta information
    syntax: str
    pixels: PixelElement | None


def read_header(stream: IO[bytes]) -> Header:
    """Everything before the pixels, which are not read."""
    stream.seek(132 if stream.read(132)[128:] == b"DICM" else 0)
    elements = _read(stream, True, stop_when=lambda tag, _vr, _length: tag >> 16 != 2)
    syntax = Tags(elements).text("TransferSyntaxUID") or ImplicitVRLittleEndian
    meta_end = stream.tell()
    if syntax == DeflatedExplicitVRLittleEndian:
        stream = io.BytesIO(_inflate(stream.read()))
    reached: list[tuple[str, str | None, int]] = []

    def is_pixels(tag: int, vr: str | None, length: int) -> bool:
        if (keyword := _PIXEL_TAGS.get(int(tag))) is not None:
            reached.append((keyword, vr, length))
        return keyword is not None

    tags = Tags(elements | _read(stream, syntax != ExplicitVRBigEndian, specific_tags=_WANTED, stop_when=is_pixels))
    if not reached:
        return Header(tags, syntax, None)
    keyword, vr, length = reached[0]
    pixels = PixelElement(keyword, vr, stream.tell(), None if length == _UNDEFINED_LENGTH else length, meta_end)
    return Header(tags, syntax, pixels)


def pixel_bytes(data: bytes, syntax: str, element: PixelElement, instance_uid: bytes) -> bytes:
    """The pixels' value in a file, which must still be the instance that its header was read from."""
    if syntax == DeflatedExplicitVRLittleEndian:
        data = _inflate(data[element.deflated_from :])
    if data.find(instance_uid, 0, element.offset) < 0:
        raise ScanError("the file changed while its series was being read; try again")
    stream = io.BytesIO(data)
    stream.seek(element.offset)
    try:
        return next(data_element_generator(stream, element.vr is None, syntax != ExplicitVRBigEndian)).value or b""
    except EOFError:
        raise ScanError("the file is truncated: it ends within its pixels") from None


def _read(stream: IO[bytes], little_endian: bool, **options: Any) -> dict[int, DataElement | RawDataElement]:
    """Up to where the file ends, even in mid-element: what was read still tells which series it belongs to."""
    start = stream.tell()
    is_implicit = not re.fullmatch(rb"[A-Z]{2}", stream.read(6)[4:])  # files don't always keep to their syntax
    stream.seek(start)
    elements = {}
    with contextlib.suppress(EOFError):
        for element in data_element_generator(cast(BinaryIO, stream), is_implicit, little_endian, **options):
            elements[int(element.tag)] = element
    return elements


def _inflate(packed: bytes) -> bytes:
    """pydicom inflates without bound, so measure first, keeping nothing."""
    inflater, size, rest = zlib.decompressobj(-zlib.MAX_WBITS), 0, packed
    while rest and not inflater.eof:
        size += len(inflater.decompress(rest, 8 * limits.MIB))
        rest = inflater.unconsumed_tail
        if size > limits.MAX_DEFLATED_DICOM_BYTES:
            raise ScanError(f"the file inflates past the limit of {limits.MAX_DEFLATED_DICOM_BYTES // limits.MIB} MiB")
    return zlib.decompress(packed, -zlib.MAX_WBITS)


def _listed(element: DataElement) -> tuple[Any, ...]:
    if element.is_empty:
        return ()
    return (
        tuple(element.value) if element.VR == "SQ" or isinstance(element.value, MultiValue | list) else (element.value,)
    )


def _convert(keyword: str, vr: str | None, value: bytes | None, implicit: bool, little: bool) -> tuple[Any, ...]:
    tag: Any = _TAGS[keyword]
    try:
        return _listed(convert_raw_data_element(RawDataElement(tag, vr, len(value or b""), value, 0, implicit, little)))
    except ValueError:
        return ()


_convert_cached = lru_cache(maxsize=1024)(_convert)
