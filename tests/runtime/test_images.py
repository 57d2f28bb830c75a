import io
import os
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from bt_runtime.scans import find_series
from tests.helpers import assert_same, deep, encoded, head, put

CLEAN = head()[:, 20:-20]  # not square, so that a missed rotation shows


def by_pillow(image, kind, **options):
    stream = io.BytesIO()
    image.save(stream, kind, **options)
    return stream.getvalue()


def rotated(kind, **options):
    exif = Image.Exif()
    exif[0x0112] = 6
    return by_pillow(Image.fromarray(np.rot90(CLEAN)), kind, exif=exif, **options)


def shuffled_palette():
    order = np.random.default_rng(0).permutation(256).astype(np.uint8)
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[CLEAN]).convert("P")
    image.putpalette(np.repeat(order, 3).tobytes())
    return image


FORMS = {
    "12-bit.png": lambda: encoded(deep(CLEAN)),
    "12-bit-full-range.png": lambda: encoded(np.round(CLEAN * (4095 / 255)).astype(np.uint16)),
    "12-bit-rgb.png": lambda: encoded(np.dstack([deep(CLEAN)] * 3)),
    "12-bit.tif": lambda: encoded(deep(CLEAN), ".tif"),
    "12-bit-rgb.tif": lambda: encoded(np.dstack([deep(CLEAN)] * 3), ".tif"),
    "big-endian.tif": lambda: by_pillow(Image.fromarray(deep(CLEAN).astype(">u2")), "TIFF"),
    "signed.tif": lambda: encoded(deep(CLEAN).astype(np.int16) - 2000, ".tif"),
    "32-bit.tif": lambda: by_pillow(Image.fromarray(CLEAN.astype(np.int32) * 1000), "TIFF"),
    "float.tiff": lambda: encoded(CLEAN / np.float32(255), ".tif"),
    "double.tiff": lambda: encoded(CLEAN * 1e-3 - 5, ".tif"),
    "white-is-zero.tif": lambda: by_pillow(Image.fromarray(CLEAN), "TIFF", tiffinfo={262: 0}),
    "white-is-zero-16.tif": lambda: by_pillow(Image.fromarray(~deep(CLEAN)), "TIFF", tiffinfo={262: 0}),
    "rgb.png": lambda: by_pillow(Image.fromarray(CLEAN).convert("RGB"), "PNG"),
    "rgba.png": lambda: by_pillow(Image.fromarray(CLEAN).convert("RGBA"), "PNG"),
    "grey-alpha.png": lambda: by_pillow(Image.fromarray(CLEAN).convert("LA"), "PNG"),
    "palette.png": lambda: by_pillow(shuffled_palette(), "PNG"),
    "palette.bmp": lambda: by_pillow(shuffled_palette(), "BMP"),
    "palette.tif": lambda: by_pillow(shuffled_palette(), "TIFF"),
    "really-png.jpg": lambda: encoded(CLEAN),
    "UPPER.BMP": lambda: encoded(CLEAN, ".bmp"),
    "no-ending": lambda: encoded(CLEAN),
    "progressive.JPEG": lambda: by_pillow(Image.fromarray(CLEAN), "JPEG", quality=100, progressive=True),
    "cmyk.jpg": lambda: by_pillow(Image.fromarray(CLEAN).convert("CMYK"), "JPEG", quality=100),
    "trailer.jpg": lambda: encoded(CLEAN, ".jpg", cv2.IMWRITE_JPEG_QUALITY, 100) + b"a camera's notes",
    "exif.jpg": lambda: rotated("JPEG", quality=100),
    "exif.png": lambda: rotated("PNG"),
    "exif.tif": lambda: rotated("TIFF"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_clean_result(classifier, tmp_path, name):
    put(tmp_path / name, FORMS[name]())
    found, clean = classifier.predict(tmp_path), classifier.predict(CLEAN)
    assert_same(found, clean)
    assert found.lesion.peak == pytest.approx(clean.lesion.peak, abs=4)


def test_tiff_stack_is_a_series(classifier, tmp_path):
    pages = [Image.fromarray(head(seed, seed > 2)) for seed in range(1, 5)]
    result = classifier.predict(
        put(tmp_path / "a.tif", by_pillow(pages[0], "TIFF", save_all=True, append_images=pages[1:]))
    )
    assert [one.label == "notumor" for one in result.slices] == [True, True, False, False]


@pytest.mark.parametrize("ending", [".jpg", ".png", ".tif", ".bmp"])
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.95])
@pytest.mark.parametrize("filler", [b"", b"\0"])
def test_truncated_image_is_an_error(classifier, tmp_path, ending, share, filler):
    data = encoded(CLEAN, ending)
    kept = int(len(data) * share)
    if filler and ending == ".bmp":
        filler = b""  # zeros are valid pixels there
    result = classifier.predict(put(tmp_path / f"a{ending}", data[:kept] + filler * (len(data) - kept)))
    assert (result.status, result.label, result.probabilities) == ("error", None, None)
    assert result.reason


def test_jpeg_closed_after_half_its_rows_is_an_error(classifier, tmp_path):
    data = encoded(CLEAN, ".jpg")
    assert classifier.predict(put(tmp_path / "a.jpg", data[: len(data) // 2] + b"\xff\xd9")).status == "error"


@pytest.mark.parametrize("side", [7_000, 100_000])
def test_png_that_claims_too_much_is_refused(classifier, tmp_path, side):
    data = encoded(CLEAN)
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    bomb = data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    assert "limit" in classifier.predict(put(tmp_path / "a.png", bomb)).reason


def test_each_file_once_under_any_name(classifier, tmp_path):
    root, outside = tmp_path / "my scans", tmp_path / "elsewhere"
    names = ["Müller/脳 1.png", "a/b/c/deep.png", os.fsdecode(b"latin-\xe9.png")]
    for path in [*(root / name for name in names), outside / "far.png"]:
        put(path, encoded(CLEAN))
    (root / "a/loop").symlink_to(root)
    (root / "a/up").symlink_to(tmp_path)
    (root / "again.png").symlink_to(root / names[1])
    (root / "link1").symlink_to(outside)
    (root / "link2").symlink_to(outside)
    (root / "link3.png").symlink_to(outside / "far.png")
    results = list(classifier.predict_many(root))
    assert [one.source for one in results] == [str(root / name) for name in [*names, "link1/far.png"]]
    for result in results:
        assert_same(result, classifier.predict(CLEAN))


STRAYS = {
    "Thumbs.db": b"\xd0\xcf\x11\xe0" * 50,
    ".DS_Store": b"\0\0\0\1Bud1" + bytes(300),
    "._a.png": b"\0\5\x16\7" + bytes(300),
    "._b.dcm": b"\0\5\x16\7" + bytes(300),
    "notes.txt": b"BMI 23, two series",
    "README": b"read me",
    "table.csv.gz": b"\x1f\x8b damaged too",
}


def test_strays_are_counted_in_a_folder_and_errors_when_named(classifier, tmp_path):
    paths = [put(tmp_path / name, data) for name, data in STRAYS.items()]
    assert "found no image" in classifier.predict(tmp_path).reason
    put(tmp_path / "a.png", encoded(CLEAN))
    are_strays = []
    assert [one.source for one in find_series([tmp_path], on_file=are_strays.append)] == [str(tmp_path / "a.png")]
    assert (len(are_strays), sum(are_strays)) == (len(STRAYS) + 1, len(STRAYS))
    assert [one.status for one in classifier.predict_many(paths)] == ["error"] * len(STRAYS)


def test_what_is_not_a_file_is_an_error(classifier, tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    (tmp_path / "broken.png").symlink_to(tmp_path / "gone.png")
    (tmp_path / "self.png").symlink_to(tmp_path / "self.png")
    results = list(classifier.predict_many([tmp_path, tmp_path / "missing.png", ""]))
    assert [one.status for one in results] == ["error"] * 5
