"""Save a tumour mask as NIfTI, in its scan's own geometry."""

import gzip
import hashlib
import re
from pathlib import Path

import nibabel  # as a whole: threads that start at different modules of it get half-loaded ones
import numpy as np
from numpy.typing import NDArray

from bt_runtime.scans import RAS_TO_LPS, Volume
from bt_runtime.scans.files import MASK_ENDING
from bt_runtime.support import atomic_write

_MOST_SPARSE = 8  # times the slices that are there


def write_mask(folder: Path, source: str, mask: NDArray[np.uint8], volume: Volume) -> Path:
    """The name holds a hash of the source and the content, so a mask never replaces another."""
    if (places := volume.places()) is not None and len(places) <= round(places[-1]) < _MOST_SPARSE * len(places):
        # NIfTI has even slices only, so those that the scan lacks are left empty.
        spaced = np.zeros((*mask.shape[:2], round(places[-1]) + 1), np.uint8)
        spaced[..., places.round().astype(int)] = mask
        mask = spaced
    affine = RAS_TO_LPS @ (np.eye(4) if volume.affine is None else volume.affine)
    image = nibabel.Nifti1Image(mask, affine)
    image.set_qform(affine, code=1)
    image.set_sform(affine, code=1)
    image.header.set_xyzt_units("mm" if volume.is_measured else "unknown")
    data = gzip.compress(image.to_bytes(), compresslevel=1, mtime=0)

    name = re.sub(r"[^\w-]", "_", re.sub(r"(\.[A-Za-z]\w{1,3}){1,2}$", "", Path(source).name))[:60] or "scan"
    digest = hashlib.sha256(source.encode(errors="backslashreplace") + data).hexdigest()[:10]
    path = folder / f"{name}-{digest}{MASK_ENDING}"
    with atomic_write(path, durable=False) as stream:
        stream.write(data)
    return path
