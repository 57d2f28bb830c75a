"""Lesions and masks, for a ball whose size and place are known."""

import nibabel
import numpy as np
import pytest
from nibabel.affines import apply_affine
from nibabel.eulerangles import euler2mat

from bt_runtime import Classifier, ModelError
from bt_runtime.decision.lesions import blended
from bt_runtime.phantom import LESION_CENTRE_MM
from tests.helpers import as_datasets, head, json_lines, predict, save, whole_head, write_datasets
from tests.toy_model import toy_path

DIAMETER_MM = 44
BALL_ML = np.pi / 6 * DIAMETER_MM**3 / 1000
TILT = nibabel.affines.from_matvec(euler2mat(0.1, -0.15, 0.2), (5, -20, 40))


def placed(step_mm, axes, flips, tilt):
    image = whole_head(DIAMETER_MM, step_mm, 192)
    return nibabel.Nifti1Image(image.dataobj, tilt @ image.affine).as_reoriented(np.column_stack([axes, flips]))


@pytest.mark.parametrize("form", ["nifti", "dicom"])
@pytest.mark.parametrize(
    ("step_mm", "axes", "flips", "tilt"),
    [
        (4, (0, 1, 2), (1, 1, 1), np.eye(4)),
        (4, (1, 0, 2), (-1, 1, -1), TILT),
        (1.2, (2, 0, 1), (1, 1, -1), TILT),
        (1.2, (0, 2, 1), (-1, -1, 1), np.eye(4)),
    ],
    ids=["axial", "oblique and turned", "sagittal", "coronal"],
)
def test_a_ball_comes_back_in_its_size_and_place(classifier, tmp_path, form, step_mm, axes, flips, tilt):
    image, centre_mm = placed(step_mm, axes, flips, tilt), apply_affine(tilt, LESION_CENTRE_MM)
    path = save(image, tmp_path / "a.nii") if form == "nifti" else write_datasets(tmp_path / "a", as_datasets(image))
    found = classifier.predict(path, masks=tmp_path / "masks")
    (lesion,) = found.lesions
    assert (lesion.volume_ml, lesion.diameter_mm) == pytest.approx((BALL_ML, DIAMETER_MM), rel=0.1)
    assert lesion.centre_mm == pytest.approx(centre_mm * (-1, -1, 1), abs=1.5)
    assert found.slices[lesion.slice_index].is_tumour
    assert found.lesion.slice_index == lesion.slice_index

    mask = nibabel.load(found.mask)
    marked = np.argwhere(mask.dataobj)
    assert (np.linalg.norm(apply_affine(mask.affine, marked) - centre_mm, axis=1) < DIAMETER_MM / 2).mean() > 0.95
    assert len(marked) * np.prod(mask.header.get_zooms()) / 1000 == pytest.approx(BALL_ML, rel=0.1)
    assert mask.shape == image.shape
    assert form == "dicom" or np.allclose(mask.affine, image.affine, atol=1e-4)


def test_a_gap_moves_neither_the_lesion_nor_its_mask(classifier, tmp_path):
    datasets = as_datasets(whole_head(DIAMETER_MM))
    found = classifier.predict(write_datasets(tmp_path / "a", datasets[:3] + datasets[9:]), masks=tmp_path)
    mask = nibabel.load(found.mask)
    assert found.lesions[0].centre_mm == pytest.approx(np.multiply(LESION_CENTRE_MM, (-1, -1, 1)), abs=1.5)
    assert apply_affine(mask.affine, np.argwhere(mask.dataobj).mean(axis=0)) == pytest.approx(LESION_CENTRE_MM, abs=1.5)


def test_two_lesions_are_told_apart_and_the_larger_comes_first(classifier):
    large, small = whole_head(40), whole_head(24)
    mirrored = np.asarray(small.dataobj)[::-1]
    voxels = np.where((np.asarray(small.dataobj) != whole_head().dataobj)[::-1], mirrored, large.dataobj)
    first, second = classifier.predict_volume(voxels, large.affine).lesions
    assert (first.centre_mm[0], second.centre_mm[0]) == pytest.approx((-30, 30), abs=2)


def test_with_contrast_a_sure_core_is_outlined_in_place_of_the_whole():
    image = whole_head(DIAMETER_MM)
    sure, unsure = (
        Classifier(toy_path(core_share=share)).predict_volume(image.get_fdata(), image.affine) for share in (1, 0.6)
    )
    assert unsure.lesions[0].volume_ml == pytest.approx(BALL_ML, rel=0.1)
    assert 0.1 * BALL_ML < sure.lesions[0].volume_ml < 0.8 * BALL_ML
    assert sure.lesions[0].centre_mm[1] < unsure.lesions[0].centre_mm[1] - 3
    shown = [found.slices[sure.lesion.slice_index].tumour_map.sum() for found in (sure, unsure)]
    assert shown[0] < 0.8 * shown[1]
    assert sure.tumour_probability == unsure.tumour_probability


def test_neighbours_steady_a_slab_but_not_across_one_that_was_not_judged():
    maps = np.float32([1, 0, 1, 1, 1, 0.6]).reshape(-1, 1, 1)
    found = blended(maps, np.array([1, 1, 1, 0, 1, 1], bool), step_mm=3)
    assert found.ravel() == pytest.approx([0.75, 0.5, 0.75, 0, 0.9, 0.7])


def test_without_a_spacing_a_lesion_has_no_size(classifier, tmp_path):
    found = classifier.predict(head(), masks=tmp_path)
    assert [(one.volume_ml, one.diameter_mm, one.centre_mm) for one in found.lesions] == [(None, None, None)]
    assert (head().T[np.asarray(nibabel.load(found.mask).dataobj)[..., 0] > 0] > 170).mean() > 0.9


def test_the_command_writes_a_mask_for_each_scan_and_never_reads_one(tmp_path):
    save(whole_head(), tmp_path / "a/scan.nii.gz")
    save(whole_head(30), tmp_path / "b/scan.nii.gz")
    for _ in range(2):
        rows = json_lines(predict(tmp_path, "--masks", tmp_path / "a", "--format", "jsonl").stdout)
        assert [(len(row["lesions"]), nibabel.load(row["mask"]).get_fdata().any()) for row in rows] == [(0, 0), (1, 1)]
    assert len(list(tmp_path.glob("a/*"))) == 3


def test_a_model_without_a_mask_says_so(slice_classifier, tmp_path):
    assert slice_classifier.predict(head()).lesions is None
    with pytest.raises(ModelError, match="no tumour mask"):
        slice_classifier.predict(head(), masks=tmp_path)
