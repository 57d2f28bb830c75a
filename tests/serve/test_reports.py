import subprocess
from dataclasses import replace
from datetime import datetime

import cv2
import highdicom
import nibabel
import numpy as np
import pydicom
import pytest

from bt_runtime.reports.heading import NOTICE, Edition, Heading
from bt_runtime.reports.key_images import key_images
from bt_runtime.serve.captures import captures
from bt_runtime.serve.reports import report, withdrawal
from tests.helpers import (
    SAGITTAL,
    as_datasets,
    dicom_bytes,
    enhanced,
    put,
    stack,
    whole_head,
    write_datasets,
    write_series,
)
from tests.serve.peers import tool

NOBODY = dict.fromkeys(("PatientName", "PatientID", "PatientBirthDate", "StudyInstanceUID"))
SCANS = {
    "tumour": lambda folder: write_series(folder, stack(), ImageOrientationPatient=SAGITTAL),
    "clear": lambda folder: write_series(folder, stack("....")),
    "one slice": lambda folder: write_series(folder, stack("T"), ImageOrientationPatient=None),
    "no patient": lambda folder: write_series(folder, stack(), **NOBODY),
    "latin-1": lambda folder: write_series(folder, stack(), SpecificCharacterSet="ISO_IR 100", PatientName="Ölz^Zoë"),
    "enhanced": lambda folder: put(folder / "a.dcm", dicom_bytes(enhanced(stack(), range(0, 24, 4)))).parent,
}


def edition_for(folder, info, revision=1):
    heading = Heading.of_images(sorted(folder.rglob("*.dcm")))
    return Edition("key", "content", revision, datetime(2026, 1, 2), info, "int8 abc", heading, ())


def documents(study, edition):
    pictures = key_images(study, edition.info, 512)
    return [report(study, pictures, edition), *captures(study, pictures, edition)]


def written(classifier, folder):
    study = classifier.predict_study(folder)
    made = documents(study, edition_for(folder, classifier.info))
    return study.leading, [put(folder.parent / f"{n}.dcm", dicom_bytes(one)) for n, one in enumerate(made)]


def assert_valid(path):
    checked = subprocess.run([tool("dciodvfy"), path], capture_output=True, text=True, errors="replace")
    assert "Error" not in checked.stderr, checked.stderr


@pytest.mark.parametrize("name", SCANS)
def test_results_are_valid_and_say_what_was_found(classifier, tmp_path, name):
    result, paths = written(classifier, SCANS[name](tmp_path / "scan"))
    for path in paths:
        assert_valid(path)
    report, source = highdicom.sr.srread(paths[0]), pydicom.dcmread(min((tmp_path / "scan").iterdir()))
    assert (report.VerificationFlag, report.ContentTemplateSequence[0].TemplateIdentifier) == ("UNVERIFIED", "1500")
    assert {str(pydicom.dcmread(path).PatientName) for path in paths} == {str(source.get("PatientName", ""))}
    assert len({pydicom.dcmread(path).StudyInstanceUID for path in paths}) == 1
    assert list(report.SoftwareVersions)[1] == "int8 abc"
    content = report.content
    (group,) = content.get_planar_roi_measurement_groups() if result.lesion else content.get_image_measurement_groups()
    assert group.finding_type.value == {"tumor": "108369006"}.get(result.label, result.label)
    assert [one.value / 100 for one in group.get_measurements()[:5]] == pytest.approx(
        [*result.probabilities.values(), result.tumour_probability], abs=1e-4
    )
    assert all(text.encode() in paths[0].read_bytes() for text in (NOTICE, "int8 abc", "bt-edge toy"))
    if result.lesion:
        assert group.roi.value[[0, 2]].ravel() == pytest.approx(result.lesion.box)


@pytest.mark.filterwarnings("ignore")
def test_misspelled_tags_and_long_class_names_break_nothing_and_uids_are_stable(classifier, tmp_path):
    folder = write_series(
        tmp_path / "scan", stack(), PatientSex="male", PatientName="anonymous", StudyDate="2020.01.02"
    )
    result = classifier.predict_study(folder)
    label = "größer\\" * 20
    result = replace(result, label=label, probabilities={label: 0.9, "notumor": 0.1})
    first, again, later = (documents(result, edition_for(folder, classifier.info, revision)) for revision in (1, 1, 2))
    assert all(
        a.SOPInstanceUID == b.SOPInstanceUID != c.SOPInstanceUID for a, b, c in zip(first, again, later, strict=True)
    )
    assert b"male" in dicom_bytes(first[0])


@pytest.mark.parametrize("axes", [(2, 0, 1), (2, 1, 0), (0, 2, 1)])
def test_a_series_that_was_cut_again_is_reported_on_a_stored_slice_through_its_lesion(classifier, tmp_path, axes):
    image = whole_head(30, 1.5, 160).as_reoriented(np.column_stack([axes, (1, -1, -1)]))
    datasets = as_datasets(image)
    _, paths = written(classifier, write_datasets(tmp_path / "scan", datasets))
    (group,) = highdicom.sr.srread(paths[0]).content.get_planar_roi_measurement_groups()
    instance = group.roi.ContentSequence[0].ReferencedSOPSequence[0].ReferencedSOPInstanceUID
    x0, y0, x1, y1 = group.roi.value[[0, 2]].ravel().round().astype(int)
    boxed = next(one for one in datasets if one.SOPInstanceUID == instance).pixel_array[y0:y1, x0:x1]
    assert (boxed == 16 * 200).mean() > 0.55
    assert (boxed == 16 * 200).sum() * 1.5 * 1.375 == pytest.approx(np.pi * 15**2, rel=0.2)
    assert len(paths) == 4


def test_each_separate_lesion_is_shown_and_measured(classifier, tmp_path):
    upper, clear = (np.asarray(image.dataobj) for image in (whole_head(36), whole_head()))
    lower = np.roll(np.asarray(whole_head(24).dataobj) != clear, -12, axis=2)[::-1]
    image = nibabel.Nifti1Image(np.where(lower, 3200, upper).astype(np.uint16), whole_head().affine)
    result, (report_path, *paths) = written(classifier, write_datasets(tmp_path / "scan", as_datasets(image)))
    assert_valid(report_path)
    groups = highdicom.sr.srread(report_path).content.get_planar_roi_measurement_groups()
    sizes = [[one.value for one in group.get_measurements()[-2:]] for group in groups]
    assert sizes == [pytest.approx([one.volume_ml, one.diameter_mm]) for one in result.lesions]
    assert len(sizes) == 2

    shown = list(map(pydicom.dcmread, paths))
    sources = [one.SourceImageSequence[0].ReferencedSOPInstanceUID for one in shown]
    assert sources[:2] == [result.slices[one.slice_index].instance_uid for one in result.lesions]
    assert {one.SeriesDescription for one in shown} == {
        f"bt-edge: meningioma {result.confidence:.0%}, rev 1, RESEARCH USE ONLY"
    }
    pixels = shown[0].pixel_array.astype(int)
    outline = pixels[..., 0] - pixels[..., 2] > 100
    lesion = cv2.erode((pixels.min(axis=2) > 230).astype(np.uint8), np.ones((25, 25)))
    assert (outline.sum() > 200, lesion.sum() > 1500) == (True, True), "an outline, and the lesion left grey within it"


@pytest.mark.filterwarnings("ignore")
def test_tags_are_copied_as_they_are_and_captures_tell_the_truth(classifier, tmp_path):
    tags = {"PatientName": "Secret\\Person", "AccessionNumber": "12\\34", "LossyImageCompression": "01"}
    _, paths = written(classifier, write_series(tmp_path / "scan", stack(), **tags))
    assert all(b"Secret\\Person" in path.read_bytes() and b"12\\34" in path.read_bytes() for path in paths)
    capture = pydicom.dcmread(paths[1])
    assert (capture.BurnedInAnnotation, capture.LossyImageCompression) == ("NO", "01")


def test_a_withdrawal_is_valid(classifier, tmp_path):
    made = withdrawal(edition_for(write_series(tmp_path, stack("T")), classifier.info, revision=2))
    assert_valid(put(tmp_path / "report", dicom_bytes(made)))
    assert "WITHDRAWN" in made.SeriesDescription
