"""What becomes of an exam in the spool: one report, corrections, sending it again, and lifetimes."""

import errno
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from pydicom import uid

from bt_runtime.serve import adoption
from bt_runtime.serve.config import Peer
from tests.helpers import dicom_bytes, put
from tests.runtime.test_dicom import compress
from tests.serve.box import Box, exam
from tests.serve.test_reports import assert_valid
from tests.toy_model import toy_path

CLEAR, ILL = ("ok", "notumor"), ("ok", "meningioma")


@pytest.fixture
def box(tmp_path):
    return Box(tmp_path)


def reports(sent):
    return [(one.PatientID, one.SeriesDescription.split()[1].strip(",")) for one in sent if one.Modality == "SR"]


def rejected(note):
    assert note.ConceptNameCodeSequence[0].CodeValue == "113037"
    return {one.ReferencedSOPSequence[0].ReferencedSOPInstanceUID for one in note.ContentSequence[1:]}


def test_an_exam_gets_one_report_and_one_series_of_key_images(box):
    diffusion = exam(series="1.3.4", ImageType=["DERIVED", "PRIMARY", "DIFFUSION", "ADC"])
    box.answer(exam(lesion_mm=30), exam(lesion_mm=30, series="1.3.2"), exam(series="1.3.3")[5:9], diffusion)
    sent = box.deliver()
    assert (reports(sent), len({one.SeriesInstanceUID for one in sent}), len(sent)) == ([("A", "meningioma")], 2, 4)
    assert (len(box.record()["results"]), box.exams()[0]["delivery"]) == (4, "delivered")


@pytest.mark.parametrize("days", [0, 2], ids=["at once", "after its images expired"])
@pytest.mark.parametrize("correction", [{"patient": "B"}, {"patient": "B", "StudyInstanceUID": "1.2.9"}])
def test_a_corrected_patient_gets_the_report_and_the_old_one_is_withdrawn(box, days, correction):
    box.answer(exam(lesion_mm=30))
    first, *pictures = box.deliver()
    box.wait(days)
    corrected = exam(lesion_mm=30, **correction)
    corrected[3] = compress(put(box.folder / "one", dicom_bytes(corrected[3])), uid.JPEGLSLossless).read_bytes()
    box.answer(corrected)
    sent = box.deliver()
    assert sorted(reports(sent)) == [("A", "WITHDRAWN"), ("B", "meningioma")]
    withdrawal, note, *others = sorted(sent, key=lambda one: (one.PatientID, one.Modality == "KO"))
    assert (note.PatientID, rejected(note)) == ("A", {one.SOPInstanceUID for one in (first, *pictures)})
    assert {(one.PatientID, one.StudyInstanceUID) for one in others} == {
        ("B", correction.get("StudyInstanceUID", "1.2.1"))
    }
    (replaced,) = withdrawal.PredecessorDocumentsSequence[0].ReferencedSeriesSequence[0].ReferencedSOPSequence
    assert (replaced.ReferencedSOPInstanceUID, withdrawal.StudyInstanceUID) == (first.SOPInstanceUID, "1.2.1")
    assert box.said() == [ILL, ("withdrawn", None)]
    assert box.exams()[1]["key_images"] == []


@pytest.mark.parametrize("was_answered", [False, True])
def test_nothing_goes_out_under_a_name_that_was_corrected_in_time(box, was_answered):
    (box.answer if was_answered else box.store)(exam(lesion_mm=30))
    box.answer(exam("B", 30))
    assert {one.PatientID for one in box.deliver()} == {"B"}


def test_one_series_that_is_corrected_takes_its_tumour_with_it(box):
    box.answer(exam(), exam(lesion_mm=30, series="1.3"))
    box.deliver()
    box.wait(2)
    box.answer(exam("B", 30, series="1.3"))
    assert sorted(reports(box.deliver())) == [("A", "notumor"), ("B", "meningioma")]


def test_a_rejection_note_outlasts_later_revisions_and_the_lifetime_and_is_sent_once(box):
    box.start(send_masks=True)
    box.answer(exam(), exam(lesion_mm=30, series="1.3"))
    wrong = {one.SOPInstanceUID for one in box.deliver()}
    box.answer(exam("B", 30, series="1.3"))
    box.answer(exam(series="1.4"))
    box.wait(31)
    sent = box.deliver()
    (note,) = (one for one in sent if one.Modality == "KO")
    assert_valid(put(box.folder / "note.dcm", dicom_bytes(note)))
    assert wrong <= rejected(note)
    assert rejected(note).isdisjoint(one.SOPInstanceUID for one in sent)
    box.answer(exam(series="1.5"))
    assert "KO" not in [one.Modality for one in box.deliver()]


def test_nothing_is_rejected_if_nothing_went_out(box):
    box.answer(exam(), exam(lesion_mm=30, series="1.3"))
    box.answer(exam("B", 30, series="1.3"))
    assert {one.Modality for one in box.deliver()} == {"SR", "OT"}


def test_two_patients_with_the_same_uids_and_other_pixels_both_stay(box):
    second = exam("B", 30)
    for dataset in second:
        dataset.PixelData = (dataset.pixel_array + 1).tobytes()
    box.answer(exam(), second)
    assert sorted(reports(box.deliver())) == [("A", "notumor"), ("B", "meningioma")]


def test_a_later_series_does_not_make_the_exam_forget_its_tumour(box):
    box.answer(exam(lesion_mm=30))
    box.deliver()
    box.wait(2)
    box.answer(exam(series="1.3")[5:9])
    assert (reports(box.deliver()), box.said()) == ([("A", "meningioma")], [ILL])
    listed = [one["file"] for one in box.exams()[0]["key_images"]]
    assert listed == [path.name for path in box.files("results/*/*.jpg")] != []


@pytest.mark.parametrize("days", [0, 2], ids=["at once", "after its images expired"])
@pytest.mark.parametrize(
    ("settings", "tags", "count"),
    [
        ({}, {}, 0),
        ({}, {"AccessionNumber": "corrected"}, 1),
        ({"send_to": Peer("OTHER", "127.0.0.1", 1)}, {}, 1),
        ({"model": toy_path(by_series=False)}, {}, 1),
    ],
)
def test_an_exam_that_is_sent_again_is_reported_again_if_anything_changed(box, days, settings, tags, count):
    box.answer(exam())
    box.deliver()
    box.wait(days)
    box.start(**settings)
    box.answer()
    assert box.deliver() == []
    box.answer(exam(**tags))
    assert (len(reports(box.deliver())), "incomplete" in box.record()["study"]["reason_codes"]) == (count, False)


def test_a_revision_that_never_went_out_is_replaced_by_the_next(box):
    box.answer(exam(lesion_mm=30)[:8])
    box.answer(exam(lesion_mm=30))
    assert reports(box.deliver()) == [("A", "meningioma")]


def test_an_exam_of_which_the_spool_refused_some_is_uncertain_until_that_comes(box):
    box.start(max_spool_gb=0.00115)
    with pytest.raises(OSError) as refused:
        box.store(exam() + exam(series="1.3"))
    box.answer()
    assert (refused.value.errno, box.said()) == (errno.ENOSPC, [("uncertain", "notumor")])
    assert [one.CompletionFlag for one in box.deliver() if one.Modality == "SR"] == ["PARTIAL"]
    box.start()
    box.answer(exam(series="1.3"))
    assert box.said() == [CLEAR]


def test_a_full_spool_gives_up_delivered_images_for_new_ones(box):
    box.start(max_spool_gb=0.0045)
    for number in range(8):
        box.answer(exam(study=f"1.2.{number}"))
        box.deliver()
        assert box.spool.used_bytes == sum(path.stat().st_size for path in box.files()) < 4.5e6
    assert box.said() == [CLEAR] * 8


def test_a_damaged_instance_counts_only_until_a_sound_copy_comes(box):
    datasets = exam()
    box.answer([*datasets[:-1], dicom_bytes(datasets[-1])[:-100]])
    assert box.said() == [("uncertain", "notumor")]
    box.answer(datasets[-1:])
    assert box.said() == [CLEAR]


def test_after_its_lifetime_only_an_answer_that_nobody_had_stays(box):
    box.answer(exam("delivered"))
    box.deliver()
    box.answer(exam("seen", study="1.2.2"), exam("unseen", 30, study="1.2.3"), exam("broken", study="1.2.4", Rows=999))
    box.spool.catalogue.update(box.exams("1.2.2")[0]["key"], is_seen=True)
    box.wait(29)
    assert (len(box.exams()), len(box.files("failed/*/*/images/*"))) == (4, 32)
    box.wait(2)
    assert (box.said(), box.exams()[0]["key_images"]) == ([ILL], [])
    assert sorted(path.suffix for path in box.files()) == [".dcm", ".dcm", ".json"]
    assert reports(box.deliver()) == [("unseen", "meningioma")]
    box.wait(0)
    assert (box.exams(), box.files(), box.spool.used_bytes) == ([], [], 0)


def test_what_was_set_aside_can_be_retried_or_moved_back_by_hand(box):
    for number in (1, 2):
        box.store(exam(study=f"1.2.{number}"))
    for key, changed in box.spool.quiet(0).items():
        box.spool.set_aside(key, "it failed", changed)
    first, second = box.exams()
    assert (first["set_aside"], first["can_retry"]) == ("it failed", True)
    adoption.retry(box.spool, first["key"])
    shutil.move(next(box.spool.failed.glob(f"{second['key']}-*/{second['key']}")), box.spool.series)
    box.start()
    box.answer()
    assert (box.said(), box.files("failed/**/*")) == ([CLEAR] * 2, [])


def test_an_upgrade_deletes_nothing_until_a_lifetime_is_set(tmp_path):
    with tarfile.open(Path(__file__).with_name("spool-1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    (record,) = tmp_path.glob("spool/results/*.json")
    (unanswered,) = (path for path in tmp_path.glob("spool/series/*") if path.name != record.stem)
    failure = put(tmp_path / f"spool/failed/{unanswered.name}-17/reason.txt", b"it failed\n").parent
    unanswered.rename(failure / unanswered.name)
    stored = record.read_bytes()
    box = Box(tmp_path)
    assert len(box.deliver()) == 3
    box.wait(400)
    assert (record.read_bytes(), len(box.files("failed/*/*/images/*")), len(box.exams())) == (stored, 2, 2)

    adoption.retry(box.spool, failure.name)
    box.answer()
    assert (len(reports(box.deliver())), box.files("failed/**/*")) == (1, [])
    box.start(keep_days=30)
    box.wait(0)
    assert (record.exists(), len(box.exams())) == (False, 1)


def test_a_tumour_that_format_1_reported_keeps_its_study_from_being_cleared(tmp_path):
    with tarfile.open(Path(__file__).with_name("spool-1.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    box, study = Box(tmp_path), "1.2.826.0.1.3680043.8.498"
    box.answer(exam(study=study, series="1.3", AccessionNumber="same"), exam(study=f"{study}.7", AccessionNumber="b7"))
    assert [(one["status"], one["label"]) for one in box.exams("same")] == [("uncertain", "notumor")]
    assert [(one["status"], one["label"]) for one in box.exams("b7") if one["accession_number"]] == [CLEAR]
    box.answer(exam(study=study, series=f"{study}.1", AccessionNumber="same"))
    assert [(one["status"], one["label"]) for one in box.exams("same")] == [CLEAR]


def test_masks_are_sent_if_asked_for_and_only_of_tumours(tmp_path):
    box = Box(tmp_path)
    series = exam(lesion_mm=30), exam(series="1.2.1.2"), exam(lesion_mm=30, series="1.2.1.3", PixelSpacing=None)
    box.answer(*series)
    assert "SEG" not in [one.Modality for one in box.deliver()]
    box.start(send_masks=True)
    box.answer(*series)
    (mask,) = (one for one in box.deliver() if one.Modality == "SEG")
    assert (mask.PatientID, mask.ReferencedSeriesSequence[0].SeriesInstanceUID) == ("A", "1.2.1.1")
    assert mask.SeriesDescription.endswith("rev 2, RESEARCH USE ONLY")
    assert (np.array([one.pixel_array for one in series[0]])[mask.pixel_array > 0] == 3200).mean() > 0.9
