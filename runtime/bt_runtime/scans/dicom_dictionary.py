"""The DICOM tags that are read. Any other is passed over."""

from typing import NamedTuple


class Entry(NamedTuple):
    """A tag, and how its value is encoded where a file doesn't say."""

    tag: int
    vr: bytes
    creator: bytes = b""  # of a private tag, in upper case: it means nothing under another


# Sequences of one item, whose tags describe a frame of an enhanced file.
FUNCTIONAL_GROUPS = {
    "MRTimingAndRelatedParametersSequence": 0x0018_9112,
    "MREchoSequence": 0x0018_9114,
    "MRModifierSequence": 0x0018_9115,
    "MRDiffusionSequence": 0x0018_9117,
    "MRImageFrameTypeSequence": 0x0018_9226,
    "FrameAnatomySequence": 0x0020_9071,
    "FrameContentSequence": 0x0020_9111,
    "PlanePositionSequence": 0x0020_9113,
    "PlaneOrientationSequence": 0x0020_9116,
    "UnassignedSharedConvertedAttributesSequence": 0x0020_9170,
    "UnassignedPerFrameConvertedAttributesSequence": 0x0020_9171,
    "PixelMeasuresSequence": 0x0028_9110,
    "PixelValueTransformationSequence": 0x0028_9145,
}
PIXEL_KEYWORDS = {0x7FE0_0008: "FloatPixelData", 0x7FE0_0009: "DoubleFloatPixelData", 0x7FE0_0010: "PixelData"}

ENTRIES = {
    **{keyword: Entry(tag, b"SQ") for keyword, tag in FUNCTIONAL_GROUPS.items()},
    "MediaStorageSOPClassUID": Entry(0x0002_0002, b"UI"),
    "TransferSyntaxUID": Entry(0x0002_0010, b"UI"),
    "DirectoryRecordSequence": Entry(0x0004_1220, b"SQ"),
    "ReferencedFileID": Entry(0x0004_1500, b"CS"),
    "SpecificCharacterSet": Entry(0x0008_0005, b"CS"),
    "ImageType": Entry(0x0008_0008, b"CS"),
    "SOPClassUID": Entry(0x0008_0016, b"UI"),
    "SOPInstanceUID": Entry(0x0008_0018, b"UI"),
    "Modality": Entry(0x0008_0060, b"CS"),
    "Manufacturer": Entry(0x0008_0070, b"LO"),
    "CodeValue": Entry(0x0008_0100, b"SH"),
    "CodeMeaning": Entry(0x0008_0104, b"LO"),
    "SeriesDescription": Entry(0x0008_103E, b"LO"),
    "AnatomicRegionSequence": Entry(0x0008_2218, b"SQ"),
    "FrameType": Entry(0x0008_9007, b"CS"),
    "ComplexImageComponent": Entry(0x0008_9208, b"CS"),
    "AcquisitionContrast": Entry(0x0008_9209, b"CS"),
    "PatientName": Entry(0x0010_0010, b"PN"),
    "PatientID": Entry(0x0010_0020, b"LO"),
    "IssuerOfPatientID": Entry(0x0010_0021, b"LO"),
    "PatientBirthDate": Entry(0x0010_0030, b"DA"),
    "BodyPartExamined": Entry(0x0018_0015, b"CS"),
    "ScanningSequence": Entry(0x0018_0020, b"CS"),
    "MRAcquisitionType": Entry(0x0018_0023, b"CS"),
    "SequenceName": Entry(0x0018_0024, b"SH"),
    "SliceThickness": Entry(0x0018_0050, b"DS"),
    "RepetitionTime": Entry(0x0018_0080, b"DS"),
    "EchoTime": Entry(0x0018_0081, b"DS"),
    "InversionTime": Entry(0x0018_0082, b"DS"),
    "EchoNumbers": Entry(0x0018_0086, b"IS"),
    "PulseSequenceName": Entry(0x0018_9005, b"SH"),
    "InversionRecovery": Entry(0x0018_9009, b"CS"),
    "EchoPlanarPulseSequence": Entry(0x0018_9018, b"CS"),
    "EffectiveEchoTime": Entry(0x0018_9082, b"FD"),
    "DiffusionBValue": Entry(0x0018_9087, b"FD"),
    "ArterialSpinLabelingContrast": Entry(0x0018_9250, b"CS"),
    "StudyInstanceUID": Entry(0x0020_000D, b"UI"),
    "SeriesInstanceUID": Entry(0x0020_000E, b"UI"),
    "SeriesNumber": Entry(0x0020_0011, b"IS"),
    "AcquisitionNumber": Entry(0x0020_0012, b"IS"),
    "InstanceNumber": Entry(0x0020_0013, b"IS"),
    "ImagePositionPatient": Entry(0x0020_0032, b"DS"),
    "ImageOrientationPatient": Entry(0x0020_0037, b"DS"),
    "NumberOfTemporalPositions": Entry(0x0020_0105, b"IS"),
    "SamplesPerPixel": Entry(0x0028_0002, b"US"),
    "PhotometricInterpretation": Entry(0x0028_0004, b"CS"),
    "PlanarConfiguration": Entry(0x0028_0006, b"US"),
    "NumberOfFrames": Entry(0x0028_0008, b"IS"),
    "Rows": Entry(0x0028_0010, b"US"),
    "Columns": Entry(0x0028_0011, b"US"),
    "PixelSpacing": Entry(0x0028_0030, b"DS"),
    "PixelAspectRatio": Entry(0x0028_0034, b"IS"),
    "BitsAllocated": Entry(0x0028_0100, b"US"),
    "BitsStored": Entry(0x0028_0101, b"US"),
    "PixelRepresentation": Entry(0x0028_0103, b"US"),
    "PixelPaddingValue": Entry(0x0028_0120, b"US"),
    "PixelPaddingRangeLimit": Entry(0x0028_0121, b"US"),
    "RescaleIntercept": Entry(0x0028_1052, b"DS"),
    "RescaleSlope": Entry(0x0028_1053, b"DS"),
    "SharedFunctionalGroupsSequence": Entry(0x5200_9229, b"SQ"),
    "PerFrameFunctionalGroupsSequence": Entry(0x5200_9230, b"SQ"),
    # Each vendor's own
    "SiemensBValue": Entry(0x0019_100C, b"IS", b"SIEMENS MR HEADER"),
    "GePulseSequence": Entry(0x0019_109C, b"LO", b"GEMS_ACQU_01"),
    "GeComponent": Entry(0x0043_102F, b"SS", b"GEMS_PARM_01"),
    "GeBValue": Entry(0x0043_1039, b"IS", b"GEMS_PARM_01"),
    "UihBValue": Entry(0x0065_1009, b"FD", b"IMAGE PRIVATE HEADER"),
    "PhilipsBValue": Entry(0x2001_1003, b"FL", b"PHILIPS IMAGING DD 001"),
    "PhilipsTechnique": Entry(0x2001_1020, b"LO", b"PHILIPS IMAGING DD 001"),
}


def creator_tag(private_tag: int) -> int:
    """The tag that says whose a private tag is."""
    return private_tag & 0xFFFF_0000 | (private_tag & 0xFF00) >> 8


VRS = {entry.tag: entry.vr for entry in ENTRIES.values()}
VRS |= {creator_tag(entry.tag): b"LO" for entry in ENTRIES.values() if entry.creator}
