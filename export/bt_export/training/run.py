"""A run folder: `run.json` says what is trained on what, and `checkpoint.pt` how far it has come."""

import hashlib
import io
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel

from bt_export.data.augmented import with_copies
from bt_export.data.dataset import Slices, labelled_entries, load_slices
from bt_export.data.labels import Classes
from bt_export.data.mixed import load_mixed, series_in
from bt_export.data.series import LabelledSeries
from bt_export.data.splits import as_published, by_image, hold_out, split
from bt_export.errors import RunError
from bt_export.networks import new_network
from bt_export.networks.backbones import NO_FILE
from bt_export.networks.base import Net
from bt_export.recipes.tables import Recipe
from bt_export.training.schedule import is_finished
from bt_export.training.weights import read_weights
from bt_runtime.errors import first_line
from bt_runtime.filters import filtered
from bt_runtime.support import atomic_write

log = logging.getLogger(__name__)

_CHECKPOINT = "checkpoint.pt"


class Plan(BaseModel, frozen=True):
    """All that decides a run's result."""

    recipe: Recipe
    data: tuple[Path, ...]
    validation_fold: int | None = None
    validation_sites: tuple[str, ...] = ()
    seed: int = 0
    teacher: Path | None = None  # a finished run to distil
    start_from: str | None = None  # weights from `export --weights`, or the name of a shipped model
    split: Literal["groups", "publisher"] = "groups"
    held_out: tuple[int, int] | None = None  # for cross-validation: the number of parts, and which one to leave out
    # Format 1 took each DICOM file by itself, and its checkpoints depend on that. Before 3, `edge` had no mask.
    format_version: Literal[1, 2, 3] = 3

    def trains_like(self, other: "Plan") -> bool:
        aligned = self.model_copy(update={"recipe": other.recipe, "format_version": other.format_version})
        return self.recipe.trains_like(other.recipe) and aligned == other


class Data(NamedTuple):
    training: Slices
    validation: Slices
    classes: tuple[str, ...]
    background: int | None
    held_out: Slices | None = None
    training_series: tuple[LabelledSeries, ...] = ()
    validation_series: tuple[LabelledSeries, ...] = ()

    def digest(self) -> str:
        """Changes when anything that training sees does."""
        digest = self.training.digest()[:32] + self.validation.digest()[:32]
        if series := self.training_series + self.validation_series:
            known = [(one.stored.digest, one.entry.site, one.entry.sequence) for one in series]
            digest = hashlib.sha256(repr((digest, known)).encode()).hexdigest()
        return digest


class Run:
    def __init__(self, folder: Path, plan: Plan) -> None:
        self.folder, self.plan = folder, plan
        self._checkpoint = folder / _CHECKPOINT

    @classmethod
    def open(cls, folder: Path) -> "Run":
        try:
            stored = json.loads((folder / "run.json").read_bytes())
            return cls(folder, Plan.model_validate({"format_version": 1, **stored}))
        except (OSError, TypeError, ValueError) as error:
            raise RunError(f"{folder} holds no readable run.json; expected a folder from `bt-export train`") from error

    @classmethod
    def earlier_recipe(cls, folder: Path, name: str) -> Recipe | None:
        """The recipe of this name, if a run of an earlier format in `folder` began with it."""
        if not (folder / _CHECKPOINT).exists():
            return None
        stored = cls.open(folder).plan
        is_earlier = stored.format_version < Plan.model_fields["format_version"].default
        return stored.recipe if is_earlier and stored.recipe.name == name else None

    @classmethod
    def resumed(cls, folder: Path, plan: Plan) -> "Run":
        """A new run, or the one in `folder` if it has the same plan. That keeps its format."""
        run = cls(folder, plan)
        if not run._checkpoint.exists():
            return run
        stored = cls.open(folder).plan
        if not stored.trains_like(plan):
            raise RunError(f"{folder} holds a run with other settings; repeat its command, or give another --output")
        return cls(folder, plan.model_copy(update={"format_version": stored.format_version}))

    @classmethod
    def start(cls, folder: Path, plan: Plan) -> "Run":
        """Like `resumed`, and the plan is written."""
        run = cls.resumed(folder, plan)
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder / "run.json") as stream:
            stream.write(run.plan.model_dump_json(indent=2).encode())
        return run

    def check_weights(self) -> None:
        """Raise now, and not after all the data has been read, if a file that a new run starts from is unfit."""
        network = self.plan.recipe.network
        if self._checkpoint.exists():
            return
        if self.plan.start_from:
            read_weights(self.plan.start_from)
        elif {network.weights, network.maps_weights} - set(NO_FILE):
            new_network(self.plan.recipe, classes=2, background=0, load_weights=True)

    def load_data(self) -> Data:
        """Read the plan's data, and split it."""
        plan, held_out = self.plan, None
        slices, series, classes = self._read_data()
        slices = with_copies(slices, plan.recipe.augmentation, plan.seed)
        if leaks := plan.split == "publisher":
            slices = by_image(slices) if plan.held_out else as_published(slices)
        if plan.held_out:
            slices, held_out = hold_out(slices, classes.names, *plan.held_out, plan.seed, leaks)
        training, validation = split(
            slices, classes.names, plan.validation_fold, plan.seed, leaks, plan.validation_sites
        )
        log.info("classes: %s", ", ".join(map(repr, classes.names)))
        for name, part in (("training", training), ("validation", validation)):
            whole = f" and {len(set(part.sources[part.from_series]))} series" if series else ""
            log.info("%s: %d slices%s in %d groups", name, (~part.from_series).sum(), whole, len(set(part.groups)))
        background = classes.names.index(classes.background) if classes.background else None
        held_out = None if held_out is None else self._filtered(held_out)
        parts = self._filtered(training), self._filtered(validation)
        return Data(
            *parts, classes.names, background, held_out, series_in(training, series), series_in(validation, series)
        )

    def _read_data(self) -> tuple[Slices, list[LabelledSeries], Classes]:
        """Volumes are learnt as whole series if the network makes masks and the data has some."""
        plan, recipe = self.plan, self.plan.recipe
        if recipe.network.kind == "mask":
            entries, classes = labelled_entries(plan.data, recipe.labels)
            if classes.background and any(entry.mask for entry, _ in entries):
                return *load_mixed(entries, classes, recipe.network.size, self.folder / "cache"), classes
        slices, classes = load_slices(plan.data, recipe.labels, recipe.network.size, plan.format_version > 1)
        return slices, [], classes

    def _filtered(self, slices: Slices) -> Slices:
        names, height = self.plan.recipe.enhancement.filters, self.plan.recipe.network.height
        if not (names or height):
            return slices
        return replace(slices, images=np.array([filtered(image, names, height) for image in slices.images]))

    def new_network(self, data: Data, load_weights: bool) -> Net:
        return new_network(self.plan.recipe, len(data.classes), data.background, load_weights)

    def load_checkpoint(self, data: Data) -> dict[str, Any] | None:
        if not self._checkpoint.exists():
            return None
        state = load_state(self._checkpoint)
        if state["data"] != data.digest():
            raise RunError(f"the data has changed since the run in {self.folder} began; train again into a new folder")
        return state

    def save_checkpoint(self, data: Data, state: dict[str, Any]) -> None:
        save_state(self._checkpoint, state | {"data": data.digest()})

    def finished_state(self, data: Data) -> dict[str, Any]:
        state = self.load_checkpoint(data)
        if state is None or not is_finished(self.plan.recipe.schedule, state["history"]):
            raise RunError(f"the run in {self.folder} is unfinished; repeat its `bt-export train` command to resume it")
        return state

    def trained_network(self, data: Data) -> Net:
        state, network = self.finished_state(data), self.new_network(data, load_weights=False)
        network.load_state_dict(state.get("best") or state["averaged"])
        return network.eval()


def save_state(path: Path, state: dict[str, Any]) -> None:
    torch.save(state, data := io.BytesIO())  # straight to a full disk, torch would hide the cause
    with atomic_write(path) as stream:
        stream.write(data.getbuffer())


def load_state(path: Path) -> dict[str, Any]:
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception as error:  # torch raises many kinds on a damaged file
        raise RunError(f"can't load {path}, which may be damaged: {first_line(error)}") from error
