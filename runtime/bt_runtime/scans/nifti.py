"""NIfTI-1 and NIfTI-2 volumes, plain or gzipped."""

import gzip
import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.orientations import io_orientation
from numpy.typing import NDArray

from bt_runtime.errors import ScanError
from bt_runtime.scans import limits
from bt_runtime.scans.geometry import dot, orient
from bt_runtime.scans.slices import Place, Slice, grey_slice, inverted

_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_THICKER = 1.25
_SLAB = 0.4  # of the longest extent


@dataclass(frozen=True)
class Volume:
    source: str
    voxels: NDArray[Any]
    affine: NDArray[np.float64]  # from voxel indices to millimetres in DICOM's patient frame
    notes: tuple[str, ...]

    @property
    def spacing_mm(self) -> NDArray[np.float64]:
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    def slicing_axis(self) -> int:
        """Across a thin slab, else across the thick slices, else axial: the order of the axes plays no part."""
        extent_mm = self.spacing_mm * self.voxels.shape
        if extent_mm.min() < _SLAB * extent_mm.max():
            return int(extent_mm.argmin())
        thick = np.flatnonzero(self.spacing_mm * _THICKER > self.spacing_mm.max())
        return int(thick[io_orientation(self.affine)[thick, 0].argmax()])

    def slices(self, axis: int) -> Iterator[Slice]:
        """Slices across `axis`. In each, x runs along the lower of the two other axes and y along the higher."""
        across, down = (other for other in range(3) if other != axis)
        spacing = self.spacing_mm.tolist()
        directions = (self.affine[:3, :3] / spacing).T.tolist()
        view, plane = orient(tuple(directions[across]), tuple(directions[down]), (spacing[down], spacing[across]))
        if plane is None:
            raise ScanError("the affine has no inverse; the header is damaged")
        first_mm, step_mm = (dot(tuple(self.affine[:3, column].tolist()), plane.normal) for column in (3, axis))
        for index, pixels in enumerate(self.voxels.transpose(axis, down, across)):
            place = Place(self.source, plane=plane, position_mm=first_mm + index * step_mm)
            yield grey_slice(self.source, pixels, view, place, index, self.notes)


def read(source: str, data: bytes) -> Iterator[Slice]:
    volume = load(source, data)
    return volume.slices(volume.slicing_axis())


def load(source: str, data: bytes) -> Volume:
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

    affine = _RAS_TO_LPS @ header.get_best_affine()
    if not np.isfinite(affine).all() or np.linalg.det(affine) == 0:
        raise ScanError("the affine has no inverse; the header is damaged")
    oriented = header["sform_code"] or header["qform_code"]
    notes = () if oriented else ("the header gives no orientation; the axes were taken as left, anterior, superior",)
    return Volume(source, inverted(voxels) if header["scl_slope"] < 0 else voxels, affine, notes)
