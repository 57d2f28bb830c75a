"""ITK's MetaImage volumes: .mha, or .mhd with a file of voxels."""

# By hand: SimpleITK takes 250 MB, and the small readers open only paths, and unpack without bounds.

import re

import numpy as np
from numpy.typing import NDArray

from bt_runtime.errors import ScanError
from bt_runtime.scans import limits
from bt_runtime.scans.volume import Volume, placed_volume
from bt_runtime.scans.voxels import Block, spatial_shape, voxels_in

_LAST_LINE = re.compile(rb"^ElementDataFile *=.*\n?", re.MULTILINE)
_SYNONYMS = {
    **dict.fromkeys(("Position", "Origin"), "Offset"),
    **dict.fromkeys(("Rotation", "Orientation"), "TransformMatrix"),
    "ElementByteOrderMSB": "BinaryDataByteOrderMSB",
}
_TYPES = {
    **{"MET_CHAR": "i1", "MET_SHORT": "i2", "MET_INT": "i4", "MET_LONG": "i4", "MET_LONG_LONG": "i8"},
    **{"MET_UCHAR": "u1", "MET_USHORT": "u2", "MET_UINT": "u4", "MET_ULONG": "u4", "MET_ULONG_LONG": "u8"},
    **{"MET_FLOAT": "f4", "MET_DOUBLE": "f8"},
}
_NO_ORIENTATION = "the header gives no orientation; the axes were taken as left, posterior, superior"


def data_names(data: bytes) -> list[str]:
    """The file that a detached header names."""
    named = _header(data)[0]["ElementDataFile"]
    if re.match(r"LIST\b|\S*%\d*d\S* +\d", named):
        raise ScanError("its voxels lie in several files; save it as one .mha file")
    return [] if named.upper() == "LOCAL" else [named]


def read(data: bytes, detached: bytes | None = None) -> Volume:
    """`detached` is the file that the header names."""
    header, header_bytes = _header(data)
    is_binary = _is_true(header.get("BinaryData", "True"))
    if not is_binary or header["ElementType"] not in _TYPES or header.get("ElementNumberOfChannels", "1") != "1":
        raise ScanError("its voxels are text, colours or vectors; expected one binary number each")
    order = ">" if _is_true(header.get("BinaryDataByteOrderMSB", "")) else "<"
    dtype = np.dtype(order + _TYPES[header["ElementType"]])
    sizes = [int(size) for size in header["DimSize"].split()]
    block = Block(spatial_shape(sizes, dtype, "MetaImage"), dtype, int(header.get("HeaderSize", 0)))
    stored = data[header_bytes:] if detached is None else detached
    voxels = voxels_in(stored, block, "zlib" if _is_true(header.get("CompressedData", "")) else None)

    spacing = header.get("ElementSpacing") or header.get("ElementSize")
    notes = () if "TransformMatrix" in header else (_NO_ORIENTATION,)
    volume = placed_volume(voxels, _affine(header, spacing, len(sizes)), notes)
    return volume._replace(is_measured=bool(spacing) and len(sizes) >= 3)


def _header(data: bytes) -> tuple[dict[str, str], int]:
    """The fields, and their length in bytes."""
    last = _LAST_LINE.search(data, 0, limits.MAX_HEADER_BYTES)
    end = last.end() if last else 0
    lines = (line.partition("=") for line in data[:end].decode(errors="surrogateescape").splitlines())
    header = {_SYNONYMS.get(name.strip(), name.strip()): value.strip() for name, _, value in lines}
    if missing := [name for name in ("ElementDataFile", "DimSize", "ElementType") if name not in header]:
        raise ScanError(f"the header has no {missing[0]}; the file is truncated or damaged")
    return header, end


def _is_true(value: str) -> bool:
    return value.upper().startswith(("T", "1"))


def _affine(header: dict[str, str], spacing: str | None, dimensions: int) -> NDArray[np.float64]:
    """As in ITK, the matrix says how the axes lie, whatever AnatomicalOrientation says."""
    affine, used = np.eye(4), min(dimensions, 3)
    if matrix := header.get("TransformMatrix"):
        affine[:used, :used] = np.array(matrix.split(), float).reshape(dimensions, dimensions).T[:used, :used]
    if spacing:
        affine[:3, :used] *= np.array(spacing.split()[:used], float)
    if offset := header.get("Offset"):
        affine[:used, 3] = np.array(offset.split()[:used], float)
    return affine
