"""One answer for an exam."""

import csv
import io
import json
from dataclasses import replace

import nibabel
import numpy as np
import pytest

from bt_runtime import BtError
from bt_runtime.decision import judge_study
from tests.helpers import as_datasets, encoded, head, json_lines, predict, put, save, whole_head, write_datasets

CLEAR, ILL = whole_head(), whole_head(30)
_VOXELS = np.asarray(CLEAR.dataobj)
CLEAR_T1 = nibabel.Nifti1Image(np.where(_VOXELS < 2600, _VOXELS // 2, _VOXELS), CLEAR.affine)
SERIES = {
    "clear": lambda: as_datasets(CLEAR),
    "ill": lambda: as_datasets(ILL),
    "clear t1": lambda: as_datasets(CLEAR_T1),
    "clear slab": lambda: as_datasets(CLEAR)[5:10],
    "clear slice": lambda: as_datasets(CLEAR)[16:17],
    "ill slice": lambda: as_datasets(ILL)[20:21],
    "gap": lambda: as_datasets(CLEAR)[:10] + as_datasets(CLEAR)[14:],
    "projection": lambda: as_datasets(ILL, ImageType=["DERIVED", "PRIMARY", "MIP"]),
    "damaged": lambda: as_datasets(ILL, Rows=999),
}


def exam(folder, *names, study="1.2.5"):
    for number, name in enumerate(names):
        datasets = SERIES[name]()
        for dataset in datasets:
            dataset.StudyInstanceUID, dataset.SeriesInstanceUID = study, f"{study}.{number}"
        write_datasets(folder / f"{number}", datasets)
    return folder


@pytest.mark.parametrize(
    ("names", "status", "label", "codes"),
    [
        (["clear t1", "clear", "projection", "clear slab"], "ok", "notumor", []),
        (["clear t1", "clear t1", "ill", "clear slab"], "ok", "meningioma", ["series_disagree"]),
        (["ill", "ill"], "ok", "meningioma", []),
        (["clear", "ill"], "uncertain", "meningioma", ["series_disagree"]),
        (["clear t1", "ill slice"], "ok", "meningioma", ["series_disagree"]),
        (["clear t1", "projection"], "uncertain", "notumor", ["sequence_cannot_clear"]),
        (["clear slab", "clear slice"], "uncertain", "notumor", ["short_extent"]),
        (["clear slice"], "uncertain", "notumor", ["single_slice"]),
        (["clear", "damaged"], "uncertain", "notumor", ["incomplete"]),
        (["clear", "gap"], "uncertain", "notumor", ["incomplete"]),
        (["ill", "damaged"], "ok", "meningioma", []),
        (["projection"], "rejected", None, ["not_anatomical"]),
        (["projection", "damaged"], "error", None, ["unreadable"]),
    ],
)
def test_a_studys_answer(classifier, tmp_path, names, status, label, codes):
    found = classifier.predict_study(exam(tmp_path, *names)).to_dict()
    assert (found["status"], found["label"], found["reason_codes"]) == (status, label, codes)
    assert (found["study_uid"], len(found["series"]), found["reason"] is None) == ("1.2.5", len(names), status == "ok")
    assert found["tumour_probability"] == found["series"][found["series_index"]]["tumour_probability"]


@pytest.mark.parametrize(("probability", "codes"), [(0.1, ()), (0.4, ("tumour_evidence",))])
def test_a_series_that_leans_toward_a_tumour_keeps_another_from_clearing(classifier, tmp_path, probability, codes):
    t1, flair = classifier.predict_many(exam(tmp_path, "clear t1", "clear"))
    found = judge_study([replace(t1, tumour_probability=probability), flair])
    assert (found.label, found.reason_codes, found.status == "ok") == ("notumor", codes, not codes)


def test_a_picture_or_an_array_keeps_its_answer_but_clears_no_study(classifier, tmp_path):
    found = classifier.predict_study([head(lesion=False), put(tmp_path / "a.png", encoded(head(lesion=False)))])
    assert [(one.status, one.label) for one in found.series] == [("ok", "notumor")] * 2
    assert (found.status, found.reason_codes) == ("uncertain", ("single_slice",))


def test_folders_given_apart_make_one_study_and_two_studies_are_refused(classifier, tmp_path):
    exam(tmp_path / "a", "clear t1", "ill")
    exam(tmp_path / "b", "clear", study="1.2.6")
    paths = [tmp_path / "a/0", tmp_path / "b", tmp_path / "a/1"]
    assert [(one.source, one.label) for one in classifier.predict_studies(paths)] == [
        (str(tmp_path / "a"), "meningioma"),
        (str(tmp_path / "b/0"), "notumor"),
    ]
    for wrong, said in ((paths, "different studies"), ([], "no paths")):
        with pytest.raises(BtError, match=said):
            classifier.predict_study(wrong)


def test_volumes_form_studies_by_their_bids_names(classifier, tmp_path):
    studies = [
        ["flat/sub-01_FLAIR.nii", "flat/sub-01_T1w.nii"],
        ["flat/sub-010_FLAIR.nii"],
        ["north/sub-01/ses-1/anat/sub-01_ses-1_FLAIR.nii", "north/sub-01/ses-1/anat/sub-01_ses-1_T1w.nii.gz"],
        ["north/sub-01/ses-2/anat/sub-01_ses-2_FLAIR.nii"],
        ["south/sub-01/ses-1/anat/sub-01_ses-1_FLAIR.nii"],
        ["x.nii"],
        ["y.nii"],
    ]
    for name in (name for names in studies for name in names):
        save(CLEAR, tmp_path / name)
    found = [[one.source for one in study.series] for study in classifier.predict_studies(tmp_path)]
    assert sorted(found) == sorted([str(tmp_path / name) for name in names] for names in studies)
    assert classifier.predict_study([tmp_path / "x.nii", tmp_path / "y.nii"]).status == "ok"
    with pytest.raises(BtError, match="different studies"):
        classifier.predict_study(tmp_path / "north")
    put(tmp_path / studies[2][1], b"cut off")
    assert classifier.predict_study(tmp_path / "north/sub-01/ses-1").reason_codes == ("incomplete",)


def test_the_command_answers_by_study_in_every_form(tmp_path):
    exam(tmp_path / "in/a", "clear t1", "ill")
    exam(tmp_path / "in/b", "clear t1", "clear", study="1.2.6")
    arguments = [tmp_path / "in", "--by", "study"]
    rows = json_lines(predict(*arguments, "--format", "jsonl").stdout)
    assert [(row["status"], row["label"], len(row["series"])) for row in rows] == [
        ("ok", "meningioma", 2),
        ("ok", "notumor", 2),
    ]
    first, second = csv.DictReader(io.StringIO(predict(*arguments, "--format", "csv").stdout))
    assert (first["series_uid"], first["reason_codes"], second["slices"]) == ("1.2.5.1", "series_disagree", "64")
    table = predict(*arguments, "--report", tmp_path / "r.html", "--overlays", tmp_path / "overlays")
    assert (table.stdout.count("\n"), table.stdout.count("(study 1.2."), table.stderr[-5:]) == (7, 2, "2 ok\n")
    assert (tmp_path / "r.html").read_text().count("<article") == 2
    assert {path.name[:5] for path in (tmp_path / "overlays").iterdir()} == {f"{n:05}" for n in range(1, 5)}

    resuming = ["--resume", "--output", tmp_path / "r.jsonl"]
    predict(tmp_path / "in/a", "--by", "study", *resuming)
    assert "resuming after 1 results" in predict(*arguments, *resuming).stderr
    assert list(map(json.loads, resuming[2].read_text().splitlines())) == rows
    assert predict(tmp_path / "in", *resuming).returncode == 2
