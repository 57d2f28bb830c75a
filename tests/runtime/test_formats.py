"""The formats that researchers keep volumes in. Each holds the same oblique volume."""

import bz2
import gzip
import shutil
import struct
import subprocess
import sys
import tracemalloc
import zlib

import nibabel
import nrrd
import numpy as np
import pytest

from bt_runtime.errors import ScanError
from bt_runtime.scans import RAS_TO_LPS, files_in_stream, find_series, series_in_files
from tests.helpers import assert_same, deep, dicom_bytes, encoded, head, mr_slice, put, save

VOXELS = np.stack([deep(head(seed, size=48))[:, 4:44] for seed in (1, 2, 3, 4)]).T.astype(np.int16)
DIRECTIONS = nibabel.eulerangles.euler2mat(0.3, -0.1, 0.2)
SPACING_MM, ORIGIN_MM = np.array([3.5, 4, 5]), np.array([-70, -90.5, 12])
LPS = nibabel.affines.from_matvec(DIRECTIONS * SPACING_MM, ORIGIN_MM)
RAS = RAS_TO_LPS @ LPS


def as_nrrd(path, affine=LPS, space="left-posterior-superior", voxels=VOXELS, **fields):
    header = {"space": space, "space directions": affine[:3, :3].T, "space origin": affine[:3, 3]}
    nrrd.write(str(path), voxels, header | fields)


def as_metaimage(path, data_name="LOCAL", order="<", is_packed=False, skipped=b"", **fields):
    """As ITK writes it, which lists each axis' direction in turn."""
    data = VOXELS.astype(f"{order}i2").tobytes("F")
    data = skipped + (zlib.compress(data) if is_packed else data)
    header = {
        "ObjectType": "Image",
        "NDims": 3,
        "BinaryDataByteOrderMSB": order == ">",
        "CompressedData": is_packed,
        "TransformMatrix": " ".join(map(str, DIRECTIONS.T.ravel())),
        "Offset": " ".join(map(str, ORIGIN_MM)),
        "ElementSpacing": " ".join(map(str, SPACING_MM)),
        "DimSize": " ".join(map(str, VOXELS.shape)),
        "ElementType": "MET_SHORT",
        **fields,
        "ElementDataFile": data_name,
    }
    text = "".join(f"{name} = {value}\n" for name, value in header.items()).encode()
    put(path, text + data if data_name == "LOCAL" else text)
    if data_name != "LOCAL":
        put(path.parent / data_name, data)


def as_nifti(path, unit="mm", per_mm=1, patches=()):
    image = nibabel.Nifti1Image(VOXELS, None)
    image.set_qform(np.diag([per_mm, per_mm, per_mm, 1]) @ RAS, code=1)
    image.header.set_xyzt_units(unit, "sec")
    data = bytearray(image.to_bytes())
    for offset, code, value in patches:
        struct.pack_into(code, data, offset, value)
    put(path, data)


WRITERS = {
    "raw.nrrd": lambda path: as_nrrd(path, encoding="raw"),
    "gzip.nrrd": lambda path: as_nrrd(path, RAS, "right-anterior-superior"),
    "bzip2.nrrd": lambda path: as_nrrd(path, voxels=VOXELS.astype(">f4"), encoding="bzip2"),
    "metres.nrrd": lambda path: as_nrrd(path, np.diag([1e-3] * 3 + [1]) @ LPS, **{"space units": ["m"] * 3}),
    "list.nrrd": lambda path: as_nrrd(
        path, voxels=VOXELS[None], **{"space directions": np.vstack([[np.nan] * 3, LPS[:3, :3].T])}
    ),
    "raw.nhdr": lambda path: as_nrrd(path, encoding="raw"),
    "gzip.nhdr": as_nrrd,
    "plain.mha": as_metaimage,
    "packed.mha": lambda path: as_metaimage(path, order=">", is_packed=True),
    "plain.mhd": lambda path: as_metaimage(path, "plain.raw"),
    "earlier.mhd": lambda path: as_metaimage(path, "earlier.img", is_packed=True),
    "renamed.mhd": lambda path: as_metaimage(path, "voxels/0001", skipped=bytes(300), HeaderSize=-1),
    "a.mgh": lambda path: save(nibabel.MGHImage(VOXELS, RAS), path),
    "a.mgz": lambda path: save(nibabel.MGHImage(VOXELS, RAS), path),
    "a.hdr": lambda path: save(nibabel.Nifti1Pair(VOXELS, RAS), path),
    "a.hdr.gz": lambda path: save(nibabel.Nifti1Pair(VOXELS, RAS), path),
    "two.hdr": lambda path: nibabel.Nifti2Pair(VOXELS, RAS).to_filename(path),
    "metres.nii": lambda path: as_nifti(path, "meter", 1e-3),
    "microns.nii": lambda path: as_nifti(path, "micron", 1e3),
    "qfac.nii": lambda path: as_nifti(path, patches=[(76, "<f", 0)]),
    "negative-spacing.nii": lambda path: as_nifti(path, patches=[(80, "<f", -SPACING_MM[0])]),
    "sform-code.nii": lambda path: as_nifti(path, patches=[(254, "<h", 99)]),
    "sizes.nii": lambda path: as_nifti(path, patches=[(0, "<i", 0), (72, "<h", 8), (108, "<f", 0)]),
}
PAIRS = ["a.hdr", "gzip.nhdr", "plain.mhd", "earlier.mhd"]


def written(folder, name):
    folder.mkdir(exist_ok=True)
    WRITERS[name](folder / name)
    return folder / name


def assert_is_the_volume(series):
    volume = series.read()
    assert np.array_equal(volume.voxels, VOXELS)
    assert volume.affine == pytest.approx(LPS, abs=1e-4)
    assert (volume.is_measured, volume.notes) == (True, ())


def reason_for(path):
    (series,) = find_series([path])
    with pytest.raises(ScanError) as caught:
        series.read()
    return str(caught.value)


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_volume_and_answer(classifier, tmp_path, name):
    path, strays = written(tmp_path, name), []
    (series,) = find_series([tmp_path], on_file=strays.append)
    assert_is_the_volume(series)
    assert (series.source, len(series.files), any(strays)) == (str(path), len(strays), False)
    assert_same(classifier.predict(path), classifier.predict_volume(VOXELS, RAS))


@pytest.mark.parametrize("name", PAIRS)
def test_a_pair_is_one_series_however_it_is_given(tmp_path, monkeypatch, name):
    written(tmp_path / "pair", name)
    archive = shutil.make_archive(tmp_path / "a", "zip", tmp_path, "pair")
    monkeypatch.chdir(tmp_path / "pair")
    both = sorted(path.name for path in (tmp_path / "pair").iterdir())
    for given in (both, both[::-1], both[:1], both[1:], [archive]):
        (series,) = find_series(given)
        assert series.source.endswith(name)
        assert_is_the_volume(series)
    with open(archive, "rb") as stream:
        (series,) = series_in_files("upload", files_in_stream("upload", stream))
        assert_is_the_volume(series)


@pytest.mark.parametrize("name", PAIRS)
def test_half_a_pair_is_an_error(tmp_path, name):
    header = written(tmp_path / "voxels", name)
    put(tmp_path / "header" / name, header.read_bytes())
    header.unlink()
    assert "keep both in one folder" in reason_for(tmp_path / "header")
    assert "without its header" in reason_for(tmp_path / "voxels")


@pytest.mark.parametrize("start", [b"\x1f\x8b\x08\0", b"\2\0\0\0\4\0\0\0"])
def test_voxels_may_start_as_another_format_does(tmp_path, start):
    data = written(tmp_path, "a.hdr").with_suffix(".img")
    data.write_bytes(start + data.read_bytes()[len(start) :])
    (series,) = find_series([data])
    assert series.read().voxels.tobytes("F") == data.read_bytes()


@pytest.mark.parametrize(("name", "data_name"), [("raw.nhdr", "raw.raw"), ("plain.mhd", "plain.raw")])
def test_a_header_may_not_point_outside_its_folder(tmp_path, name, data_name):
    text = written(tmp_path, name).read_text()
    for outside in (f"../{data_name}", f"..\\{data_name}", str(tmp_path / data_name)):
        header = put(tmp_path / "inner" / name, text.replace(data_name, outside).encode())
        assert "outside its folder" in reason_for(header)
    for several in ("LIST", "slice%03d.raw 1 4 1"):
        assert "several files" in reason_for(put(tmp_path / name, text.replace(data_name, several).encode()))


def test_analyze_has_no_orientation(tmp_path):
    nibabel.AnalyzeImage(VOXELS, np.diag([*SPACING_MM, 1])).to_filename(tmp_path / "a.img")
    volume = next(find_series([tmp_path])).read()
    assert np.array_equal(volume.voxels, VOXELS)
    assert volume.affine[:3, :3] == pytest.approx(np.diag(SPACING_MM * (1, -1, 1)))
    assert "no orientation" in volume.notes[0]


def test_without_a_spacing_a_volume_is_not_measured(tmp_path):
    nrrd.write(str(tmp_path / "a.nrrd"), VOXELS)
    as_metaimage(tmp_path / "b.mha", ElementSpacing="")
    assert [series.read().is_measured for series in find_series([tmp_path])] == [False, False]


def test_millimetres_under_the_name_of_metres(tmp_path):
    as_nifti(tmp_path / "a.nii", "meter")
    volume = next(find_series([tmp_path])).read()
    assert volume.affine == pytest.approx(LPS, abs=1e-4)
    assert "millimetres were assumed" in volume.notes[0]


def test_several_volumes_are_named(tmp_path):
    voxels = np.stack([VOXELS] * 2, axis=3)
    nrrd.write(str(tmp_path / "a.nrrd"), voxels)
    as_metaimage(tmp_path / "a.mha", NDims=4, DimSize="40 48 2 2")
    save(nibabel.MGHImage(voxels, RAS), tmp_path / "a.mgz")
    for path in tmp_path.iterdir():
        assert "holds 2 volumes" in reason_for(path)


@pytest.mark.parametrize("name", [name for name in WRITERS if not name.endswith(".nii")])
def test_a_truncated_volume_is_an_error(classifier, tmp_path, name):
    written(tmp_path, name)
    largest = max((path for path in tmp_path.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-400])
    assert [result.status for result in classifier.predict_many(tmp_path)] == ["error"]


def test_nothing_is_allocated_for_a_false_claim_or_a_bomb(tmp_path):
    zeros = bytes(2**25)
    nrrd_header = b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: %s\nencoding: %s\n\n"
    meta_header = b"NDims = 3\nDimSize = %s\nElementType = MET_UCHAR\nCompressedData = True\nElementDataFile = LOCAL\n"
    mgh_header = struct.pack(">7i", 1, 900, 900, 900, 1, 0, 0).ljust(284, b"\0")
    claims = [nrrd_header % (b"2000 2000 2000", b"raw"), meta_header % b"900 900 900", gzip.compress(mgh_header)]
    bombs = [
        nrrd_header % (b"20 20 20", b"gzip") + gzip.compress(zeros, 1),
        nrrd_header % (b"20 20 20", b"bzip2") + bz2.compress(zeros, 1),
        meta_header % b"20 20 20" + zlib.compress(zeros, 1),
    ]
    tracemalloc.start()
    try:
        for data in claims:
            assert "limit" in reason_for(put(tmp_path / "a", data))
        for data in bombs:
            assert next(find_series([put(tmp_path / "a", data)])).read().voxels.shape == (20, 20, 20)
        assert tracemalloc.get_traced_memory()[1] < len(zeros) / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "said"),
    [
        *(("a.mnc.gz", "MINC"), ("a.PAR", "PAR/REC"), ("a+orig.HEAD", "AFNI"), ("a.v", "ECAT"), ("2dseq", "Bruker")),
        *(("a.h5", "HDF5"), ("a.npy", "NumPy"), ("a.webp", "WebP"), ("a.jp2", "JPEG 2000"), ("a.tar.gz", "tar")),
        *(("a.nrrd", "not a format"), ("a.nii.bz2", "not a format"), ("IM1.gz", "gzipped DICOM")),
        *((name, None) for name in ("a.json", "a.bval", "motion.par", "notes.txt.gz", "._a.mnc")),
    ],
)
def test_a_format_that_is_not_read_is_named_beside_other_scans(classifier, tmp_path, name, said):
    put(tmp_path / "z.png", encoded(head()))
    put(tmp_path / name, gzip.compress(dicom_bytes(mr_slice(head())) if name == "IM1.gz" else b"something else"))
    *others, picture = classifier.predict_many(tmp_path)
    assert picture.status == "ok"
    assert [(result.status, said in result.reason) for result in others] == [("error", True)] * bool(said)


def test_threads_may_load_the_readers_at_once(tmp_path):
    for name in ("a.mgz", "qfac.nii", "raw.nrrd"):
        written(tmp_path, name)
    put(tmp_path / "bytes.dcm", dicom_bytes(mr_slice(head())))
    put(tmp_path / "a.jpg", encoded(head(), ".jpg"))
    put(tmp_path / "a.png", encoded(head()))
    script = (
        "import sys, concurrent.futures as f, bt_runtime.scans as s; found = list(s.find_series(sys.argv[1:]));"
        "print(len(list(f.ThreadPoolExecutor(6).map(s.Series.read, found))))"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.stdout == "6\n", done.stderr
