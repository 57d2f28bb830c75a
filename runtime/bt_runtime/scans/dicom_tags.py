"""The values of DICOM tags, by keyword. No tag that names a person is ever decoded."""

import struct
from collections.abc import Collection
from typing import Any

from bt_runtime.scans.dicom_dictionary import ENTRIES, FUNCTIONAL_GROUPS, creator_tag

Element = tuple[bytes, str, Any]  # the VR, the byte order as `struct` has it, and the stored bytes or the items
Item = tuple[tuple[int, Element], ...]  # tags in a form that can be hashed

_BINARY = {b"US": "H", b"SS": "h", b"UL": "L", b"SL": "l", b"FL": "f", b"FD": "d"}
_GROUP_TAGS = frozenset(FUNCTIONAL_GROUPS.values())
_PADDING = "\0 "


class Tags:
    """Those of a file, of a frame, or of an item in a sequence."""

    def __init__(self, elements: dict[int, Element]) -> None:
        self._elements = elements

    def raw(self, keyword: str) -> bytes:
        """The value as it is stored."""
        element = self._element(keyword)
        return element[2] if element and isinstance(element[2], bytes) else b""

    def values(self, keyword: str) -> tuple[Any, ...]:
        """Numbers or strings. Empty if the tag is absent, blank or malformed."""
        element = self._element(keyword)
        if element is None or not isinstance(element[2], bytes):
            return ()
        vr, order, stored = element
        if code := _BINARY.get(vr):
            count = len(stored) // struct.calcsize(order + code)
            return struct.unpack_from(f"{order}{count}{code}", stored)
        text = self._decoded(stored).strip(_PADDING)
        if vr not in (b"DS", b"IS"):
            return tuple(word.strip(_PADDING) for word in text.split("\\")) if text else ()
        try:
            return tuple(map(float, text.split("\\")))
        except ValueError:
            return ()

    def text(self, keyword: str) -> str:
        """The first value, or an empty string."""
        values = self.values(keyword)
        return str(values[0]) if values else ""

    def numbers(self, keyword: str, count: int) -> tuple[float, ...] | None:
        """None unless there are just that many, all finite."""
        values = self.values(keyword)
        if len(values) == count and all(not isinstance(value, str) and abs(value) < 1e30 for value in values):
            return tuple(map(float, values))
        return None

    def integer(self, keyword: str, default: int = 0) -> int:
        """The only value."""
        number = self.numbers(keyword, 1)
        return int(number[0]) if number else default

    def items(self, keyword: str) -> list["Tags"]:
        """Those of a sequence. They inherit the character set."""
        element = self._element(keyword)
        if element is None or isinstance(element[2], bytes):
            return []
        tag = ENTRIES["SpecificCharacterSet"].tag
        inherited = {tag: self._elements[tag]} if tag in self._elements else {}
        return [Tags(inherited | dict(item)) for item in element[2]]

    def with_groups(self, groups: "Tags") -> "Tags":
        """These tags, overlaid with those inside an item of a functional groups sequence."""
        elements = self._elements.copy()
        for tag, (_, _, items) in groups._elements.items():
            if tag in _GROUP_TAGS and isinstance(items, tuple) and items:
                elements.update(items[0])
        return Tags(elements)

    def without(self, keywords: Collection[str]) -> Item:
        """The other tags, as a key that is equal for equal values."""
        elements = self._elements.copy()
        for keyword in keywords:
            elements.pop(ENTRIES[keyword].tag, None)
        return tuple(elements.items())

    def _element(self, keyword: str) -> Element | None:
        tag, _, creator = ENTRIES[keyword]
        if creator:
            stated = self._elements.get(creator_tag(tag))
            if not (stated and isinstance(stated[2], bytes) and stated[2].upper().startswith(creator)):
                return None
        return self._elements.get(tag)

    def _decoded(self, stored: bytes) -> str:
        if stored.isascii() and b"\x1b" not in stored:
            return stored.decode()
        import pydicom  # slow to load, and seldom needed

        names = self.raw("SpecificCharacterSet").decode("ascii", "ignore").split("\\")
        encodings = pydicom.charset.convert_encodings([name.strip(_PADDING) for name in names])
        return pydicom.charset.decode_bytes(stored, encodings, set())
