"""What the formats of volumes share: a block of voxels that is checked before it is unpacked, and units of length."""

import bz2
import io
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import deflate
import numpy as np
from isal import igzip, isal_zlib  # three times as fast as zlib
from numpy.typing import NDArray

from bt_runtime.errors import ScanError
from bt_runtime.scans import limits

Packing = Literal["gzip", "zlib", "bzip2"] | None

AT_END = -1  # as an offset: the voxels are the last bytes
_TRAILER_BYTES = limits.MIB  # may follow the voxels, and must be read to reach the checksum
_HEAD_MM = (5, 2000)  # the longest side of any scan of a head lies between these


class Block(NamedTuple):
    """Voxels as a header describes them, the first axis varying fastest."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int = 0  # in bytes, once unpacked


def spatial_shape(shape: Sequence[int], dtype: np.dtype[Any], format_name: str) -> tuple[int, ...]:
    """The three axes of a volume that is within the limits."""
    claimed = tuple(map(int, shape))
    limits.check_bytes("the volume", math.prod(claimed) * dtype.itemsize)
    if (count := math.prod(claimed[3:])) != 1:
        raise ScanError(
            f"a {len(claimed)}-D {format_name} of shape {claimed} holds {count} volumes; "
            "save the one to classify as a 3-D file"
        )
    axes = (*claimed, 1, 1, 1)[:3]
    for axis in range(3):  # any of them may become the slicing axis
        limits.check_pixels(axes[axis - 2], axes[axis - 1], axes[axis], dtype.itemsize)
    if dtype.kind not in "uif":
        found = "colours" if dtype.names else dtype.name
        raise ScanError(f"the voxels are {found}; expected one real number each")
    return axes


def gzip_if_so(data: bytes) -> Packing:
    """For a file that may be gzipped as a whole."""
    return "gzip" if data.startswith(b"\x1f\x8b") else None


def unpacked(data: bytes, packing: Packing, most_bytes: int) -> bytes:
    """The start of what `data` holds."""
    if packing == "zlib":
        return isal_zlib.decompressobj().decompress(data, most_bytes)
    if packing is None:
        return data[:most_bytes]
    library: Any = igzip if packing == "gzip" else bz2
    with library.open(io.BytesIO(data)) as stream:
        return bytes(stream.read(most_bytes))


def voxels_in(data: bytes, block: Block, packing: Packing) -> NDArray[Any]:
    """`block.shape` comes from `spatial_shape`."""
    if block.offset < AT_END:
        raise ScanError(f"the header claims that the voxels start at byte {block.offset}; the file is damaged")
    count = math.prod(block.shape)
    size = count * block.dtype.itemsize
    end = max(block.offset, 0) + size
    limits.check_bytes("the volume", end)
    held = _unpacked_whole(data, packing, end) if packing else data
    if len(held) < end:
        raise ScanError(f"the file is truncated: it holds {len(held):,} of {end:,} bytes")
    offset = len(held) - size if block.offset == AT_END else block.offset
    voxels = np.frombuffer(held, block.dtype, count, offset).reshape(block.shape, order="F")
    return voxels.astype(block.dtype.newbyteorder("="), copy=False)


def _unpacked_whole(data: bytes, packing: Packing, size: int) -> bytes | bytearray:
    """libdeflate is up to twice as fast again, but takes only one sound stream, and doesn't say what is wrong."""
    limits.check_packing(size, len(data))
    if packing == "gzip" and int.from_bytes(data[-4:], "little") == size:  # a stream ends with its unpacked size
        with suppress(deflate.DeflateError):
            if len(whole := deflate.gzip_decompress(data, size)) == size:
                return whole
    return unpacked(data, packing, size + _TRAILER_BYTES)


def in_millimetres(affine: NDArray[Any], shape: Sequence[int], unit_mm: float) -> tuple[NDArray[Any], tuple[str, ...]]:
    """The affine, and a note if its unit is wrong: some converters write millimetres under any name."""
    longest = (np.linalg.norm(affine[:3, :3], axis=0) * shape).max()
    least_mm, most_mm = _HEAD_MM
    if least_mm < longest < most_mm and not least_mm < longest * unit_mm < most_mm:
        return affine, ("the header's unit of length can't be right; millimetres were assumed",)
    return np.diag([unit_mm, unit_mm, unit_mm, 1]) @ affine, ()
