"""What a prediction gives back."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from bt_runtime.reasons import Reason, ReasonCode
from bt_runtime.scans import Series

Status = Literal["ok", "uncertain", "rejected", "error"]
ANY_TUMOUR = "tumor"  # the label of a tumour whose type the scan doesn't support
MORE_LIKELY_THAN_NOT = 0.5  # from this probability of any tumour on, the label is one
_USUAL_BACKGROUND = "notumor"
_Same = TypeVar("_Same", bound="_Answered")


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
    """Where the tumour map points on one slice, in pixels of the source image from its top left corner."""

    peak: tuple[float, float]  # x, y
    box: tuple[float, float, float, float]  # x0, y0, x1, y1
    slice_index: int | None = None  # for a series: which of its `slices` these refer to


@dataclass(frozen=True, slots=True)
class MeasuredLesion:
    """A connected piece of the tumour mask. Its size and its centre are None where the spacing is unknown."""

    probability: float
    volume_ml: float | None
    diameter_mm: float | None  # the longest, in any direction
    centre_mm: tuple[float, ...] | None  # in DICOM's patient frame: to the left, the back and the top
    slice_index: int | None  # for a series: which of its `slices` shows most of it


class Cut(NamedTuple):
    """How thin DICOM slices were cut again, in another plane."""

    plane: str
    axis: int  # 0 if each new slice is a column of every stored one, and 1 if it is a row


@dataclass(frozen=True, slots=True)
class _Answered:
    source: str
    status: Status
    label: str | None = None
    probabilities: Mapping[str, float] | None = field(default=None, hash=False)
    reason: str | None = None
    notes: tuple[str, ...] = ()
    tumour_probability: float | None = field(default=None, kw_only=True)
    reason_codes: tuple[ReasonCode, ...] = field(default=(), kw_only=True)

    @property
    def confidence(self) -> float | None:
        """The label's probability. For `tumor`, that is the probability of any tumour."""
        if not self.probabilities or self.label is None:
            return None
        return (
            self.tumour_probability if self.label == ANY_TUMOUR and self.is_tumour else self.probabilities[self.label]
        )

    @property
    def is_tumour(self) -> bool:
        """Whether the label is a tumour, of any type."""
        return self.tumour_probability is not None and self.tumour_probability >= MORE_LIKELY_THAN_NOT

    def doubted(self: _Same, *doubts: Reason) -> _Same:
        """The same label, but `uncertain` for these reasons too. What has no label stays as it is."""
        if self.label is None or not doubts:
            return self
        reason = "; ".join(filter(None, (self.reason, *(doubt.text for doubt in doubts))))
        codes = tuple(dict.fromkeys((*self.reason_codes, *(doubt.code for doubt in doubts))))
        return replace(self, status="uncertain", reason=reason, reason_codes=codes)

    def _shared_keys(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "status": self.status,
            "label": self.label,
            "tumour_probability": self.tumour_probability,
            "probabilities": self.probabilities and dict(self.probabilities),
            "reason": self.reason,
            "reason_codes": [code.value for code in self.reason_codes],
            "notes": list(self.notes),
        }


@dataclass(frozen=True, slots=True)
class Result(_Answered):
    """The answer for one picture, series or volume, or for one slice of a series."""

    lesion: Lesion | None = None
    study_uid: str | None = None
    series_uid: str | None = None
    instance_uid: str | None = None
    frame: int | None = None
    position_mm: float | None = None
    slices: "tuple[Result, ...] | None" = field(default=None, repr=False)
    # Over the upright square that the model saw; 255 is certainty.
    tumour_map: NDArray[np.uint8] | None = field(default=None, repr=False, compare=False)
    sequence: str | None = None
    lesions: tuple[MeasuredLesion, ...] | None = None  # None if the model has no mask, and for a slice of a series
    mask: str | None = None
    other_files: tuple[str, ...] = field(default=(), repr=False)  # of the series, which none of its slices names
    cut: Cut | None = field(default=None, repr=False)
    scan: Series | None = field(default=None, repr=False, compare=False)  # to read the files again

    @property
    def has_error(self) -> bool:
        """True if this input, or any slice of it, could not be read."""
        return self.status == "error" or any(one.status == "error" for one in self.slices or ())

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Result":
        """From the JSON form, of this release or an earlier one. It has no map, and can't read its files again."""
        values = _from_json(stored)
        values["probabilities"] = stored["probabilities"] and Probabilities(stored["probabilities"])
        values["reason_codes"] = tuple(map(ReasonCode, stored.get("reason_codes", ())))
        values["lesion"] = stored["lesion"] and Lesion(**_from_json(stored["lesion"]))
        values["slices"] = stored["slices"] and tuple(map(cls.from_dict, stored["slices"]))
        if stored.get("lesions"):
            values["lesions"] = tuple(MeasuredLesion(**_from_json(one)) for one in stored["lesions"])
        if "tumour_probability" not in stored and _USUAL_BACKGROUND in (stored["probabilities"] or ()):
            values["tumour_probability"] = round(1 - stored["probabilities"][_USUAL_BACKGROUND], 6)
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form."""
        return self._shared_keys() | {
            "sequence": self.sequence,
            "lesion": self.lesion and _as_json(self.lesion),
            "lesions": None if self.lesions is None else [_as_json(one) for one in self.lesions],
            "mask": self.mask,
            "study_uid": self.study_uid,
            "series_uid": self.series_uid,
            "instance_uid": self.instance_uid,
            "frame": self.frame,
            "position_mm": self.position_mm,
            "other_files": list(self.other_files),
            "slices": self.slices and [one.to_dict() for one in self.slices],
        }


@dataclass(frozen=True, slots=True)
class StudyResult(_Answered):
    """The answer for one exam, from all its series."""

    study_uid: str | None = None
    series: tuple[Result, ...] = field(default=(), repr=False)
    series_index: int = 0  # which of them the label and the probabilities come from

    @property
    def leading(self) -> Result:
        """The series that the answer comes from."""
        return self.series[self.series_index]

    @property
    def has_error(self) -> bool:
        """True if any of its files could not be read."""
        return any(one.has_error for one in self.series)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form."""
        series = [one.to_dict() for one in self.series]
        return self._shared_keys() | {"study_uid": self.study_uid, "series_index": self.series_index, "series": series}


AnyResult = Result | StudyResult


def _as_json(lesion: Lesion | MeasuredLesion) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(lesion).items()}


def _from_json(stored: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()}
