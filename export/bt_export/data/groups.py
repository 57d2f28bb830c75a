"""The group that a scan's own tags or name give it."""

from typing import BinaryIO, cast

import pydicom

from bt_runtime.scans import Series


def group_of(series: Series, slice_count: int) -> str:
    """DICOM's patient id, or else the study, series or volume; "" for a lone picture."""
    if series.frames:
        return (series.series_uid and _patient_id(series)) or series.study_uid or series.series_uid or series.source
    return "" if series.is_picture and slice_count == 1 else series.source


def _patient_id(series: Series) -> str:
    """Read here, because the runtime decodes no tag that names a person."""
    with series.files[0].open()[0] as stream:
        header = cast(BinaryIO, stream)
        dataset = pydicom.dcmread(header, stop_before_pixels=True, force=True, specific_tags=["PatientID"])
    return str(dataset.get("PatientID") or "").strip()
