import subprocess
from dataclasses import replace
from datetime import datetime

import highdicom
import pydicom
import pytest

from bt_runtime.serve.reports import NOTICE, Edition, documents
from tests.helpers import SAGITTAL, dicom_bytes, enhanced, put, stack, write_series
from tests.serve.peers import tool

EDITION = Edition("key 0", "content", 1, datetime(2026, 1, 2), "int8 abc", ())
NOBODY = dict.fromkeys(("PatientName", "PatientID", "PatientBirthDate", "StudyInstanceUID"))
SCANS = {
    "tumour": lambda folder: write_series(folder, stack(), ImageOrientationPatient=SAGITTAL),
    "clear": lambda folder: write_series(folder, stack("....")),
    "one slice": lambda folder: write_series(folder, stack("T"), ImageOrientationPatient=None),
    "no patient": lambda folder: write_series(folder, stack(), **NOBODY),
    "latin-1": lambda folder: write_series(folder, stack(), SpecificCharacterSet="ISO_IR 100", PatientName="Ölz^Zoë"),
    "enhanced": lambda folder: put(folder / "a.dcm", dicom_bytes(enhanced(stack(), range(0, 24, 4)))).parent,
}


def written(classifier, folder, info=None):
    result = classifier.predict(folder)
    made = documents(result, info or classifier.info, EDITION)
    return result, [put(folder.parent / f"{n}.dcm", dicom_bytes(one)) for n, one in enumerate(made)]


@pytest.mark.parametrize("name", SCANS)
def test_results_are_valid_and_say_what_was_found(classifier, tmp_path, name):
    result, paths = written(classifier, SCANS[name](tmp_path / "scan"))
    for path in paths:
        checked = subprocess.run([tool("dciodvfy"), path], capture_output=True, text=True, errors="replace")
        assert "Error" not in checked.stderr, checked.stderr
    report, source = highdicom.sr.srread(paths[0]), pydicom.dcmread(min((tmp_path / "scan").iterdir()))
    assert (report.VerificationFlag, report.ContentTemplateSequence[0].TemplateIdentifier) == ("UNVERIFIED", "1500")
    assert {str(pydicom.dcmread(path).PatientName) for path in paths} == {str(source.get("PatientName", ""))}
    assert len({pydicom.dcmread(path).StudyInstanceUID for path in paths}) == 1
    assert list(report.SoftwareVersions)[1] == "int8 abc"
    content = report.content
    (group,) = content.get_planar_roi_measurement_groups() if result.lesion else content.get_image_measurement_groups()
    assert group.finding_type.value == {"tumor": "108369006"}.get(result.label, result.label)
    assert [one.value / 100 for one in group.get_measurements()] == pytest.approx(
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
    result = classifier.predict(folder)
    label = "größer\\" * 20
    result = replace(result, label=label, probabilities={label: 0.9, "notumor": 0.1})
    first, again, later = (
        documents(result, classifier.info, one) for one in (EDITION, EDITION, replace(EDITION, revision=2))
    )
    assert all(
        a.SOPInstanceUID == b.SOPInstanceUID != c.SOPInstanceUID for a, b, c in zip(first, again, later, strict=True)
    )
    assert b"male" in dicom_bytes(first[0])
