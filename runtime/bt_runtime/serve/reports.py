"""A series' result as DICOM: a TID 1500 structured report, and the key slices as secondary captures."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, BinaryIO, cast

import cv2
import numpy as np
import pydicom
from highdicom import sc, sr
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes

from bt_runtime import __version__
from bt_runtime.decision import ANY_TUMOUR, Result
from bt_runtime.model import ModelInfo
from bt_runtime.reports.draw import draw, key_slices
from bt_runtime.reports.stored import Stored, stored_slice
from bt_runtime.scans.dicom_tags import Tags
from bt_runtime.serve.spool import digest

PRODUCT = "bt-edge"
RESULT_CLASSES = (uid.ComprehensiveSRStorage, uid.SecondaryCaptureImageStorage)
NOTICE = "For research use only. Not a medical device. No person has verified this result."

_NEOPLASM = ["108369006", "SCT", "Neoplasm"]
_SCHEME = "99BTEDGE"
_PICTURE_SIZE, _CAPTION_HEIGHT = 512, 48
_SERIES_NUMBER = 9900
_COPIED = (
    *("PatientName", "PatientID", "IssuerOfPatientID", "PatientBirthDate", "PatientSex"),
    *("StudyDate", "StudyTime", "StudyID", "StudyDescription", "AccessionNumber", "ReferringPhysicianName"),
)
_REFERENCES = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID")
_SCREEN_DIRECTIONS = {"axial": ("L", "P"), "coronal": ("L", "F"), "sagittal": ("P", "F")}


@dataclass(frozen=True)
class Edition:
    """All that sets one telling of a result apart. The same edition has the same UIDs, however often it is made."""

    series: str  # the spool's key, and which part of the series this is
    content: str  # stands for the images
    revision: int
    received: datetime
    model_version: str
    replaces: Sequence[dict[str, str]]  # references to the reports of the revision before

    def uid(self, *names: object) -> str:
        return _uid(self.series, self.content, self.revision, self.model_version, *names)


def is_ours(tags: Tags) -> bool:
    return tags.text("Manufacturer") == PRODUCT


def reference(report: Dataset) -> dict[str, str]:
    return {keyword: str(report.get(keyword)) for keyword in _REFERENCES}


def study_uid(result: Result) -> str:
    """The study that the result is filed under."""
    return result.study_uid or _uid(result.series_uid, "study")


def documents(result: Result, info: ModelInfo, edition: Edition) -> list[Dataset]:
    """The report comes first. The patient, the study and the series all come from the result's own files."""
    assert result.scan
    keys = key_slices(result)
    key = stored_slice(result, keys[0])
    with key.frame.file.open()[0] as stream:
        header = pydicom.dcmread(cast(BinaryIO, stream), stop_before_pixels=True, force=True)
    known = {"SOPClassUID": header.get("SOPClassUID") or uid.MRImageStorage, "SeriesInstanceUID": result.series_uid}
    known["StudyInstanceUID"] = study_uid(result)
    images = {
        frame.file.source: _stub(known | {"SOPInstanceUID": frame.instance_uid or _uid(frame.file.source)})
        for frame in result.scan.frames
    }
    made = [_report(result, key, images, info, edition)]
    for number, (index, picture) in enumerate(draw(result, keys, info, _PICTURE_SIZE), 1):
        shown = stored_slice(result, index)
        made.append(_capture(result, shown, picture, number, images[shown.frame.file.source], info, edition))
    for dataset in made:
        dataset.SpecificCharacterSet = "ISO_IR 192"
        for keyword in _COPIED:  # as they are, however they are spelled, so that the PACS files them together
            with contextlib.suppress(KeyError, ValueError, TypeError):
                setattr(dataset, keyword, str(header[keyword].value or ""))
        dataset.ContentDate = dataset.InstanceCreationDate = dataset.SeriesDate = f"{edition.received:%Y%m%d}"
        dataset.ContentTime = dataset.InstanceCreationTime = dataset.SeriesTime = f"{edition.received:%H%M%S}"
    return made


def _report(result: Result, key: Stored, images: dict[str, Dataset], info: ModelInfo, edition: Edition) -> Dataset:
    assert result.label and result.probabilities
    image, index = images[key.frame.file.source], key.frame.in_file
    source = image.SOPClassUID, image.SOPInstanceUID, None if index is None else [index + 1]
    measured = dict(result.probabilities)
    if result.tumour_probability is not None:
        measured.setdefault(ANY_TUMOUR, result.tumour_probability)
    percent, probability = sr.CodedConcept("%", "UCUM", "percent"), _private("probability", "Probability")
    group: dict[str, Any] = {
        "tracking_identifier": sr.TrackingIdentifier(_uid(edition.series, "finding"), f"{PRODUCT} result"),
        "finding_type": _class_code(info, result.label),
        "algorithm_id": sr.AlgorithmIdentification(f"{PRODUCT} {info.name}", edition.model_version),
        "qualitative_evaluations": [sr.QualitativeEvaluation(_private("status", "Status"), _private(result.status))],
        "measurements": [
            sr.Measurement(_private(f"p {name}", f"{probability.meaning} of {name}"), round(100 * value, 2), percent)
            for name, value in measured.items()
        ],
    }
    finding: Any
    if result.lesion and key.box:
        x0, y0, x1, y1 = key.box
        corners = np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)])
        region = sr.ImageRegion("POLYLINE", corners, sr.SourceImageForRegion(*source))
        finding = sr.PlanarROIMeasurementsAndQualitativeEvaluations(referenced_region=region, **group)
    else:
        finding = sr.MeasurementsAndQualitativeEvaluations(
            source_images=[sr.SourceImageForMeasurementGroup(*source)], **group
        )
    remarks = filter(None, (NOTICE, result.reason and f"Uncertain: {result.reason}", *result.notes))
    finding[0].ContentSequence.extend([sr.TextContentItem(codes.DCM.Comment, text, "CONTAINS") for text in remarks])
    device = sr.DeviceObserverIdentifyingAttributes(_uid(PRODUCT), PRODUCT, model_name=info.name)
    context = sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device))
    content = sr.MeasurementReport(
        context, codes.LN.MRIUnspecifiedBodyRegion, [finding], codes.DCM.ImagingMeasurementReport
    )
    return sr.ComprehensiveSR(
        list(images.values()),
        content[0],
        _uid(edition.series, "reports"),
        _SERIES_NUMBER,
        edition.uid("report"),
        edition.revision,
        is_complete=True,
        previous_versions=[_stub(earlier) for earlier in edition.replaces] or None,
        **_equipment(info, edition, "report"),
    )


def _capture(
    result: Result, one: Stored, picture: Any, number: int, source: Dataset, info: ModelInfo, edition: Edition
) -> Dataset:
    picture = cv2.copyMakeBorder(picture, _CAPTION_HEIGHT, 0, 0, 0, cv2.BORDER_CONSTANT)
    verdict = f"Series: {result.label} {result.confidence:.0%}" + (", uncertain" if result.status != "ok" else "")
    for y, line in ((19, "RESEARCH USE ONLY - UNVERIFIED"), (40, verdict)):
        cv2.putText(picture, line, (6, y), cv2.FONT_HERSHEY_SIMPLEX, 0.55, (255, 255, 255), 1, cv2.LINE_AA)
    capture = sc.SCImage(
        cv2.cvtColor(picture, cv2.COLOR_BGR2RGB),
        "RGB",
        8,
        "PATIENT",
        source.StudyInstanceUID,
        edition.uid("captures"),
        _SERIES_NUMBER + edition.revision,
        edition.uid("capture", number),
        number,
        patient_orientation=_SCREEN_DIRECTIONS[one.plane or "axial"],
        **_equipment(info, edition, "key slices"),
    )
    if one.plane is None:
        capture.PatientOrientation = []
    capture.BodyPartExamined, capture.BurnedInAnnotation, capture.ImageComments = "HEAD", "YES", NOTICE
    capture.SourceImageSequence = [link := Dataset()]
    link.ReferencedSOPClassUID, link.ReferencedSOPInstanceUID = source.SOPClassUID, source.SOPInstanceUID
    if one.frame.in_file is not None:
        link.ReferencedFrameNumber = one.frame.in_file + 1
    return capture


def _equipment(info: ModelInfo, edition: Edition, what: str) -> dict[str, Any]:
    return {
        "manufacturer": PRODUCT,
        "manufacturer_model_name": _short(info.name),
        "software_versions": [__version__, edition.model_version],
        "series_description": f"{PRODUCT} {what}, RESEARCH USE ONLY",
    }


def _class_code(info: ModelInfo, name: str) -> sr.CodedConcept:
    known = {ANY_TUMOUR: _NEOPLASM} | info.codes
    return sr.CodedConcept(*known[name]) if name in known else _private(name)


def _private(value: str, meaning: str | None = None) -> sr.CodedConcept:
    is_plain = len(value) <= 16 and value.isascii() and _short(value) == value
    return sr.CodedConcept(value if is_plain else digest(value)[:16], _SCHEME, _short(meaning or value))


def _short(text: str) -> str:
    """As DICOM's long string allows."""
    return "".join(c if c.isprintable() and c != "\\" else "_" for c in text)[:64]


def _stub(references: dict[str, Any]) -> Dataset:
    """Evidence for highdicom, which would refuse the missing and misspelled tags of a real image."""
    dataset = Dataset()
    for keyword, value in (
        dict.fromkeys(set(_COPIED) - {"IssuerOfPatientID", "StudyDescription"}) | references
    ).items():
        setattr(dataset, keyword, value)
    return dataset


def _uid(*names: object) -> str:
    return uid.generate_uid(entropy_srcs=[PRODUCT, ascii(names)])
