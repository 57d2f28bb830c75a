"""An exam's answer as a TID 1500 structured report."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from highdicom import sr
from pydicom import Dataset
from pydicom.sr.codedict import codes

from bt_runtime.decision import ANY_TUMOUR, MeasuredLesion, StudyResult
from bt_runtime.model import ModelInfo
from bt_runtime.reasons import ReasonCode
from bt_runtime.reports.heading import NOTICE, PRODUCT, REFERENCES, Edition, as_subject, derived_uid, item, short
from bt_runtime.reports.key_images import KeyImage, series_title
from bt_runtime.reports.stored import stored_slice
from bt_runtime.reports.tables import lesion_size, verdict
from bt_runtime.scans import Frame
from bt_runtime.serve.disk import digest

_SCHEME = "99BTEDGE"
_SERIES_NUMBER = 9900
_NEOPLASM = ["108369006", "SCT", "Neoplasm"]
_PERCENT = sr.CodedConcept("%", "UCUM", "percent")
_WITHDRAWN = (
    "The earlier reports of this study are withdrawn. Their images have since arrived as another patient's or study's."
)


def report(study: StudyResult, pictures: Sequence[KeyImage], edition: Edition) -> Dataset:
    """The first group holds the answer, with the likeliest lesion. Each further lesion has a group of its own."""
    assert study.label and study.probabilities
    probabilities = dict(study.probabilities)
    if study.label == ANY_TUMOUR:  # the model names no type, and the likeliest would pass for a finding
        probabilities = {name: value for name, value in probabilities.items() if name == edition.info.background}
    if study.tumour_probability is not None:
        probabilities.setdefault(ANY_TUMOUR, study.tumour_probability)
    shares = [
        sr.Measurement(_private(f"p {name}", f"Probability of {name}"), round(100 * value, 2), _PERCENT)
        for name, value in probabilities.items()
    ]
    remarks = [NOTICE, study.reason and f"Uncertain: {study.reason}", *study.notes]
    for one in study.series:
        words = f"{series_title(one)}: {verdict(one)}", lesion_size(one), one.reason, *one.notes
        remarks.append("; ".join(filter(None, words)))

    own = [one for one in pictures if one.series is study.leading]
    finding = _class_code(edition.info, study.label)
    groups = [_group(edition, 0, finding, study.status, own[0] if own else None, shares, remarks)]
    for number, picture in enumerate((one for one in own[1:] if one.lesion), 1):
        groups.append(_group(edition, number, finding, study.status, picture))
    frames = [frame for one in study.series if one.label and one.scan for frame in one.scan.frames]
    is_complete = ReasonCode.INCOMPLETE not in study.reason_codes
    return _document(edition, groups, frames, verdict(study), is_complete)


def withdrawal(edition: Edition) -> Dataset:
    """It names the earlier reports as its predecessors, and gives no answer."""
    group = _group(edition, 0, _private("withdrawn"), "withdrawn", None, remarks=(NOTICE, _WITHDRAWN))
    return _document(edition, [group], [], "WITHDRAWN", is_complete=True)


def reference(document: Dataset) -> dict[str, str]:
    """What a later revision needs to name it."""
    return {keyword: str(document.get(keyword)) for keyword in REFERENCES}


def _group(
    edition: Edition,
    number: int,
    finding: sr.CodedConcept,
    status: str,
    picture: KeyImage | None,
    measurements: Sequence[sr.Measurement] = (),
    remarks: Iterable[str | None] = (),
) -> Any:
    name = f"{PRODUCT} lesion {number + 1}" if number else f"{PRODUCT} result"
    content: dict[str, Any] = {
        "tracking_identifier": sr.TrackingIdentifier(derived_uid(edition.key, "finding", number), name),
        "finding_type": finding,
        "algorithm_id": sr.AlgorithmIdentification(f"{PRODUCT} {edition.info.name}", edition.model_version),
        "qualitative_evaluations": [sr.QualitativeEvaluation(_private("status", "Status"), _private(status))],
        "measurements": [*measurements, *_sizes(picture.lesion if picture else None)] or None,
    }
    group: Any
    if picture is None:
        group = sr.MeasurementsAndQualitativeEvaluations(**content)
    else:
        frame, box, _ = stored_slice(picture.series, picture.slice_index)
        image = edition.evidence_for(frame)
        source = image.SOPClassUID, image.SOPInstanceUID, None if frame.in_file is None else [frame.in_file + 1]
        if box and picture.series.is_tumour:
            x0, y0, x1, y1 = box
            corners = np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)], float)
            region = sr.ImageRegion("POLYLINE", corners, sr.SourceImageForRegion(*source))
            group = sr.PlanarROIMeasurementsAndQualitativeEvaluations(referenced_region=region, **content)
        else:
            images = [sr.SourceImageForMeasurementGroup(*source)]
            group = sr.MeasurementsAndQualitativeEvaluations(source_images=images, **content)
    comments = [sr.TextContentItem(codes.DCM.Comment, text, "CONTAINS") for text in remarks if text]
    group[0].ContentSequence.extend(comments)
    return group


def _sizes(lesion: MeasuredLesion | None) -> list[sr.Measurement]:
    if not (lesion and lesion.volume_ml is not None and lesion.diameter_mm is not None):
        return []
    return [
        sr.Measurement(sr.CodedConcept("118565006", "SCT", "Volume"), lesion.volume_ml, _unit("ml", "milliliter")),
        sr.Measurement(sr.CodedConcept("103339001", "SCT", "Long axis"), lesion.diameter_mm, _unit("mm", "millimeter")),
    ]


def _document(edition: Edition, groups: list[Any], frames: list[Frame], finding: str, is_complete: bool) -> Dataset:
    device = sr.DeviceObserverIdentifyingAttributes(derived_uid(PRODUCT), PRODUCT, model_name=edition.info.name)
    context = sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device))
    title = codes.DCM.ImagingMeasurementReport
    content = sr.MeasurementReport(context, codes.LN.MRIUnspecifiedBodyRegion, groups, title)
    of_files = {frame.file.source: frame for frame in frames}.values()
    first, *others = [edition.evidence_for(frame) for frame in of_files] or [edition.evidence()]
    document = sr.ComprehensiveSR(
        [as_subject(first), *others],
        content[0],
        edition.uid("reports"),  # a PACS keeps a series' first description, so each revision has its own
        _SERIES_NUMBER,
        edition.uid("report"),
        edition.revision,
        is_complete=is_complete,
        previous_versions=[item(**earlier) for earlier in edition.replaces] or None,
        **edition.equipment(finding),
    )
    return edition.stamp(document)


def _class_code(info: ModelInfo, name: str) -> sr.CodedConcept:
    known = {ANY_TUMOUR: _NEOPLASM} | info.codes
    return sr.CodedConcept(*known[name]) if name in known else _private(name)


def _unit(value: str, meaning: str) -> sr.CodedConcept:
    return sr.CodedConcept(value, "UCUM", meaning)


def _private(value: str, meaning: str | None = None) -> sr.CodedConcept:
    is_plain = len(value) <= 16 and value.isascii() and short(value) == value
    return sr.CodedConcept(value if is_plain else digest(value)[:16], _SCHEME, short(meaning or value))
