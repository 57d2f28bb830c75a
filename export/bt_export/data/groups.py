"""The group that a scan's own tags give it."""

from functools import lru_cache

import pydicom

from bt_runtime.scans.files import find_again
from bt_runtime.scans.slices import Slice


def group_of(found: Slice) -> str:
    """DICOM's patient id, or else the study, series or volume; "" for an image."""
    if found.place is None:
        return ""
    return (found.place.series_uid and _patient_id(found.source)) or found.place.study_uid or found.place.stack


@lru_cache(maxsize=1)
def _patient_id(source: str) -> str:
    """Read here, because the runtime decodes no tag that names a person."""
    with find_again(source).open()[0] as stream:
        dataset = pydicom.dcmread(stream, stop_before_pixels=True, force=True, specific_tags=["PatientID"])
    return str(dataset.get("PatientID") or "").strip()
