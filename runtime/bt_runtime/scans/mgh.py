"""FreeSurfer's volumes: MGH, and MGZ, which is the same gzipped."""

import nibabel  # as a whole: threads that start at different modules of it get half-loaded ones

from bt_runtime.scans.volume import RAS_TO_LPS, Volume, placed_volume
from bt_runtime.scans.voxels import Block, gzip_if_so, spatial_shape, unpacked, voxels_in

_HEADER_BYTES = 284
_IS_ORIENTED = slice(28, 30)  # nibabel overwrites this flag as it reads
_NO_ORIENTATION = "the header gives no orientation; FreeSurfer's default was taken"


def read(data: bytes) -> Volume:
    """The whole file."""
    packing = gzip_if_so(data)
    block = unpacked(data, packing, _HEADER_BYTES)
    header = nibabel.freesurfer.mghformat.MGHHeader(block, check=False)
    dtype = header.get_data_dtype()
    shape = spatial_shape(header.get_data_shape(), dtype, "MGH")
    voxels = voxels_in(data, Block(shape, dtype, _HEADER_BYTES), packing)
    notes = () if any(block[_IS_ORIENTED]) else (_NO_ORIENTATION,)
    return placed_volume(voxels, RAS_TO_LPS @ header.get_affine(), notes)
