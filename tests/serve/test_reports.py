import subprocess
from dataclasses import replace
from datetime import datetime

import highdicom
import numpy as np
import pydicom
import pytest

from bt_runtime.serve.reports import NOTICE, Edition, documents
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
