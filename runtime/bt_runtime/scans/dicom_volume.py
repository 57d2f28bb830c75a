"""Read the slices of one DICOM acquisition into a volume."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bt_runtime.errors import ScanError
from bt_runtime.scans import limits
from bt_runtime.scans.dicom_pixels import decode
from bt_runtime.scans.frames import Frame
from bt_runtime.scans.geometry import UNEVEN_RATIO, usual_step_mm
from bt_runtime.scans.refusal import explained
from bt_runtime.scans.volume import Spread, Volume, inverted, made_finite

_UPRIGHT = (1, 0, 0, 0, 1, 0)


def read(frames: Sequence[Frame], spread: Spread = map) -> Volume:
    """`frames` share a grid, and are in spatial order. Raises only if none of them can be read."""
    rows, columns = frames[0].grid.shape
    encoding = frames[0].encoding
    assert encoding
    limits.check_bytes("the series", len(frames) * rows * columns * encoding.layout.bits_allocated // 8)
    by_file: defaultdict[int, list[int]] = defaultdict(list)
    for index, frame in enumerate(frames):
        by_file[id(frame.file)].append(index)

    # Plain pixels are read mostly in Python, where threads would only wait for each other.
    decoded = (spread if encoding.is_compressed else map)(pixels_or_fault, (frames[own[0]] for own in by_file.values()))
    slices: NDArray[Any] | None = None
    unread: dict[int, str] = {}
    for indices, pixels in zip(by_file.values(), decoded, strict=True):
        if isinstance(pixels, str):
            unread |= dict.fromkeys(indices, pixels)
            continue
        if slices is None:
            slices = np.zeros((len(frames), rows, columns), pixels.dtype)
        elif slices.dtype != pixels.dtype:
            slices = slices.astype(np.promote_types(slices.dtype, pixels.dtype), copy=False)
        for index in indices:
            slices[index] = pixels[frames[index].in_file or 0]
    if slices is None:
        raise ScanError(unread[0])

    slices, notes = made_finite(_as_brightness(slices, frames))
    if unread:
        slices[list(unread)] = np.delete(slices.min(axis=(1, 2)), list(unread)).min()
    positions_mm = _positions_mm(frames)
    is_measured = frames[0].grid.is_in_mm and usual_step_mm(positions_mm) is not None
    return Volume(slices.T, _affine(frames, positions_mm), is_measured, positions_mm, notes, unread)


def pixels_or_fault(frame: Frame) -> NDArray[Any] | str:
    """All the frames of this frame's file, or why they can't be read."""
    assert frame.encoding
    try:
        return decode(frame.file, frame.encoding)
    except Exception as error:  # the rest of the series is still answered
        return explained(error)


def _as_brightness(slices: NDArray[Any], frames: Sequence[Frame]) -> NDArray[Any]:
    """Windows come from ranks, so of a scale that all the slices share, only the direction matters."""
    scales = [frame.brightness for frame in frames]
    if len(set(scales)) == 1:
        return inverted(slices) if scales[0][0] < 0 else slices
    slopes, intercepts = np.array(scales, np.float32).T[..., None, None]
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = np.multiply(slices, slopes, dtype=np.float32)
        scaled += intercepts
    return np.asarray(scaled)


def _positions_mm(frames: Sequence[Frame]) -> tuple[float, ...] | None:
    """None unless they tell the slices apart."""
    known = tuple(frame.position_mm for frame in frames if frame.position_mm is not None)
    return known if len(set(known)) == len(frames) else None


def _affine(frames: Sequence[Frame], positions_mm: tuple[float, ...] | None) -> NDArray[np.float64]:
    first, last = frames[0], frames[-1]
    across, down = np.reshape(first.grid.cosines or _UPRIGHT, (2, 3))
    affine = np.eye(4)
    affine[:3, 0], affine[:3, 1] = across * first.grid.spacing[1], down * first.grid.spacing[0]
    if first.grid.plane:
        affine[:3, 2] = first.grid.plane.normal
    if first.origin_mm:
        affine[:3, 3] = first.origin_mm
    if positions_mm and first.origin_mm and last.origin_mm and (step_mm := usual_step_mm(positions_mm)):
        steps = round((positions_mm[-1] - positions_mm[0]) / step_mm) if _has_gaps(positions_mm) else len(frames) - 1
        affine[:3, 2] = np.subtract(last.origin_mm, first.origin_mm) / steps
    return affine


def _has_gaps(positions_mm: tuple[float, ...]) -> bool:
    steps_mm = np.diff(positions_mm)
    return bool(steps_mm.max() > UNEVEN_RATIO * steps_mm.min())
