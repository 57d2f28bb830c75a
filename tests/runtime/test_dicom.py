import json
import struct
import zipfile
import zlib

import cv2
import gdcm
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.fileset import FileSet

from bt_runtime import BtError
from bt_runtime.scans import find_files, find_series
from bt_runtime.scans.dicom_header import read_header
from bt_runtime.scans.dicom_pixels import decode, encoding_of, pixel_format
from tests.helpers import (
    AXIAL,
    CORONAL,
    SAGITTAL,
    SERIES_UID,
    assert_same,
    deep,
    dicom_bytes,
    encoded,
    enhanced,
    head,
    item,
    mr_slice,
    put,
    stack,
    write_datasets,
    write_series,
)

SLICES = stack()


@pytest.fixture(scope="module")
def clean(classifier, tmp_path_factory):
    return classifier.predict(write_series(tmp_path_factory.mktemp("clean"), SLICES))


def pixels_of(path):
    return np.concatenate([series.read().voxels.T for series in find_series([path])])


def test_clean_series(classifier, clean):
    assert (clean.status, clean.series_uid) == ("ok", SERIES_UID)
    assert [one.position_mm for one in clean.slices] == [0, 4, 8, 12, 16, 20]
    assert [one.label != "notumor" for one in clean.slices] == [False, False, True, True, True, False]
    assert clean.label != "notumor"
    assert clean.lesion.slice_index in (2, 3, 4)
    for one, pixels in zip(clean.slices, SLICES, strict=True):
        assert_same(one, classifier.predict(pixels))
    text = json.dumps(clean.to_dict()) + repr(clean)
    assert "ecret" not in text
    assert "19510203" not in text


def padded(pixels, value, keyword="PixelPaddingValue", **tags):
    y, x = np.indices(pixels.shape) - 127.5
    dataset = mr_slice(np.where(np.hypot(x, y) > 150, value, pixels).astype(pixels.dtype), **tags)
    dataset.add_new(keyword, "SS" if pixels.dtype.kind == "i" else "US", value)
    return dataset


def spiked(pixels):
    pixels = pixels.copy()
    pixels[[3, 100, 128, 129, 200], [250, 90, 128, 128, 40]] = 65535
    return pixels


def signed(pixels):
    return pixels.astype(np.int16)


GREY_FORMS = {
    "MONOCHROME1": lambda p, i: mr_slice(4095 - p, i, PhotometricInterpretation="MONOCHROME1", BitsStored=12),
    "signed": lambda p, i: mr_slice(signed(p) - 2048, i),
    "signed 12 bits": lambda p, i: mr_slice((signed(p) - 2048) & 0xFFF, i, BitsStored=12),
    "junk in unused bits": lambda p, i: mr_slice(p | (np.arange(256, dtype=np.uint16) << 12), i, BitsStored=12),
    "rescale that undoes a gain": lambda p, i: mr_slice(
        p * 2 ** (i % 3) + 8 * i, i, RescaleSlope=1 / 2 ** (i % 3), RescaleIntercept=-8 * i / 2 ** (i % 3)
    ),
    "negative slope": lambda p, i: mr_slice(5000 - p, i, RescaleSlope=-1, RescaleIntercept=5000),
    "low padding": lambda p, i: padded(signed(p), -32768, index=i),
    "high padding": lambda p, i: padded(p, 65535, index=i),
    "bright pixels": lambda p, i: mr_slice(spiked(p), i),
    "unfitting window": lambda p, i: mr_slice(p, i, WindowCenter=5, WindowWidth=2),
    "32 bits": lambda p, i: mr_slice(p.astype(np.uint32) * 70000, i),
    "8 bits": lambda p, i: mr_slice((p // 16).astype(np.uint8), i),
    "implicit": lambda p, i: mr_slice(p, i, uid.ImplicitVRLittleEndian),
    "big-endian": lambda p, i: mr_slice(p, i, uid.ExplicitVRBigEndian),
    "deflate": lambda p, i: mr_slice(p, i, uid.DeflatedExplicitVRLittleEndian),
    "numbers reversed": lambda p, i: mr_slice(p, i, InstanceNumber=9 - i),
    "numbers equal": lambda p, i: mr_slice(p, i, InstanceNumber=1, SOPInstanceUID="1.2.3"),
    "head by its tag": lambda p, i: mr_slice(p, i, BodyPartExamined="HEADNECK"),
    "tall pixels": lambda p, i: mr_slice(np.repeat(p, 2, axis=1), i, PixelSpacing=[0.9, 0.45]),
}


# Their slices differ in brightness even after rescaling, which only a window for each slice hides.
SLICE_FORMS = {
    "rescale by slice": lambda p, i: mr_slice(p * (i + 1) + 7 * i, i, RescaleSlope=8 / 2**i, RescaleIntercept=-i),
}


@pytest.mark.parametrize("form", GREY_FORMS | SLICE_FORMS)
def test_every_form_gives_a_slice_models_clean_result(slice_classifier, tmp_path, form):
    datasets = [(GREY_FORMS | SLICE_FORMS)[form](pixels, index) for index, pixels in enumerate(SLICES)]
    clean = slice_classifier.predict(write_series(tmp_path / "clean", SLICES))
    assert_same(slice_classifier.predict(write_datasets(tmp_path / "form", datasets[3:] + datasets[2::-1])), clean)


@pytest.mark.parametrize("form", GREY_FORMS)
def test_every_form_gives_the_clean_result(classifier, clean, tmp_path, form):
    datasets = [GREY_FORMS[form](pixels, index) for index, pixels in enumerate(SLICES)]
    assert_same(classifier.predict(write_datasets(tmp_path, datasets[3:] + datasets[2::-1])), clean)


@pytest.mark.parametrize("plane", [AXIAL, CORONAL, SAGITTAL])
@pytest.mark.parametrize("turn", range(8))
def test_slices_are_turned_upright(classifier, tmp_path, plane, turn):
    upright = deep(np.repeat(head(), 2, axis=1))
    pixels, across, down, spacing = upright, np.array(plane[:3]), np.array(plane[3:]), [0.9, 0.45]
    if turn & 1:
        pixels, across = pixels[:, ::-1], -across
    if turn & 2:
        pixels, down = pixels[::-1], -down
    if turn & 4:
        pixels, across, down, spacing = pixels.T, down, across, spacing[::-1]
    dataset = mr_slice(pixels, ImageOrientationPatient=[*across.tolist(), *down.tolist()], PixelSpacing=spacing)
    found = classifier.predict(write_datasets(tmp_path / "turned", [dataset]))
    expected = classifier.predict(write_datasets(tmp_path / "plain", [mr_slice(upright, PixelSpacing=[0.9, 0.45])]))
    assert found.probabilities == expected.probabilities
    (x, y), (x0, y0, x1, y1) = found.lesion.peak, found.lesion.box
    assert pixels[int(y) - 2 : int(y) + 3, int(x) - 2 : int(x) + 3].min() > 16 * 170, "the peak is on the bright mass"
    assert x0 < x < x1
    assert y0 < y < y1


def compress(path, syntax):
    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.GetTSType(str(syntax))))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    assert pydicom.dcmread(path).file_meta.TransferSyntaxUID == syntax
    return path


LOSSLESS = [uid.RLELossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless]


@pytest.mark.parametrize("syntax", LOSSLESS, ids=lambda syntax: syntax.keyword)
def test_lossless_syntaxes(classifier, clean, tmp_path, syntax):
    for path in write_series(tmp_path, SLICES).iterdir():
        compress(path, syntax)
    assert np.array_equal(pixels_of(tmp_path), SLICES)
    assert_same(classifier.predict(tmp_path), clean)


def baseline_jpeg(stream):
    dataset = mr_slice(head(), syntax=uid.JPEGBaseline8Bit)
    dataset.add_new("PixelData", "OB", encapsulate([stream]))
    return dicom_bytes(dataset)


def test_baseline_jpeg(classifier, tmp_path):
    stream = encoded(head(), ".jpg", cv2.IMWRITE_JPEG_QUALITY, 100)
    assert_same(classifier.predict(put(tmp_path / "a", baseline_jpeg(stream))), classifier.predict(head()))
    assert "cut short" in classifier.predict(put(tmp_path / "b", baseline_jpeg(stream[:9000]))).reason


def rejected_pixels_of(path):
    """A series withholds them."""
    (file,) = find_files(str(path))
    with path.open("rb") as stream:
        header = read_header(stream)
    return decode(file, encoding_of(header, pixel_format(header.tags), path.stat().st_size))


def test_real_syntaxes_decode_alike(real_data):
    frames = [pixels_of(path) for path in (real_data / "dicom/multiframe").glob("emri_small*")]
    mosaics = [rejected_pixels_of(path) for path in (real_data / "dicom/syntaxes").iterdir()]
    for found, count, shape in ((frames, 5, (10, 64, 64)), (mosaics, 7, (1, 384, 384))):
        assert np.shape(found) == (count, *shape)
        assert all(np.array_equal(one, found[0]) and one.any() for one in found)


def test_enhanced_multi_frame(classifier, clean, tmp_path):
    order = [3, 0, 5, 1, 4, 2]
    dataset = enhanced(
        [SLICES[i] * (1 + i) for i in order], [4 * i for i in order], [round(1 / (1 + i), 6) for i in order]
    )
    found = classifier.predict(write_datasets(tmp_path, [dataset]))
    assert_same(found, clean)
    assert [one.frame for one in found.slices] == np.argsort(order).tolist()


def test_enhanced_frames_with_scales_of_their_own(slice_classifier, tmp_path):
    order, clean = [3, 0, 5, 1, 4, 2], slice_classifier.predict(write_series(tmp_path / "clean", SLICES))
    frames = [5000 - SLICES[i] if i % 2 else SLICES[i] * 4 for i in order]
    dataset = enhanced(frames, [4 * i for i in order], [-1 if i % 2 else 0.25 for i in order])
    found = slice_classifier.predict(write_datasets(tmp_path / "enhanced", [dataset]))
    assert_same(found, clean)
    assert [one.frame for one in found.slices] == np.argsort(order).tolist()


def test_real_enhanced_files(classifier, real_data):
    folder = real_data / "dicom/multiframe"
    for path, said in zip(sorted(folder.glob("phantom*")), ("field map", "echo-planar"), strict=True):
        (result,) = classifier.predict_many(path)
        assert (result.status, said in result.reason) == ("rejected", True)
        groups = pydicom.dcmread(path).PerFrameFunctionalGroupsSequence
        origins_mm = [tuple(one.PlanePositionSequence[0].ImagePositionPatient) for one in groups]
        assert [frame.origin_mm for frame in result.scan.frames] == origins_mm


def test_without_ending_or_preamble(classifier, clean, tmp_path):
    write_series(tmp_path / "bare", SLICES, "IM{}")
    assert_same(classifier.predict(tmp_path / "bare"), clean)
    for index, pixels in enumerate(SLICES):
        dataset = mr_slice(pixels, index)
        del dataset.file_meta
        dataset.save_as(tmp_path / f"1.2.3.{index}", implicit_vr=True)
    assert_same(next(classifier.predict_many(sorted(tmp_path.glob("1.2*")))), clean)


def test_dicomdir(classifier, clean, tmp_path):
    files = FileSet()
    for index, pixels in enumerate(SLICES):
        files.add(mr_slice(pixels, index, StudyDate="20200101", StudyTime="1200", StudyID="1", SeriesNumber=1))
    files.write(tmp_path)
    write_series(tmp_path / "unlisted", SLICES[:2], SeriesInstanceUID="1.2.9")
    assert_same(classifier.predict(tmp_path / "DICOMDIR"), clean)
    listed, unlisted = classifier.predict_many(tmp_path)
    assert_same(listed, clean)
    assert unlisted.series_uid == "1.2.9"
    next(tmp_path.rglob("IM000005")).unlink()
    assert "incomplete" in next(classifier.predict_many(tmp_path / "DICOMDIR")).reason


def test_zip(classifier, clean, tmp_path):
    with zipfile.ZipFile(tmp_path / "export.ZIP", "w", zipfile.ZIP_DEFLATED) as archive:
        for index, pixels in enumerate(SLICES):
            archive.writestr(f"../séries/{9 - index}", dicom_bytes(mr_slice(pixels, index)))
        archive.writestr("__MACOSX/._1", b"\0\5\x16\7" + bytes(200))
    assert_same(classifier.predict(tmp_path / "export.ZIP"), clean)
    assert_same(classifier.predict(tmp_path), clean)
    assert [path.name for path in tmp_path.iterdir()] == ["export.ZIP"]


def test_series_are_separated_and_results_keep_input_order(classifier, clean, tmp_path):
    put(tmp_path / "0.png", encoded(head()))
    write_series(tmp_path / "a", SLICES[:3], "{}-one")
    write_series(tmp_path / "a", stack("..."), "{}-two", SeriesInstanceUID="1.2.9")
    put(tmp_path / "a/z.png", encoded(head()))
    write_datasets(tmp_path / "b", [mr_slice(SLICES[index], index) for index in (3, 4, 5)])
    first, one, two, last = classifier.predict_many(tmp_path)
    assert [r.source for r in (first, one, two, last)] == [str(tmp_path / n) for n in ("0.png", "", "a", "a/z.png")]
    assert_same(one, clean)
    assert (two.series_uid, two.label) == ("1.2.9", "notumor")


def test_folders_given_apart_stay_apart(classifier, clean, tmp_path):
    results = list(classifier.predict_many([write_series(tmp_path / name, SLICES) for name in "ab"]))
    assert [(len(result.slices), result.notes) for result in results] == [(6, ())] * 2


@pytest.mark.parametrize(("tags", "said"), [({"EchoTime": 80}, "echo time 80"), ({}, "repetition 2")])
def test_echoes_are_separated(classifier, clean, tmp_path, tags, said):
    second = [
        mr_slice(pixels[:, ::-1], index, SOPInstanceUID=f"1.3.{index}", InstanceNumber=20 + index, **tags)
        for index, pixels in enumerate(stack("......"))
    ]
    write_datasets(tmp_path / "b", second)
    one, two = classifier.predict_many(write_series(tmp_path / "a", SLICES).parent)
    assert_same(one, clean)
    assert two.label == "notumor"
    assert said in two.notes[0]
    assert "part 1 of 2" in one.notes[0]
    with pytest.raises(BtError, match="predict_many"):
        classifier.predict(tmp_path)


@pytest.mark.parametrize(
    ("tags", "status"),
    [({"ImageOrientationPatient": SAGITTAL}, "ok"), ({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "rejected")],
)
def test_an_odd_image_is_set_apart(classifier, clean, tmp_path, tags, status):
    put(tmp_path / "0", dicom_bytes(mr_slice(SLICES[2], 1, SOPInstanceUID="1.3", **tags)))
    series, odd = classifier.predict_many(write_series(tmp_path, SLICES))
    assert_same(series, clean)
    assert "separated" in series.notes[0]
    assert (odd.source, odd.status) == (str(tmp_path / "0"), status)
    alone = classifier.predict(tmp_path)
    assert_same(alone, clean)
    assert alone.notes[-1].startswith(f"left out {odd.source}")


@pytest.mark.parametrize(("change", "tags"), [(0, {}), (0, {"SOPInstanceUID": "1.3"}), (1, {})])
def test_a_copy_is_left_out(classifier, clean, tmp_path, change, tags):
    put(tmp_path / "copy.dcm", dicom_bytes(mr_slice(SLICES[1] // (1 + 50 * change), 1, **tags)))
    found = classifier.predict(write_series(tmp_path, SLICES))
    assert_same(found, clean)
    assert found.notes == ("left out 1 repeated copies of slices",)


def test_a_damaged_copy_does_not_split_its_series(classifier, tmp_path):
    put(tmp_path / "copy.dcm", dicom_bytes(mr_slice(SLICES[1], 1))[:5000])
    (found,) = classifier.predict_many(write_series(tmp_path, SLICES))
    assert (found.status, found.notes, len(found.slices)) == ("uncertain", (), 7)


def test_bytes_in_big_endian_words(tmp_path):
    dataset = mr_slice(head(), syntax=uid.ExplicitVRBigEndian)
    dataset.PixelData = head().view("<u2").byteswap().tobytes()
    assert np.array_equal(pixels_of(write_datasets(tmp_path, [dataset])), [head()])


def test_without_geometry_numbers_give_the_order(classifier, clean, tmp_path):
    absent = dict.fromkeys(("ImageOrientationPatient", "ImagePositionPatient", "PixelSpacing"))
    found = classifier.predict(write_datasets(tmp_path, [mr_slice(p, i, **absent) for i, p in enumerate(SLICES)][::-1]))
    assert_same(found, clean)
    assert len(found.notes) == 2


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"SOPClassUID": uid.CTImageStorage, "Modality": "CT"}, "CT"),
        ({"Modality": "CT"}, "CT"),
        ({"SOPClassUID": uid.UltrasoundImageStorage, "Modality": "US"}, "Ultrasound"),
        ({"SOPClassUID": uid.BasicTextSRStorage, "Modality": "SR"}, "SR"),
        ({"SOPClassUID": uid.SegmentationStorage, "Modality": "SEG"}, "Segmentation"),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage}, "Secondary Capture"),
        ({"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]}, "screen capture"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "P"]}, "phase"),
        ({"BodyPartExamined": "KNEE"}, "KNEE"),
        ({"BodyPartExamined": "PROSTATE"}, "PROSTATE"),
        ({"BodyPartExamined": "CARDIAC"}, "CARDIAC"),
        ({"BodyPartExamined": "HEART"}, "HEART"),
        ({"AnatomicRegionSequence": [item(CodeMeaning="Lumbar spine")]}, "LUMBAR"),
    ],
)
def test_other_kinds_are_rejected(classifier, tmp_path, tags, reason):
    datasets = [mr_slice(SLICES[2], index, **tags) for index in range(2)]
    if reason == "SR":
        for dataset in datasets:
            del dataset.PixelData, dataset.Rows
    found = classifier.predict(write_datasets(tmp_path, datasets))
    assert (found.status, found.label, found.probabilities) == ("rejected", None, None)
    assert reason in found.reason


@pytest.mark.parametrize("name", ["{}.dcm", "IM{}"])
@pytest.mark.parametrize("kept", [0, 100, 140, 420, 560, 700, 50_000, -2])
@pytest.mark.parametrize("index", [0, 2])
def test_a_bad_slice_makes_the_series_incomplete(classifier, tmp_path, name, kept, index):
    path = write_series(tmp_path, stack("...."), name) / name.format(index)
    path.write_bytes(path.read_bytes()[:kept])
    results = list(classifier.predict_many(tmp_path))
    (series,) = (result for result in results if result.label)
    assert (series.status, series.label) == ("uncertain", "notumor")
    assert "incomplete" in series.reason
    assert [one.source for one in (*results, *series.slices) if one.status == "error"] == [str(path)]


def test_a_missing_slice_makes_the_series_incomplete(classifier, tmp_path):
    assert classifier.predict(write_series(tmp_path, stack("......"))).reason_codes == ("short_extent",)
    (tmp_path / "002.dcm").unlink()
    found = classifier.predict(tmp_path)
    assert found.status == "uncertain"
    assert "gap of 8 mm" in found.reason


@pytest.mark.parametrize(
    "tags", [{"Rows": 65535, "Columns": 65535}, {"NumberOfFrames": 10**9}, {"NumberOfFrames": 15000}]
)
def test_claims_past_the_limits_are_refused(classifier, tmp_path, tags):
    found = classifier.predict(write_datasets(tmp_path, [mr_slice(SLICES[0], **tags)]))
    assert (found.status, "limit" in found.reason) == ("error", True)


def test_an_element_that_claims_gigabytes_is_refused(classifier, tmp_path):
    data = bytearray(dicom_bytes(mr_slice(SLICES[0])))
    data[-SLICES[0].nbytes - 4 : -SLICES[0].nbytes] = struct.pack("<I", 3 * 2**30)
    assert "truncated" in classifier.predict(put(tmp_path / "a.dcm", data)).reason


def test_a_deflate_bomb_is_refused(classifier, tmp_path):
    data = dicom_bytes(mr_slice(SLICES[0], syntax=uid.DeflatedExplicitVRLittleEndian))
    packer = zlib.compressobj(wbits=-15)
    block = packer.compress(bytes(2**24)) + packer.flush(zlib.Z_FULL_FLUSH)
    meta_end = 144 + struct.unpack("<I", data[140:144])[0]
    assert "limit" in classifier.predict(put(tmp_path / "a.dcm", data[:meta_end] + block * 256)).reason


def test_a_zip_bomb_is_refused(classifier, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.dcm", dicom_bytes(mr_slice(SLICES[0])))
        archive.filelist[0].file_size = 3 * 2**30
    assert "limit" in classifier.predict(tmp_path / "a.zip").reason
