"""Parse a DICOM file up to its pixels."""

# Not with pydicom: it takes 0.15 s to load, and 6 to 9 times as long to parse, all before inference can start.

import contextlib
import io
import struct
import zlib
from typing import IO, NamedTuple

from bt_runtime.errors import ScanError
from bt_runtime.scans import limits, syntaxes
from bt_runtime.scans.dicom_dictionary import PIXEL_KEYWORDS, VRS
from bt_runtime.scans.dicom_tags import Element, Item, Tags

_FIRST_BYTES = 16384  # hold most headers
_SHORT_START_BYTES, _LONG_START_BYTES = 8, 12  # of an element: its tag, its VR and its length
_UNDEFINED_LENGTH = 0xFFFF_FFFF
_ITEM, _SEQUENCE_END = 0xFFFE_E000, 0xFFFE_E0DD
_LAST_META_TAG, _FIRST_PIXEL_TAG = 0x0002_FFFF, min(PIXEL_KEYWORDS)
_SHORT_VRS = frozenset(b"AE AS AT CS DA DS DT FD FL IS LO LT PN SH SL SS ST TM UI UL US".split())
_LONG_VRS = frozenset(b"OB OD OF OL OV OW SQ SV UC UN UR UT UV".split())
_EXPLICIT = {order: struct.Struct(f"{order}HH2sHL").unpack_from for order in "<>"}
_IMPLICIT = {order: struct.Struct(f"{order}HHL").unpack_from for order in "<>"}


class PixelElement(NamedTuple):
    """Where the pixels lie: in the file, or in what a deflated one inflates to."""

    keyword: str
    vr: str | None
    value_offset: int
    length: int | None  # None if it is undefined, as for compressed pixels
    deflated_from: int = 0


class Header(NamedTuple):
    """What a file says before its pixels."""

    tags: Tags  # with the meta information
    syntax: str
    pixels: PixelElement | None


def read_header(stream: IO[bytes]) -> Header:
    """Up to where the file ends, even in mid-element: what was read still tells which series it belongs to."""
    parser = _Parser(stream)
    start = next((at + 4 for at in (128, 0) if parser.data.startswith(b"DICM", at)), 0)
    elements: dict[int, Element] = {}
    order, syntax, pixels = "<", "", None
    try:
        meta_end = start = parser.after_meta(elements, start)
        syntax = Tags(elements).text("TransferSyntaxUID")
        if syntax == syntaxes.DEFLATED:
            stream.seek(meta_end)
            parser, start = _Parser(io.BytesIO(inflated(stream.read()))), 0
        if syntax == syntaxes.BIG_ENDIAN or (not syntax and parser.data.startswith(b"\0\x08", start)):
            order, syntax = ">", syntaxes.BIG_ENDIAN
        pixels = parser.up_to_pixels(elements, start, order)._replace(deflated_from=meta_end)
    except EOFError:
        pass
    return Header(Tags(elements), syntax or syntaxes.IMPLICIT, pixels)


def inflated(packed: bytes) -> bytes:
    """The data set of a deflated file. It is measured first, keeping nothing."""
    inflater, size, rest = zlib.decompressobj(-zlib.MAX_WBITS), 0, packed
    while rest and not inflater.eof:
        size += len(inflater.decompress(rest, 8 * limits.MIB))
        rest = inflater.unconsumed_tail
        if size > limits.MAX_DEFLATED_DICOM_BYTES:
            raise ScanError(f"the file inflates past the limit of {limits.MAX_DEFLATED_DICOM_BYTES // limits.MIB} MiB")
    return zlib.decompress(packed, -zlib.MAX_WBITS)


class _Parser:
    """Reads no more of its stream than it needs, and raises EOFError where that ends."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.data = stream.read(_FIRST_BYTES)

    def after_meta(self, elements: dict[int, Element], at: int) -> int:
        is_present = self.data.startswith(b"\2\0", at)
        return self._elements(elements, at, "<", last_tag=_LAST_META_TAG) if is_present else at

    def up_to_pixels(self, elements: dict[int, Element], at: int, order: str) -> PixelElement:
        is_explicit = self._is_explicit(at)
        at = self._elements(elements, at, order, last_tag=_FIRST_PIXEL_TAG - 1)
        group, number, vr, _, length = _EXPLICIT[order](self._start(at))
        if (keyword := PIXEL_KEYWORDS.get(group << 16 | number)) is None:
            raise EOFError
        if is_explicit and vr in _LONG_VRS:
            stated_vr, value_offset = vr.decode().replace("UN", "OW"), at + _LONG_START_BYTES
        else:
            stated_vr, value_offset, length = None, at + _SHORT_START_BYTES, _IMPLICIT[order](self.data, at)[2]
        return PixelElement(keyword, stated_vr, value_offset, None if length == _UNDEFINED_LENGTH else length)

    def _elements(
        self, found: dict[int, Element], at: int, order: str, end: float = float("inf"), last_tag: int = _ITEM - 1
    ) -> int:
        """Add the wanted ones to `found`, up to `end` or `last_tag`. Returns where the next one starts."""
        is_explicit = self._is_explicit(at)
        explicit, implicit, data = _EXPLICIT[order], _IMPLICIT[order], self.data
        while at < end:
            try:
                group, number, vr, length, long_length = explicit(data, at)
            except struct.error:
                group, number, vr, length, long_length = explicit(self._start(at))
                data = self.data
            tag = group << 16 | number
            if tag > last_tag:
                break
            if is_explicit and vr in _SHORT_VRS:
                at += _SHORT_START_BYTES
            elif is_explicit and vr in _LONG_VRS:
                at, length = at + _LONG_START_BYTES, long_length
            else:
                at, length, vr = at + _SHORT_START_BYTES, implicit(data, at)[2], b"UN"
            if tag not in VRS and length != _UNDEFINED_LENGTH:
                at += length
                continue

            # What a sender didn't know is stored as in an implicit little-endian file.
            vr, its_order = (VRS.get(tag, vr), "<") if vr == b"UN" else (vr, order)
            value: bytes | tuple[Item, ...]
            if vr == b"SQ" or length == _UNDEFINED_LENGTH:
                value, at = self._items(at, its_order, length, holds_tags=vr in (b"SQ", b"UN"))
            else:
                if at + length > len(data):
                    data = self._up_to(at + length)
                value, at = data[at : at + length], at + length
            if tag in VRS:
                found[tag] = vr, its_order, value
        return at

    def _items(self, at: int, order: str, length: int, holds_tags: bool) -> tuple[tuple[Item, ...], int]:
        """Those of a sequence, and where it ends."""
        end = None if length == _UNDEFINED_LENGTH else at + length
        items = []
        while end is None or at < end:
            group, number, item_length = _IMPLICIT[order](self._up_to(at + _SHORT_START_BYTES), at)
            tag, at = group << 16 | number, at + _SHORT_START_BYTES
            found: dict[int, Element] = {}
            if tag == _SEQUENCE_END or (tag != _ITEM and end):
                break
            if tag != _ITEM:
                raise EOFError  # nothing after this can be found
            if item_length == _UNDEFINED_LENGTH:
                at = self._elements(found, at, order) + _SHORT_START_BYTES  # with the item's end
            else:
                if holds_tags and item_length:
                    self._elements(found, at, order, at + item_length)
                at += item_length
            items.append(tuple(found.items()))
        return tuple(items), end or at

    def _is_explicit(self, at: int) -> bool:
        """Files don't always keep to their syntax."""
        vr = self._up_to(at + 6)[at + 4 : at + 6]
        return vr in _SHORT_VRS or vr in _LONG_VRS

    def _start(self, at: int) -> bytes:
        """Of an element, padded if a short one ends the file."""
        with contextlib.suppress(EOFError):
            self._up_to(at + _LONG_START_BYTES)
        return self._up_to(at + _SHORT_START_BYTES)[at : at + _LONG_START_BYTES].ljust(_LONG_START_BYTES, b"\xff")

    def _up_to(self, end: int) -> bytes:
        """The file's start, at least to `end`. It grows by doubling, so a false length allocates nothing."""
        while len(self.data) < end:
            if not (more := self._stream.read(len(self.data))):
                raise EOFError
            self.data += more
        return self.data
