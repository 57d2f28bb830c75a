"""What the header of a DICOM file says of each slice in it. These records hold no pixels and name no person."""

from typing import TYPE_CHECKING, NamedTuple

from bt_runtime.scans.files import File
from bt_runtime.scans.geometry import Plane, Vector, View
from bt_runtime.scans.refusal import Refusal

if TYPE_CHECKING:
    from bt_runtime.scans.dicom_pixels import Encoding


class Identity(NamedTuple):
    """Whose slice it is. All three come from the same file."""

    patient: bytes  # a salted hash, which can only be compared within this process
    study_uid: str | None
    series_uid: str | None


class Grid(NamedTuple):
    """How a slice's pixels lie."""

    shape: tuple[int, int]  # rows, columns
    spacing: Vector  # between rows, and between columns
    is_in_mm: bool  # otherwise `spacing` is only a proportion
    cosines: Vector | None  # of a row, then of a column
    view: View
    plane: Plane | None
    thickness_mm: float | None


class Frame(NamedTuple):
    """One stored slice."""

    file: File
    in_file: int | None  # its index in a file that holds several
    identity: Identity
    sop_class: str
    series_number: int
    instance_uid: str | None
    number: int  # gives the order if positions don't
    acquisition: int
    protocol: tuple[str, ...]  # tells series apart where their UIDs don't
    traits: tuple[tuple[str, str], ...]  # tell the acquisitions within a series apart, such as ("echo time", "80")
    grid: Grid
    origin_mm: Vector | None
    position_mm: float | None  # along the plane's normal
    refusal: Refusal | None
    encoding: "Encoding | None" = None  # None if it is refused
    brightness: tuple[float, float] = (1.0, 0.0)  # the slope and intercept after which higher means brighter
