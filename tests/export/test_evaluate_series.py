"""`bt-export evaluate` on whole series, with the toy model: a tumour is what is bright, and a dark brain is a T1."""

import csv
import json
import re
import weakref
from dataclasses import replace

import nibabel
import numpy as np
import onnx
import pytest

from bt_export.cli.main import main
from bt_export.data.copies import fingerprints
from bt_export.data.dataset import labelled_entries
from bt_export.data.mixed import load_mixed
from bt_export.evaluation import masks, slow_parts
from bt_export.evaluation.cases import load_cases
from bt_export.evaluation.folds import series_answered
from bt_export.evaluation.listed import all_entries, find_listed
from bt_export.recipes.tables import Labels
from bt_runtime import Classifier
from bt_runtime.fit import fit
from bt_runtime.model import load_model, metadata_for
from bt_runtime.phantom import LESION_CENTRE_MM
from bt_runtime.scans import Series, find_series
from tests.export.reports import Page, counts, evaluated, manifest
from tests.helpers import as_datasets, encoded, head, put, save, whole_head, write_datasets
from tests.toy_model import toy_path

ELSEWHERE_MM = (-30, -25, 15)
AFFINE, SHAPE = whole_head().affine, whole_head().shape


def image(voxels):
    return nibabel.Nifti1Image(voxels, AFFINE)


def ball(diameter_mm, centre_mm=LESION_CENTRE_MM):
    places_mm = nibabel.affines.apply_affine(AFFINE, np.moveaxis(np.indices(SHAPE), 0, -1))
    return (np.linalg.norm(places_mm - centre_mm, axis=-1) < diameter_mm / 2).astype(np.uint8)


def as_t1(scan):
    voxels = np.asarray(scan.dataobj)
    return image(np.where(voxels < 2400, voxels // 2, voxels))


def noise(shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Each row is a scan, its label, patient, visit, site, sequence and mask."""
    folder = tmp_path_factory.mktemp("cohort")
    table = {
        "found": (whole_head(36), "meningioma", "a", 1, "north", "flair", ball(36)),
        "faint": (as_t1(whole_head()), "meningioma", "a", 1, "north", "t1", ball(36)),
        "=cleared": (whole_head(), "glioma", "b", 1, "north", "flair", ball(16)),
        "misplaced": (whole_head(36), "glioma", "c", 1, "<b>south", "flair", ball(24, ELSEWHERE_MM)),
        "noisy": (image(noise(SHAPE)), "tumor", "d", 1, "<b>south", "flair", None),
        "clear": (whole_head(), "notumor", "e", 1, "north", "flair", None),
        "alarm": (whole_head(36), "notumor", "e", 2, "north", "t1", None),
        "plain": (as_t1(whole_head()), "notumor", "f", 1, "north", "t1", None),
        "limb": (image(noise(SHAPE)), "rejected", "g", 1, "limbs", "other", None),
    }
    rows = []
    for name, (scan, *told, mask) in table.items():
        row = dict(zip(("label", "group", "study", "site", "sequence"), told, strict=True))
        row["path"] = save(scan, folder / f"{name}.nii").name
        row["mask"] = "" if mask is None else save(image(mask), folder / f"{name}-mask.nii").name
        rows.append(row)
    for name, label, pixels in (("ct", "rejected", head(2, False)), ("slice", "notumor", head(1, False))):
        rows.append({"path": put(folder / f"{name}.png", encoded(pixels)).name, "label": label, "group": name})
    return manifest(folder / "cohort.csv", rows)


@pytest.fixture(scope="module")
def written(cohort):
    evaluated([toy_path()], cohort, cohort.parent / "out", "--quick")
    return cohort.parent / "out"


@pytest.fixture(scope="module")
def scores(written):
    return json.loads((written / "report.json").read_text())["models"][str(toy_path())]


def test_studies_are_judged_whole_and_a_rejected_one_is_wrong(scores):
    assert counts(scores["studies"]["all"]) == {
        "found": (2, 4),
        "found_ok": (2, 4),
        "tumours_cleared": (1, 4),
        "right_ok_type": (1, 3),
        "free_notumor": (2, 3),
        "free_cleared": (1, 3),
        "free_ok_tumour": (1, 3),
        "flair_cleared": (1, 1),
        "wrong_ok_type": (2, 3),
        "rejected": (1, 7),
    }


def test_a_patient_is_cleared_only_if_every_study_is(scores):
    found = counts(scores["patients"]["all"])
    assert (found["found"], found["free_cleared"], found["free_ok_tumour"]) == ((2, 4), (0, 2), (1, 2))


def test_series_by_sequence_site_and_size(scores):
    series = scores["series"]
    found = counts(series["all"])
    assert (found["found"], found["touches"], found["touches_flair_t1c"]) == ((2, 5), (1, 4), (1, 3))
    assert found["sequence"] == (6, 8)  # the noise has none, and `alarm` is told as a T1
    cleared = {name: counts(part)["tumours_cleared"] for name, part in series["by"]["sequence"].items()}
    assert cleared == {"flair": (1, 4), "t1": (0, 1)}
    assert counts(series["by"]["site"]["<b>south"])["found"] == (1, 2)
    sizes = [(name, counts(part)["found"]) for name, part in series["by"]["size"].items()]
    assert sizes == [("under 5 ml", (0, 1)), ("5 to 20 ml", (1, 1)), ("20 to 50 ml", (1, 2))]
    dice = {one["source"].rpartition("/")[2]: one["dice"] for one in scores["every_case"]}
    assert dice["found.nii"] > 0.85
    assert (dice["faint.nii"], dice["misplaced.nii"], dice["clear.nii"]) == (0, 0, None)
    assert series["by"]["site and sequence"]["north flair"]["dice"]["median"] == pytest.approx(
        dice["found.nii"] / 2, abs=1e-4
    )


def test_pictures_and_what_is_no_head_are_scored_apart(scores):
    assert (scores["series"]["count"], counts(scores["pictures"]["all"])["best_class"]) == (8, (1, 1))
    assert counts(scores["not_head_mr"]["all"]) == {"rejected": (1, 2), "answered_ok": (1, 2)}
    assert scores["accuracy"]["count"] == 9


def test_every_case_is_listed_with_missed_tumours_first(scores, written):
    listed = [(one["source"].rpartition("/")[2], one["verdict"]) for one in scores["every_case"]]
    assert listed[:6] == [
        ("=cleared.nii", "cleared tumour"),
        ("faint.nii", "missed tumour"),
        ("noisy.nii", "missed tumour"),
        ("alarm.nii", "false alarm"),
        ("misplaced.nii", "wrong class"),
        ("ct.png", "not rejected"),
    ]
    assert [verdict for _, verdict in listed[6:]] == ["right"] * 5
    page = Page((written / "report.html").read_text())
    assert [name for name, _ in listed if name not in page.text] == []
    assert "<b>south flair" in page.text
    assert len((written / "cases.csv").read_text().splitlines()) == 1 + 11 + 7


def test_two_kinds_of_model_side_by_side_with_explanations(cohort, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(cohort.parent)
    monkeypatch.setattr(slow_parts, "_FOR_ROBUSTNESS", 1)
    rows = [row for row in csv.DictReader(cohort.read_text().splitlines()) if row["group"] in "ab"]
    models = [toy_path(), toy_path(by_series=False)]
    report, page = evaluated(models, manifest(cohort.parent / "few.csv", rows).name, tmp_path)
    by_series, by_slice = report["models"].values()
    assert (by_series["explanation"]["method"], by_slice["explanation"].get("method")) == ("mask", None)
    assert "The model's own mask" in page.text
    assert "dice" not in by_slice["series"]["all"]
    assert by_series["photographs"]["ok"]["count"] == 110
    line = next(line for line in capsys.readouterr().out.splitlines() if "labelled as one, and ok" in line)
    assert re.findall(r"\d+ of \d+", line) == ["1 of 2", "0 of 2"]
    assert ",'=cleared.nii," in (tmp_path / "cases.csv").read_text()


def test_studies_come_from_the_scans_if_no_column_names_them(tmp_path):
    for name, scan in (
        ("sub-1_FLAIR", whole_head(36)),
        ("sub-1_T1w", as_t1(whole_head())),
        ("sub-2_T1w", whole_head()),
    ):
        save(scan, tmp_path / f"in/tumor/{name}.nii")
    for study, series in ((1, 1), (1, 2), (2, 3)):
        tags = {"StudyInstanceUID": f"1.2.{study}", "SeriesInstanceUID": f"1.3.{series}"}
        write_datasets(tmp_path / f"in/notumor/{series}", as_datasets(whole_head(size=64, step_mm=8), **tags))
    report, page = evaluated([toy_path()], tmp_path / "in", tmp_path / "out", "--quick")
    (model,) = report["models"].values()
    assert [model[unit]["count"] for unit in ("series", "studies", "patients")] == [6, 4, 3]
    assert "secret" not in json.dumps(report) + page.text


def test_a_volume_is_read_once_for_all_models_and_then_let_go(cohort, classifier, slice_classifier, monkeypatch):
    listed = find_listed(all_entries([cohort])[0])[0][:4]
    readers, voxels, most_held, read = {one.series.reader for one in listed}, [], 0, Series.read

    def counted(series, *given):
        nonlocal most_held
        volume = read(series, *given)
        if series.reader in readers:
            most_held = max(most_held, sum(one() is not None for one in voxels))
            voxels.append(weakref.ref(volume.voxels))
        return volume

    monkeypatch.setattr(Series, "read", counted)
    cases = load_cases(listed, [classifier, slice_classifier])
    assert (len(cases), len(voxels), most_held) == (4, 4, 0)


def matched(classifier, scan_path, mask_path, sequence=None):
    (series,) = find_series([scan_path])
    volume, result = series.read(), classifier.predict(scan_path, masks=mask_path.parent / "drawn")
    return masks.match(result, masks.read_labelled(mask_path, volume, sequence).target, volume)


def test_dice_is_the_same_however_the_scan_and_its_mask_are_stored(classifier, tmp_path):
    nifti, mask = save(whole_head(36), tmp_path / "a.nii"), save(image(ball(30)), tmp_path / "mask.nii")
    drawn = nibabel.load(classifier.predict(nifti, masks=tmp_path).mask).get_fdata()
    expected = 2 * (drawn * ball(30)).sum() / (drawn.sum() + ball(30).sum())
    assert 0.6 < expected < 0.9
    turned = save(image(ball(30)).as_reoriented([[2, -1], [0, 1], [1, -1]]), tmp_path / "turned.nii")
    datasets = as_datasets(whole_head(36))
    dicom, gapped = (
        write_datasets(tmp_path / "a", datasets),
        write_datasets(tmp_path / "b", datasets[:4] + datasets[6:]),
    )
    for scan, its_mask in ((nifti, mask), (nifti, turned), (dicom, turned), (gapped, mask)):
        assert matched(classifier, scan, its_mask) == (pytest.approx(expected, abs=0.01), True)


def test_on_contrast_t1_the_target_is_the_core(classifier, tmp_path):
    scan = save(whole_head(36), tmp_path / "a.nii")
    labels = np.select([ball(16) > 0, ball(36) > 0, ball(60) > 0], [1, 4, 2]).astype(np.uint8)
    brats = save(image(labels), tmp_path / "brats.nii")
    core, whole = (save(image(ball(size)), tmp_path / f"{size}.nii") for size in (36, 60))
    assert matched(classifier, scan, brats, "t1c") == matched(classifier, scan, core)
    assert matched(classifier, scan, brats, "flair") == matched(classifier, scan, whole)


def test_only_the_likeliest_lesion_counts_as_touching(classifier, tmp_path):
    scan = save(image(np.where(ball(24, ELSEWHERE_MM), 3200, whole_head(36).dataobj)), tmp_path / "a.nii")
    lesions = classifier.predict(scan).lesions
    assert [one.diameter_mm > 30 for one in lesions] == [True, False]
    first, second = (save(image(one), tmp_path / f"{one.sum()}.nii") for one in (ball(36), ball(24, ELSEWHERE_MM)))
    assert matched(classifier, scan, first).touches
    assert matched(classifier, scan, second) == (pytest.approx(0.35, abs=0.1), False)


def test_every_mask_that_does_not_fit_is_named(tmp_path, capsys):
    shifted = nibabel.Nifti1Image(ball(36), AFFINE + np.outer([0, 0, 10, 0], [0, 0, 0, 1]))
    rows = [
        {"path": save(whole_head(36), tmp_path / f"{n}.nii"), "label": "tumor", "mask": save(mask, tmp_path / name)}
        for n, (name, mask) in enumerate({"short.nii": image(ball(36)[..., :-1]), "shifted.nii": shifted}.items())
    ]
    data = manifest(tmp_path / "m.csv", rows)
    assert main(["evaluate", str(toy_path()), "--data", str(data), "--output", str(tmp_path / "out")]) == 2
    said = capsys.readouterr().err
    assert f"short.nii, the mask of {tmp_path}/0.nii: it has the shape (128, 128, 31), and the scan" in said
    assert f"shifted.nii, the mask of {tmp_path}/1.nii: its voxels lie up to 2.0 voxels" in said


def test_what_the_tags_reject_is_wrong_unless_it_only_came_along(tmp_path):
    small = whole_head(size=64, step_mm=8)
    write_datasets(tmp_path / "exam/mr", as_datasets(small))
    for number, folder in enumerate(("exam/ct", "alone")):
        write_datasets(tmp_path / folder, as_datasets(small, Modality="CT", SeriesInstanceUID=f"1.3.{number}")[:2])
    data = manifest(tmp_path / "m.csv", [{"path": path, "label": "notumor"} for path in ("exam", "alone")])
    report, page = evaluated([toy_path()], data, tmp_path / "out", "--quick")
    assert counts(report["models"][str(toy_path())]["series"]["all"])["free_notumor"] == (1, 2)
    assert report["data"]["left_out"] == 1
    assert "exam/ct" in page.text


def test_data_with_no_head_in_it(tmp_path):
    put(tmp_path / "in/rejected/noise.png", encoded(noise((64, 64))))
    report, _ = evaluated([toy_path(), toy_path(by_series=False)], tmp_path / "in", tmp_path / "out")
    assert [counts(one["not_head_mr"]["all"])["rejected"] for one in report["models"].values()] == [(1, 1)] * 2


def test_a_copy_of_a_training_series_is_noticed_by_any_of_its_large_slices(tmp_path):
    model = onnx.load(toy_path(by_series=False))
    trained_on = fit(np.asarray(whole_head(seed=2).dataobj)[..., 10].T, 200)[0]
    info = replace(load_model(toy_path(by_series=False)).info, fingerprints=fingerprints(trained_on[None]))
    onnx.helper.set_model_props(model, metadata_for(info, model.graph.SerializeToString()))
    onnx.save(model, tmp_path / "m.onnx")
    for seed in (1, 2):
        save(whole_head(seed=seed), tmp_path / f"in/notumor/{seed}.nii")
    report, _ = evaluated([tmp_path / "m.onnx"], tmp_path / "in", tmp_path / "out", "--quick")
    assert report["overlap"][str(tmp_path / "m.onnx")]["examples"] == [str(tmp_path / "in/notumor/2.nii")]


def test_cross_validation_scores_each_whole_series_once(tmp_path):
    rows = []
    for seed, size_mm in enumerate((30, 0)):
        mask = save(image(ball(size_mm)), tmp_path / "mask.nii") if size_mm else ""
        path = save(whole_head(size_mm, seed=seed), tmp_path / f"{seed}.nii")
        rows.append({"path": path, "label": "tumor" if size_mm else "notumor", "mask": mask})
    entries, classes = labelled_entries([manifest(tmp_path / "data.csv", rows)], Labels())
    held, _ = load_mixed(entries, classes, 64, tmp_path / "cache")
    answered = series_answered(Classifier(toy_path()), held)
    assert [(held.sources[row], result.is_tumour, len(result.slices)) for row, result in answered] == [
        (str(rows[0]["path"]), True, 32),
        (str(rows[1]["path"]), False, 32),
    ]


def test_folders_named_tumor_and_notumor(tmp_path):
    for name, lesions in (("tumor", [True, True, True, False]), ("notumor", [False, False, True])):
        for seed, lesion in enumerate(lesions, 1 + 4 * (name == "notumor")):
            put(tmp_path / f"in/{name}/{seed}.png", encoded(head(seed, lesion)))
    report, page = evaluated([toy_path()], tmp_path / "in", tmp_path / "out", "--quick")
    (model,) = report["models"].values()
    matrix = dict(zip(model["confusion_rows"], model["confusion"], strict=True))
    assert (matrix["tumor"], matrix["notumor"]) == ([0, 3, 1, 0, 0], [0, 1, 2, 0, 0])
    assert counts(model["classes"]["notumor"])["precision"] == (2, 3)
    assert counts(model["lesion"])["precision"] == (3, 4)
    assert model["classes"]["meningioma"]["precision"]["value"] is None  # it would be 0 of 1
    assert model["macro"]["recall"]["value"] == pytest.approx((3 / 4 + 2 / 3) / 2)
    assert "any tumour" in page.drawn_text


def test_a_full_disk_leaves_the_earlier_report_whole(tmp_path):
    put(tmp_path / "in/notumor/a.png", encoded(head()))
    earlier = put(tmp_path / "out/report.json", b"earlier")
    (tmp_path / "out/cases.csv").symlink_to("/dev/full")
    arguments = ["evaluate", toy_path(), "--data", tmp_path / "in", "--quick", "--output", tmp_path / "out"]
    assert main(list(map(str, arguments))) == 2
    assert (earlier.read_bytes(), len(list(earlier.parent.iterdir()))) == (b"earlier", 2)
