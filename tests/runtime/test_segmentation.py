"""The DICOM Segmentation of a ball whose size and place are known, as other programs read it."""

import shutil

import highdicom
import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from nibabel.affines import apply_affine

from bt_runtime.phantom import LESION_CENTRE_MM
from tests.helpers import (
    as_datasets,
    enhanced,
    item,
    stack,
    whole_head,
    write_datasets,
    write_series,
)
from tests.runtime.test_lesions import BALL_ML, DIAMETER_MM, TILT, placed
from tests.serve.test_reports import assert_valid

PLACE = "1.2.826.0.1.3680043.8.498.7"


def segmentation_of(result):
    return result.mask.removesuffix(".nii.gz") + ".dcm"


def as_one_file(datasets):
    """Enhanced, with its frames out of order."""
    shuffled = datasets[1::2] + datasets[::2]
    dataset = enhanced([one.pixel_array for one in shuffled], [0] * len(shuffled), FrameOfReferenceUID=PLACE)
    shared = dataset.SharedFunctionalGroupsSequence[0]
    shared.PlaneOrientationSequence = [item(ImageOrientationPatient=datasets[0].ImageOrientationPatient)]
    shared.PixelMeasuresSequence = [item(PixelSpacing=datasets[0].PixelSpacing)]
    for groups, one in zip(dataset.PerFrameFunctionalGroupsSequence, shuffled, strict=True):
        groups.PlanePositionSequence[0].ImagePositionPatient = one.ImagePositionPatient
    return dataset, shuffled


@pytest.mark.parametrize("is_enhanced", [False, True], ids=["slices", "multi-frame"])
@pytest.mark.parametrize(
    ("step_mm", "axes", "flips", "tilt"),
    [
        (4, (0, 1, 2), (1, 1, 1), TILT),
        (4, (0, 1, 2), (-1, 1, -1), np.eye(4)),
        (4, (1, 0, 2), (1, 1, 1), TILT),
        (1.2, (2, 0, 1), (1, 1, -1), np.eye(4)),
    ],
    ids=["oblique", "flipped", "transposed", "sagittal"],
)
def test_a_ball_comes_back_in_its_size_and_place(classifier, tmp_path, is_enhanced, step_mm, axes, flips, tilt):
    slices = as_datasets(placed(step_mm, axes, flips, tilt), FrameOfReferenceUID=PLACE)
    whole, slices = as_one_file(slices) if is_enhanced else (None, slices)
    found = classifier.predict(write_datasets(tmp_path / "a", [whole] if whole else slices), masks=tmp_path)
    assert_valid(path := segmentation_of(found))

    image = SimpleITK.ReadImage(path) > 0
    shapes = SimpleITK.LabelShapeStatisticsImageFilter()
    shapes.Execute(image)
    assert image.GetSize() == (slices[0].Columns, slices[0].Rows, len(slices))
    assert shapes.GetPhysicalSize(1) / 1000 == pytest.approx(BALL_ML, rel=0.1)
    assert shapes.GetEquivalentSphericalRadius(1) == pytest.approx(DIAMETER_MM / 2, rel=0.1)
    assert shapes.GetCentroid(1) == pytest.approx(apply_affine(tilt, LESION_CENTRE_MM) * (-1, -1, 1), abs=1.5)
    assert shapes.GetNumberOfPixels(1) == np.count_nonzero(nibabel.load(found.mask).dataobj)

    # A viewer goes by the references instead.
    stored = highdicom.seg.segread(path)
    if whole:
        marked = stored.get_pixels_by_source_frame(whole.SOPInstanceUID, list(range(1, len(slices) + 1)))
    else:
        marked = stored.get_pixels_by_source_instance([one.SOPInstanceUID for one in slices])
    assert (np.array([one.pixel_array for one in slices])[marked[..., 0] > 0] == 3200).mean() > 0.95
    assert (stored.FrameOfReferenceUID, stored.PatientID) == (PLACE, "secret-id")
    assert stored.StudyInstanceUID == slices[0].StudyInstanceUID


def test_every_frame_lies_on_its_slice_despite_a_gap_and_an_odd_matrix(classifier, tmp_path):
    slices = as_datasets(whole_head(DIAMETER_MM).slicer[:127, :125])
    slices = slices[:3] + slices[9:-1]
    found = classifier.predict(write_datasets(tmp_path / "a", slices), masks=tmp_path)
    assert_valid(segmentation_of(found))
    stored, by_uid = pydicom.dcmread(segmentation_of(found)), {one.SOPInstanceUID: one for one in slices}
    assert [one.ReferencedSOPInstanceUID for one in stored.SourceImageSequence] == list(by_uid)
    inside = []
    for groups, plane in zip(stored.PerFrameFunctionalGroupsSequence, stored.pixel_array, strict=True):
        source = by_uid[groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID]
        assert groups.PlanePositionSequence[0].ImagePositionPatient == source.ImagePositionPatient
        inside += source.pixel_array[plane > 0].tolist()
    assert np.equal(inside, 3200).mean() > 0.95


def test_equal_masks_of_two_series_keep_their_own_files_and_none_is_read_as_a_scan(classifier, tmp_path):
    for number in "12":
        write_datasets(tmp_path, as_datasets(whole_head(), SeriesInstanceUID=f"1.2.{number}"), number + "-{}.dcm")
    for _ in range(2):
        results = list(classifier.predict_many(tmp_path, masks=tmp_path))
        stored = [pydicom.dcmread(segmentation_of(one)) for one in results]
        assert [one.ReferencedSeriesSequence[0].SeriesInstanceUID for one in stored] == ["1.2.1", "1.2.2"]
        assert not any(one.pixel_array.any() for one in stored)
    assert len(list(tmp_path.glob("*.bt-mask.*"))) == 4


@pytest.mark.filterwarnings("ignore")
def test_the_tags_of_a_zipped_series_are_copied_as_they_are(classifier, tmp_path):
    tags = {"SpecificCharacterSet": "ISO_IR 100", "PatientName": "Ölz^Zoë", "LossyImageCompression": "01"}
    folder = write_series(tmp_path / "a", stack(), PatientSex="male", **tags)
    found = classifier.predict(shutil.make_archive(folder, "zip", folder), masks=tmp_path)
    stored = pydicom.dcmread(segmentation_of(found))
    assert (stored.PatientName, stored.PatientSex, stored.LossyImageCompression) == ("Ölz^Zoë", "male", "01")


def test_a_lone_slice_has_one_frame(classifier, tmp_path):
    found = classifier.predict(write_series(tmp_path / "a", stack("T"), SliceThickness=5), masks=tmp_path)
    assert_valid(segmentation_of(found))
    assert (stack("T")[0][pydicom.dcmread(segmentation_of(found)).pixel_array > 0] > 16 * 170).mean() > 0.9


@pytest.mark.parametrize("tag", ["ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"])
def test_without_a_geometry_there_is_a_note_and_the_nifti(classifier, tmp_path, tag):
    found = classifier.predict(write_series(tmp_path / "a", stack(), **{tag: None}), masks=tmp_path / "masks")
    assert [str(path) for path in (tmp_path / "masks").iterdir()] == [found.mask]
    assert "no DICOM Segmentation: its tags don't give" in found.notes[-1]
