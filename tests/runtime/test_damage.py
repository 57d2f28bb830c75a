"""However a file is damaged, the reader answers with a status."""

import faulthandler
import gzip
import io
import json
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid

from tests.helpers import deep, dicom_bytes, encoded, enhanced, head, mr_slice, put, volume
from tests.runtime.test_dicom import LOSSLESS, baseline_jpeg, compress
from tests.runtime.test_encodings import HTJ2K, JPEG_12_BITS, compressed
from tests.runtime.test_formats import written

SMALL = head(size=48)
PLAIN = dicom_bytes(mr_slice(deep(SMALL)))


def zipped():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.dcm", PLAIN)
    return stream.getvalue()


VOLUMES = ("raw.nrrd", "gzip.nrrd", "gzip.nhdr", "packed.mha", "plain.mhd", "a.mgh", "a.mgz", "a.hdr")
SAMPLES = {
    **{f"a{ending}": lambda _, ending=ending: encoded(SMALL, ending) for ending in (".jpg", ".png", ".tif", ".bmp")},
    **{f"{s.keyword}.dcm": lambda path, s=s: compress(put(path, PLAIN), s).read_bytes() for s in LOSSLESS},
    "plain.dcm": lambda _: PLAIN,
    "implicit.dcm": lambda _: dicom_bytes(mr_slice(deep(SMALL), syntax=uid.ImplicitVRLittleEndian)),
    "deflate.dcm": lambda _: dicom_bytes(mr_slice(deep(SMALL), syntax=uid.DeflatedExplicitVRLittleEndian)),
    "baseline.dcm": lambda _: baseline_jpeg(encoded(head(), ".jpg")),
    "enhanced.dcm": lambda _: dicom_bytes(enhanced([deep(SMALL)] * 3, [0, 4, 8])),
    "a.nii": lambda _: volume([deep(SMALL)] * 3).to_bytes(),
    "a.nii.gz": lambda _: gzip.compress(volume([deep(SMALL)] * 3).to_bytes(), mtime=0),
    "a.zip": lambda _: zipped(),
    "extended.dcm": lambda _: compressed(JPEG_12_BITS, uid.JPEGExtended12Bit),
    "htj2k.dcm": lambda _: compressed(HTJ2K, uid.HTJ2K),
    **{name: lambda path: written(path.parent, path.name).read_bytes() for name in VOLUMES},
}
EDITS = st.lists(
    st.tuples(
        st.integers(0, 1400) | st.integers(-300, -1) | st.integers(0, 10**5),
        st.binary(min_size=1, max_size=4) | st.sampled_from([b"\xff" * 4, b"\xff\xff\xff\x7f", bytes(4), b"nan "]),
    ),
    max_size=5,
)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SAMPLES)
def test_damage_never_crashes_or_hangs(classifier, tmp_path, name):
    sound = SAMPLES[name](tmp_path / name)
    assert not classifier.predict(put(tmp_path / name, sound)).has_error

    @settings(max_examples=80)
    @given(EDITS, st.none() | st.integers(0, len(sound)))
    def check(edits, length):
        data = bytearray(sound)
        for at, patch in edits:
            data[at % len(data) : at % len(data) + len(patch)] = patch
        faulthandler.dump_traceback_later(120, exit=True, file=2)
        try:
            results = list(classifier.predict_many(put(tmp_path / name, data[:length])))
        finally:
            faulthandler.cancel_dump_traceback_later()
        assert results
        for result in results:
            assert (result.label is None) == (result.status in ("error", "rejected"))
            assert (result.reason is None) == (result.status == "ok")
            json.dumps(result.to_dict(), allow_nan=False)

    check()
