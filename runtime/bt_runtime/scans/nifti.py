"""NIfTI-1 and NIfTI-2 volumes, plain or gzipped."""

import gzip
import io
import math
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header

from bt_runtime.errors import ScanError
from bt_runtime.scans import limits
from bt_runtime.scans.volume import RAS_TO_LPS, Volume, inverted, placed_volume


def read(data: bytes) -> Volume:
    packed = data.startswith(b"\x1f\x8b")
    stream = gzip.GzipFile(fileobj=io.BytesIO(data)) if packed else io.BytesIO(data)
    block = stream.read(Nifti2Header.sizeof_hdr)
    kind: Any = Nifti2Header if block[4:7] == b"n+2" else Nifti1Header
    header = kind(block[: kind.sizeof_hdr], check=False)
    shape, dtype = (*header.get_data_shape(), 1, 1), header.get_data_dtype()
    size, offset = math.prod(shape) * dtype.itemsize, header.get_data_offset() or kind.single_vox_offset
    limits.check_bytes("the volume", offset + size)
    if math.prod(shape[3:]) != 1:
        raise ScanError(
            f"a {len(shape) - 2}-D NIfTI of shape {shape[:-2]} holds {math.prod(shape[3:])} volumes; "
            "save the one to classify as a 3-D file"
        )
    shape = shape[:3]
    for axis in range(3):  # any of them may become the slicing axis
        limits.check_pixels(shape[axis - 2], shape[axis - 1], shape[axis], dtype.itemsize)
    if dtype.kind not in "uif":
        raise ScanError(f"the voxels are {header.get_value_label('datatype')}; expected one real number each")
    if packed:
        limits.check_packing(offset + size, len(data))
        stream.seek(0)
        data = stream.read(offset + size + 1)  # one more, to reach the checksum
    if len(data) < offset + size:
        raise ScanError(f"the file is truncated: it holds {len(data):,} of {offset + size:,} bytes")
    voxels = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape, order="F")

    oriented = header["sform_code"] or header["qform_code"]
    notes = () if oriented else ("the header gives no orientation; the axes were taken as left, anterior, superior",)
    brightness = inverted(voxels) if header["scl_slope"] < 0 else voxels
    return placed_volume(brightness, RAS_TO_LPS @ header.get_best_affine(), notes)
