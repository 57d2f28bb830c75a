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
_VR = rb"(?:AE|CS|DA|DT|LO|OB|SH|SQ|TM|UI|UL|UN)"
# Without a preamble, a file starts with an element of the meta group or of group 8, explicit or implicit.
_DICOM = rb".{128}DICM|(?:DICM)?[\x02\x08]\0(?:..%s|[\0-\x60][\0\x01].\0\0\0)|\0\x08\0.%s" % (_VR, _VR)
_GZIPPABLE = {
    # Analyze has no magic: only its header's length, and its number of axes, in either byte order.
    "nifti": rb".{344}n[+i]1\0|.{4}n[+i]2\0|\x5c\x01\0\0.{36}[\2-\7]\0|\0\0\x01\x5c.{36}\0[\2-\7]",
    "mgh": rb"\0\0\0\x01(?:\0\0(?!\0\0)..){4}\0\0\0[\0\1\3\4\x0a]",
}
# Each format but DICOM is a module with `read(data)`, imported on first use.
# DICOM comes first, because its preamble may be a TIFF header.
_SIGNATURES = {
    DICOM: _DICOM,
    "jpeg": rb"\xff\xd8\xff",
    "images": rb"\x89PNG|II[*+]\0|MM\0[*+]|BM.{12}[\x0c(48l|]\0\0\0",
    "nrrd": rb"NRRD000\d",
    "metaimage": rb"(?:\w+ *=[^\n]*\n){0,8}(?:ObjectType *= *Image\b|NDims *= *\d+\s+(?:[^\n]*\n){0,16}DimSize)",
    **_GZIPPABLE,
}
_PATTERNS = {kind: re.compile(signature, re.DOTALL) for kind, signature in _SIGNATURES.items()}

_CONVERT, _UNPACK = "convert it to NIfTI", "unpack it, or pack it as a zip"
# What may hold scans, but is not read: its name, what to do, and how the file's name ends.
_NOT_READ = (
    ("MINC", _CONVERT, r"\.mnc2?"),
    ("Philips PAR/REC", _CONVERT, r"\.rec|(?-i:\.PAR)"),  # FSL writes motion parameters to .par
    ("AFNI", _CONVERT, r"\+\w+\.head|\.brik"),
    ("ECAT", _CONVERT, r"\.(ecat|v)"),
    ("Bruker ParaVision", _CONVERT, r"^2dseq"),
    ("MRtrix", _CONVERT, r"\.mi[fh]"),
    ("BrainVoyager", _CONVERT, r"\.vmr"),
    ("GIPL", _CONVERT, r"\.gipl"),
    ("HDF5", _CONVERT, r"\.(h5|hdf5?)"),
    ("NumPy", "load it, and give it to predict_volume", r"\.np[yz]"),
    (
        "a WebP, HEIF or AVIF picture",
        "convert it to PNG",
        r"\.(webp|hei[cf]|avif)",
    ),  # GIFs are the logos of disc viewers
    ("a JPEG 2000 or JPEG XL picture", "convert it to PNG", r"\.(jp2|j2[kc]|jxl)"),
    ("a tar, 7z or RAR archive", _UNPACK, r"\.(tar|tgz|7z|rar)"),
    ("a file of voxels without its header", "keep the .hdr, .mhd or .nhdr file beside it", r"\.(img|z?raw)"),
)
_PACKED = r"(\.(gz|bz2|xz|zst))?"
_SCAN_NAME = re.compile(rf"(?is)[^.].*\.(jpe?g|png|tiff?|bmp|nii|hdr|nrrd|nhdr|mh[ad]|mg[hz]|zip){_PACKED}")
_DICOM_NAME = re.compile(r"[^.].*\.(dcm|dicom|ima)", re.IGNORECASE | re.DOTALL)
_BARE_NAME = re.compile(r"[^.]+(\.\d+)*")  # such as IM0001, or a UID
_EXPECTED = "expected JPEG, PNG, TIFF, BMP, DICOM, NIfTI, Analyze, NRRD, MetaImage or MGH"


def read_whole(file: File, kind: str, detached: File | None = None) -> Volume:
    """A file that is a picture or a volume, or the header of the voxels in `detached`."""
    contents = [_content(one) for one in (file, detached) if one]
    volume: Volume = import_module(f"{__package__}.{kind}").read(*contents)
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
    kind = _format_of(head)
    if kind is None and (inner := _format_of(_gunzipped(head))) in _GZIPPABLE:
        kind = inner
    return kind, head


def may_be_dicom(file: File, head: bytes = b"") -> bool:
    """Of a file in no known format: whether it could be a slice that was cut off within its preamble."""
    return bool(_DICOM_NAME.fullmatch(file.name) or (not head[:128].strip(b"\0") and _BARE_NAME.fullmatch(file.name)))


def why_not_read(file: File, head: bytes) -> str | None:
    """For a file in no known format. None if it is a stray, which nobody would take for a scan."""
    if inner := _format_of(_gunzipped(head)):
        return f"found a gzipped {'DICOM file' if inner == DICOM else 'image'}, which is not read; {_UNPACK}"
    if head and not file.name.startswith("."):
        for name, advice, ending in _NOT_READ:
            if re.search(f"(?:{ending}){_PACKED}$", file.name, re.IGNORECASE):
                return f"found {name}, which is not read; {advice}"
    if not (file.named or may_be_dicom(file, head) or _SCAN_NAME.fullmatch(file.name)):
        return None
    return f"not a format that is read; {_EXPECTED}" if head else "the file is empty"


def _content(file: File) -> bytes:
    stream, size = file.open()
    with stream:
        limits.check_bytes("the file", size)
        return stream.read(size)


def _format_of(head: bytes) -> str | None:
    for kind, pattern in _PATTERNS.items():
        if pattern.match(head):
            return kind
    return None


def _gunzipped(head: bytes) -> bytes:
    """Empty unless it is the start of a gzip stream."""
    try:
        return zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)
    except zlib.error:
        return b""
