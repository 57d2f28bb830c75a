"""A recipe is data: a TOML file, checked against these tables."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from bt_export.errors import RecipeError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_FOLDER = Path(__file__).parent
EXPORT_TABLES = ("features", "head", "abstaining", "series")  # these change no weights
SequenceName = Literal["t1", "t1c", "t2", "flair"]
SEQUENCES: tuple[str, ...] = get_args(SequenceName)


def _with_commas(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


T = TypeVar("T")
Many = Annotated[tuple[T, ...], BeforeValidator(_with_commas)]
Share = Annotated[float, Field(ge=0, le=1)]
Pooling = Literal["mean", "max", "flatten"]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Labels(_Table):
    background: str = "notumor"
    any_lesion: str = "tumor"
    rejected: str = "rejected"
    typed_sequence: Literal["", SequenceName] = ""  # of slices with a type and a box, if not given
    aliases: dict[str, str] = {
        "yes": "tumor",
        "no": "notumor",
        "normal": "notumor",
        "healthy": "notumor",
        "glioma_tumor": "glioma",
        "meningioma_tumor": "meningioma",
        "pituitary_tumor": "pituitary",
    }
    # For results in DICOM: the code's value, scheme and meaning. Other classes get a private code.
    codes: dict[str, Annotated[list[str], Field(min_length=3, max_length=3)]] = {
        "glioma": ["393564001", "SCT", "Glioma"],
        "meningioma": ["1157019008", "SCT", "Meningioma"],
        "pituitary": ["127024001", "SCT", "Neoplasm of pituitary gland"],
        "tumor": ["108369006", "SCT", "Neoplasm"],
    }


class Enhancement(_Table):
    filters: Many[Literal["median", "smooth", "sharpen", "canny"]] = ()  # before the graph
    steps: Many[Literal["amplify", "gamma", "denoise", "min-max", "closing"]] = ()  # in the graph
    sigmas: Annotated[Many[PositiveFloat], Field(min_length=1)] = (15, 30, 60)
    gain: NonNegativeFloat = 1.5
    gamma: PositiveFloat = 1.65
    denoiser: str = "full"  # or "slim", or the path of a file


class Network(_Table):
    kind: Literal["mask", "lesion", "plain"] = "lesion"
    backbone: str
    weights: str = "pretrained"  # or "random", or the path of a file
    size: Annotated[int, Field(ge=32, le=1024, multiple_of=32)]
    dropout: Share = 0.2
    drop_path: Share = 0.0
    frozen_share: Share = 0.0
    width: PositiveInt = 128
    magnification: Annotated[float, Field(ge=1, le=4)] = 1  # of what the mask kind's backbone sees
    # The rest is for the plain kind.
    height: Annotated[int, Field(ge=32, le=1024, multiple_of=8)] | None = None
    normalise: bool = True
    ends_at: str = ""  # a tap: the backbone is trained and run only as far as this layer
    pooling: Pooling = "mean"
    dense: Many[PositiveInt] = ()
    dense_batch_norm: bool = False
    activation: Literal["relu", "gelu", "elu", "leaky-relu", "softsign", "prelu", "spr-elu"] = "relu"
    without: Many[Literal["dilation", "attention", "residual"]] = ()
    maps: Many[Literal["hog", "lbp", "gabor", "wavelet"]] = ()
    maps_backbone: str = ""
    maps_weights: str = "pretrained"

    @property
    def shape(self) -> tuple[int, int]:
        return self.height or self.size, self.size

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> "Network":
        fields = list(Network.model_fields.items())
        plain = fields[list(Network.model_fields).index("height") :]
        if self.kind != "plain" and (given := [key for key, field in plain if getattr(self, key) != field.default]):
            raise ValueError(f"{given[0]} needs kind = 'plain'")
        if self.kind != "mask" and self.magnification != 1:
            raise ValueError("magnification needs kind = 'mask'")
        if self.maps and not self.maps_backbone:
            raise ValueError("maps need a maps_backbone")
        if self.without and self.backbone != "mica":
            raise ValueError("only the mica backbone takes `without`")
        return self


class Augmentation(_Table):
    rotation_degrees: NonNegativeFloat = 0
    zoom: NonNegativeFloat = 0
    shear: NonNegativeFloat = 0
    mirror: bool = False
    flip: bool = False
    quarter_turns: Share = 0
    blur: Share = 0
    intensity: Share = 0
    scanner_effects: Share = 0
    bend: Share = 0
    restyle: Share = 0
    paste_lesion: Share = 0
    paint_out: Share = 0
    remap: Share = 0
    mimics: Share = 0
    strip_skull: Share = 0
    copies: NonNegativeInt = 0  # fixed ones for each slice, made before the split, in place of new ones in each epoch


class Schedule(_Table):
    epochs: NonNegativeInt
    passes: PositiveInt = 1  # over the data in each epoch: a GPU makes one in less time than a checkpoint takes
    batch_size: Annotated[int, Field(ge=2)] = 32
    optimiser: Literal["adamw", "adam", "adamax", "sgd", "rmsprop"] = "adamw"
    learning_rate: PositiveFloat = 1e-3
    one_cycle: bool = True
    final_rate_share: Share = 0
    plateau_epochs: NonNegativeInt = 0
    plateau_factor: Share = 0.5
    stop_epochs: NonNegativeInt = 0
    start_scale: Annotated[float, Field(gt=0, le=1)] = 1
    weight_decay: NonNegativeFloat = 0.05
    label_smoothing: Share = 0.05
    averaged_share: Share = 0.1
    volume_slices: NonNegativeFloat = 0.3
    slabs_per_series: PositiveInt = 20
    untyped_repeats: PositiveInt = 1
    outliers: NonNegativeFloat = 0.04
    bfloat16: bool = False


class Features(_Table):
    tap: str = ""
    channels: Annotated[Many[NonNegativeInt], Field(max_length=2)] = ()  # the bounds of a slice
    pooling: Pooling = "flatten"
    texture: bool = False
    views: bool = False


class Heads(_Table):
    names: Annotated[Many[str], Field(min_length=1)] = ("softmax",)
    pca: NonNegativeInt = 0


class Abstaining(_Table):
    ok_accuracy: Share = 0.985
    min_ok_share: Share = 0.85
    missed_lesions: Share = 0.005
    rejected_brains: Share = 0.001


class Series(_Table):
    min_slices: PositiveInt = 2
    min_extent_mm: NonNegativeFloat = 3.0
    # The rest is for a model with a series head.
    mask_level: Annotated[float, Field(gt=0, lt=1)] = 0.5
    may_clear: Many[SequenceName] = get_args(SequenceName)
    least_patients: PositiveInt = 10
    found_lesions: Share = 0.95


class Recipe(_Table):
    name: str
    description: str = ""
    labels: Labels = Labels()
    enhancement: Enhancement = Enhancement()
    network: Network
    augmentation: Augmentation = Augmentation()
    schedule: Schedule
    features: Features = Features()
    head: Heads = Heads()
    abstaining: Abstaining = Abstaining()
    series: Series = Series()
    options: dict[str, dict[str, dict[str, Any]]] = {}  # by name: tables to lay over the others

    @model_validator(mode="after")
    def _can_resize(self) -> "Recipe":
        pools = self.network.kind == "plain" and self.network.pooling != "flatten"
        if self.schedule.start_scale < 1 and not (pools or self.network.kind == "mask"):
            raise ValueError("schedule.start_scale needs the mask kind, or a plain network that pools")
        return self

    @model_validator(mode="after")
    def _can_copy(self) -> "Recipe":
        if self.augmentation.copies and self.network.kind != "plain":
            raise ValueError("augmentation.copies needs network.kind = 'plain', as a copy has no box or mask")
        return self

    @property
    def has_softmax(self) -> bool:
        """Whether the network's own last layer is trained, and fits the features."""
        return self.schedule.epochs > 0 and not (self.features.tap or self.features.texture)

    def changed(self, options: Sequence[str] = (), settings: Sequence[str] = ()) -> "Recipe":
        """With named options, and then settings such as "schedule.epochs=3", laid over it."""
        tables = self.model_dump()
        for table, key, value in self.changes(options, settings):
            if not isinstance(tables.get(table), dict):
                raise RecipeError(f"a recipe has no table {table!r}")
            tables[table][key] = value
        return _validated(self.name, tables)

    def changes(self, options: Sequence[str], settings: Sequence[str]) -> Iterator[tuple[str, str, Any]]:
        for name in options:
            if name not in self.options:
                raise RecipeError(f"{self.name} has no option {name!r}; it has: {', '.join(self.options) or 'none'}")
            yield from ((table, *pair) for table, keys in self.options[name].items() for pair in keys.items())
        for setting in settings:
            key, equals, value = setting.partition("=")
            table, _, field = key.strip().partition(".")
            if not (equals and field):
                raise RecipeError(f"the setting {setting!r} is not of the form TABLE.KEY=VALUE")
            yield table, field, value.strip()

    def trains_like(self, other: "Recipe") -> bool:
        ours, theirs = (one.model_dump(exclude={*EXPORT_TABLES, "options", "description"}) for one in (self, other))
        return ours == theirs


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.toml"))}


def load_recipe(name_or_path: str, settings: Sequence[str] = (), options: Sequence[str] = ()) -> Recipe:
    path = built_in().get(name_or_path, Path(name_or_path))
    if not path.is_file():
        raise RecipeError(f"no recipe {name_or_path!r}; give a TOML file or one of: {', '.join(built_in())}")
    try:
        tables = {"name": path.stem} | tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise RecipeError(f"{path} is not UTF-8 TOML: {error}") from error
    return _validated(name_or_path, tables).changed(options, settings)


def _validated(name: str, tables: dict[str, Any]) -> Recipe:
    try:
        return Recipe.model_validate(tables)
    except ValidationError as error:
        faults = (": ".join(filter(None, (".".join(map(str, e["loc"])), e["msg"]))) for e in error.errors())
        raise RecipeError(f"recipe {name}: {'; '.join(faults)}") from error
