"""The model file's contract: the names of its tensors, and all that the runtime needs to know in its metadata."""

from dataclasses import dataclass, field
from typing import Any, Literal

from bt_runtime.errors import ModelError

FORMAT_VERSION = 3

# The slice part, which any engine runs in batches. All but its first two outputs are optional.
INPUT = "images"
_USUAL = ("probabilities", "features", "tumour_map", "brain_score", "sequence_probabilities", "core_map")
PROBABILITIES, FEATURES, TUMOUR_MAP, BRAIN_SCORE, SEQUENCE_PROBABILITIES, CORE_MAP = _USUAL
# A model that was adapted also gives what these were before, for its series part.
EARLIER = {name: f"earlier_{name}" for name in (PROBABILITIES, TUMOUR_MAP, CORE_MAP)}
OUTPUTS = (*_USUAL, *EARLIER.values())

# The series part takes those outputs for the slabs of a series, and the spacing of the map's cells.
SPACING = "spacing_mm"
SERIES_PROBABILITIES = "series_probabilities"

_HEAVY_SIZE = 224


@dataclass(frozen=True)
class Thresholds:
    """How sure the model must be of one slice."""

    confidence: float = 0.0  # the least probability of an `ok` tumour
    background_confidence: float = 0.0  # the same, for the background class
    brain_score: float = 0.0  # below this, a slice is `rejected`
    type_confidence: float | None = None  # the least probability of a type that is named; None means `confidence`


@dataclass(frozen=True)
class SeriesThresholds:
    """How sure the model must be of a series of one sequence."""

    confidence: float  # the least probability of an `ok` tumour
    background_confidence: float | None  # the same for the background class; None if this sequence can't clear
    type_confidence: float | None  # the least probability of a type that is named; None if none ever is


@dataclass(frozen=True)
class SeriesPart:
    """A decision that was fitted on whole series."""

    graph_base64: str  # a small ONNX model
    thresholds: dict[str, SeriesThresholds]  # for each of the model's `sequences`
    mask_level: float = 0.5  # where the tumour map is at least this, there is a lesion


@dataclass(frozen=True)
class SeriesRule:
    """Without a series part: a series has a lesion if this many near slices, over at least this extent, show one."""

    min_slices: int = 2
    min_extent_mm: float = 3.0


@dataclass(frozen=True)
class SelfTest:
    """Generated inputs, and what exact arithmetic answers to them."""

    images_png_base64: list[str]
    features: list[list[float]]
    probabilities: list[list[float]]
    feature_tolerance: float
    feature_step: int = 1  # of many features, only every so many are stored


@dataclass(frozen=True)
class ModelInfo:
    """A model's metadata. A file of an older format lacks the later fields, and means their defaults."""

    name: str
    classes: tuple[str, ...]
    background: str | None  # the class that means "no lesion", if there is one
    input_size: int
    head: str
    precision: str
    thresholds: Thresholds = Thresholds()
    series_rule: SeriesRule = SeriesRule()
    provenance: dict[str, Any] = field(default_factory=dict)
    scores: dict[str, Any] = field(default_factory=dict)
    self_test: SelfTest | None = None
    format_version: int = FORMAT_VERSION
    # From format 2 on:
    input_height: int | None = None  # if the fitted square is squeezed to fewer rows
    filters: tuple[str, ...] = ()  # from `bt_runtime.filters`
    untrained: bool = False
    codes: dict[str, list[str]] = field(default_factory=dict)  # for a class: DICOM's value, scheme and meaning
    fingerprints: str = ""  # of the training slices, if they are public, so that an evaluation can notice them
    # From format 3 on:
    preparation: Literal["slice", "series"] = "slice"  # what gets a window and a crop of its own
    sequences: tuple[str, ...] = ()  # the columns of `sequence_probabilities`
    typed_sequences: tuple[str, ...] = ()  # if there are `sequences`: those in which a lone slice gets a type
    series_part: SeriesPart | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "ModelInfo":
        """From what `json.loads` gives. Raises KeyError or TypeError if that has another shape."""
        values = dict(stored)
        for name in {"classes", "filters", "sequences", "typed_sequences"} & set(stored):
            values[name] = tuple(stored[name])
        values["thresholds"] = Thresholds(**stored["thresholds"])
        values["series_rule"] = SeriesRule(**stored["series_rule"])
        values["self_test"] = stored["self_test"] and SelfTest(**stored["self_test"])
        if part := stored.get("series_part"):
            thresholds = {name: SeriesThresholds(**part["thresholds"][name]) for name in stored["sequences"]}
            values["series_part"] = SeriesPart(**part | {"thresholds": thresholds})
        return cls(**values)

    @property
    def input_shape(self) -> tuple[int, int]:
        """The rows and columns of one slice, as the graph takes it."""
        return self.input_height or self.input_size, self.input_size

    @property
    def has_mask(self) -> bool:
        """Whether the tumour map outlines the tumour, and doesn't just point at it."""
        return self.preparation == "series"

    @property
    def mask_level(self) -> float:
        """Where the map of a model with a mask is at least this, there is a lesion."""
        return self.series_part.mask_level if self.series_part else SeriesPart.mask_level

    def check_has_mask(self) -> None:
        """Raises `ModelError` unless it has."""
        if not self.has_mask:
            raise ModelError(f"the model {self.name} draws no tumour mask; use one that was trained on masks")

    @property
    def is_heavy(self) -> bool:
        """One slice's activations fill a core's cache, and the model's time dwarfs that of loading an engine."""
        return self.input_size >= _HEAVY_SIZE
