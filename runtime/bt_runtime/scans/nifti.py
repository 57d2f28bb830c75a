"""NIfTI-1, NIfTI-2 and Analyze volumes: one file or a pair, plain or gzipped."""

import logging
from typing import Any

import nibabel  # as a whole: threads that start at different modules of it get half-loaded ones

from bt_runtime.scans.volume import RAS_TO_LPS, Volume, inverted, placed_volume
from bt_runtime.scans.voxels import Block, gzip_if_so, in_millimetres, spatial_shape, unpacked, voxels_in

_BY_MAGIC = {
    b"n+1\0": nibabel.nifti1.Nifti1Header,
    b"ni1\0": nibabel.nifti1.Nifti1PairHeader,
    b"n+2\0": nibabel.nifti2.Nifti2Header,
    b"ni2\0": nibabel.nifti2.Nifti2PairHeader,
}
_UNIT_MM = {1: 1000.0, 3: 0.001}  # by the code of metres and of microns
_NO_ORIENTATION = "the header gives no orientation; the axes were taken as left, anterior, superior"
_EXTENSION_FLAG_BYTES = 4
_NEVER = logging.CRITICAL + 1
_UNHEARD = logging.Logger(__name__, _NEVER)


def read(data: bytes, detached: bytes | None = None) -> Volume:
    """`detached` is the image of a pair."""
    header = _header(data)
    header.check_fix(_UNHEARD, error_level=_NEVER)  # what it can't repair fails below, if it matters
    dtype, is_nifti = header.get_data_dtype(), isinstance(header, nibabel.Nifti1Header)
    shape = spatial_shape(header.get_data_shape(), dtype, "NIfTI" if is_nifti else "Analyze")
    if detached is None:
        block = Block(shape, dtype, max(header.get_data_offset(), header.sizeof_hdr + _EXTENSION_FLAG_BYTES))
        voxels = voxels_in(data, block, gzip_if_so(data))
    else:
        block = Block(shape, dtype, header.get_data_offset())
        is_whole = len(detached) == block.offset + dtype.itemsize * shape[0] * shape[1] * shape[2]
        voxels = voxels_in(detached, block, None if is_whole else gzip_if_so(detached))  # voxels can start as gzip does

    unit_mm = _UNIT_MM.get(int(header["xyzt_units"]) % 8, 1.0) if is_nifti else 1.0
    affine, notes = in_millimetres(header.get_best_affine(), shape, unit_mm)
    if not (is_nifti and (header["sform_code"] or header["qform_code"])):
        notes += (_NO_ORIENTATION,)
    brightness = inverted(voxels) if header["scl_slope"] < 0 else voxels
    return placed_volume(brightness, RAS_TO_LPS @ affine, notes)


def _header(data: bytes) -> Any:
    block = unpacked(data, gzip_if_so(data), nibabel.Nifti2Header.sizeof_hdr)
    kind: Any = _BY_MAGIC.get(block[4:8]) or _BY_MAGIC.get(block[344:348]) or nibabel.Spm2AnalyzeHeader
    return kind(block[: kind.sizeof_hdr], check=False)
