"""A series stays a series in the audit's manifest, and in what reads it."""

import shutil
from collections import Counter
from dataclasses import replace

import nibabel
import numpy as np
import pytest

from bt_export.cli.main import main
from bt_export.data.dataset import load_slices
from bt_export.data.listing import list_entries
from bt_export.errors import DataError
from bt_export.evaluation.audit import audit
from bt_export.evaluation.listed import find_listed
from bt_export.recipes.tables import Labels
from tests.export.reports import evaluated, manifest
from tests.export.toys import toy
from tests.helpers import as_datasets, deep, encoded, put, save, volume, whole_head, write_datasets, write_series
from tests.toy_model import toy_path


def slices_of(number):
    return [deep(toy("notumor", 10 * number + index)[0]) for index in range(3)]


def series(folder, patient, number, **tags):
    tags |= {
        "PatientID": f"secret{patient}",
        "StudyInstanceUID": f"1.2.{patient}",
        "SeriesInstanceUID": f"1.3.{number}",
    }
    return write_series(folder, slices_of(number), f"{number}-{{}}.dcm", **tags)


def audited(source, folder):
    """The findings, the rows, and the row of each series by its number. Each series is there once, and whole."""
    found = audit([source], folder / "grouped.csv")
    entries = list_entries(folder / "grouped.csv")
    listed = find_listed(entries)[0]
    assert [len(one.series.frames) for one in listed] == [3] * found["series"]
    read = load_slices([folder / "grouped.csv"], Labels(), 32)[0] if len({e.label for e in entries}) > 1 else None
    assert read is None or len(read) == 3 * found["series"]
    return found, entries, {int(one.series.series_uid.rpartition(".")[2]): one.entry for one in listed}


def patients(by_series):
    """The series' numbers, by their group and fold."""
    places = {(entry.group, entry.fold) for entry in by_series.values()}
    return sorted(sorted(n for n, e in by_series.items() if (e.group, e.fold) == place) for place in places)


def test_a_series_is_one_row_and_then_one_case(tmp_path):
    folders = [series(tmp_path / "in" / name, n // 2, n) for n, name in enumerate(("yes/a/t1", "yes/a/t2", "yes/b"))]
    series(tmp_path / "in/yes/b", 1, 9, Modality="CT")
    found, entries, by_series = audited(tmp_path / "in", tmp_path)
    assert [entry.path.resolve() for entry in entries] == folders
    assert (patients(by_series), len(found["left_out"])) == ([[0, 1], [2]], 1)
    report, _ = evaluated([toy_path()], tmp_path / "grouped.csv", tmp_path / "out", "--quick", "--fold", "all")
    assert (report["data"]["cases"], report["models"][str(toy_path())]["studies"]["count"]) == (3, 2)


def test_folders_and_archives_that_hold_several_series(tmp_path, capsys):
    layout = {
        "yes/exam": [(1, 1), (1, 2)],
        "yes/exam/nested": [(1, 3)],
        "yes/flat": [(2, 4), (3, 5)],
        "yes/outer": [(4, 6)],
        "yes/outer/other": [(5, 7)],
        "../packed": [(6, 8), (7, 9)],
        "yes/again": [(7, 10)],
        "glioma/first": [(2, 11)],
        "meningioma/first": [(8, 12)],
    }
    for name, members in layout.items():
        for patient, number in members:
            series((tmp_path / "in" / name).resolve(), patient, number)
    shutil.make_archive(tmp_path / "in/yes/two", "zip", tmp_path / "packed")
    found, entries, by_series = audited(tmp_path / "in", tmp_path)
    assert patients(by_series) == [[1, 2, 3], [4, 11], [5], [6], [7], [8, 9, 10], [12]]
    rows = Counter(e.path.parent.name if e.path.suffix == ".dcm" else e.path.name for e in entries)
    assert rows == {"exam": 1, "flat": 6, "outer": 3, "other": 1, "two.zip": 1, "again": 1, "first": 2}
    assert (len(found["listed_file_by_file"]), len(found["archives_of_several_groups"])) == (3, 1)
    assert main(["audit", "--data", str(tmp_path / "in"), "--output", str(tmp_path / "again.csv")]) == 0
    assert "3 series share a folder with other groups" in capsys.readouterr().out


def test_rows_for_files_become_a_row_for_their_folder_unless_it_holds_more(tmp_path):
    series(tmp_path / "own", 1, 1)
    series(tmp_path / "shared", 2, 2)
    series(tmp_path / "shared", 2, 3)
    files = [*tmp_path.glob("own/*"), *tmp_path.glob("shared/2-*")]
    data = manifest(tmp_path / "m.csv", [{"path": path, "label": "tumor"} for path in files])
    _, entries, by_series = audited(data, tmp_path)
    assert (sorted(by_series), len(entries)) == ([1, 2], 1 + 3)


def test_files_that_are_labelled_one_by_one_stay_apart(tmp_path):
    files = sorted(series(tmp_path / "a", 1, 1).iterdir())
    rows = [{"path": path, "label": label} for path, label in zip(files, ("tumor", "tumor", "notumor"), strict=True)]
    listed = find_listed(list_entries(manifest(tmp_path / "m.csv", rows)))[0]
    assert [(one.entry.label, len(one.series.frames)) for one in listed] == [(row["label"], 1) for row in rows]


def test_a_series_that_two_rows_reach_counts_once_and_by_the_inner_row(tmp_path):
    series(tmp_path / "exam", 1, 1)
    series(tmp_path / "exam/neck", 1, 2)
    rows = [{"path": "exam", "label": "tumor", "site": "north"}, {"path": "exam/neck", "label": "rejected"}]
    listed = find_listed(list_entries(manifest(tmp_path / "m.csv", rows)))[0]
    assert [(one.entry.label, one.entry.site) for one in listed] == [("tumor", "north"), ("rejected", "north")]


def test_the_columns_of_series_and_rejected_rows_are_kept(tmp_path):
    mask = save(volume([np.ones((96, 96), np.uint8)] * 3), tmp_path / "masks/1.nii")
    told = {"mask": mask, "study": "=visit", "site": "north"}
    rows = [
        {"path": save(volume(slices_of(n)), tmp_path / f"sub-1_{name}.nii"), "label": "tumor", "sequence": name} | told
        for n, name in enumerate(("t1c", "flair"))
    ]
    rows.append({"path": put(tmp_path / "a.png", encoded(toy("notumor", 50)[0])), "label": "notumor"})
    rows.append({"path": series(tmp_path / "ct", 2, 3, Modality="CT"), "label": "rejected", "sequence": "ct"})
    data = manifest(tmp_path / "m.csv", rows)
    audit([data], tmp_path / "out/grouped.csv")
    entries = {entry.path.resolve(): entry for entry in list_entries(tmp_path / "out/grouped.csv")}
    for given in list_entries(data):
        kept = entries[given.path]
        assert replace(kept, path=given.path, mask=kept.mask and kept.mask.resolve(), group=None, fold=None) == given
    assert sorted(Counter(entry.group for entry in entries.values()).values()) == [1, 1, 2]  # by the BIDS subject
    assert ",=visit" not in (tmp_path / "out/grouped.csv").read_text()


def test_a_volume_in_two_files_is_one_row(tmp_path):
    for number in (1, 2):
        scan = volume(slices_of(number))
        save(nibabel.Nifti1Pair(scan.dataobj, scan.affine), tmp_path / f"in/yes/{number}.img")
    audit([tmp_path / "in"], tmp_path / "grouped.csv")
    assert [entry.path.name for entry in list_entries(tmp_path / "grouped.csv")] == ["1.hdr", "2.hdr"]


def test_an_unknown_split_is_an_error(tmp_path):
    rows = [{"path": put(tmp_path / "a.png", b""), "label": "tumor", "split": "holdout"}]
    with pytest.raises(DataError, match="line 2: the split is 'holdout'; expected none, or one of: test,"):
        list_entries(manifest(tmp_path / "m.csv", rows))


def test_a_heads_slices_get_the_same_labels_from_dicom_as_from_nifti(tmp_path):
    head = whole_head(size=64, step_mm=3)
    write_datasets(tmp_path / "dicom/notumor/a", as_datasets(head))
    save(head, tmp_path / "nifti/notumor/a.nii")
    for name in ("dicom", "nifti"):
        put(tmp_path / name / "tumor/a.png", encoded(toy("light", 0)[0]))
    dicom, nifti = (load_slices([tmp_path / name], Labels(), 32)[0] for name in ("dicom", "nifti"))
    assert len(dicom) > 2 * head.shape[2]  # in three planes
    assert len(np.unique(dicom.holds_brain)) == 3
    for column in ("holds_brain", "allowed", "from_volume", "images"):
        np.testing.assert_array_equal(getattr(dicom, column), getattr(nifti, column))
