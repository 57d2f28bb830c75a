"""A series' tumour mask as a DICOM Segmentation, with a frame on each of its stored slices."""

# It is written tag by tag, because highdicom takes a second and 170 MB to make its first one. The tests validate it.

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.tag import Tag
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
    item,
    short,
)
from bt_runtime.reports.repeated_items import Values, repeat_item
from bt_runtime.scans import Frame
from bt_runtime.scans.geometry import usual_step_mm

_SERIES_NUMBER = 9800  # and the revision
_SEGMENT = 1
_ONE_BIT_A_PIXEL = {
    "SegmentationType": "BINARY",
    "SamplesPerPixel": 1,
    "PhotometricInterpretation": "MONOCHROME2",
    "PresentationLUTShape": "IDENTITY",
    "PixelRepresentation": 0,
    "BitsAllocated": 1,
    "BitsStored": 1,
    "HighBit": 0,
}
# What tells two frames apart, each with the functional group that holds it.
_DIMENSIONS = {
    "ReferencedSegmentNumber": "SegmentIdentificationSequence",
    "ImagePositionPatient": "PlanePositionSequence",
}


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
    series_uid = edition.evidence_for(frames[0]).SeriesInstanceUID
    dataset = edition.stamp(_identified(frames[0], edition))
    dataset.FrameOfReferenceUID = source.get("FrameOfReferenceUID") or derived_uid(series_uid, "place")
    dataset.SegmentSequence = [_tumour_segment(edition)]
    dataset.update(item(**_ONE_BIT_A_PIXEL))
    dataset.NumberOfFrames, dataset.Rows, dataset.Columns = planes.shape
    dataset.add_new("PixelData", "OB", np.packbits(planes, bitorder="little").tobytes())
    inherit_losses(dataset, source)
    _add_geometry(dataset, frames)
    _add_frames(dataset, frames)
    _add_source_files(dataset, frames, series_uid)
    return dataset


def _runs_against_its_normal(frame: Frame) -> bool:
    assert frame.grid.cosines and frame.grid.plane
    return bool(np.linalg.det([frame.grid.cosines[:3], frame.grid.cosines[3:], frame.grid.plane.normal]) < 0)


def _identified(first: Frame, edition: Edition) -> Dataset:
    """A new object in a series of its own, which says what made it."""
    names = "segmentation", first.identity.series_uid, instance_uid_of(first), first.in_file
    equipment = edition.equipment(f"mask of series {first.series_number}")
    dataset = item(
        SOPClassUID=uid.SegmentationStorage,
        SOPInstanceUID=edition.uid(*names),
        InstanceNumber=1,
        StudyInstanceUID=edition.heading.tags.StudyInstanceUID,
        SeriesInstanceUID=edition.uid(*names, "series"),
        SeriesNumber=_SERIES_NUMBER + edition.revision,
        SeriesDescription=equipment["series_description"],
        Modality="SEG",
        Manufacturer=equipment["manufacturer"],
        ManufacturerModelName=equipment["manufacturer_model_name"],
        SoftwareVersions=equipment["software_versions"],
        DeviceSerialNumber="none",
        ImageType=["DERIVED", "PRIMARY"],
        ImageComments=NOTICE,
        ContentLabel="TUMOR",
        ContentDescription="",
        LossyImageCompression="00",
        PositionReferenceIndicator="",
        SegmentsOverlap="NO",
    )
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def _tumour_segment(edition: Edition) -> Dataset:
    name = short(f"{PRODUCT} {edition.info.name}")
    algorithm = item(
        AlgorithmFamilyCodeSequence=_coded("123110", "DCM", "Artificial Intelligence"),
        AlgorithmName=name,
        AlgorithmVersion=edition.model_version,
    )
    return item(
        SegmentNumber=_SEGMENT,
        SegmentLabel="tumor",
        SegmentedPropertyCategoryCodeSequence=_coded("49755003", "SCT", "Morphologically abnormal structure"),
        SegmentedPropertyTypeCodeSequence=_coded("108369006", "SCT", "Neoplasm"),
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName=name,
        SegmentationAlgorithmIdentificationSequence=[algorithm],
    )


def _add_geometry(dataset: Dataset, frames: Sequence[Frame]) -> None:
    """What all the frames share, and how they are indexed."""
    grid, thickness_mm = frames[0].grid, _thickness_mm(frames)
    assert grid.cosines
    measures = item(
        PixelSpacing=_decimals(grid.spacing),
        SliceThickness=thickness_mm,
        SpacingBetweenSlices=_step_mm(frames) or thickness_mm,
    )
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=_decimals(grid.cosines))],
        PixelMeasuresSequence=[measures],
        SegmentIdentificationSequence=[item(ReferencedSegmentNumber=_SEGMENT)],
    )
    dataset.SharedFunctionalGroupsSequence = [shared]

    index_uid = derived_uid(dataset.SOPInstanceUID, "dimensions")
    dataset.DimensionOrganizationSequence = [item(DimensionOrganizationUID=index_uid)]
    dataset.DimensionIndexSequence = [
        item(DimensionOrganizationUID=index_uid, DimensionIndexPointer=Tag(keyword), FunctionalGroupPointer=Tag(group))
        for keyword, group in _DIMENSIONS.items()
    ]


def _add_frames(dataset: Dataset, frames: Sequence[Frame]) -> None:
    """Each frame's place, and the stored slice that it lies on."""
    source = item(
        ReferencedSOPClassUID=None,
        ReferencedSOPInstanceUID=None,
        ReferencedFrameNumber=None,
        SpatialLocationsPreserved="YES",
        PurposeOfReferenceCodeSequence=_coded("121322", "DCM", "Source image for image processing operation"),
    )
    derivation = item(SourceImageSequence=[source], DerivationCodeSequence=_coded("113076", "DCM", "Segmentation"))
    groups = item(
        DerivationImageSequence=[derivation],
        FrameContentSequence=[item(DimensionIndexValues=None)],
        PlanePositionSequence=[item(ImagePositionPatient=None)],
    )
    values: Values = {
        **_references(frames),
        "ReferencedFrameNumber": [None if one.in_file is None else str(one.in_file + 1) for one in frames],
        "ImagePositionPatient": ["\\".join(_decimals(one.origin_mm or ())) for one in frames],
        "DimensionIndexValues": [np.array([_SEGMENT, index + 1], "<u4").tobytes() for index in range(len(frames))],
    }
    repeat_item(dataset, "PerFrameFunctionalGroupsSequence", groups, values)


def _add_source_files(dataset: Dataset, frames: Sequence[Frame], series_uid: str) -> None:
    values = _references(list({instance_uid_of(one): one for one in frames}.values()))
    reference, series = item(**dict.fromkeys(values)), item(SeriesInstanceUID=series_uid)
    repeat_item(series, "ReferencedInstanceSequence", reference, values)
    repeat_item(dataset, "SourceImageSequence", reference, values)
    dataset.ReferencedSeriesSequence = [series]


def _coded(value: str, scheme: str, meaning: str) -> list[Dataset]:
    return [item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)]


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
