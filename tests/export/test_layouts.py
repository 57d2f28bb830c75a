"""The folders of BraTS and nnU-Net as data."""

import json

import numpy as np
import pytest

from bt_export.data.labels import allowed_among
from bt_export.data.listing import list_entries
from bt_export.data.masks import lesion_in, read_alone, read_mask
from bt_export.errors import DataError
from bt_export.recipes.tables import Labels
from tests.export.toys import write_nifti
from tests.helpers import put

VOXELS = np.arange(4, dtype=np.uint8).repeat(16).reshape(4, 4, 4)


def write_exam(folder, endings):
    for ending in endings:
        write_nifti(folder / f"{folder.name}{ending}.nii.gz", VOXELS)


def write_nnunet(folder, **described):
    for case, mask in (("a_1", VOXELS), ("b", VOXELS * 0)):
        write_nifti(folder / f"labelsTr/{case}.nii.gz", mask)
        for channel in range(2):
            write_nifti(folder / f"imagesTr/{case}_{channel:04}.nii.gz", VOXELS)
    put(folder / "imagesTr/._b_0000.nii.gz", b"")
    put(folder / "dataset.json", json.dumps(described).encode())
    return folder


def test_brats_of_every_year(tmp_path):
    write_exam(tmp_path / "HGG/Brats18_A_1", ["_t1ce", "_seg"])
    write_exam(tmp_path / "MICCAI_BraTS2020_TrainingData/BraTS20_001", ["_flair", "_t1", "_seg"])
    write_exam(tmp_path / "BraTS-GLI-00008-000", ["-t2f", "-t1n", "-seg"])
    write_exam(tmp_path / "BraTS-GLI-00008-001", ["-t2w", "-t1c"])
    assert [(one.group, one.label, one.sequence, bool(one.mask)) for one in list_entries(tmp_path)] == [
        ("BraTS-GLI-00008", "tumor", "t1", True),
        ("BraTS-GLI-00008", "tumor", "flair", True),
        ("BraTS-GLI-00008", "tumor", "t1c", False),
        ("BraTS-GLI-00008", "tumor", "t2", False),
        ("Brats18_A_1", "HGG", "t1c", True),
        ("BraTS20_001", "tumor", "flair", True),
        ("BraTS20_001", "tumor", "t1", True),
    ]
    assert allowed_among(("glioma", "notumor", "other"), "notumor", "HGG", Labels()) == [True, False, False]
    assert allowed_among(("HGG", "LGG"), None, "HGG", Labels()) == [True, False]


def test_class_folders_with_masks_in_them_stay_class_folders(tmp_path):
    write_nifti(tmp_path / "glioma/p1_seg.nii.gz", VOXELS)
    write_exam(tmp_path / "glioma/p2", ["_t1", "_seg"])
    write_exam(tmp_path / "notumor", ["_t1"])
    assert [one.label for one in list_entries(tmp_path)] == ["glioma", "notumor"]


@pytest.mark.parametrize(
    "described",
    [
        {"channel_names": {"0": "T1gd", "1": "ADC"}, "labels": {"background": 0, "edema": 1, "dead": 2, "rim": 3}},
        {"channel_names": {"0": "T1ce", "1": "x"}, "labels": {"whole tumor": [1, 2, 3], "tumor core": [2, 3]}},
        {"modality": {"0": "t1c", "1": "x"}, "labels": {"0": "background", "1": "Oedema", "2": "dead", "3": "rim"}},
    ],
)
def test_nnunet_says_which_label_is_the_swelling(tmp_path, described):
    entries = list_entries(write_nnunet(tmp_path, **described))
    assert [(one.group, one.label, one.sequence) for one in entries] == [
        ("a_1", "tumor", "t1c"),
        ("a_1", "tumor", None),
        ("b", "notumor", "t1c"),
        ("b", "notumor", None),
    ]
    labels = read_mask(entries[0].mask, read_alone(entries[0].path), entries[0].swelling)
    assert np.array_equal(lesion_in(labels, "t1c"), VOXELS > 1)
    assert np.array_equal(lesion_in(labels, "flair"), VOXELS > 0)


def test_nnunet_names_what_is_missing(tmp_path):
    with pytest.raises(DataError, match=r"dataset\.json; expected nnU-Net's JSON"):
        list_entries(write_nnunet(tmp_path))
    write_nnunet(tmp_path, channel_names={"0": "T2"}, labels={"tumour": 1})
    (tmp_path / "labelsTr/b.nii.gz").unlink()
    with pytest.raises(DataError, match=r"b_0000\.nii\.gz has no mask"):
        list_entries(tmp_path)
