"""Tell a file's format from its first bytes and hand it to that format's reader."""

import re
import zlib
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import IO

from bt_runtime.errors import ScanError, first_line
from bt_runtime.scans import limits
from bt_runtime.scans.files import File, is_archive
from bt_runtime.scans.slices import Refusal, Slice

_HEAD_BYTES = 4096
_NIFTI = re.compile(rb".{344}n\+1\0|.{4}n\+2\0", re.DOTALL)
# Each format is a module with `read(source, data)`, imported on first use.
# DICOM comes first, because its preamble may be a TIFF header.
_SIGNATURES = (
    ("dicom", re.compile(rb".{128}DICM|[\x02\x08]\0[\0\x01\x05\x08\x12\x16]\0(?:UL|OB|CS|DA|UI|.\0\0\0)", re.DOTALL)),
    ("jpeg", re.compile(rb"\xff\xd8\xff")),
    ("images", re.compile(rb"\x89PNG|II[*+]\0|MM\0[*+]|BM.{12}[\x0c(48l|]\0\0\0", re.DOTALL)),
    ("nifti", _NIFTI),
)
_SCAN_NAME = re.compile(r"\.(jpe?g|png|tiff?|bmp|nii|nii\.gz|zip)$", re.IGNORECASE)
_DICOM_NAME = re.compile(r"\.(dcm|dicom|ima)$", re.IGNORECASE)
_BARE_NAME = re.compile(r"[^.]+(\.\d+)*")  # such as IM0001, or a UID
_EXPECTED = "expected JPEG, PNG, TIFF, BMP, DICOM or NIfTI (.nii, .nii.gz)"


def read_file(file: File) -> Iterator[Slice]:
    """The file's slices. Never raises: what can't be read becomes a slice whose content says why."""
    name = file.source.rpartition("/")[2]
    kind = None
    try:
        stream, size = file.open()
        with stream:
            head = stream.read(_HEAD_BYTES)
            kind = _format_of(head)
            if kind is None:
                yield Slice(file.source, _unknown(name, head, file.named))
                return
            limits.check_bytes("the file", size)
            stream.seek(0)
            data = stream.read(size)
        for found in import_module(f"bt_runtime.scans.{kind}").read(file.source, data):
            if file.named and isinstance(found.content, Refusal) and found.content.kind == "stray":
                raise ScanError(found.content.reason)
            yield found
    except Exception as error:  # parsers raise every kind on damaged input, and the run must go on
        if isinstance(error, OSError) and error.strerror:
            reason = error.strerror
        elif isinstance(error, MemoryError):
            reason = "there is not enough memory to read it"
        else:
            reason = str(error) if isinstance(error, ScanError) else f"the file is damaged: {first_line(error)}"
        orphan = kind == "dicom" or (kind is None and bool(_DICOM_NAME.search(name) or _BARE_NAME.fullmatch(name)))
        yield Slice(file.source, Refusal("error", reason, orphan))


def is_scan(path: Path) -> bool:
    """Whether a file that we could read is there."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return is_archive(path.name) or sniff(stream) is not None


def sniff(stream: IO[bytes]) -> str | None:
    """The name of the format, with the stream back at its start."""
    kind = _format_of(stream.read(_HEAD_BYTES))
    stream.seek(0)
    return kind


def _format_of(head: bytes) -> str | None:
    for kind, signature in _SIGNATURES:
        if signature.match(head):
            return kind
    try:
        return "nifti" if _NIFTI.match(zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)) else None
    except zlib.error:
        return None


def _unknown(name: str, head: bytes, named: bool) -> Refusal:
    """A file with a scan's name, or one that could be DICOM cut off within its preamble, is damaged, not a stray."""
    hidden = name.startswith(".")
    cut_dicom = not head[:128].strip(b"\0") and _BARE_NAME.fullmatch(name)
    orphan = not hidden and bool(_DICOM_NAME.search(name) or cut_dicom)
    reason = f"not a format that is read; {_EXPECTED}" if head else "the file is empty"
    return Refusal("error" if named or orphan or (_SCAN_NAME.search(name) and not hidden) else "stray", reason, orphan)
