"""What the header of a NIfTI or Analyze file says."""

import logging
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

HEADER_BYTES = 540  # of the longest kind, NIfTI-2

_NIFTI_1_BYTES = 348
# sizeof_hdr, dim, datatype, vox_offset, scl_slope, xyzt_units, sform_code, the sform's three rows, and the magic
_NIFTI_1 = struct.Struct("<i 36x 8h 14x h 36x f f 7x B 130x h 24x 48s 16x 4s")
_USUAL_TYPES = {2: "u1", 4: "<i2", 8: "<i4", 16: "<f4", 64: "<f8", 512: "<u2"}
_SFORM_CODES = range(1, 6)
_NEVER = logging.CRITICAL + 1
_UNHEARD = logging.Logger(__name__, _NEVER)


class Header(NamedTuple):
    """As claimed: nothing is checked against the limits yet."""

    format_name: str
    size_bytes: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int  # of the voxels, in bytes
    affine: NDArray[np.float64]
    units: int  # NIfTI's code
    is_oriented: bool
    is_inverted: bool


def parse_header(start: bytes) -> Header:
    """From the first bytes of the file, once unpacked."""
    return usual_header(start) or any_header(start)


def usual_header(start: bytes) -> Header | None:
    """A sound NIfTI-1 header with an sform, as nearly all are. nibabel takes longer to load than a series to answer."""
    if len(start) < _NIFTI_1_BYTES:
        return None
    size, axes, *sides, datatype, offset, slope, units, sform_code, sform, magic = _NIFTI_1.unpack_from(start)
    is_usual = (size, magic) == (_NIFTI_1_BYTES, b"n+1\0") and datatype in _USUAL_TYPES and sform_code in _SFORM_CODES
    if not (is_usual and 3 <= axes <= len(sides) and min(sides[:3]) > 1 and offset >= size + 4 and offset % 16 == 0):
        return None
    affine = np.eye(4)
    affine[:3] = np.frombuffer(sform, "<f4").reshape(3, 4)
    dtype = np.dtype(_USUAL_TYPES[datatype])
    return Header("NIfTI", size, tuple(sides[:axes]), dtype, int(offset), affine, units, True, slope < 0)


def any_header(start: bytes) -> Header:
    """Of any kind and byte order, repaired where nibabel can."""
    import nibabel  # as a whole: threads that start at different modules of it get half-loaded ones

    by_magic: dict[bytes, Any] = {
        b"n+1\0": nibabel.nifti1.Nifti1Header,
        b"ni1\0": nibabel.nifti1.Nifti1PairHeader,
        b"n+2\0": nibabel.nifti2.Nifti2Header,
        b"ni2\0": nibabel.nifti2.Nifti2PairHeader,
    }
    kind: Any = by_magic.get(start[4:8]) or by_magic.get(start[344:348]) or nibabel.Spm2AnalyzeHeader
    header = kind(start[: kind.sizeof_hdr], check=False)
    header.check_fix(_UNHEARD, error_level=_NEVER)  # what it can't repair fails later, if it matters
    is_nifti = isinstance(header, nibabel.Nifti1Header)
    return Header(
        format_name="NIfTI" if is_nifti else "Analyze",
        size_bytes=header.sizeof_hdr,
        shape=header.get_data_shape(),
        dtype=header.get_data_dtype(),
        offset=header.get_data_offset(),
        affine=header.get_best_affine(),
        units=int(header["xyzt_units"]) if is_nifti else 0,
        is_oriented=is_nifti and bool(header["sform_code"] or header["qform_code"]),
        is_inverted=bool(header["scl_slope"] < 0),
    )
