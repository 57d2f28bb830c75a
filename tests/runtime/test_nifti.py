import gzip
import itertools
import subprocess
import sys

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bt_runtime.scans.nifti_header import any_header, usual_header
from tests.helpers import assert_same, put, save, stack, volume, write_series

SLICES = stack()


@pytest.fixture(scope="module")
def clean(classifier, tmp_path_factory):
    return classifier.predict(write_series(tmp_path_factory.mktemp("clean"), SLICES))


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("flips", [(1, 1, 1), (-1, 1, -1), (1, -1, 1)])
def test_any_axis_order_matches_dicom(classifier, clean, tmp_path, axes, flips):
    image = volume(SLICES).as_reoriented(np.column_stack([axes, flips]))
    found = classifier.predict(save(image, tmp_path / "a.nii"))
    assert_same(found, clean)
    stored = np.take(np.asarray(image.dataobj), found.slices[3].frame, axis=axes[2])
    assert stored[tuple(map(int, found.slices[3].lesion.peak))] > 16 * 170, "the peak is on the bright mass"


@pytest.mark.parametrize(
    "change",
    [
        lambda voxels, affine: nibabel.Nifti2Image(voxels, affine),
        lambda voxels, affine: nibabel.Nifti1Image(voxels[..., None], affine),
        lambda voxels, affine: nibabel.Nifti1Image(voxels / 7.0 - 100, affine),
        lambda voxels, affine: nibabel.Nifti1Image(voxels / 7.0, affine, dtype=np.int16),
        lambda voxels, affine: nibabel.Nifti1Image(voxels, affine, nibabel.Nifti1Header(endianness=">")),
    ],
)
def test_other_encodings(classifier, clean, tmp_path, change):
    image = volume(SLICES)
    assert_same(classifier.predict(save(change(image.dataobj, image.affine), tmp_path / "a.nii.gz")), clean)


def test_nan_is_background(classifier, clean, tmp_path):
    slices = np.array(SLICES, np.float32)
    slices[:, :8, :8], slices[:, -1, -1] = np.nan, np.inf
    found = classifier.predict(save(volume(slices), tmp_path / "a.nii"))
    assert_same(found, clean)
    assert "NaN" in found.notes[0]


def test_4d_is_named(classifier, tmp_path):
    found = classifier.predict(
        save(nibabel.Nifti1Image(np.ones((32, 32, 8, 3), np.int16), np.eye(4)), tmp_path / "a.nii")
    )
    assert found.status == "error"
    assert "4-D" in found.reason


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_truncated_or_oversized(classifier, tmp_path, pack):
    data = pack(volume(SLICES).to_bytes())
    found = classifier.predict(put(tmp_path / "a.nii", data[: len(data) * 3 // 4]))
    assert (found.status, found.slices) == ("error", None)
    header = volume(SLICES).header
    header.set_data_shape((2000, 2000, 2000))
    assert "limit" in classifier.predict(put(tmp_path / "b.nii", pack(header.binaryblock + bytes(999)))).reason


def test_a_changed_byte_fails_the_checksum(classifier, tmp_path):
    data = bytearray(gzip.compress(volume(SLICES).to_bytes(), compresslevel=0))
    data[300_000] ^= 1
    assert classifier.predict(put(tmp_path / "a.nii.gz", data)).status == "error"


def test_volumes_come_one_by_one(classifier, tmp_path):
    path = save(volume(SLICES), tmp_path / "a.nii")
    assert [len(result.slices) for result in classifier.predict_many([path, path, path])] == [6] * 3


def test_a_real_head_is_sliced_axially_in_any_axis_order(shipped, real_data, tmp_path):
    path = real_data / "heads/ixi079_t1.nii.gz"
    found = shipped.predict(save(nibabel.as_closest_canonical(nibabel.load(path)), tmp_path / "a.nii"))
    assert [one.probabilities for one in found.slices] == [one.probabilities for one in shipped.predict(path).slices]
    assert found.label == "notumor"


def test_a_file_in_several_gzip_streams(classifier, clean, tmp_path):
    data = volume(SLICES).to_bytes()
    assert_same(
        classifier.predict(put(tmp_path / "a.nii.gz", gzip.compress(data[:999]) + gzip.compress(data[999:]))), clean
    )


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "datatype": st.sampled_from([2, 4, 8, 16, 64, 128, 256, 512, 768]),
            "dim": st.lists(st.integers(-1, 7), min_size=8, max_size=8),
            "vox_offset": st.sampled_from([0, 100, 353, 368, 1024]),
            "scl_slope": st.floats(width=32),
            "sform_code": st.integers(-1, 7),
            "qform_code": st.integers(0, 2),
            "xyzt_units": st.integers(0, 255),
            "srow_y": st.lists(st.floats(width=32), min_size=4, max_size=4),
        },
    )
)
def test_a_usual_header_says_what_nibabel_says(fields):
    header = volume(SLICES).header
    header["vox_offset"] = 352
    for name, value in fields.items():
        header[name] = value
    usual = usual_header(header.binaryblock)
    assert usual or fields
    if usual:
        np.testing.assert_equal(usual._asdict(), any_header(header.binaryblock)._asdict())


def test_a_usual_file_is_read_without_nibabel(tmp_path):
    script = "import sys, bt_runtime.scans as s; next(s.find_series(sys.argv[1:])).read(); print(*sys.modules)"
    arguments = [sys.executable, "-c", script, save(volume(SLICES), tmp_path / "a.nii.gz")]
    assert "nibabel" not in subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.parametrize("labels", [1, 4])
def test_a_mask_is_rejected_whatever_its_name(classifier, tmp_path, labels):
    slices = np.array(SLICES)
    found = classifier.predict(save(volume(slices // (slices.max() // labels)), tmp_path / "tumour.nii.gz"))
    assert (found.status, found.reason_codes, "mask" in found.reason) == ("rejected", ("not_anatomical",), True)
