"""An exam's key images as one series of secondary captures."""

from collections.abc import Sequence

import cv2
import pydicom
from highdicom import sc
from pydicom import Dataset, uid

from bt_runtime.decision import StudyResult
from bt_runtime.reports.key_images import SIDES, KeyImage
from bt_runtime.reports.stored import stored_slice
from bt_runtime.reports.tables import verdict
from bt_runtime.scans import Frame
from bt_runtime.serve.heading import NOTICE, Edition
from bt_runtime.serve.reports import evidence_for

_SERIES_NUMBER = 9900  # and the revision
_LINE_HEIGHT = 20
_ALWAYS_LOSSY = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_LOSSY_TAGS = ("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod")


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
    source = evidence_for(frame, edition)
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
    _inherit(capture, frame)
    return edition.stamp(capture)


def _inherit(capture: Dataset, frame: Frame) -> None:
    """Our own lettering names nobody. What the source's pixels have lost or show, a capture has lost or shows too."""
    source = pydicom.dcmread(frame.file.source, stop_before_pixels=True, force=True)
    capture.BurnedInAnnotation = "YES" if source.get("BurnedInAnnotation") == "YES" else "NO"
    if source.get("LossyImageCompression") == "01" or source.file_meta.get("TransferSyntaxUID") in _ALWAYS_LOSSY:
        for keyword in filter(source.__contains__, _LOSSY_TAGS):
            capture.add(source[keyword])
        capture.LossyImageCompression = "01"
