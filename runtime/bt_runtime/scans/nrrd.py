"""NRRD volumes, with the header attached or detached. pynrrd parses; it would unpack and open files without bounds."""

import io
import re
from typing import Any

import nrrd
import numpy as np
from numpy.typing import NDArray

from bt_runtime.errors import ScanError
from bt_runtime.scans import limits
from bt_runtime.scans.volume import Volume, placed_volume
from bt_runtime.scans.voxels import Block, Packing, in_millimetres, spatial_shape, voxels_in

_PACKINGS: dict[str, Packing] = {"raw": None, "gzip": "gzip", "gz": "gzip", "bzip2": "bzip2", "bz2": "bzip2"}
_TO_LPS = {
    **dict.fromkeys(("left-posterior-superior", "lps"), (1, 1, 1, 1)),
    **dict.fromkeys(("left-anterior-superior", "las"), (1, -1, 1, 1)),
    **dict.fromkeys(("right-anterior-superior", "ras"), (-1, -1, 1, 1)),
}
_UNIT_MM = {"m": 1000.0, "cm": 10.0, "um": 0.001, "micron": 0.001, "microns": 0.001}
_NO_ORIENTATION = "the header gives no orientation; the axes were taken as left, posterior, superior"
_SEVERAL_FILES = re.compile(rb"^data ?file: *(LIST\b|\S*%\d*d\S* +-?\d)", re.MULTILINE)
_HEADER_END = re.compile(rb"\n\r?\n|\Z")


def data_names(data: bytes) -> list[str]:
    """The file that a detached header names."""
    header, _ = _header(data)
    return [header["datafile"]] if "datafile" in header else []


def read(data: bytes, detached: bytes | None = None) -> Volume:
    """`detached` is the file that the header names."""
    header, header_bytes = _header(data)
    if (encoding := header["encoding"].lower()) not in _PACKINGS:
        raise ScanError(f"its voxels are encoded as {encoding[:16]}; save it as raw or gzip")
    sizes, steps = _spatial_axes(header)
    dtype = _dtype(header)
    shape = spatial_shape(sizes, dtype, "NRRD")
    stored = data[header_bytes:] if detached is None else detached
    if skipped_lines := header.get("lineskip", 0):
        stored = stored.split(b"\n", skipped_lines)[-1]
    voxels = voxels_in(stored, Block(shape, dtype, header.get("byteskip", 0)), _PACKINGS[encoding])

    space = header.get("space", "").lower().removesuffix("-time")
    unit_mm = _UNIT_MM.get((header.get("spaceunits") or header.get("units") or [""])[0], 1.0)
    affine, notes = in_millimetres(_affine(steps, header.get("spaceorigin", ())), shape, unit_mm)
    if space not in _TO_LPS:
        notes += (_NO_ORIENTATION,)
    volume = placed_volume(voxels, np.diag(_TO_LPS.get(space, _TO_LPS["lps"])) @ affine, notes)
    return volume._replace(is_measured=len(steps) >= 3)


def _header(data: bytes) -> tuple[dict[str, Any], int]:
    """The fields, under their names without spaces, and their length in bytes."""
    end = next(_HEADER_END.finditer(data, 0, limits.MAX_HEADER_BYTES)).end()
    if _SEVERAL_FILES.search(data, 0, end):
        raise ScanError("its voxels lie in several files; save it as one .nrrd file")
    fields = nrrd.read_header(io.BytesIO(data[:end]))
    header = {name.replace(" ", ""): value for name, value in fields.items()}
    if missing := [name for name in ("type", "sizes", "encoding") if name not in header]:
        raise ScanError(f"the header has no {missing[0]}; the file is truncated or damaged")
    return header, end


def _dtype(header: dict[str, Any]) -> np.dtype[Any]:
    """pynrrd tells it only of what it has read, so it reads one voxel."""
    one_voxel = {"dimension": 1, "sizes": np.array([1]), "encoding": "raw"}
    stated = {name: header[name] for name in ("type", "endian") if name in header}
    return np.asarray(nrrd.read_data(one_voxel | stated, io.BytesIO(bytes(8)))).dtype


def _spatial_axes(header: dict[str, Any]) -> tuple[list[int], list[NDArray[Any]]]:
    """The sizes, with those of lists and colours last, and the step along each axis in space, if it is known."""
    sizes = header["sizes"].tolist()
    if "spacedirections" not in header:
        spacings = header.get("spacings", np.array([]))[:3]
        return sizes, list(np.eye(3)[: len(spacings)] * spacings[:, None]) if np.isfinite(spacings).all() else []
    steps = [np.asarray(np.nan if step is None else step) for step in header["spacedirections"]]
    in_space = [axis for axis, step in enumerate(steps) if np.isfinite(step).all()]
    spatial_sizes = [sizes[axis] for axis in in_space] + [1] * (3 - len(in_space))
    other_sizes = [size for axis, size in enumerate(sizes) if axis not in in_space]
    return spatial_sizes + other_sizes, [steps[axis][:3] for axis in in_space]


def _affine(steps: list[NDArray[Any]], origin: Any) -> NDArray[np.float64]:
    affine = np.eye(4)
    for axis, step in enumerate(steps[:3]):
        affine[: len(step), axis] = step
    if len(steps) == 2:
        affine[:3, 2] = np.cross(affine[:3, 0], affine[:3, 1])
    affine[: len(origin[:3]), 3] = origin[:3]
    return affine
