"""Tell a file's format from its first bytes, and hand a file that is a series by itself to that format's reader."""

import re
import zlib
from importlib import import_module
from pathlib import Path
from typing import IO

from bt_runtime.scans import limits
from bt_runtime.scans.files import File, is_archive
from bt_runtime.scans.volume import Volume

DICOM = "dicom"
PICTURES = ("jpeg", "images")

_HEAD_BYTES = 4096
_NIFTI = re.compile(rb".{344}n\+1\0|.{4}n\+2\0", re.DOTALL)
# Each format but DICOM is a module with `read(data)`, imported on first use.
# DICOM comes first, because its preamble may be a TIFF header.
_SIGNATURES = (
    (DICOM, re.compile(rb".{128}DICM|[\x02\x08]\0[\0\x01\x05\x08\x12\x16]\0(?:UL|OB|CS|DA|UI|.\0\0\0)", re.DOTALL)),
    ("jpeg", re.compile(rb"\xff\xd8\xff")),
    ("images", re.compile(rb"\x89PNG|II[*+]\0|MM\0[*+]|BM.{12}[\x0c(48l|]\0\0\0", re.DOTALL)),
    ("nifti", _NIFTI),
)
_SCAN_NAME = re.compile(r"[^.].*\.(jpe?g|png|tiff?|bmp|nii|nii\.gz|zip)", re.IGNORECASE | re.DOTALL)
_DICOM_NAME = re.compile(r"[^.].*\.(dcm|dicom|ima)", re.IGNORECASE | re.DOTALL)
_BARE_NAME = re.compile(r"[^.]+(\.\d+)*")  # such as IM0001, or a UID
_EXPECTED = "expected JPEG, PNG, TIFF, BMP, DICOM or NIfTI (.nii, .nii.gz)"


def read_whole(file: File, kind: str) -> Volume:
    """A file that is a picture or a volume."""
    stream, size = file.open()
    with stream:
        limits.check_bytes("the file", size)
        data = stream.read(size)
    volume: Volume = import_module(f"{__package__}.{kind}").read(data)
    return volume


def is_scan(path: Path) -> bool:
    """Whether a file that we could read is there."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return is_archive(path.name) or sniff(stream)[0] is not None


def sniff(stream: IO[bytes]) -> tuple[str | None, bytes]:
    """The name of the format, and the first bytes. The stream is left at its start."""
    head = stream.read(_HEAD_BYTES)
    stream.seek(0)
    return _format_of(head), head


def may_be_dicom(file: File, head: bytes = b"") -> bool:
    """Of a file in no known format: whether it could be a slice that was cut off within its preamble."""
    return bool(_DICOM_NAME.fullmatch(file.name) or (not head[:128].strip(b"\0") and _BARE_NAME.fullmatch(file.name)))


def why_not_read(file: File, head: bytes) -> str | None:
    """For a file in no known format. None if it is a stray, which nobody would take for a scan."""
    if not (file.named or may_be_dicom(file, head) or _SCAN_NAME.fullmatch(file.name)):
        return None
    return f"not a format that is read; {_EXPECTED}" if head else "the file is empty"


def _format_of(head: bytes) -> str | None:
    for kind, signature in _SIGNATURES:
        if signature.match(head):
            return kind
    try:
        return "nifti" if _NIFTI.match(zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)) else None
    except zlib.error:
        return None
