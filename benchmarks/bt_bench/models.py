"""From the names that a user gives to model files. A recipe that isn't shipped is exported untrained, and cached."""

import hashlib
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import NamedTuple

import bt_models
from bt_bench.child import failure
from bt_runtime import __version__
from bt_runtime.cli import say
from bt_runtime.engines import ENGINES, default_cache_dir
from bt_runtime.errors import BtError, ModelError, UnavailableError
from bt_runtime.model import ModelInfo, load_model

PRECISIONS = sorted({precision for engine in ENGINES.values() for precision in engine.precisions})
_EXTRA = "pip install 'bt-edge["  # in every message about a missing extra


class Variant(NamedTuple):
    """A model that can be asked for. A user's file has no recipe, as it stands for itself alone."""

    recipe: str | None
    precision: str
    is_untrained_recipe: bool = False


class Entry(NamedTuple):
    """A model that is there to be timed."""

    file: str
    info: ModelInfo


def recipes() -> list[str]:
    return sorted(path.stem for path in _exporter().glob("recipes/*.toml"))


def choose_variants(names: Sequence[str], precisions: Sequence[str]) -> dict[str, Variant]:
    """With `precisions`, a name stands for its recipe in each of those, and a file for itself if it has one of them."""
    known, chosen = _known(), dict[str, Variant]()
    for name in names:
        is_file = name not in bt_models.shipped() and Path(name).is_file()
        if is_file:
            chosen[name] = Variant(None, load_model(name).info.precision)
        elif name not in known:
            raise BtError(f"no model {name!r}; give an .onnx file or one of: {', '.join(recipes())}")
        elif precisions:
            chosen |= {other: variant for other, variant in known.items() if variant.recipe == known[name].recipe}
        else:
            chosen[name] = known[name]
    return {name: variant for name, variant in chosen.items() if not precisions or variant.precision in precisions}


def provide(name: str, variant: Variant) -> Entry:
    """Raises `UnavailableError` if making the file needs an extra that is missing, and `BtError` if it fails."""
    if not variant.is_untrained_recipe:
        model = load_model(name)
        return Entry(model.source, model.info)
    path = default_cache_dir() / "untrained" / _exporter_digest() / f"{name}.onnx"
    with suppress(ModelError):  # it is missing or damaged
        return Entry(str(path), load_model(path).info)
    say(f"making {name} with random weights, to be kept in {path.parent}")
    arguments = [str(_exporter() / f"recipes/{variant.recipe}.toml"), "--precision", variant.precision]
    command = [sys.executable, "-m", "bt_export", "export", "--untrained", *arguments, "--output", str(path)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        message = failure(done).removeprefix("bt-export: error: ")
        raise UnavailableError(message) if _EXTRA in message else BtError(message)
    return Entry(str(path), load_model(path).info)


def is_one_trained_model(variants: dict[str, Variant]) -> bool:
    """Whether they differ in nothing but their precision."""
    if any(variant.is_untrained_recipe for variant in variants.values()):
        return False
    infos = [load_model(name).info for name in variants]
    return all(is_variant(infos[0], info) and not info.untrained for info in infos)


def is_variant(one: ModelInfo, other: ModelInfo) -> bool:
    """The same trained model, perhaps in another precision."""
    return (one.name, one.head, one.provenance) == (other.name, other.head, other.provenance)


def _known() -> dict[str, Variant]:
    """Every recipe in every precision, by name. A shipped file goes before an untrained one."""
    known = {name: Variant(name.partition("-")[0], load_model(name).info.precision) for name in bt_models.shipped()}
    for recipe, precision in product(recipes(), PRECISIONS):
        if Variant(recipe, precision) not in known.values():
            known[recipe if precision == "fp32" else f"{recipe}-{precision}"] = Variant(recipe, precision, True)
    return known


def _exporter() -> Path:
    """The folder of `bt_export`, which a plain install has but can't run."""
    spec = find_spec("bt_export")
    assert spec and spec.origin
    return Path(spec.origin).parent


@cache
def _exporter_digest() -> str:
    """It changes with the recipes and the code, so that no file is timed which they would no longer make."""
    digest = hashlib.sha256()
    for path in sorted([*_exporter().rglob("*.py"), *_exporter().rglob("*.toml")]):
        digest.update(path.read_bytes())
    return f"{__version__}-{digest.hexdigest()[:12]}"
