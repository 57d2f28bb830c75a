"""Save a tumour mask in its scan's own geometry: as NIfTI, and for DICOM also as a Segmentation."""

import hashlib
import re
from datetime import datetime
from pathlib import Path

import nibabel  # as a whole: threads that start at different modules of it get half-loaded ones
import numpy as np
from isal import igzip
from numpy.typing import NDArray

from bt_runtime.errors import ScanError
from bt_runtime.inference.outcome import Kept
from bt_runtime.model import Model
from bt_runtime.scans import RAS_TO_LPS, Series, Volume
from bt_runtime.scans.files import MASK_ENDING, SEGMENTATION_ENDING
from bt_runtime.support import atomic_write

_MOST_SPARSE = 8  # times the slices that are there
_NO_SEGMENTATION = "its mask has no DICOM Segmentation"


def write_mask(folder: Path, model: Model, series: Series, mask: NDArray[np.uint8], volume: Volume) -> Kept:
    """The name holds a hash of the source and the content, so a mask never replaces another."""
    files = {MASK_ENDING: _nifti(mask, volume)}
    digest = hashlib.sha256(series.source.encode(errors="backslashreplace") + files[MASK_ENDING])
    notes: tuple[str, ...] = ()
    if series.frames:
        try:
            instance_uid, files[SEGMENTATION_ENDING] = _dicom(model, series, mask, digest.hexdigest())
            digest.update(instance_uid.encode())
        except ScanError as error:
            notes = (f"{_NO_SEGMENTATION}: {error}",)
        except Exception as error:  # pydicom raises many kinds on odd tags, and its messages may quote a patient's
            notes = (f"{_NO_SEGMENTATION}: its tags could not be copied ({type(error).__name__})",)

    name = re.sub(r"[^\w-]", "_", re.sub(r"(\.[A-Za-z]\w{1,3}){1,2}$", "", Path(series.source).name))[:60] or "scan"
    stem = f"{name}-{digest.hexdigest()[:10]}"
    for ending, data in files.items():
        with atomic_write(folder / f"{stem}{ending}", durable=False) as stream:
            stream.write(data)
    return Kept(str(folder / f"{stem}{MASK_ENDING}"), notes)


def _nifti(mask: NDArray[np.uint8], volume: Volume) -> bytes:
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
    return bytes(igzip.compress(image.to_bytes(), compresslevel=1, mtime=0))


def _dicom(model: Model, series: Series, mask: NDArray[np.uint8], content: str) -> tuple[str, bytes]:
    """The Segmentation's UID and its file."""
    from bt_runtime.reports.heading import Edition, Heading, encoded, model_version  # pydicom is slow to load
    from bt_runtime.reports.segmentation import segmentation

    heading, version = Heading.of_file(series.frames[0].file), model_version(model.info, model.checksum)
    edition = Edition(ascii((version, heading.values())), content, 0, datetime.now(), model.info, version, heading, ())
    dataset = segmentation(series.frames, mask, edition)
    return dataset.SOPInstanceUID, encoded(dataset)
