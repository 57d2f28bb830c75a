"""An exam's key images as one series of secondary captures."""

from collections.abc import Sequence

import cv2
from highdicom import sc
from pydicom import Dataset

from bt_runtime.decision import StudyResult
from bt_runtime.reports.heading import NOTICE, Edition, header_of, inherit_losses
from bt_runtime.reports.key_images import SIDES, KeyImage
from bt_runtime.reports.stored import stored_slice
from bt_runtime.reports.tables import verdict

_SERIES_NUMBER = 9900  # and the revision
_LINE_HEIGHT = 20


def captures(study: StudyResult, pictures: Sequence[KeyImage], edition: Edition) -> list[Dataset]:
    return [_capture(study, picture, number, edition) for number, picture in enumerate(pictures, 1)]


def _capture(study: StudyResult, shown: KeyImage, number: int, edition: Edition) -> Dataset:
    # A PACS keeps the images of earlier revisions, so each one says which it belongs to.
    lines = (
        f"RESEARCH USE ONLY - UNVERIFIED - revision {edition.revision}",
        f"Exam: {verdict(study)}, {edition.time:%H:%M}",
        shown.caption,
    )
    picture = cv2.copyMakeBorder(shown.picture, len(lines) * _LINE_HEIGHT + 8, 0, 0, 0, cv2.BORDER_CONSTANT)
    for row, line in enumerate(lines, 1):
        cv2.putText(picture, line, (6, row * _LINE_HEIGHT), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255,) * 3, 1, cv2.LINE_AA)
    frame, _, plane = stored_slice(shown.series, shown.slice_index)
    source = edition.evidence_for(frame)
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
        patient_orientation=(SIDES[plane or "axial"][1], "P" if plane in ("axial", None) else "F"),
        **edition.equipment(verdict(study)),
    )
    if plane is None:
        capture.PatientOrientation = []
    capture.BodyPartExamined, capture.ImageComments = "HEAD", NOTICE
    capture.SourceImageSequence = [link := Dataset()]
    link.ReferencedSOPClassUID, link.ReferencedSOPInstanceUID = source.SOPClassUID, source.SOPInstanceUID
    if frame.in_file is not None:
        link.ReferencedFrameNumber = frame.in_file + 1
    header = header_of(frame.file)
    inherit_losses(capture, header)
    # Our own lettering names nobody, but the source's may.
    capture.BurnedInAnnotation = "YES" if header.get("BurnedInAnnotation") == "YES" else "NO"
    return edition.stamp(capture)
