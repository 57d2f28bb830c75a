"""Encode a long DICOM sequence whose items differ in only a few values, without a data set for each."""

import struct
from collections.abc import Sequence

from pydicom import DataElement, Dataset
from pydicom.charset import convert_encodings, default_encoding
from pydicom.dataelem import RawDataElement
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_data_element
from pydicom.tag import Tag

# By keyword, the value in each item: text, little-endian numbers, or None to leave the element out.
Values = dict[str, Sequence[str | bytes | None]]

_ITEM_TAG = b"\xfe\xff\x00\xe0"


def repeat_item(dataset: Dataset, keyword: str, item: Dataset, values: Values) -> None:
    """Add a sequence of copies of the item with the given values, at whatever depth their tags lie in it."""
    count = len(next(iter(values.values())))
    data = b"".join(_items(item, values, count))
    dataset[keyword] = RawDataElement(Tag(keyword), "SQ", len(data), data, 0, False, True)
    # As if it had been read from such a file: pydicom then writes raw elements without parsing them.
    named = dataset.get("SpecificCharacterSet")
    dataset.set_original_encoding(False, True, convert_encodings(named) if named else default_encoding)


def _items(item: Dataset, values: Values, count: int) -> list[bytes]:
    columns = [_copies(element, values, count) for element in item]
    return [_ITEM_TAG + _with_length(b"".join(row), "<L") for row in zip(*columns, strict=True)]


def _copies(element: DataElement, values: Values, count: int) -> list[bytes]:
    start = struct.pack("<HH2s", element.tag.group, element.tag.element, element.VR.encode())
    if element.keyword in values:
        padding = b"\0" if element.VR == "UI" else b" "
        encoded = (one.encode("ascii", "replace") if isinstance(one, str) else one for one in values[element.keyword])
        return [b"" if one is None else start + _with_length(one + len(one) % 2 * padding, "<H") for one in encoded]
    if element.VR == "SQ":
        return [start + b"\0\0" + _with_length(item, "<L") for item in _items(element.value[0], values, count)]
    stream = DicomBytesIO()
    stream.is_implicit_VR, stream.is_little_endian = False, True
    write_data_element(stream, element)
    return [stream.getvalue()] * count


def _with_length(data: bytes, form: str) -> bytes:
    return struct.pack(form, len(data)) + data
