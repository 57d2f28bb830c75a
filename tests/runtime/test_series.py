"""How slices become series, and when a series may be cleared."""

import itertools
import json
import pickle
import tracemalloc

import nibabel
import numpy as np
import pytest
from PIL import Image

from bt_runtime.scans import find_series, shelf
from tests.helpers import (
    as_datasets,
    assert_same,
    dicom_bytes,
    mr_slice,
    put,
    save,
    stack,
    whole_head,
    write_datasets,
    write_series,
)

CLEAR, ILL = whole_head(), whole_head(30)
THIN_CLEAR, THIN_ILL = whole_head(0, 1.5, 160), whole_head(30, 1.5, 160)


def said(result):
    return result.status, result.label


def in_memory(classifier, image):
    return classifier.predict_volume(image.dataobj, image.affine)


def changed(image, where, values):
    voxels = np.array(image.dataobj)
    voxels[where] = values
    return nibabel.Nifti1Image(voxels, image.affine)


def stored_as(image, axes, flips=(1, 1, 1)):
    return image.as_reoriented(np.column_stack([axes, flips]))


def test_a_whole_head_is_answered(classifier):
    assert said(in_memory(classifier, CLEAR)) == ("ok", "notumor")
    assert said(in_memory(classifier, ILL)) == ("ok", "meningioma")


def test_a_model_that_was_not_fitted_on_series_is_never_sure_of_one(slice_classifier):
    for image, label in ((CLEAR, "notumor"), (ILL, "meningioma")):
        found = in_memory(slice_classifier, image)
        assert (*said(found), found.reason_codes) == ("uncertain", label, ("not_fitted_on_series",))
        alone = slice_classifier.predict_many(np.asarray(image.dataobj).T)
        assert [one.probabilities for one in found.slices] == [
            one.probabilities and pytest.approx(one.probabilities, abs=1e-5) for one in alone
        ]


NOISE = np.random.default_rng(0).integers(4096, size=THIN_CLEAR.shape, dtype=np.uint16)
NOT_WHOLE = {
    "five slices": (CLEAR.slicer[..., 14:19], "short_extent"),
    "every third slice": (CLEAR.slicer[..., ::3], "unseen_stretch"),
    "no top": (CLEAR.slicer[..., :24], "cut_off"),
    "a blank top": (changed(CLEAR, np.s_[..., 24:], 0), "cut_off"),
    "no bottom": (CLEAR.slicer[..., 10:], "cut_off"),
    "no left": (THIN_CLEAR.slicer[:105], "cut_off"),
    "a blank front": (changed(THIN_CLEAR, np.s_[:, :60], 0), "cut_off"),
    "a blank middle": (changed(CLEAR, np.s_[..., 14:18], 0), "unseen_stretch"),
    "one blank slice": (changed(CLEAR, np.s_[..., 16], 0), "unseen_stretch"),
    "a noisy middle": (changed(THIN_CLEAR, np.s_[..., 50:60], NOISE[..., 50:60]), "unseen_stretch"),
    "blank sagittal slices": (changed(THIN_CLEAR, np.s_[45:52], 0), "unseen_stretch"),
    "noisy sagittal slices": (changed(THIN_CLEAR, np.s_[45:52], NOISE[45:52] // 2), "unseen_stretch"),
}


@pytest.mark.parametrize("name", NOT_WHOLE)
def test_less_than_the_whole_brain_is_never_cleared(classifier, tmp_path, name):
    image, code = NOT_WHOLE[name]
    for found in (in_memory(classifier, image), classifier.predict(write_datasets(tmp_path, as_datasets(image)))):
        assert (*said(found), code in found.reason_codes) == ("uncertain", "notumor", True), found.reason


def test_a_series_of_unknown_extent_is_never_cleared(classifier, tmp_path):
    pages = [Image.fromarray(pixels) for pixels in np.asarray(CLEAR.dataobj).T]
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    write_datasets(tmp_path / "b", as_datasets(CLEAR, PixelSpacing=None))
    assert [(*said(one), one.reason_codes) for one in classifier.predict_many(tmp_path)] == [
        ("uncertain", "notumor", ("unknown_extent",))
    ] * 2


def test_a_missing_or_unreadable_slice_is_never_cleared(classifier, tmp_path):
    path = write_datasets(tmp_path, as_datasets(CLEAR)) / "031.dcm"
    assert said(classifier.predict(tmp_path)) == ("ok", "notumor")
    path.write_bytes(path.read_bytes()[:-100])
    assert classifier.predict(tmp_path).reason_codes == ("incomplete",)
    path.unlink()
    (tmp_path / "016.dcm").unlink()
    assert classifier.predict(tmp_path).reason_codes == ("incomplete", "unseen_stretch")


def test_part_of_a_head_can_show_a_tumour(classifier):
    assert said(in_memory(classifier, ILL.slicer[..., 17:24])) == ("ok", "meningioma")


def test_a_sequence_that_cannot_clear_says_what_is_missing(classifier):
    voxels = np.asarray(CLEAR.dataobj)
    found = in_memory(classifier, changed(CLEAR, voxels < 2600, voxels[voxels < 2600] // 2))
    assert (*said(found), found.sequence) == ("uncertain", "notumor", "t1")
    assert found.reason == "a plain T1 alone can't rule out a tumour, which takes a FLAIR"


@pytest.mark.parametrize("model", ["classifier", "slice_classifier"])
@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
def test_one_volume_gets_one_answer_in_any_format_and_plane(request, tmp_path, model, axes):
    classifier, image = request.getfixturevalue(model), stored_as(THIN_ILL, axes, (1, -1, -1))
    clean = in_memory(classifier, THIN_ILL)
    for path in (save(image, tmp_path / "a.nii"), write_datasets(tmp_path / "dicom", as_datasets(image))):
        found = classifier.predict(path)
        assert (*said(found), found.reason_codes) == (*said(clean), clean.reason_codes)
        assert found.probabilities == pytest.approx(clean.probabilities, abs=1e-3)
        assert [one.position_mm for one in found.slices] == pytest.approx([one.position_mm for one in clean.slices])
    is_cut_again = axes[2] != 2
    assert (len(found.other_files), len(found.notes)) == ((image.shape[2], 1) if is_cut_again else (0, 0))


@pytest.mark.parametrize("depth_mm", [40, 80, 105])
def test_a_coronal_slab_of_thin_slices_is_cut_across_and_never_cleared(classifier, depth_mm):
    count = round(depth_mm / THIN_CLEAR.header.get_zooms()[1])
    found = in_memory(classifier, THIN_CLEAR.slicer[:, 80 - count // 2 : 80 - count // 2 + count])
    assert (len(found.slices), found.status == "ok") == (count, False)


@pytest.mark.parametrize(
    "other",
    [
        {"PatientID": "B", "StudyInstanceUID": "1.2.8"},
        {"StudyInstanceUID": "1.2.8"},
        {"PatientID": "B"},
        {"PatientName": "Secret^Other"},
    ],
)
def test_two_patients_or_studies_under_one_series_uid_stay_apart(classifier, tmp_path, other):
    write_datasets(tmp_path, as_datasets(CLEAR), "{:03}-a.dcm")
    write_datasets(tmp_path, as_datasets(ILL, **other), "{:03}-b.dcm")
    clear, ill = classifier.predict_many(tmp_path)
    assert (said(clear), said(ill)) == (("ok", "notumor"), ("ok", "meningioma"))
    assert {one.study_uid for one in (ill, *ill.slices)} == {other.get("StudyInstanceUID", clear.study_uid)}
    assert {one.source[-5] for one in ill.slices} == {"b"}
    assert len(list(classifier.predict_studies(tmp_path))) == 2
    assert b"ecret" not in json.dumps(ill.to_dict()).encode() + repr(ill).encode() + pickle.dumps(ill)


@pytest.mark.parametrize("uid", [lambda _: "", lambda _: None, "1.2.7.{}".format], ids=["blank", "absent", "scattered"])
def test_slices_whose_series_uids_were_lost_are_joined(classifier, tmp_path, uid):
    count = itertools.count()
    for number, image in enumerate((CLEAR, ILL)):
        datasets = as_datasets(image, SeriesNumber=number)
        for dataset in datasets:
            dataset.SeriesInstanceUID = uid(next(count))
        write_datasets(tmp_path, datasets, f"{number}-{{}}.dcm")
    for found, image in zip(classifier.predict_many(tmp_path), (CLEAR, ILL), strict=True):
        assert_same(found, in_memory(classifier, image))
        assert (found.status, "series UIDs" in found.notes[0]) == ("ok", True)


def scanned_again(image, number, shift_mm, **tags):
    datasets = as_datasets(image, **tags)
    for dataset in datasets:
        dataset.InstanceNumber += 100 * number
        dataset.SOPInstanceUID = f"1.2.6.{dataset.InstanceNumber}"
        dataset.ImagePositionPatient[2] += shift_mm
        dataset.PixelData = (dataset.pixel_array + number).tobytes()
    return datasets


@pytest.mark.parametrize("shift_mm", [0, 0.3, 2, 2.5, 5])
@pytest.mark.parametrize("is_numbered", [False, True])
def test_two_acquisitions_a_fraction_of_a_slice_apart_are_two_results(classifier, tmp_path, shift_mm, is_numbered):
    datasets = [
        dataset
        for n, image in enumerate((CLEAR, ILL))
        for dataset in scanned_again(image, n, n * shift_mm, AcquisitionNumber=n * is_numbered, SliceThickness=5)
    ]
    results = list(classifier.predict_many(write_datasets(tmp_path, datasets)))
    assert [(*said(one), len(one.slices)) for one in results] == [("ok", "notumor", 32), ("ok", "meningioma", 32)]


@pytest.mark.parametrize("lost", [None, 16])
def test_interleaved_acquisitions_are_one_series(classifier, tmp_path, lost):
    datasets = as_datasets(CLEAR, SliceThickness=5)
    for index, dataset in enumerate(datasets):
        dataset.AcquisitionNumber, dataset.InstanceNumber = index % 2, index % 2 * 16 + index // 2
    (found,) = classifier.predict_many(write_datasets(tmp_path, [d for n, d in enumerate(datasets) if n != lost]))
    assert found.status == ("uncertain" if lost else "ok")


def test_a_series_over_time_is_one_rejected_result(classifier, tmp_path):
    datasets = [one for time in range(5) for one in scanned_again(CLEAR, time, 0)]
    (found,) = classifier.predict_many(write_datasets(tmp_path, datasets))
    assert (found.status, found.reason_codes, len(found.slices)) == ("rejected", ("not_anatomical",), 160)


def test_a_few_slices_in_three_planes_are_a_localiser(classifier, tmp_path):
    datasets = [as_datasets(stored_as(THIN_CLEAR, np.roll(range(3), turn)))[60:66:2] for turn in range(3)]
    (found,) = classifier.predict_many(write_datasets(tmp_path, itertools.chain(*datasets)))
    assert (found.status, "localiser" in found.reason) == ("rejected", True)


def test_an_instance_that_came_twice_with_other_pixels_is_never_cleared(classifier, tmp_path):
    write_datasets(tmp_path / "a", as_datasets(CLEAR))
    write_datasets(tmp_path / "b", as_datasets(ILL))
    assert "incomplete" in classifier.predict(tmp_path).reason_codes


def test_a_file_that_is_replaced_after_assembly_is_not_read_under_the_old_identity(classifier, tmp_path):
    (series,) = find_series([write_series(tmp_path, stack("......"))])
    put(tmp_path / "002.dcm", dicom_bytes(mr_slice(stack("T")[0], 8, PatientID="other--id")))
    (found,) = classifier.predict_series([series])
    assert (found.status, found.slices[2].status) == ("uncertain", "error")


@pytest.mark.parametrize(
    ("voxels", "affine"),
    [(np.ones((32, 32)), np.eye(4)), (CLEAR.dataobj, np.eye(3)), (CLEAR.dataobj, np.zeros((4, 4)))],
)
def test_an_unfit_volume_is_an_error(classifier, voxels, affine):
    found = classifier.predict_volume(voxels, affine)
    assert (found.status, "expected" in found.reason) == ("error", True)


def test_headers_wait_on_disk_so_that_memory_does_not_follow_the_exams(monkeypatch, tmp_path):
    monkeypatch.setattr(shelf, "_IN_MEMORY", 64)
    pixels = np.zeros((16, 16), np.uint16)
    for exam in range(40):  # each spread over the whole folder
        write_series(tmp_path, [pixels] * 25, f"{{:02}}-{exam:02}.dcm", StudyInstanceUID=f"1.2.{exam}")
    tracemalloc.start()
    try:
        found = find_series([tmp_path])
        first = next(found)
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/scans/files.py")])
    finally:
        tracemalloc.stop()
    assert sum(one.count for one in held.statistics("filename")) < 1000, "less than an object for each file"
    assert [(one.study_uid, len(one.frames)) for one in (first, *found)] == [(f"1.2.{n}", 25) for n in range(40)]
