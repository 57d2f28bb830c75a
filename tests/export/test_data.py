import nibabel
import numpy as np
import pytest

from bt_export.data.dataset import load_slices
from bt_export.data.labels import Classes
from bt_export.data.listing import list_entries
from bt_export.data.splits import split
from bt_export.errors import DataError
from bt_export.recipes.tables import load_recipe
from bt_runtime.fit import fit
from tests.export.toys import toy, write_classes
from tests.helpers import dicom_bytes, encoded, head, mr_slice, put, stack, volume, write_series

RULES = load_recipe("edge").labels
CLEAN = "path,label,group,fold,x0,y0,x1,y1\nd/a.png,glioma,7,1,0.1,0.2,0.5,0.6\nd/b é.png,notumor,8,2,,,,\n"


@pytest.fixture
def folder(tmp_path):
    put(tmp_path / "d/a.png", encoded(head()))
    put(tmp_path / "d/b é.png", encoded(head(2, False)))
    return tmp_path


def manifest(folder, text, name="m.csv", encoding="utf-8"):
    return put(folder / name, text.encode(encoding))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace("0.", "0,"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\n\n,,,,\n"),
        CLEAN.replace("d/", "d\\"),
        CLEAN.replace("path,label", "Path,LABEL"),
        CLEAN.replace(",7,1,0.1", ",7.0,1.0,0.1"),
        CLEAN.replace(",,,,", ""),
        "My scans\n\n" + CLEAN,
    ],
)
def test_manifests_as_people_save_them(folder, text):
    assert list_entries(manifest(folder, text)) == list_entries(manifest(folder, CLEAN, "clean.csv"))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "no header"),
        ("path,label\n", "no labelled scans"),
        (CLEAN.replace("a.png", "c.png"), "line 2: d/c.png does not exist"),
        (CLEAN.replace("notumor", ""), "line 3: both the path and the label"),
        (CLEAN.replace("7,1", "7,one"), "fold is 'one'"),
        (CLEAN.replace("0.5,0.6", "50,60"), "fractions"),
        (CLEAN.replace("0.1", "0,1"), "9 values under 8 columns"),
        (CLEAN.replace("notumor", "glioma"), "at least two"),
        (CLEAN + "d/a.png,notumor\n", "both 'glioma' and 'notumor'"),
        (CLEAN + "d/a.png,glioma,7,0\n", "both fold 1 and fold 0"),
    ],
)
def test_bad_manifests_name_the_cause(folder, text, said):
    with pytest.raises(DataError, match=said):
        load_slices([manifest(folder, text)], RULES, 64)


def test_another_encoding_is_named(folder):
    with pytest.raises(DataError, match="UTF-8"):
        list_entries(manifest(folder, CLEAN, encoding="cp1252"))


def test_an_unreadable_image_stops_before_training(folder):
    put(folder / "d/a.png", b"")
    with pytest.raises(DataError, match=r"a\.png: the file is empty"):
        load_slices([manifest(folder, CLEAN)], RULES, 64)


def test_spellings_and_partial_labels():
    classes = Classes(
        ["Glioma", "glioma_tumor", "no_tumor", "No Tumour", "notumor", "Pituitary", "TUMOR", "yes"], RULES
    )
    assert (classes.names, classes.background) == (("glioma", "notumor", "pituitary"), "notumor")
    assert classes.allowed("tumour") == classes.allowed("yes") == [True, False, True]
    assert classes.allowed("no-tumor") == [False, True, False]
    assert Classes(["yes", "no"], RULES).names == ("notumor", "tumor")
    assert Classes(["IDH+", "IDH-", "idh+", "IDH+"], RULES).names == ("IDH+", "IDH-")


def test_a_file_in_two_manifests_counts_once(folder):
    sources = [manifest(folder, "path,label\nd/a.png,tumor\n", "other.csv"), manifest(folder, CLEAN)]
    slices, _ = load_slices(sources, RULES, 64)
    assert (slices.groups.tolist(), slices.folds.tolist()) == (["7", "8"], [1, 2])
    assert np.array_equal(slices.images[0], fit(head(), 64)[0])


def test_boxes_follow_the_slice_upright(tmp_path):
    image, (x0, y0, x1, y1) = toy("light", 3)
    put(tmp_path / "a.png", encoded(image))
    put(tmp_path / "b.dcm", dicom_bytes(mr_slice(image.T[::-1], ImageOrientationPatient=[0, 1, 0, -1, 0, 0])))
    text = f"path,label,x0,y0,x1,y1\na.png,a,{x0},{y0},{x1},{y1}\nb.dcm,b,{y0},{1 - x1},{y1},{1 - x0}\n"
    slices, _ = load_slices([manifest(tmp_path, text)], RULES, 64)
    assert slices.boxes[1] == pytest.approx(slices.boxes[0])
    x, y = (slices.boxes[0].reshape(2, 2).mean(axis=0) * 64).astype(int)
    assert slices.images[1][y - 5 : y + 5, x - 5 : x + 5].min() == 255


def test_class_folders_take_series_and_volumes(tmp_path):
    write_series(tmp_path / "glioma/patient", stack("TTT"))
    put(tmp_path / "glioma/Thumbs.db", b"junk")
    (tmp_path / "no_tumor").mkdir()
    nibabel.save(volume(stack("....")), tmp_path / "no_tumor/a.nii.gz")
    slices, classes = load_slices([tmp_path], RULES, 64)
    assert classes.names == ("glioma", "notumor")
    assert slices.allowed.sum(axis=0).tolist() == [3, 4]
    assert len(set(slices.groups)) == 2


def test_near_copies_stay_together_and_out_of_the_test_set(tmp_path):
    write_classes(tmp_path / "Training", 16)
    for seed in range(16):
        put(tmp_path / f"Training/dark/copy{seed}.jpg", encoded(toy("dark", seed)[0][:, ::-1], ".jpg"))
    put(tmp_path / "Testing/light/seen.png", encoded(toy("light", 0)[0]))
    put(tmp_path / "Testing/light/new.png", encoded(toy("light", 99)[0]))
    slices, classes = load_slices([tmp_path], RULES, 64)
    parts = split(slices, classes.names, None, 0)
    names = [{source.rpartition("ing/")[2] for source in part.sources} for part in parts]
    assert not {"light/seen.png", "light/new.png", "light/0.png"} & (names[0] | names[1])
    assert sum(map(len, parts)) > 55
    for seed in range(16):
        assert (f"dark/{seed}.png" in names[1]) == (f"dark/copy{seed}.jpg" in names[1])


def test_copies_in_other_groups_stay_out_of_training(tmp_path):
    lines = ["path,label,group,fold"]
    for label in ("dark", "light"):
        for fold in range(3):
            put(tmp_path / f"{label}{fold}.png", encoded(toy(label, fold)[0]))
            lines.append(f"{label}{fold}.png,{label},{label}{fold},{fold}")
    for fold in (0, 1):
        put(tmp_path / f"copy{fold}.jpg", encoded(toy("dark", fold)[0][:, ::-1], ".jpg"))
        lines.append(f"copy{fold}.jpg,dark,dark2,2")
    slices, classes = load_slices([manifest(tmp_path, "\n".join(lines))], RULES, 64)
    training, _ = split(slices, classes.names, 1, 0)
    assert [source.rpartition("/")[2] for source in training.sources] == ["dark2.png", "light2.png"]
    assert len(split(slices, classes.names, 1, 0, keep_copies=True)[0]) == 4


def test_impossible_splits(folder):
    slices, classes = load_slices([manifest(folder, CLEAN)], RULES, 64)
    with pytest.raises(DataError, match="validation set has no slice"):
        split(slices, classes.names, None, 0)
    with pytest.raises(DataError, match="test set"):
        split(slices, classes.names, 0, 0)
    slices, _ = load_slices([manifest(folder, CLEAN.replace("8,2", "7,2"))], RULES, 64)
    with pytest.raises(DataError, match="group 7 is in both"):
        split(slices, classes.names, None, 0)


def test_fold_0_of_the_real_data_is_never_used(real_data):
    manifests = [real_data / name for name in ("nickparvar.csv", "br35h.csv")]
    slices, classes = load_slices(manifests, RULES, 32)
    training, validation = split(slices, classes.names, None, 0)
    assert (len(slices), classes.names) == (7957, ("glioma", "meningioma", "notumor", "pituitary"))
    assert set(training.folds) == set(validation.folds) == {1, 2, 3, 4}
    assert not set(training.groups) & set(validation.groups)
    assert 0.95 < (len(training) + len(validation)) / (slices.folds != 0).sum() < 1  # the given folds share copies
