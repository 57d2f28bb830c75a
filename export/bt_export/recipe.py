"""A recipe is data: a TOML file, checked against these tables."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from bt_export.errors import RecipeError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_FOLDER = Path(__file__).with_name("recipes")
Share = Annotated[float, Field(ge=0, le=1)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Labels(_Table):
    background: str = "notumor"
    any_lesion: str = "tumor"
    aliases: dict[str, str] = {}


class Network(_Table):
    backbone: str
    weights: str = "pretrained"  # or "random", or the path of a file
    size: Annotated[int, Field(ge=32, le=1024, multiple_of=32)]
    width: PositiveInt = 128
    dropout: Share = 0.2
    drop_path: Share = 0.0


class Augmentation(_Table):
    rotation_degrees: NonNegativeFloat = 0
    zoom: NonNegativeFloat = 0
    mirror: bool = False
    scanner_effects: Share = 0
    bend: Share = 0
    restyle: Share = 0
    paste_lesion: Share = 0
    paint_out: Share = 0


class Schedule(_Table):
    epochs: PositiveInt
    batch_size: Annotated[int, Field(ge=2)] = 32
    learning_rate: PositiveFloat = 1e-3
    final_rate_share: Share = 0
    weight_decay: NonNegativeFloat = 0.05
    label_smoothing: Share = 0.05
    averaged_share: Share = 0.1
    volume_slices: NonNegativeFloat = 0.3
    untyped_repeats: PositiveInt = 1
    outliers: NonNegativeFloat = 0.04
    bfloat16: bool = False


class Abstaining(_Table):
    ok_accuracy: Share = 0.985
    min_ok_share: Share = 0.85
    missed_lesions: Share = 0.005
    rejected_brains: Share = 0.001


class Series(_Table):
    min_slices: PositiveInt = 2
    min_extent_mm: NonNegativeFloat = 3.0


class Recipe(_Table):
    name: str
    description: str = ""
    labels: Labels = Labels()
    network: Network
    augmentation: Augmentation = Augmentation()
    schedule: Schedule
    abstaining: Abstaining = Abstaining()
    series: Series = Series()


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.toml"))}


def load_recipe(name_or_path: str, settings: Sequence[str] = ()) -> Recipe:
    """A built-in recipe or a TOML file, with `settings` such as "schedule.epochs=3" laid over it."""
    path = built_in().get(name_or_path, Path(name_or_path))
    if not path.is_file():
        raise RecipeError(f"no recipe {name_or_path!r}; give a TOML file or one of: {', '.join(built_in())}")
    try:
        tables: dict[str, Any] = {"name": path.stem} | tomllib.loads(path.read_text(encoding="utf-8-sig"))
        for setting in settings:
            key, equals, value = setting.partition("=")
            table, _, field = key.strip().partition(".")
            if not (equals and field and isinstance(tables.setdefault(table, {}), dict)):
                raise RecipeError(f"the setting {setting!r} is not of the form TABLE.KEY=VALUE")
            tables[table][field] = value.strip()
        return Recipe.model_validate(tables)
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors())
        raise RecipeError(f"recipe {name_or_path}: {faults}") from error
    except ValueError as error:
        raise RecipeError(f"{path} is not UTF-8 TOML: {error}") from error
