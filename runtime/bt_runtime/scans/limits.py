"""Stated limits, checked against what a header claims before anything of that size is allocated."""

from bt_runtime.errors import ScanError

MIB = 2**20
MAX_SLICE_PIXELS = 2**25
MAX_SLICES_IN_FILE = 20_000
MAX_FILE_BYTES = 1024 * MIB  # on disk, and again for the decoded pixels
MAX_DEFLATED_DICOM_BYTES = 128 * MIB
MAX_HEADER_BYTES = MIB  # of NRRD and MetaImage
MAX_ARCHIVE_BYTES = 4096 * MIB
MAX_ARCHIVE_FILES = 100_000
MAX_PACKING_RATIO = 200  # scans pack 2 to 20 times
PACKING_RATIO_FROM_BYTES = 64 * MIB  # smaller files may pack as well as they like: blank slices do


def check_bytes(what: str, count: int, limit: int = MAX_FILE_BYTES) -> None:
    """Raises if `what` claims more than the limit."""
    if count > limit:
        raise ScanError(f"{what} claims {count / MIB:,.0f} MiB, over the limit of {limit // MIB:,} MiB")


def check_packing(unpacked: int, packed: int) -> None:
    """Raises if more is claimed than so few bytes can plausibly hold."""
    if unpacked > max(PACKING_RATIO_FROM_BYTES, MAX_PACKING_RATIO * packed):
        raise ScanError(
            f"{packed:,} packed bytes claim to hold {unpacked / MIB:,.0f} MiB, over the limit of {MAX_PACKING_RATIO} "
            "times their size; if the file is sound, unpack it first"
        )


def check_pixels(rows: int, columns: int, slices: int = 1, bytes_per_pixel: int = 1) -> None:
    """Raises unless there are some pixels, and not too many."""
    if min(rows, columns, slices) < 1:
        raise ScanError(f"the header claims {slices} slices of {columns} x {rows} pixels; the file is damaged")
    if rows * columns > MAX_SLICE_PIXELS:
        raise ScanError(f"the header claims {columns} x {rows} pixels, over the limit of {MAX_SLICE_PIXELS:,} a slice")
    if slices > MAX_SLICES_IN_FILE:
        raise ScanError(f"the header claims {slices:,} slices, over the limit of {MAX_SLICES_IN_FILE:,} a file")
    check_bytes("the pixel data", rows * columns * slices * bytes_per_pixel)
