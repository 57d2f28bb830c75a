"""A series' tumour mask as a DICOM Segmentation, with a frame on each of its stored slices."""

import threading
from collections.abc import Sequence

import highdicom
import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, uid
from pydicom.sr.coding import Code
from pydicom.valuerep import format_number_as_ds

from bt_runtime.errors import ScanError
from bt_runtime.reports.heading import (
    NOTICE,
    PRODUCT,
    Edition,
    derived_uid,
    header_of,
    inherit_losses,
    instance_uid_of,
    short,
)
from bt_runtime.reports.repeated_items import Values, repeat_item
from bt_runtime.scans import Frame
from bt_runtime.scans.geometry import usual_step_mm

_SERIES_NUMBER = 9800  # and the revision
_ABNORMAL = Code("49755003", "SCT", "Morphologically abnormal structure")
_NEOPLASM = Code("108369006", "SCT", "Neoplasm")
_ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
# highdicom loads the standard's tables on first use, and threads that met there would each load 100 MB of them.
_ONE_AT_A_TIME = threading.Lock()


def segmentation(frames: Sequence[Frame], mask: NDArray[np.uint8], edition: Edition) -> Dataset:
    """`mask` is indexed by column, row and frame. Raises `ScanError` unless the frames say where they lie."""
    if len({frame.position_mm for frame in frames} - {None}) < len(frames) or not frames[0].grid.is_in_mm:
        raise ScanError("its tags don't give each slice's position, orientation and pixel spacing")
    if _thickness_mm(frames) is None:
        raise ScanError("its tags don't give the slice's thickness")
    planes = mask.T
    if _runs_against_its_normal(frames[0]):  # ITK's readers would stack the frames the wrong way
        frames, planes = frames[::-1], planes[::-1]
    source = header_of(frames[0].file)
    with _ONE_AT_A_TIME:
        dataset = _of_first_frame(frames, planes[:1], source, edition)
    inherit_losses(dataset, source)
    edition.stamp(dataset)
    _extend(dataset, frames, planes)
    return dataset


def _runs_against_its_normal(frame: Frame) -> bool:
    assert frame.grid.cosines and frame.grid.plane
    return bool(np.linalg.det([frame.grid.cosines[:3], frame.grid.cosines[3:], frame.grid.plane.normal]) < 0)


def _of_first_frame(frames: Sequence[Frame], plane: NDArray[np.uint8], source: Dataset, edition: Edition) -> Dataset:
    first, grid = frames[0], frames[0].grid
    assert grid.cosines and first.origin_mm
    # A plain slice stands for the source, whose own tags may be spread over functional groups, or misspelled.
    image = edition.evidence(SOPClassUID=uid.MRImageStorage, SeriesInstanceUID=first.identity.series_uid)
    image.FrameOfReferenceUID = source.get("FrameOfReferenceUID") or derived_uid(image.SeriesInstanceUID, "place")
    image.Modality, (image.Rows, image.Columns) = "MR", grid.shape
    image.ImageOrientationPatient, image.ImagePositionPatient = _decimals(grid.cosines), _decimals(first.origin_mm)
    image.PixelSpacing, image.SliceThickness = _decimals(grid.spacing), _thickness_mm(frames)
    image.SpacingBetweenSlices = _step_mm(frames) or image.SliceThickness

    algorithm = highdicom.AlgorithmIdentificationSequence(
        short(f"{PRODUCT} {edition.info.name}"), _ARTIFICIAL_INTELLIGENCE, edition.model_version
    )
    names = "segmentation", first.identity.series_uid, instance_uid_of(first), first.in_file
    dataset = highdicom.seg.Segmentation(
        [image],
        plane,
        "BINARY",
        [highdicom.seg.SegmentDescription(1, "tumor", _ABNORMAL, _NEOPLASM, "AUTOMATIC", algorithm)],
        edition.uid(*names, "series"),
        _SERIES_NUMBER + edition.revision,
        edition.uid(*names),
        1,
        device_serial_number="none",
        content_label="TUMOR",
        omit_empty_frames=False,
        **edition.equipment(f"mask of series {first.series_number}"),
    )
    dataset.ImageComments = NOTICE
    return dataset


def _extend(dataset: Dataset, frames: Sequence[Frame], planes: NDArray[np.uint8]) -> None:
    """From the first frame to all. highdicom would take several times as long over them as the model does."""
    dataset.NumberOfFrames = len(frames)
    dataset.add_new("PixelData", "OB", np.packbits(planes, bitorder="little").tobytes())

    (groups,) = dataset.PerFrameFunctionalGroupsSequence
    groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedFrameNumber = 1
    of_frames: Values = {
        **_references(frames),
        "ReferencedFrameNumber": [None if one.in_file is None else str(one.in_file + 1) for one in frames],
        "ImagePositionPatient": ["\\".join(_decimals(one.origin_mm or ())) for one in frames],
        "DimensionIndexValues": [np.array([1, number + 1], "<u4").tobytes() for number in range(len(frames))],
    }
    repeat_item(dataset, "PerFrameFunctionalGroupsSequence", of_frames)
    of_files = _references(list({instance_uid_of(one): one for one in frames}.values()))
    repeat_item(dataset, "SourceImageSequence", of_files)
    repeat_item(dataset.ReferencedSeriesSequence[0], "ReferencedInstanceSequence", of_files)


def _references(frames: Sequence[Frame]) -> Values:
    return {
        "ReferencedSOPClassUID": [one.sop_class or uid.MRImageStorage for one in frames],
        "ReferencedSOPInstanceUID": [instance_uid_of(one) for one in frames],
    }


def _step_mm(frames: Sequence[Frame]) -> str | None:
    step_mm = usual_step_mm(sorted(one.position_mm or 0 for one in frames))
    return format_number_as_ds(round(step_mm, 6)) if step_mm else None


def _thickness_mm(frames: Sequence[Frame]) -> str | None:
    stated_mm = frames[0].grid.thickness_mm
    return format_number_as_ds(stated_mm) if stated_mm and stated_mm > 0 else _step_mm(frames)


def _decimals(values: Sequence[float]) -> list[str]:
    return [format_number_as_ds(value) for value in values]
