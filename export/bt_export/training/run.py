"""A run folder: `run.json` says what is trained on what, and `checkpoint.pt` how far it has come."""

import io
import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel

from bt_export.data.dataset import Slices, load_slices
from bt_export.data.splits import as_published, hold_out, split
from bt_export.errors import RunError
from bt_export.networks import new_network
from bt_export.networks.base import Net
from bt_export.recipes.tables import Recipe
from bt_export.training.schedule import is_finished
from bt_runtime.errors import first_line
from bt_runtime.filters import filtered
from bt_runtime.support import atomic_write

log = logging.getLogger(__name__)


class Plan(BaseModel, frozen=True):
    """All that decides a run's result."""

    recipe: Recipe
    data: tuple[Path, ...]
    validation_fold: int | None = None
    seed: int = 0
    teacher: Path | None = None  # a finished run to distil
    split: Literal["groups", "publisher"] = "groups"
    held_out: tuple[int, int] | None = None  # for cross-validation: the number of parts, and which one to leave out
    format_version: Literal[1, 2] = 2  # format 1 took each DICOM file by itself, and its checkpoints depend on that

    def trains_like(self, other: "Plan") -> bool:
        aligned = self.model_copy(update={"recipe": other.recipe, "format_version": other.format_version})
        return self.recipe.trains_like(other.recipe) and aligned == other


class Data(NamedTuple):
    training: Slices
    validation: Slices
    classes: tuple[str, ...]
    background: int | None
    held_out: Slices | None = None

    def digest(self) -> str:
        return self.training.digest()[:32] + self.validation.digest()[:32]


class Run:
    def __init__(self, folder: Path, plan: Plan) -> None:
        self.folder, self.plan = folder, plan
        self._checkpoint = folder / "checkpoint.pt"

    @classmethod
    def open(cls, folder: Path) -> "Run":
        try:
            stored = json.loads((folder / "run.json").read_bytes())
            return cls(folder, Plan.model_validate({"format_version": 1, **stored}))
        except (OSError, TypeError, ValueError) as error:
            raise RunError(f"{folder} holds no readable run.json; expected a folder from `bt-export train`") from error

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

    def load_data(self) -> Data:
        plan, recipe, held_out = self.plan, self.plan.recipe, None
        slices, classes = load_slices(plan.data, recipe.labels, recipe.network.size, plan.format_version > 1)
        if plan.split == "publisher":
            slices = as_published(slices)
        if plan.held_out:
            slices, held_out = hold_out(slices, classes.names, *plan.held_out, plan.seed)
        training, validation = split(slices, classes.names, plan.validation_fold, plan.seed, plan.split == "publisher")
        log.info("classes: %s", ", ".join(map(repr, classes.names)))
        for name, part in (("training", training), ("validation", validation)):
            log.info("%s: %d slices in %d groups", name, len(part), len(set(part.groups)))
        background = classes.names.index(classes.background) if classes.background else None
        held_out = None if held_out is None else self._filtered(held_out)
        return Data(self._filtered(training), self._filtered(validation), classes.names, background, held_out)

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
