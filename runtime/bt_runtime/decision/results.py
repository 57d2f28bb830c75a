"""What a prediction gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Status = Literal["ok", "uncertain", "rejected", "error"]


class Probabilities(dict[str, float]):
    """A dict that can't be changed. Unlike a mapping proxy, it pickles and is JSON."""

    __slots__ = ()

    def _refuse(self, *_args: Any, **_options: Any) -> Any:
        raise TypeError("a result's probabilities can't be changed")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return Probabilities, (dict(self),)


@dataclass(frozen=True, slots=True)
class Lesion:
    """Where the tumour map points, in pixels of the source image from its top left corner."""

    peak: tuple[float, float]  # x, y
    box: tuple[float, float, float, float]  # x0, y0, x1, y1
    slice_index: int | None = None  # for a series: which of its `slices` these refer to


@dataclass(frozen=True, slots=True)
class Result:
    """The answer for one image, series or volume."""

    source: str
    status: Status
    label: str | None = None
    probabilities: Mapping[str, float] | None = field(default=None, hash=False)
    reason: str | None = None
    notes: tuple[str, ...] = ()
    lesion: Lesion | None = None
    study_uid: str | None = None
    series_uid: str | None = None
    instance_uid: str | None = None
    frame: int | None = None
    position_mm: float | None = None
    slices: "tuple[Result, ...] | None" = field(default=None, repr=False)
    # Over the upright square that the model saw; 255 is certainty.
    tumour_map: NDArray[np.uint8] | None = field(default=None, repr=False, compare=False)

    @property
    def confidence(self) -> float | None:
        """The label's probability."""
        return self.probabilities[self.label] if self.probabilities and self.label is not None else None

    @property
    def has_error(self) -> bool:
        """True if this input, or any slice of it, could not be read."""
        return self.status == "error" or any(one.status == "error" for one in self.slices or ())

    def to_dict(self) -> dict[str, Any]:
        """The JSON form."""
        lesion = self.lesion
        return {
            "source": self.source,
            "status": self.status,
            "label": self.label,
            "probabilities": self.probabilities and dict(self.probabilities),
            "reason": self.reason,
            "notes": list(self.notes),
            "lesion": lesion
            and {"peak": list(lesion.peak), "box": list(lesion.box), "slice_index": lesion.slice_index},
            "study_uid": self.study_uid,
            "series_uid": self.series_uid,
            "instance_uid": self.instance_uid,
            "frame": self.frame,
            "position_mm": self.position_mm,
            "slices": self.slices and [one.to_dict() for one in self.slices],
        }
