"""The DICOM transfer syntaxes that are decoded."""

IMPLICIT = "1.2.840.10008.1.2"
EXPLICIT, DEFLATED, BIG_ENDIAN, RLE = (f"{IMPLICIT}.{ending}" for ending in ("1", "1.99", "2", "5"))
_JPEG = f"{IMPLICIT}.4"
_JPEG_BASELINE, _JPEG_EXTENDED, _JPEG_2000 = f"{_JPEG}.50", f"{_JPEG}.51", f"{_JPEG}.91"
_HTJ2K_LOSSLESS, _HTJ2K_PROGRESSIVE, _HTJ2K = f"{_JPEG}.201", f"{_JPEG}.202", f"{_JPEG}.203"

PLAIN = (EXPLICIT, IMPLICIT, BIG_ENDIAN, DEFLATED)
# In the order of preference: what is cheapest to read first, and what has lost detail last.
DECODED = (
    *PLAIN,
    RLE,
    f"{_JPEG}.70",  # JPEG lossless, first predictor
    f"{_JPEG}.57",  # JPEG lossless
    f"{_JPEG}.80",  # JPEG-LS lossless
    _HTJ2K_LOSSLESS,
    _HTJ2K_PROGRESSIVE,
    f"{_JPEG}.90",  # JPEG 2000 lossless
    f"{_JPEG}.81",  # JPEG-LS near-lossless
    _HTJ2K,
    _JPEG_2000,
    _JPEG_EXTENDED,
    _JPEG_BASELINE,
)
# GDCM decodes these by their streams' own headers, but pydicom hands them over only under a sibling's name.
DECODED_AS = {
    _JPEG_EXTENDED: _JPEG_BASELINE,
    _HTJ2K_LOSSLESS: _JPEG_2000,
    _HTJ2K_PROGRESSIVE: _JPEG_2000,
    _HTJ2K: _JPEG_2000,
}
