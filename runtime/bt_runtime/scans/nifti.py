"""NIfTI-1, NIfTI-2 and Analyze volumes: one file or a pair, plain or gzipped."""

from bt_runtime.scans.nifti_header import HEADER_BYTES, parse_header
from bt_runtime.scans.volume import RAS_TO_LPS, Volume, inverted, placed_volume
from bt_runtime.scans.voxels import Block, gzip_if_so, in_millimetres, spatial_shape, unpacked, voxels_in

_UNIT_MM = {1: 1000.0, 3: 0.001}  # by the code of metres and of microns
_NO_ORIENTATION = "the header gives no orientation; the axes were taken as left, anterior, superior"
_EXTENSION_FLAG_BYTES = 4


def read(data: bytes, detached: bytes | None = None) -> Volume:
    """`detached` is the image of a pair."""
    header = parse_header(unpacked(data, gzip_if_so(data), HEADER_BYTES))
    shape = spatial_shape(header.shape, header.dtype, header.format_name)
    if detached is None:
        block = Block(shape, header.dtype, max(header.offset, header.size_bytes + _EXTENSION_FLAG_BYTES))
        voxels = voxels_in(data, block, gzip_if_so(data))
    else:
        block = Block(shape, header.dtype, header.offset)
        is_whole = len(detached) == block.offset + header.dtype.itemsize * shape[0] * shape[1] * shape[2]
        voxels = voxels_in(detached, block, None if is_whole else gzip_if_so(detached))  # voxels can start as gzip does

    affine, notes = in_millimetres(header.affine, shape, _UNIT_MM.get(header.units % 8, 1.0))
    if not header.is_oriented:
        notes += (_NO_ORIENTATION,)
    return placed_volume(inverted(voxels) if header.is_inverted else voxels, RAS_TO_LPS @ affine, notes)
