"""However a DICOM file is encoded, it gives the clean file's series."""

import base64
import io
import struct
import subprocess
import sys

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.datadict import dictionary_VR, keyword_dict
from pydicom.encaps import encapsulate
from pydicom.filebase import DicomBytesIO
from pydicom.filewriter import write_data_element

from bt_runtime.scans import find_series, syntaxes
from bt_runtime.scans.dicom_dictionary import ENTRIES
from tests.helpers import deep, dicom_bytes, enhanced, head, item, mr_slice, put, write_datasets

SLICES = [deep(head(seed, size=32)) for seed in (1, 2, 3)]
TAGS = {"EchoTime": 80, "IssuerOfPatientID": "here", "AnatomicRegionSequence": [item(CodeMeaning="Brain")]}
RAMP = np.fromfunction(lambda y, x: 100 * x + 110 * y, (16, 24), dtype=int).astype(np.uint16)
# The ramp as libjpeg-turbo and OpenJPH encode it. Nothing that the tests install can.
JPEG_12_BITS = base64.b64decode(
    "/9j/4AAQSkZJRgABAQAAAQABAAD/2wBDAAIBAQEBAQIBAQECAgICAgQDAgICAgUEBAMEBgUGBgYFBgYGBwkIBgcJBwYGCAsICQoKCgoKBggLDAsK"
    "DAkKCgr/wQALDAAQABgBAREA/8QAFQABAQAAAAAAAAAAAAAAAAAADA3/xAAbEAABBAMAAAAAAAAAAAAAAAALACg3RVRicv/aAAgBAQAAPwCW9g4Q"
    "FUQMtwaDnVMgAcICqIGW4NBzqmQAOEBVEDLcGg51RL8HCAqiBluDQc6pkADhAVRAy3BoOdUyABwgKogZbg0HOq//2Q=="
)
HTJ2K = base64.b64decode(
    "/0//UQApQAAAAAAYAAAAEAAAAAAAAAAAAAAAGAAAABAAAAAAAAAAAAABDwEB/1AACAACAAAACv9SAAwAAgABAAUEBEAB/1wAEyCIkJCQkJCQkJCQ"
    "kJCQiIiI/2QAFwABT3BlbkpQSCBWZXIgMC4yNi4zLv+QAAoAAAAAAJkAAf+TwAAml/UFB3QAwAATAGL9Awd0AMAAEsAAE4DxAId0ANrX/gCiNADA"
    "ABPAABUgjjv+ggt0AOqrVwAQgHdWAMAAFTAABXDAwMDA2nGCdQDu3d3d3d3gGPYxgey4AMAAK+AAFtBGo9FoNBqN8/p6enECeADaWq1Wq9VqtVqt"
    "9v8QAhAe/YhAe/YhAey/AP/Z"
)


def facts(folder):
    """All that is known of the one series there."""
    (series,) = find_series([folder])
    volume = series.read()
    frames = [frame._replace(file=None, encoding=None) for frame in series.frames]
    return frames, series.notes, volume.voxels.tolist(), volume.affine.tolist()


def single_frames(**tags):
    return [mr_slice(pixels, index, **TAGS | tags) for index, pixels in enumerate(SLICES)]


def element_bytes(element, is_implicit=False):
    stream = DicomBytesIO()
    stream.is_little_endian, stream.is_implicit_VR = True, is_implicit
    write_data_element(stream, element)
    return stream.getvalue()


def with_unknown_vr(dataset, tags):
    """As a node that doesn't know those tags passes them on."""
    whole = dicom_bytes(dataset)
    parts = [whole[: 144 + struct.unpack_from("<I", whole, 140)[0]]]
    for element in dataset:
        implicit = element_bytes(element, is_implicit=True)
        parts.append(implicit[:4] + b"UN\0\0" + implicit[4:] if element.tag in tags else element_bytes(element))
    return b"".join(parts)


def with_undefined_lengths(dataset):
    for element in dataset.iterall():
        if element.VR == "SQ":
            element.is_undefined_length = True
            for one in element.value:
                one.is_undefined_length_sequence_item = True
    return dataset


def test_the_dictionary_agrees_with_the_standard():
    for keyword, (tag, vr, creator) in ENTRIES.items():
        assert creator or (keyword_dict[keyword], dictionary_VR(tag)[:2]) == (tag, vr.decode())


def test_any_tag_of_one_slice_may_be_unknown(tmp_path):
    datasets = single_frames()
    clean = facts(write_datasets(tmp_path, datasets))
    for element in datasets[1]:
        put(tmp_path / "001.dcm", with_unknown_vr(datasets[1], {element.tag}))
        assert facts(tmp_path) == clean, element.keyword


@pytest.mark.parametrize("lengths", [lambda dataset: dataset, with_undefined_lengths])
@pytest.mark.parametrize("form", ["unknown", uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian])
def test_sequences_in_any_form(tmp_path, lengths, form):
    clean = facts(write_datasets(tmp_path, [enhanced(SLICES, [0, 4, 8])]))
    assert [frame.position_mm for frame in clean[0]] == [0, 4, 8]
    dataset = enhanced(SLICES, [0, 4, 8], **{} if form == "unknown" else {"syntax": form})
    decoy = item(Rows=7, SeriesInstanceUID="1.9", ReferencedImageSequence=[item(), item(EchoTime=3)])
    dataset.private_block(0x0029, "SOMEONE", create=True).add_new(1, "SQ", [decoy])
    dataset.private_block(0x0029, "SOMEONE").add_new(2, "OB", bytes(100_000))
    dataset = lengths(dataset)
    put(tmp_path / "000.dcm", with_unknown_vr(dataset, dataset.keys()) if form == "unknown" else dicom_bytes(dataset))
    assert facts(tmp_path) == clean


@pytest.mark.parametrize("start", [b"DICM", *(b"\2\0%c\0" % element for element in (0, 1, 2, 3, 0x10, 0x12))])
def test_without_a_preamble_the_meta_group_may_start_anywhere(tmp_path, start):
    clean = facts(write_datasets(tmp_path, single_frames(), "IM{}"))
    for path in tmp_path.iterdir():
        data = path.read_bytes()
        path.write_bytes(data[data.index(start) :])
    assert facts(tmp_path) == clean


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian])
@pytest.mark.parametrize("first", [{}, {"ImageType": None}, {"ImageType": None, "InstanceCreationTime": "1200"}])
def test_without_a_meta_group(tmp_path, syntax, first):
    clean = facts(write_datasets(tmp_path, single_frames(), "IM{}"))
    for index, dataset in enumerate(single_frames(syntax=syntax, **first)):
        del dataset.file_meta
        options = {"implicit_vr": syntax.is_implicit_VR, "little_endian": syntax.is_little_endian}
        dataset.save_as(tmp_path / f"IM{index}", **options)
    assert facts(tmp_path) == clean


def compressed(stream, syntax):
    dataset = mr_slice(RAMP, syntax=syntax, BitsStored=12)
    dataset.add_new("PixelData", "OB", encapsulate([stream]))
    return dicom_bytes(dataset)


@pytest.mark.parametrize(
    ("syntax", "stream", "loss"),
    [
        (uid.JPEGExtended12Bit, JPEG_12_BITS, 2),
        *((syntax, HTJ2K, 0) for syntax in (uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K)),
    ],
    ids=lambda value: getattr(value, "keyword", ""),
)
def test_twelve_bit_jpeg_and_htj2k(tmp_path, syntax, stream, loss):
    (series,) = find_series([put(tmp_path / "a.dcm", compressed(stream, syntax))])
    assert np.abs(series.read().voxels.T[0] - RAMP.astype(int)).max() <= loss
    assert syntax in syntaxes.DECODED


def test_twelve_bit_jpeg_outside_dicom_is_named(classifier, tmp_path):
    result = classifier.predict(put(tmp_path / "a.jpg", JPEG_12_BITS))
    assert (result.status, "12-bit JPEG" in result.reason) == ("error", True)


def test_a_syntax_that_is_not_decoded_is_named(classifier, tmp_path):
    result = classifier.predict(put(tmp_path / "a.dcm", compressed(bytes(64), uid.MPEG4HP41)))
    assert (result.status, "MPEG-4" in result.reason) == ("error", True)


def test_plain_pixels_are_those_that_pydicom_reads(tmp_path):
    noise = np.random.default_rng(0).integers(0, 2**16, (20, 24), np.uint16)
    for pixels in (noise, noise.view(np.int16)):
        for bits in (10, 12, 16):
            data = dicom_bytes(mr_slice(pixels, BitsStored=bits))
            (series,) = find_series([put(tmp_path / "a.dcm", data)])
            assert np.array_equal(series.read().voxels.T[0], pydicom.dcmread(io.BytesIO(data)).pixel_array)


def test_a_plain_series_loads_no_reader_of_another_format(tmp_path):
    script = "import sys, bt_runtime.scans as s; next(s.find_series(sys.argv[1:])).read(); print(*sys.modules)"
    arguments = [sys.executable, "-c", script, write_datasets(tmp_path, single_frames())]
    loaded = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.split()
    assert not {"pydicom", "nibabel", "nrrd", "isal"} & set(loaded)
