"""What every format's reader yields."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from bt_runtime.errors import ScanError
from bt_runtime.scans.geometry import Plane, View

DAMAGED_IMAGE = "the image is truncated or damaged"
_MIN_SIDE = 16
_AS_STORED = View()


class Place(NamedTuple):
    """Where a slice belongs. Slices with one `stack`, equal `traits` and parallel planes make one series."""

    stack: str  # a series UID, or the path of a file that is a volume by itself
    traits: tuple[tuple[str, str], ...] = ()  # such as ("echo time", "80")
    plane: Plane | None = None
    position_mm: float | None = None  # along the plane's normal
    number: int = 0  # the order to use without positions
    study_uid: str | None = None
    series_uid: str | None = None
    instance_uid: str | None = None


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why there are no pixels: the input is unreadable, is not a brain MR image, or is a stray file in a folder."""

    kind: Literal["error", "rejected", "stray"]
    reason: str
    orphan: bool = False  # it may be a slice of any series in its folder


class Slice(NamedTuple):
    source: str
    content: NDArray[Any] | Refusal  # 2-D and finite, as stored, except that higher always means brighter
    view: View = _AS_STORED
    place: Place | None = None
    frame: int | None = None  # its index in a file that holds several, from 0
    notes: tuple[str, ...] = ()
    holds_interpreter: bool = False  # reading it was mostly Python, which no other thread could run beside


def grey_slice(
    source: str,
    pixels: NDArray[Any],
    view: View = _AS_STORED,
    place: Place | None = None,
    frame: int | None = None,
    notes: tuple[str, ...] = (),
) -> Slice:
    """A slice from decoded pixels: grey, or RGB(A) with the channels last."""
    if pixels.dtype.kind not in "buif" or not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4))):
        raise ScanError(
            f"found {pixels.dtype} values of shape {pixels.shape}; expected one grey or RGB slice of numbers"
        )
    if min(pixels.shape[:2]) < _MIN_SIDE:
        reason = f"{pixels.shape[1]} x {pixels.shape[0]} pixels is too small; the least is {_MIN_SIDE} a side"
        return Slice(source, Refusal("rejected", reason), view, place, frame)
    if pixels.ndim == 3:
        pixels = pixels[..., 0] if pixels.shape[2] == 1 else cv2.cvtColor(pixels.astype(np.float32), cv2.COLOR_RGB2GRAY)
    if pixels.dtype.kind == "f":
        finite = np.abs(pixels) < np.float32(1e30)  # leaves float32 the room to subtract any two
        if not finite.all():
            pixels = np.where(finite, pixels, pixels[finite].min() if finite.any() else 0)
            notes = (*notes, "NaN or infinite values were read as background")
    return Slice(source, pixels, view, place, frame, notes)


def inverted(pixels: NDArray[Any]) -> NDArray[Any]:
    """Swap dark and bright without overflow."""
    return -pixels if pixels.dtype.kind == "f" else ~pixels
